// What the page shows. It is mirrored in the address after "#", so that any view or node can be linked to.

import { html } from "./dom.js";
import { capture } from "./store.js";

const NUMBER_KEYS = ["rank", "step", "node", "nth"];
const SELECTION_KEYS = ["node", "tensor", "nth", "module"];
const STATE_KEYS = ["view", "side", "rank", "step", "phase", "wrt", ...SELECTION_KEYS];
let redraw = () => {};

export const state = {};

function addressOf(values) {
  return `#${new URLSearchParams(STATE_KEYS.filter((key) => values[key] != null).map((key) => [key, values[key]]))}`;
}

function readAddress() {
  const found = new URLSearchParams(location.hash.slice(1));
  for (const key of STATE_KEYS) {
    const text = found.get(key);
    state[key] = text == null || !NUMBER_KEYS.includes(key) ? text : /^\d+$/.test(text) ? Number(text) : null;
  }
  if (!state.view && [...SELECTION_KEYS, "wrt"].some((key) => state[key] != null)) state.view = "graph";
}

/** A new selection replaces the old one. Node ids mean nothing in another graph, but names do. */
function changed(changes) {
  const now = place();
  const elsewhere = [
    ["rank", now.entry?.rank],
    ["step", now.step?.step],
    ["side", state.side],
  ].some(([key, value]) => key in changes && changes[key] !== value);
  const dropped = SELECTION_KEYS.some((key) => key in changes) ? SELECTION_KEYS : elsewhere ? ["node"] : [];
  const kept = { ...state, rank: now.entry?.rank, step: now.step?.step };
  return { ...kept, ...Object.fromEntries(dropped.map((key) => [key, null])), ...changes };
}

export function go(changes, { replace = false } = {}) {
  Object.assign(state, changed(changes));
  // A sandboxed frame has no address of its own, and its history is the surrounding page's.
  if (window.parent === window) history[replace ? "replaceState" : "pushState"](null, "", addressOf(state));
  return redraw();
}

export function link(changes, attributes, ...children) {
  function onclick(event) {
    if ((event.ctrlKey || event.metaKey || event.shiftKey) && window.parent === window) return;
    event.preventDefault();
    go(changes);
  }
  const make = attributes?.svg ?? html;
  return make("a", { ...attributes, svg: null, href: addressOf(changed(changes)), onclick }, ...children);
}

export function follow(draw) {
  redraw = draw;
  readAddress();
  window.addEventListener("hashchange", () => {
    readAddress();
    draw();
  });
  return draw();
}

/** The step to start at: that of the worst finding, or else the last, since a first step has set-up work in it. */
function firstStep(side) {
  const wanted = capture.diff?.differences[0]?.step ?? side.findings.find((each) => each.severity === "error")?.step;
  return side.steps.find((each) => each.step === wanted) ?? side.steps.at(-1);
}

/** The run, step and graph that the state names, or the nearest that exist. `drawn` is the entry that has the graph. */
export function place() {
  const side = capture.sides.find((each) => each.role === state.side) ?? capture.sides[0];
  const step = side.steps.find((each) => each.step === state.step) ?? firstStep(side);
  const entry = step?.graphs.find((each) => each.rank === state.rank) ?? step?.graphs[0];
  const drawn = entry?.like == null ? entry : step.graphs.find((each) => each.rank === entry.like);
  return { side, step, entry, drawn };
}
