// Finds modules, parameters, markers and ops in the current graph, and parameters that other ranks hold.

import { fill, html } from "./dom.js";
import { grouped } from "./format.js";
import { itemLink } from "./graph/panel.js";
import { modelOf } from "./model.js";
import { link, place } from "./state.js";
import { part } from "./store.js";

const MOST_HITS = { Modules: 6, "Parameters and tensors": 8, Markers: 8, Ops: 40, "On other ranks": 6 };
const hits = html("div", {
  class: "hits rows",
  hidden: true,
  onclick: closeHits,
  onmousedown: (event) => event.preventDefault(),
});

export const searchField = html("input", {
  type: "search",
  placeholder: "Search op, module, parameter, marker  /",
  "aria-label": "search",
  autocomplete: "off",
  spellcheck: "false",
  oninput: showHits,
  onfocus: showHits,
  onblur: closeHits,
  onkeydown: onSearchKey,
});

export const searchBox = html("div", { class: "search" }, searchField, hits);

function closeHits() {
  hits.hidden = true;
  searchField.blur();
}

/** Items in which every word is found. A word may be in the name, the module, the phase, the Function, or the id. */
function matchingItems(model, words) {
  const found = (text) => words.reduce((bits, word, index) => bits | (text.toLowerCase().includes(word) << index), 0);
  const bySignature = model.signatures.map((each) => found(`${each.title} ${each.label}`));
  const byModule = model.data.modules.map(found);
  const byContext = model.contexts.map((each) => found(`${each.phase} ${each.call} ${each.autograd}`));
  const [named, others] = [[], []];
  const exact = /^#?\d+$/.test(words.join()) ? model.itemOf(Number(words[0].replace("#", ""))) : -1;
  for (let item = 0; item < model.size; item++) {
    const own = bySignature[model.signatureIndex[item]];
    const all = own | byModule[model.moduleIndex[item]] | byContext[model.data.context[item]];
    if (item !== exact && all === (1 << words.length) - 1) (own ? named : others).push(item);
  }
  return [...(exact < 0 ? [] : [exact]), ...named, ...others.filter((item) => model.ids[item] >= 0)];
}

function plainHit(changes, kind, name, where) {
  return link(
    { view: "graph", ...changes },
    { class: "row" },
    html("i", { class: kind }),
    html("code", null, name),
    html("small", null, where),
  );
}

async function showHits() {
  const query = searchField.value;
  const words = query.toLowerCase().split(/\s+/).filter(Boolean).slice(0, 16);
  const { step, drawn } = place();
  hits.hidden = true;
  if (!words.length || !drawn) return;
  const [model, norms] = await Promise.all([modelOf(drawn), part(step.norms)]);
  if (query !== searchField.value || document.activeElement !== searchField) return;
  const matches = (name) => words.every((word) => name.toLowerCase().includes(word));
  const items = matchingItems(model, words);
  const ofKinds = (...kinds) => items.filter((item) => kinds.includes(model.signature(item).kind));
  const isFirst = (item) => model.named.get(model.signature(item).label)[0] === item;
  const modules = [...new Set(model.folds.map((fold) => fold.module))].filter(
    (name) => name && matches(name) && !model.named.has(name),
  );
  const elsewhere = new Map();
  for (const [rank, { names }] of Object.entries(norms).reverse()) {
    for (const name of names) if (!model.named.has(name) && matches(name)) elsewhere.set(name, Number(rank));
  }
  const asItem = (item) => itemLink(model, item);
  const groups = [
    ["Modules", modules.sort((a, b) => a.length - b.length), (module) => plainHit({ module }, "other", module, "")],
    ["Markers", ofKinds("marker"), asItem],
    ["Parameters and tensors", ofKinds("tensor", "result").filter(isFirst), asItem],
    ["Ops", items.filter((item) => model.ids[item] >= 0), asItem],
    [
      "On other ranks",
      [...elsewhere],
      ([tensor, rank]) => plainHit({ tensor, rank }, "tensor", tensor, `rank ${rank}`),
    ],
  ].filter(([, found]) => found.length);
  const lists = groups.map(([title, found, render]) => {
    const count = found.length > MOST_HITS[title] ? `${MOST_HITS[title]} of ${grouped(found.length)}` : found.length;
    return [html("h2", null, `${title} · ${count}`), found.slice(0, MOST_HITS[title]).map(render)];
  });
  fill(hits, lists.length ? lists : html("p", { class: "faint" }, "Nothing in this graph matches."));
  hits.querySelector("a")?.classList.add("current");
  hits.hidden = false;
}

function onSearchKey(event) {
  const rows = [...hits.querySelectorAll("a")];
  const index = rows.findIndex((row) => row.classList.contains("current"));
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (event.key === "Escape") closeHits();
  else if (hits.hidden || index < 0) return;
  else if (event.key === "Enter") rows[index].click();
  else if (step) {
    const next = rows.at((index + step) % rows.length);
    rows[index].classList.remove("current");
    next.classList.add("current");
    next.scrollIntoView({ block: "nearest" });
  } else return;
  event.preventDefault();
}
