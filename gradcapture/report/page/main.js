// Draws the view that the state names, and handles the keys that work everywhere.

import { explanation, fill } from "./dom.js";
import { graphKey, graphView } from "./graph/graph.js";
import { drawHeader, keysDialog, switchTheme } from "./header.js";
import { searchField } from "./search.js";
import { follow, go, place, state } from "./state.js";
import { capture } from "./store.js";
import { chartsView } from "./views/charts.js";
import { diffView } from "./views/diff.js";
import { nothingCaptured, overviewView } from "./views/overview.js";
import { ranksView } from "./views/ranks.js";

// A view loads what it needs and returns a function that draws, so that a slow one cannot overwrite a later one.
const VIEWS = {
  ...(capture.diff && { diff: diffView }),
  overview: overviewView,
  graph: graphView,
  ranks: ranksView,
  charts: chartsView,
};
const viewNames = Object.keys(VIEWS);
const mainElement = document.getElementById("view");
let renders = 0;

async function render() {
  const turn = ++renders;
  const view = viewNames.includes(state.view) ? state.view : viewNames[0];
  const here = place();
  mainElement.setAttribute("aria-busy", "true");
  drawHeader(viewNames, view, here);
  try {
    const possible = here.entry || view === "overview" || view === "diff";
    const draw = possible ? await VIEWS[view](mainElement, here) : () => fill(mainElement, nothingCaptured(here.side));
    if (turn !== renders) return;
    draw();
    if (mainElement.dataset.view !== view) mainElement.scrollTop = 0;
    mainElement.dataset.view = view;
  } catch (error) {
    fill(mainElement, explanation(`This view could not be drawn (${error}). The file may be damaged; write it again.`));
    throw error;
  } finally {
    if (turn === renders) mainElement.setAttribute("aria-busy", "false");
  }
}

function shift(key, numbers, current, by) {
  const next = numbers[numbers.indexOf(current) + by];
  if (next != null) go({ [key]: next });
}

function pageKey(key) {
  const { side, step, entry } = place();
  if (viewNames[Number(key) - 1]) go({ view: viewNames[Number(key) - 1] });
  else if (key === "/") searchField.select();
  else if (key === "t") switchTheme();
  else if (key === "?") keysDialog.showModal();
  else if (entry && (key === "[" || key === "]"))
    shift(
      "rank",
      step.graphs.map((each) => each.rank),
      entry.rank,
      key === "[" ? -1 : 1,
    );
  else if (step && (key === "," || key === "."))
    shift(
      "step",
      side.steps.map((each) => each.step),
      step.step,
      key === "," ? -1 : 1,
    );
  else return false;
  return true;
}

document.addEventListener("keydown", (event) => {
  const typing =
    event.target.matches("input[type=search], select") ||
    (event.key === "Enter" && event.target.matches("a, button, summary"));
  if (typing || keysDialog.open || event.defaultPrevented || event.metaKey || event.ctrlKey !== event.altKey) return;
  if (pageKey(event.key) || graphKey(event.key)) event.preventDefault();
});

follow(render);
