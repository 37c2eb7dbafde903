// Figures over time, drawn with D3. Nothing is animated, since the browser may share its cores with the job.
"use strict";

const HEIGHT = 112;
const MARGIN = { top: 8, right: 6, bottom: 18, left: 56 };
const SPANS = [[30, 10], [60, 15], [120, 30], [300, 60], [600, 120]]; // In seconds, each with that between ticks.
const GAP = 12; // Points further apart than this are not joined.

class Chart {
  // Each of `series` has the `name` of a column of the history, a `label`, and perhaps the `floor` of a band.
  constructor(id, { series, format, least, base = 10 }) {
    Object.assign(this, { series, format, least, base, pointer: null });
    const card = d3.select(`#${id}`);
    this.legend = card.append("p").attr("class", "legend").node();
    this.svg = card.append("svg").attr({ height: HEIGHT, role: "img", "aria-label": card.select("h2").text() });
    this.times = this.svg.append("g").attr({ class: "axis", transform: `translate(0,${HEIGHT - MARGIN.bottom})` });
    this.values = this.svg.append("g").attr({ class: "axis grid", transform: `translate(${MARGIN.left},0)` });
    this.plot = this.svg.append("g");
    this.svg.on("pointermove", () => this.point(d3.mouse(this.svg.node())[0])).on("pointerleave", () => this.point(null));
    new ResizeObserver(([entry]) => {
      this.width = entry.contentRect.width;
      if (this.history) this.draw(this.history, this.events);
    }).observe(card.node());
  }

  draw(history, events) {
    Object.assign(this, { history, events });
    if (!this.width) return;
    const now = history.time.at(-1);
    const [span, step] = SPANS.find(([seconds]) => now - history.time[0] <= seconds) ?? SPANS.at(-1);
    const top = this.ceiling(d3.max(this.series, ({ name }) => d3.max(history[name])) ?? 0);
    const x = (this.x = d3.scale.linear().domain([now - span, now]).range([MARGIN.left, this.width - MARGIN.right]));
    const y = d3.scale.linear().domain([0, top]).range([HEIGHT - MARGIN.bottom, MARGIN.top]);
    if (this.frame !== (this.frame = `${this.width} ${span} ${top}`)) {
      const ago = (seconds) => (!seconds ? "now" : span > 120 ? `−${-seconds / 60} min` : `−${-seconds} s`);
      const times = d3.svg.axis().scale(x.copy().domain([-span, 0])).tickValues(d3.range(-span, 1, step));
      const values = d3.svg.axis().scale(y).orient("left").tickValues([0, top / 2, top]);
      this.times.call(times.tickFormat(ago).tickSize(0).tickPadding(6));
      this.times.selectAll("text").style("text-anchor", (seconds) => (seconds ? "middle" : "end"));
      this.values.call(values.tickFormat(this.format).tickSize(MARGIN.left + MARGIN.right - this.width).tickPadding(6));
    }
    const points = history.time.flatMap((time, at) => (time - history.time[at - 1] > GAP ? [null, at] : [at]));
    const outline = ({ name, floor }) => {
      const level = (column) => (at) => y(history[column][at]).toFixed(1) * 1;
      const shape = floor ? d3.svg.area().y0(level(floor)).y1(level(name)) : d3.svg.line().y(level(name));
      const isKnown = (at) => at !== null && history[name][at] !== null && history.time[at] >= now - span;
      return shape.x((at) => x(history.time[at]).toFixed(1) * 1).defined(isKnown)(points);
    };
    const paths = this.plot.selectAll("path").data(this.shown());
    paths.enter().append("path");
    paths.attr({ class: ({ name }) => `series ${name}`, d: outline }).exit().remove();
    const marks = this.plot.selectAll("line").data(events.filter(({ time }) => time >= now - span));
    marks.enter().append("line").attr({ y1: MARGIN.top, y2: HEIGHT - MARGIN.bottom }).append("title");
    const place = ({ time }) => x(Math.min(time, now));
    marks.attr({ class: ({ tone }) => `mark ${tone}`, x1: place, x2: place }).exit().remove();
    marks.select("title").text(({ text }) => brief(text));
    this.point(this.pointer);
  }

  shown() {
    return this.series.filter(({ name, optional }) => !optional || this.history[name].some(Boolean));
  }

  // A round number that has a round half.
  ceiling(highest) {
    const wanted = Math.max(highest / 1.04, this.least);
    const unit = this.base ** Math.floor(Math.log(wanted) / Math.log(this.base));
    const steps = this.base === 2 ? [1, 1.5, 2] : [1, 2, 3, 4, 6, 8, 10];
    return unit * (steps.find((step) => step * unit >= wanted) ?? this.base);
  }

  // The legend gives the figures under the pointer, or else the latest.
  point(pointer) {
    this.pointer = pointer;
    if (!this.x) return;
    const { history, format } = this;
    const last = history.time.length - 1;
    const at = pointer === null ? last : Math.min(d3.bisect(history.time, this.x.invert(pointer)), last);
    const entry = ({ name, floor, label }) => {
      const figure = (floor && history[floor][at] !== null ? `${format(history[floor][at])} to ` : "") + format(history[name][at]);
      return element("span", element(`i.key.${name}`), `${label} `, element("b", figure));
    };
    patch(this.legend, [...this.shown().map(entry), pointer !== null && element("span", clock(history.time[at]))]);
  }
}
