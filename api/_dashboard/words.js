// Figures as words, and words as elements. Whatever is given as a string becomes a text node, never markup.
"use strict";

const NONE = "–";
const whole = (n) => (n == null ? NONE : Math.round(n).toLocaleString("en-US"));
const count = (n, one, many = `${one}s`) => `${whole(n)} ${Math.round(n) === 1 ? one : many}`;
const percent = (share) => (share == null ? NONE : `${whole(100 * share)}%`);
const clock = (time) => new Date(1000 * time).toTimeString().slice(0, 8);
const sum = (rows, name) => rows.reduce((total, row) => total + (row[name] ?? 0), 0);
const brief = (text) => text.replace(/\/job:([^/\s]+)\/replica:0\/task:(\d+)(\/device:CPU:0)?/g, "$1:$2").replace(/\/device:POOL:/g, "pool:");

function size(bytes) {
  if (bytes == null) return NONE;
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), 5);
  const amount = bytes / 1024 ** power;
  return `${+amount.toFixed(amount < 10 ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB", "PiB"][power]}`;
}

function duration(seconds) {
  if (seconds < 90) return `${+seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  return seconds < 5400 ? `${whole(seconds / 60)} min` : `${+(seconds / 3600).toFixed(1)} h`;
}

// As in element("td.figure", {title: "Why"}, "text", child). Children that are null, false or empty are left out.
function element(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const node = document.createElement(tag);
  if (classes.length) node.className = classes.join(" ");
  if (children[0]?.constructor === Object) {
    const { style, ...attributes } = children.shift();
    if (style) node.style.cssText = style;
    for (const [key, value] of Object.entries(attributes)) if (value) node.setAttribute(key, value);
  }
  node.append(...children.flat(2).filter(Boolean));
  return node;
}

// Gives `parent` these children by changing only what differs, so that tooltips, selections and scrolling last.
function patch(parent, children) {
  const wanted = children.filter(Boolean);
  wanted.forEach((fresh, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(fresh);
    else if (old.nodeName !== fresh.nodeName) old.replaceWith(fresh);
    else if (old.isEqualNode(fresh)) return;
    else if (old.nodeType === Node.TEXT_NODE) old.data = fresh.data;
    else {
      for (const name of ["class", "title"]) {
        if (old.getAttribute(name) !== fresh.getAttribute(name)) old.setAttribute(name, fresh.getAttribute(name) ?? "");
      }
      if (old.style.cssText !== fresh.style.cssText) old.style.cssText = fresh.style.cssText;
      patch(old, [...fresh.childNodes]);
    }
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}
