// The bar at the top: views, the run, rank and step, search, the theme and the list of keys.

import { fill, html, menu } from "./dom.js";
import { searchBox } from "./search.js";
import { go, link } from "./state.js";
import { capture } from "./store.js";

const KEY_HELP = [
  ["1 2 3 4 5", "switch view"],
  ["/", "search"],
  ["[ ]", "previous or next rank"],
  [", .", "previous or next step"],
  ["↑ ↓", "to a producer or a consumer; out of or into a module"],
  ["← →", "to the box that ran before or after"],
  ["Enter", "open or close the module"],
  ["Backspace", "close the module around the selection"],
  ["b", "between a forward op and its backward ops"],
  ["+ − f", "zoom in, zoom out, fit"],
  ["c", "close all modules"],
  ["Esc", "clear the selection, then the picked gradient"],
  ["t", "light or dark"],
];
const tabs = html("nav", { class: "tabs", "aria-label": "view" });
const menus = html("div", { class: "menus" });

export const keysDialog = html(
  "dialog",
  { onclick: () => keysDialog.close(), "aria-label": "keys" },
  html("h2", null, "Keys"),
  html(
    "dl",
    null,
    KEY_HELP.map(([keys, text]) => [
      html(
        "dt",
        null,
        keys.split(" ").map((key) => html("kbd", null, key)),
      ),
      html("dd", null, text),
    ]),
  ),
);

export function switchTheme() {
  const { style } = document.documentElement;
  const dark = style.colorScheme ? style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  style.colorScheme = dark ? "light" : "dark";
}

function iconButton(text, title, onclick) {
  return html("button", { type: "button", class: "icon", title, "aria-label": title, onclick }, text);
}

/** `views` are the names of the views, and `view` is the current one. */
export function drawHeader(views, view, { side, step, entry }) {
  const bar = document.getElementById("bar");
  if (!bar.firstChild) {
    const buttons = [
      iconButton("◐", "Light or dark", switchTheme),
      iconButton("?", "Keys", () => keysDialog.showModal()),
    ];
    fill(bar, html("b", { class: "brand" }, "gradcapture"), tabs, menus, searchBox, buttons, keysDialog);
  }
  const focused = menus.contains(document.activeElement) && document.activeElement.getAttribute("aria-label");
  const counts = {
    overview: side.findings.filter((each) => each.severity === "error").length,
    diff: capture.diff?.differences.length,
  };
  fill(
    tabs,
    views.map((name) =>
      link(
        { view: name },
        { "aria-current": name === view && "page" },
        name,
        counts[name] > 0 && html("span", { class: "count" }, counts[name]),
      ),
    ),
  );
  const sides = capture.sides.map((each) => [each.role, `${each.role}: ${each.name}`]);
  const ranks = step?.graphs.map(({ rank, gaps }) => [rank, `${rank}${gaps.length ? " (incomplete)" : ""}`]);
  const steps = side.steps.map((each) => [
    each.step,
    [each.step, each.graphs[0]?.fragment].filter((text) => text != null && text !== "").join(": "),
  ]);
  fill(
    menus,
    sides.length > 1 && view !== "diff" && menu("show", sides, side.role, (role) => go({ side: role })),
    entry && view !== "ranks" && menu("rank", ranks, entry.rank, (rank) => go({ rank })),
    step && menu("step", steps, step.step, (number) => go({ step: number })),
  );
  if (focused) menus.querySelector(`[aria-label="${focused}"]`)?.focus();
  searchBox.hidden = !entry;
}
