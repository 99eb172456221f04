// What one parameter's gradient needs. The answers are those of `select`, worked out when the file was written.

import { html } from "../dom.js";
import { flopsText, grouped, sizeText } from "../format.js";
import { link } from "../state.js";
import { sums } from "../store.js";

const PRICES = [
  ["ops", grouped],
  [
    "FLOPs",
    (flops) =>
      flopsText(flops)
        .replace(/ ?(\w?)FLOPs/, " $1")
        .trim(),
  ],
  ["saved activations", sizeText],
  ["communication", sizeText],
];

/** For each item, whether the gradient needs it; null if this graph has no such gradient. */
export function neededItems(model, name) {
  const { names, classes: runs } = model.data.needs;
  const index = names.indexOf(name);
  if (index < 0) return null;
  const holds = runs.map((edges) => edges.filter((edge) => edge <= index).length % 2);
  const kept = new Uint8Array(model.size);
  for (const [op, number] of sums(model.data.needs.class).entries()) kept[model.opItems[op]] = holds[number];
  for (let item = 0; item < model.size; item++) {
    const { kind, label } = model.signature(item);
    if (kind === "marker" || kind === "result") {
      const other = kind === "result" && label.endsWith(".grad") && label !== `${name}.grad`;
      kept[item] =
        !other &&
        model.edgeStart[item + 1] > model.edgeStart[item] &&
        model.producers(item).every((each) => kept[each] || model.ids[each] < 0);
    }
    for (let edge = model.edgeStart[item]; kept[item] && edge < model.edgeStart[item + 1]; edge++) {
      if (model.ids[model.edgeSource[edge]] < 0) kept[model.edgeSource[edge]] = 1;
    }
  }
  return kept;
}

export function savingStrip(model, name, rank) {
  const { names, prices, whole } = model.data.needs;
  const price = prices[names.indexOf(name)];
  const clear = link({ wrt: null }, { class: "button" }, "Show all");
  if (!price) {
    return html(
      "div",
      { class: "saving" },
      html("p", null, `Rank ${rank} computes no gradient for `, html("code", null, name), " in this step."),
      clear,
    );
  }
  const figures = PRICES.map(([title, spell], index) => {
    if (!whole[index]) return null;
    const share = price[index] / whole[index];
    const saved = Math.round(100 * (1 - share));
    return html(
      "div",
      { class: "figure" },
      html("span", null, `${title} `, html("b", null, `saves ${saved}%`)),
      html("div", { class: "bar" }, html("i", { style: `width:${100 * share}%` })),
      html("span", null, `${spell(price[index])} of ${spell(whole[index])}`),
    );
  });
  const gradient = link({ tensor: `${name}.grad`, phase: null }, null, html("code", null, name));
  return html("div", { class: "saving" }, html("p", null, "The gradient of ", gradient, " needs"), figures, clear);
}
