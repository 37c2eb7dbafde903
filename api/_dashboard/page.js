// Asks for each new state, and answers from it the questions that somebody with a running job has.
"use strict";

const PERIOD = 2000;
const STALE_AFTER = 6; // In seconds.
const FEW_TASKS = 12; // More are shown as tiles.
const FEW_ROWS = 6;
const TASK_TONES = { up: "good", busy: "warn", silent: "warn", draining: "warn", waiting: "plain" };
const EVENT_TONES = { down: "bad", lost: "bad", recovered: "good", back: "good", short: "warn", spilled: "warn", draining: "warn", restarted: "warn" };
// From worst to best.
const POOL_STATES = {
  stalled: ["bad", "Stalled"],
  recovering: ["warn", "Recovering"],
  exposed: ["warn", "Not protected"],
  off: ["plain", "Recovery is off"],
  protected: ["good", "Protected"],
};

const byId = (id) => document.getElementById(id);
const toneOf = (task) => TASK_TONES[task.state] ?? "bad";
const note = (...words) => element("p.note", ...words);
const badge = (tone, word) => element(`span.badge.${tone}`, word);
const heading = (title, aside) => element("h2", title, aside && element("small", aside));
const figure = (...words) => element("td.figure", ...words);
const width = (share) => `width:${(100 * Math.max(0, Math.min(share || 0, 1))).toFixed(0)}%`;
const bar = (share, kind) => element("span.bar", element(`i.${kind}`, { style: width(share) }));
const gauge = (words, share, kind) => element("td.gauge", element("div", element("span", words), bar(share, kind)));
const source = ({ path, line, code }) => [element("b", { title: path }, line), " ", code && element("code", { title: code }, code)];
const load = (task) => (task.held ?? 0) + (task.copies ?? 0);

// A heading that begins with ">" belongs to figures. One that ends in "?" is left out of a narrow window.
function table(headings, rows) {
  const cells = headings.map((text) => element(text[0] === ">" ? "th.figure" : "th", text.replace(/^>|\?$/g, "")));
  const lines = [cells, ...rows].map((row) => {
    row.forEach((cell, at) => headings[at].endsWith("?") && cell.classList.add("extra"));
    return element("tr", row);
  });
  return element("table", element("thead", lines[0]), element("tbody", lines.slice(1)));
}

// The first few rows, and a button for the rest.
const unfolded = new Set();
function folded(id, rows, draw, few = FEW_ROWS) {
  const isOpen = unfolded.has(id);
  const shown = isOpen ? rows : rows.slice(0, few);
  const words = isOpen ? "Show fewer" : few ? `Show ${rows.length - few} more` : "Show the table";
  return [shown.length > 0 && draw(shown), rows.length > few && element("button", words)];
}

// A column for each task, as high as its share of something.
function strip(spread, unit) {
  const most = d3.max(spread, ([, amount]) => amount) || 1;
  const part = ([task, amount]) => element("i", { style: `--full:${Math.ceil((100 * amount) / most)}%`, title: `${brief(task)}: ${count(amount, unit)}` });
  return element(spread.length > 12 ? "span.strip.dense" : "span.strip", spread.map(part));
}

function range(amounts, unit) {
  const [least, most] = d3.extent(amounts);
  return least === most ? count(most, unit) : `${whole(least)} to ${count(most, unit)}`;
}

function answer(id, question, tone, verdict, ...details) {
  return element(`section.card.answer.${tone}`, { id: `${id}-answer` }, heading(question), element("p.verdict", verdict), details);
}

function tasksAnswer({ tasks }) {
  const amiss = d3.nest().key((task) => task.state).entries(tasks.filter((task) => task.state !== "up"));
  const named = ({ key, values }) => `${values.length > 2 ? values.length : values.map((task) => brief(task.name)).join(", ")} ${key}`;
  const alive = tasks.filter((task) => ["up", "busy", "draining"].includes(task.state));
  const timed = tasks.filter((task) => task.cpu !== null).map((task) => ({ ...task, cpu: task.lately })).sort((a, b) => a.cpu - b.cpu);
  let balance = tasks.length ? "Measuring their load" : "None has joined yet";
  if (timed.length) {
    const [least, most] = [timed[0], timed.at(-1)];
    if (d3.max(tasks, (task) => task.cpu) < 0.05) balance = sum(tasks, "batches") ? "They have work, but use almost no CPU" : "Idle";
    else if (timed.length === 1) balance = `${percent(most.cpu)} of a core`;
    else if (least.cpu >= 0.6 * most.cpu) balance = `Evenly busy: ${percent(least.cpu)} to ${percent(most.cpu)} of a core each`;
    else balance = `Uneven: ${brief(most.name)} uses ${percent(most.cpu)} of a core, ${brief(least.name)} ${percent(least.cpu)}`;
  }
  const tone = ["bad", "warn", "plain", "good"].find((x) => tasks.some((task) => toneOf(task) === x)) ?? "plain";
  return answer("tasks", "Tasks", tone, `${alive.length} of ${tasks.length} up`,
    amiss.length > 0 && element("p.amiss", amiss.map(named).join("; ")), (alive.length > 0 || !tasks.length) && note(balance));
}

function workAnswer({ tasks, program }) {
  if (!program) {
    const batches = sum(tasks, "batches");
    return answer("work", "Work", "plain", `${whole(sum(tasks, "ops"))} ops/s`, note(`${count(batches, "batch", "batches")} queued`));
  }
  const { left, done, eta, running } = program;
  const where = running.length > 0 && element("p.source", "On ", source(running[0]));
  if (!left) {
    const rate = sum(tasks, "ops");
    return answer("work", "Work", "plain", rate ? "Keeping up" : "Nothing queued", rate > 0 && note(`${whole(rate)} ops/s`), where);
  }
  const verdict = [`${Math.floor(100 * done)}% done`, element("small", eta ? `about ${duration(Math.ceil(eta))} left` : `${whole(Math.ceil(left))} queued`)];
  return answer("work", "Queued work", "plain", verdict, bar(done, "queued"), where);
}

function memoryAnswer({ tasks, program }) {
  const [spilled, copies] = [sum(tasks, "spilled"), sum(tasks, "copies")];
  const limited = tasks.filter((task) => task.limit);
  const fullest = d3.max(limited, (task) => Math.min((load(task) - task.spilled) / task.limit, 1));
  const largest = program?.tensors?.rows.find((row) => !row.lost && row.bytes);
  const facts = [
    copies > 0 && `${size(copies)} in second copies`,
    spilled ? `${size(spilled)} spilled to disk` : "nothing spilled",
    limited.length > 0 && `fullest task at ${percent(fullest)} of its limit`,
  ];
  return answer("memory", "Memory", spilled || fullest > 0.9 ? "warn" : "plain", [size(sum(tasks, "held")), element("small", "in tensors")],
    note(facts.filter(Boolean).join(", ")), largest && element("p.source", "Most from ", source(largest)));
}

function protection({ state, tolerate, spread, problem }) {
  if (state === "protected") return `Outlives ${count(tolerate, "lost task")} at a time`;
  if (state === "recovering") return "Rebuilding what was lost";
  if (state === "off") return "With tolerate=0, a lost task loses data";
  if (state === "stalled") return brief(problem);
  return spread.length <= tolerate ? `tolerate=${tolerate} needs ${tolerate + 1} tasks` : "Some blocks have no second copy";
}

function safetyAnswer({ tasks, program }) {
  if (!program) {
    const most = d3.max(tasks, (task) => task.recoveries) ?? 0;
    return answer("safety", "Recovery", "plain", count(most, "recovery", "recoveries"),
      note("For source lines, tensors and pools, call ", element("code", "ctx.dashboard()"), " in the program"));
  }
  const { pools, tensors } = program;
  const lost = tensors?.lost > 0 && element("p.amiss", `${count(tensors.lost, "tensor")} lost`);
  const worst = Object.keys(POOL_STATES).map((state) => pools.find((pool) => pool.state === state)).find(Boolean);
  if (!worst) return answer("safety", "Protection", lost ? "bad" : "plain", "No pool", lost, note("A tensor on a named task goes with that task"));
  const [tone, verdict] = POOL_STATES[worst.state];
  const recoveries = sum(pools, "recoveries");
  const past = recoveries ? `${count(recoveries, "recovery", "recoveries")}, ${count(sum(pools, "replayed"), "op")} replayed` : "No recoveries so far";
  return answer("safety", "Protection", lost ? "bad" : tone, verdict, lost, element("p.note.clamped", protection(worst)), note(past));
}

function linesPanel({ program: { lines, seconds } }) {
  const row = (line) => [
    element(line.tasks ? "td.source.running" : "td.source", source(line)),
    figure(duration(line.seconds)),
    gauge(percent(line.seconds / seconds), line.seconds / lines[0].seconds, "queued"),
  ];
  return [
    heading("Lines that take the time", "summed over tasks; ▸ is running"),
    ...folded("lines", lines, (shown) => table(["Line", ">Time", "Share"], shown.map(row))),
    !lines.length && note("None yet. Tasks say ten times a second which line they are on, unless all their ops are tiny."),
  ];
}

function whereabouts({ device, axis, spread, lost, shape }, pools) {
  const place = brief(device);
  const pool = pools.find(({ name }) => name === device);
  const which = pools.length > 1 && `${place} `;
  if (lost) return element("td", badge("bad", "lost"), ` ${place}`);
  if (spread.length) {
    const title = `${place}, split along axis ${axis}: ${range(spread.map(([, rows]) => rows), "row")} on each of ${count(spread.length, "task")}`;
    return element("td.spread", { title }, element("div", which && element("span", which), strip(spread, "row")));
  }
  if (!pool) return element("td.name", { title: device }, place);
  if (axis === null && shape) return element("td", { title: "Every task of the pool has all of it" }, which, "whole");
  return element("td.note", { title: "It has not been computed yet, or is being moved" }, which, "pending");
}

function tensorsPanel({ time, tasks, program: { tensors, pools } }) {
  if (!tensors) return [heading("Tensors that hold the memory"), note("Counting them.")];
  const { rows, kinds, views } = tensors;
  const row = (x) => [
    element("td.source", { title: `Made by ${x.op}` }, source(x)),
    element("td.shape", x.count > 1 && element("b", `${whole(x.count)} × `), `${x.dtype ?? "?"}[${x.shape?.join(", ") ?? "?"}]`),
    figure(x.bytes === null ? "?" : size(x.bytes)),
    whereabouts(x, pools),
  ];
  const rest = sum(tasks, "held") - tensors.bytes;
  const aside = [`${size(tensors.bytes)} in ${count(tensors.count, "tensor")}`, views && count(views, "view"), time - tensors.time > 10 && `as of ${clock(tensors.time)}`];
  return [
    heading("Tensors that hold the memory", aside.filter(Boolean).join(", ")),
    ...folded("tensors", rows, (shown) => table(["Made at", "Shape?", ">Size", "Spread"], shown.map(row))),
    !rows.length && note("This program has none on the tasks."),
    rest > Math.max(tensors.bytes / 4, 2 ** 24) && note(`Another ${size(rest)} is in temporaries of queued work, or belongs to other programs.`),
    unfolded.has("tensors") && kinds > rows.length && note("These are the largest. ", element("code", "ctx.tensors()"), " lists them all."),
  ];
}

function tasksPanel({ tasks, program }) {
  const cores = Math.max(1, d3.max(tasks, (task) => task.cpu) ?? 0);
  const most = d3.max(tasks, load) || 1;
  const fullness = (task) => (task.limit ? (load(task) - task.spilled) / task.limit : load(task) / most);
  const about = (task) => brief(task.problem ?? `${task.name} (${task.address}) is ${task.state}: ${percent(task.cpu)} CPU, ${size(load(task))} held, ${size(task.resident)} resident`);
  const spills = tasks.some((task) => task.spilled);
  const row = (task) => [
    element("td.name", { title: about(task) }, brief(task.name)),
    element("td", badge(toneOf(task), task.state)),
    gauge(percent(task.cpu), task.cpu / cores, "mean"),
    gauge(task.held === null ? NONE : size(load(task)), fullness(task), "held"),
    spills && figure(size(task.spilled)),
    figure(whole(task.ops)),
    element("td.source", program ? task.line : task.address),
  ].filter(Boolean);
  const headings = ["Task", "State", "CPU", "Memory", spills && ">On disk?", ">Ops/s?", program ? "On line?" : "Address?"].filter(Boolean);
  const draw = (shown) => table(headings, shown.map(row));
  const tile = (task) => element(`div.tile.${toneOf(task)}`, { title: about(task) }, element("span", task.name.split(":").at(-1)),
    task.state === "up" ? [bar(task.cpu / cores, "mean"), bar(fullness(task), "held")] : element("b", task.state));
  const job = ({ key, values }) => [element("h3", key), element("div.tiles", values.map(tile))];
  const problems = tasks.filter((task) => task.problem);
  const isMany = tasks.length > FEW_TASKS;
  byId("tasks").classList.toggle("wide", isMany);
  return [
    heading("Tasks", isMany && [element("i.key.mean"), "CPU ", element("i.key.held"), "memory"]),
    isMany && element("div", d3.nest().key((task) => brief(task.name).replace(/:\d+$/, "")).entries(tasks).map(job)),
    ...folded("tasks", tasks, draw, isMany ? 0 : FEW_TASKS),
    ...problems.slice(0, 3).map((task) => element("p.note.clamped", { title: task.problem }, brief(task.problem))),
    problems.length > 3 && note(`And ${problems.length - 3} more. Point at a task to see what is wrong with it.`),
  ];
}

function eventsPanel({ events }) {
  const words = (text) => brief(text).replace(/^the pool /, "");
  const row = ({ time, kind, tone, text }) => [element("td.name", clock(time)), element("td", badge(tone, kind)), element("td.prose", words(text))];
  return [
    heading("What has happened", "latest first"),
    ...folded("events", [...events].reverse(), (shown) => element("table", element("tbody", shown.map((event) => element("tr", row(event)))))),
    !events.length && note("Nothing so far. Spills, losses, recoveries and joins will show here."),
  ];
}

function poolsPanel({ program: { pools } }) {
  const entry = (pool) => element("div.pool",
    element("p", element("b", brief(pool.name)), ` of ${pool.pattern} `, badge(...POOL_STATES[pool.state])),
    strip(pool.spread, "block"),
    pool.spread.length > 0 && note(`${range(pool.spread.map(([, blocks]) => blocks), "block")} on each of ${count(pool.spread.length, "task")}. `,
      `${protection(pool)}. `, pool.state === "protected" && `A loss now would replay at most ${count(pool.logged, "op")}.`));
  return [heading("How the blocks are spread"), ...pools.map(entry), !pools.length && note("This program has made no pool.")];
}

function gathersPanel({ program: { gathers, gathered } }) {
  const row = (x) => [element("td.source", source(x)), element("td.name", x.op), figure(whole(x.count)), figure(size(x.bytes))];
  return [
    heading("Gathered to one place unasked", gathered > 0 && `${size(gathered)} in all`),
    ...folded("gathers", gathers, (shown) => table(["Line", "By", ">Times", ">Size"], shown.map(row))),
    !gathers.length && note("Nothing. Split tensors have stayed where they are."),
  ];
}

const PANELS = { lines: linesPanel, tensors: tensorsPanel, tasks: tasksPanel, events: eventsPanel, pools: poolsPanel, gathers: gathersPanel };
let charts, state;
let drawnAt = performance.now(); // When the server drew `state`, by this page's clock.
let silence = "It has not answered yet";

function makeCharts() {
  const memory = [{ name: "held", label: "tensors" }, { name: "copies", label: "copies", optional: true }, { name: "spilled", label: "on disk", optional: true }, { name: "resident", label: "processes" }];
  return [
    new Chart("cpu-chart", { series: [{ name: "most", floor: "least", label: "range" }, { name: "mean", label: "mean" }], format: percent, least: 1 }),
    new Chart("queue-chart", { series: [{ name: "queued", label: state.program ? "ops and frees" : "batches" }], format: whole, least: 10 }),
    new Chart("memory-chart", { series: memory, format: size, least: 2 ** 20, base: 2 }),
  ];
}

function setText(id, text) {
  patch(byId(id), [document.createTextNode(text)]);
}

function render() {
  for (const event of state.events) event.tone = EVENT_TONES[event.kind] ?? "plain";
  setText("title", state.title);
  patch(byId("answers"), [tasksAnswer, workAnswer, memoryAnswer, safetyAnswer].map((draw) => draw(state)));
  for (const [id, draw] of Object.entries(PANELS)) {
    byId(id).hidden = !state.program && !["tasks", "events"].includes(id);
    if (!byId(id).hidden) patch(byId(id), draw(state));
  }
  for (const chart of (charts ??= makeCharts())) chart.draw(state.history, state.events);
}

function showAge() {
  const age = (performance.now() - drawnAt) / 1000;
  const isStale = age > STALE_AFTER;
  const title = `${isStale ? "(stale) " : ""}${state ? `${state.title} · ` : ""}farhand`;
  if (document.title !== title) document.title = title;
  document.body.classList.toggle("stale", isStale);
  byId("stale").hidden = !isStale;
  if (isStale) setText("stale", `Stale: ${state ? `these figures are ${duration(Math.floor(age))} old` : "there are no figures"}. ${silence}.`);
  byId("pulse").className = `badge ${isStale ? "bad" : state ? "good" : "plain"}`;
  setText("pulse", isStale ? "stale" : state ? "live" : "connecting");
}

async function refresh() {
  try {
    const response = await fetch(`state${location.search}`, { signal: AbortSignal.timeout(2 * PERIOD) });
    silence = response.ok ? "The program answers, but has taken no new ones" : "Another dashboard has this port now, so open its URL";
    const fresh = response.ok && (await response.json());
    return fresh.tasks && fresh;
  } catch (error) {
    silence = error.name === "TimeoutError" ? "The program is not answering: it may be paused or very busy" : "The program has ended, or cannot be reached";
  }
}

// A hidden page asks for nothing, and so costs the job nothing.
async function watch() {
  let pause = PERIOD / 2;
  try {
    const fresh = !document.hidden && (await refresh());
    if (fresh) {
      const isNew = fresh.time !== state?.time;
      [state, drawnAt] = [fresh, performance.now() - 1000 * fresh.age];
      pause = Math.max(PERIOD + 100 - 1000 * fresh.age, PERIOD / 4); // Just after the next has been drawn.
      if (isNew) render();
    }
    if (!document.hidden) showAge();
  } finally {
    setTimeout(watch, pause);
  }
}

byId("panels").addEventListener("click", ({ target }) => {
  if (target.tagName !== "BUTTON") return;
  const { id } = target.closest("section");
  if (!unfolded.delete(id)) unfolded.add(id);
  render();
});
watch();
