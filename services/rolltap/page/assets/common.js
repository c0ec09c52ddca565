// The data, the position in focus, and small helpers. The scripts share one scope. Data is only ever set as text.
"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
const find = (selector) => document.querySelector(selector);
const tokenAt = (position) => data.tokens[position - data.start];
const clamp = (value, low, high) => Math.min(high, Math.max(low, value));
const themed = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

// `position` follows the pointer, and returns to `kept` when the pointer leaves.
const spot = {
  position: null,
  kept: null,
  listeners: [],
  move(position, keep) {
    this.position = clamp(position, data.start, data.end - 1);
    if (keep) this.kept = this.position;
    for (const listener of this.listeners) listener(this.position, keep);
  },
  restore() {
    this.move(this.kept, false);
  },
};

// Functions that each return the inspector's nodes for a position.
const details = [];

function make(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

function facts(pairs) {
  const known = pairs.filter(([, value]) => value !== null && value !== undefined);
  return known.map(([name, value]) => make("div", "", make("dt", "", name), make("dd", "", value)));
}

function figure(value) {
  if (value === null || value === undefined) return null;
  const number = Number(value);
  if (Number.isNaN(number)) return "NaN";
  if (!Number.isFinite(number)) return number < 0 ? "-inf" : "inf";
  const size = Math.abs(number);
  return size && (size < 1e-3 || size >= 1e6) ? number.toExponential(1) : String(Number(number.toPrecision(4)));
}

const percent = (share) => (Number.isFinite(share) ? `${(100 * share).toFixed(1)}%` : "NaN");

// Control and format characters would vanish, or reorder the text around them. Joiners belong to their words.
function visible(text) {
  const escape = (letter) => `\\u{${letter.codePointAt(0).toString(16)}}`;
  return text.replace(/(?![\n\t\u200c\u200d])[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu, escape).replaceAll("\t", "⇥");
}

// A token by itself, with its whitespace made plain.
function spelling(id) {
  const text = data.spellings[id];
  return text === undefined ? `#${id}` : visible(text).replaceAll(" ", "␣").replaceAll("\n", "↵");
}

const located = (position) => `${position} “${spelling(tokenAt(position).id)}”`;

// Rows are [label, share from 0 to 1, a further figure, whether it is the chosen one].
function bars(rows) {
  const lines = rows.map(([label, share, extra, chosen]) => {
    const cells = [label, percent(share), ...(extra === undefined ? [] : [extra])].map((each) => make("td", "", each));
    const width = `${100 * (share || 0)}%`;
    cells[0].style.background = `linear-gradient(90deg, var(--${chosen ? "warm" : "cold"}) ${width}, var(--page) ${width})`;
    return make("tr", chosen ? "chosen" : "", ...cells);
  });
  return make("table", "", ...lines);
}

// Adds a drop-down to a section. Its selectedIndex is the choice.
function picker(section, label, names, changed) {
  const select = make("select", "", ...names.map((name) => make("option", "", name)));
  select.setAttribute("aria-label", label);
  select.addEventListener("change", () => {
    changed();
    spot.restore();
  });
  section.querySelector(".controls").append(make("label", "", label, select));
  return select;
}

function ramp(low, colours, high) {
  const strip = make("span", "ramp");
  strip.style.background = `linear-gradient(90deg, ${colours.join()})`;
  return make("span", "", low, strip, high);
}

// Left, Right, Home and End move along the positions. `vertical` takes -1 for Up and 1 for Down.
function onArrows(node, first, last, vertical) {
  node.addEventListener("keydown", (event) => {
    const target = { ArrowLeft: spot.kept - 1, ArrowRight: spot.kept + 1, Home: first, End: last }[event.key];
    const step = { ArrowUp: -1, ArrowDown: 1 }[event.key];
    if (event.altKey || event.metaKey || (target === undefined && step === undefined)) return;
    event.preventDefault();
    if (step) vertical(step);
    else spot.move(clamp(target, first, last), true);
  });
}
