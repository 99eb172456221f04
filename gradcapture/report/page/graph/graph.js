// The graph view: its tools, what is selected, and moving about by keyboard.

import { explanation, fill, html, menu } from "../dom.js";
import { modelOf } from "../model.js";
import { go, link, state } from "../state.js";
import { part } from "../store.js";
import { arrange, boundsOf } from "./boxes.js";
import { childrenOf, reveal, rootOf, setOpen } from "./folding.js";
import { marksOf } from "./marks.js";
import { neededItems, savingStrip } from "./needs.js";
import { counterpart, groupPanel, idlePanel, itemPanel } from "./panel.js";
import { drawnBoxes, drawScene } from "./scene.js";
import { Viewport } from "./viewport.js";

const PHASES = ["forward", "backward", "optimizer", "other"];
const viewport = new Viewport(onPick);
const tools = html("div", { class: "tools" });
const strips = html("div");
const panel = html("aside", { class: "panel", "aria-label": "details" });
const zoomButtons = html(
  "div",
  { class: "zoom" },
  [
    ["+", "Zoom in", "+"],
    ["−", "Zoom out", "-"],
    ["Fit", "Fit to the window", "f"],
  ].map(([text, title, key]) =>
    html("button", { type: "button", title, "aria-label": title, onclick: () => graphKey(key) }, text),
  ),
);
const stage = html("div", { class: "stage" }, viewport.element, zoomButtons);
const graphPage = html("div", { class: "graph" }, html("div", { class: "column" }, tools, strips, stage), panel);

/** What is on screen. `pointed` is a box that the user has just chosen there, which the address may not name. */
let shown = {};
let pointed = null;

export async function graphView(main, here) {
  const { entry, drawn, side } = here;
  const model = await modelOf(drawn);
  if (!model.size)
    return () =>
      fill(
        main,
        explanation(`Rank ${entry.rank} recorded no op in this step. `, entry.gaps.map((gap) => gap[1]).join(" ")),
      );
  const [statistics, marked] = await Promise.all([
    Promise.all((entry.statistics ?? []).map(part)),
    marksOf(model, here),
  ]);
  return () => {
    if (graphPage.parentNode !== main) fill(main, graphPage);
    const item = pointed && shown.model === model ? (pointed.item ?? pointed.items[0]) : selectedItem(model);
    const phases = PHASES.filter((phase) => model.folds.some((fold) => fold.kind === "phase" && fold.label === phase));
    const hidden = item >= 0 && model.chain(item)[0].label !== state.phase;
    const phase = phases.includes(state.phase) && !hidden ? state.phase : null;
    const [root, before] = [rootOf(model, phase), shown];
    const kept = state.wrt == null ? null : neededItems(model, state.wrt);
    if (root !== before.root) pointed = null;
    // A module has a box in each phase. The one that was chosen stays so.
    else if (state.module != null && before.chosen?.module === state.module) pointed ??= before.chosen;
    const chosen = pointed ?? (item < 0 ? null : reveal(model, root, item, holdsModule));
    shown = { model, root, chosen, kept, marks: marked.marks, statistics, marked, role: side.role };
    drawTools(model, phases, phase);
    fill(strips, notices(here, item), state.wrt != null && savingStrip(model, state.wrt, entry.rank));
    paint();
    if (root !== before.root) viewport.fit(boundsOf(root), true);
    if (chosen && !pointed) viewport.show(boundsOf(chosen), true);
    pointed = null;
  };
}

function holdsModule(group) {
  return state.module != null && group.kind === "module" && `${group.module}.`.startsWith(`${state.module}.`);
}

function selectedItem(model) {
  if (state.node != null) return model.itemOf(state.node);
  if (state.tensor != null) return model.named.get(state.tensor)?.[state.nth ?? 0] ?? -1;
  if (state.module == null) return -1;
  const inside = model.folds.map((fold) => fold.chain.some(holdsModule));
  const inPhase = model.foldIndex.findIndex(
    (index) => inside[index] && model.folds[index].chain[0].label === state.phase,
  );
  return inPhase >= 0 ? inPhase : model.foldIndex.findIndex((index) => inside[index]);
}

function notices({ entry, drawn }, item) {
  const wanted = state.node == null ? (state.tensor ?? state.module) : `node ${state.node}`;
  const gap = ([, message, node]) => (node == null ? message : link({ node }, null, message));
  const lines = [
    entry !== drawn &&
      `Rank ${entry.rank} ran the same ops as rank ${drawn.rank}, whose graph stands in for it here, without statistics.`,
    entry.gaps.length > 0 && [
      html("b", null, "Incomplete: "),
      gap(entry.gaps[0]),
      entry.gaps.length > 1 && [" (", link({ view: "overview" }, null, `${entry.gaps.length - 1} more`), ")"],
    ],
    wanted != null && item < 0 && `This graph has no ${wanted}.`,
  ];
  return lines.filter(Boolean).map((line) => html("p", { class: "notice" }, line));
}

function drawTools(model, phases, phase) {
  const choices = [null, ...phases].map((each) => {
    const attributes = { "aria-current": each === phase && "true" };
    return link({ phase: each, node: null }, attributes, each ?? "whole step");
  });
  const { names } = model.data.needs;
  model.picker ??= menu(
    "gradient of",
    [
      [null, names.length ? "every parameter" : "nothing in this graph"],
      ...names.toSorted(new Intl.Collator("en", { numeric: true }).compare).map((name) => [name, name]),
    ],
    null,
    (wrt) => go({ wrt }),
  );
  const select = model.picker.lastChild;
  // With thousands of options, even setting the same one again takes a while.
  if (model.picked !== state.wrt) {
    model.picked = state.wrt;
    select.selectedIndex = Math.max(
      0,
      [...select.options].findIndex((option, index) => index > 0 && option.value === state.wrt),
    );
  }
  const segments = html("nav", { class: "segments", "aria-label": "phase" }, choices);
  if (model.picker.parentNode === tools) tools.firstChild.replaceWith(segments);
  else
    fill(tools, segments, model.picker, html("button", { type: "button", onclick: () => graphKey("c") }, "Close all"));
}

function paint() {
  const { model, root, chosen, marked } = shown;
  fill(viewport.layer, drawScene(model, root, shown));
  if (!chosen) fill(panel, idlePanel(model, marked));
  else fill(panel, chosen.items ? groupPanel(model, chosen, marked) : itemPanel(model, chosen.item, shown));
  panel.scrollTop = 0;
}

function choose(each, options) {
  pointed = each;
  const address = each.items ? { module: each.kind === "module" ? each.module : null } : shown.model.address(each.item);
  return go(address, options);
}

/** Opens or closes a group so that its heading stays where it is on screen. */
function toggle(group, open = !group.open) {
  const before = boundsOf(group);
  setOpen(group, open);
  arrange(shown.model, shown.root);
  const after = boundsOf(group);
  viewport.move((before.x - after.x) * viewport.scale, (before.y - after.y) * viewport.scale);
  viewport.show(after);
  choose(group, { replace: true });
}

function onPick(target) {
  const each = drawnBoxes.get(target.closest(".leaf, .group"));
  if (each && !each.items) choose(each);
  else if (each && !(each.open && target.matches(".frame"))) toggle(each);
  else if (shown.chosen) go({ node: null });
}

function stepTo(each) {
  if (!each) return;
  viewport.show(boundsOf(each));
  choose(each, { replace: true });
}

function neighbour(chosen, key) {
  const siblings = chosen.parent.children;
  const beside = (step) => siblings[siblings.indexOf(chosen) + step];
  const nearest = (boxes) => [...boxes].sort((a, b) => Math.abs(a.row - chosen.row) - Math.abs(b.row - chosen.row))[0];
  if (key === "ArrowLeft" || key === "ArrowRight") return beside(key === "ArrowLeft" ? -1 : 1);
  const flows = chosen.kind !== "phase";
  if (key === "ArrowUp") return (flows && nearest(chosen.sources.keys())) || (chosen.parent.parent && chosen.parent);
  if (chosen.open) return childrenOf(shown.model, chosen)[0];
  return (flows && nearest(chosen.targets)) || beside(1);
}

function closeAll() {
  const { model, root } = shown;
  const close = (group) => {
    for (const child of group.children ?? []) if (child.items) close(child);
    if (group.parent?.parent) setOpen(group, false);
  };
  close(root);
  arrange(model, root);
  viewport.fit(boundsOf(root), true);
  go({ node: null });
}

/** Acts on a key. Returns whether it meant anything. */
export function graphKey(key) {
  const { model, root, chosen } = shown;
  if (!graphPage.isConnected) return false;
  if (key.startsWith("Arrow")) stepTo(chosen ? neighbour(chosen, key) : root.children[0]);
  else if (key === "Enter" && chosen?.items) toggle(chosen);
  else if (key === "Backspace" && chosen) toggle(chosen.open || !chosen.parent.parent ? chosen : chosen.parent, false);
  else if (key === "Escape") go(chosen ? { node: null } : { wrt: null });
  else if (key === "b" && chosen) {
    const [item] = chosen.items ? counterpart(model, chosen) : model.partners(chosen.item);
    if (item != null) go(model.address(item));
  } else if (key === "+" || key === "=" || key === "-") viewport.zoom(key === "-" ? 0.8 : 1.25);
  else if (key === "f") viewport.fit(boundsOf(root));
  else if (key === "c") closeAll();
  else return false;
  return true;
}
