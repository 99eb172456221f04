// Which items of a graph findings, gaps and differences point at.

import { capture, part, sums } from "../store.js";

export const BLAMED = 1;
export const FLAGGED = 2;
/** In a diff, an op that the other run does not have. */
export const ALONE = 4;
/** A difference points at it. */
export const DIFFERS = 8;

export function withConsequences(findings) {
  return findings.flatMap((finding) => [finding, ...withConsequences(finding.consequences)]);
}

/** For two graphs of a diff, the id of each node's counterpart, by the role of the node's own run. */
export async function twinsOf(pair) {
  const [ours, theirs] = (await part(pair.twins)).map(sums);
  const byFirst = (keys, values) => new Map(Array.from(keys, (key, index) => [key, values[index]]));
  return { run: byFirst(ours, theirs), reference: byFirst(theirs, ours) };
}

export function pairAt({ side, step, drawn }) {
  return capture.diff?.pairs.find((pair) => pair[side.role][0] === drawn.rank && pair[side.role][1] === step.step);
}

/** `marks` has flags for every item, and `notes` the [severity, name, message] of those that have something to say. */
export async function marksOf(model, here) {
  const { side, step, drawn } = here;
  const marks = new Uint8Array(model.size);
  const notes = new Map();
  function mark(id, severity, name, message) {
    const item = id == null ? -1 : model.itemOf(id);
    if (item < 0) return;
    marks[item] |= ["error", "difference", "stopped"].includes(severity) ? BLAMED : FLAGGED;
    if (severity === "difference") marks[item] |= DIFFERS;
    notes.set(item, [...(notes.get(item) ?? []), [severity, name, message]]);
  }
  for (const each of withConsequences(side.findings)) {
    if (each.step === step.step && each.rank === drawn.rank) mark(each.node, each.severity, each.name, each.message);
  }
  for (const [kind, message, node] of drawn.gaps)
    mark(node, ["unfinished", "interrupted"].includes(kind) ? "stopped" : "gap", kind, message);
  for (const each of capture.diff?.differences ?? []) {
    for (const [rank, at, ids] of each.places[side.role]) {
      if (rank === drawn.rank && at === step.step)
        for (const id of ids) mark(id, "difference", each.name, each.message);
    }
  }
  const pair = pairAt(here);
  const twins = pair && (await twinsOf(pair))[side.role];
  for (const item of twins ? model.opItems : []) if (!twins.has(model.ids[item])) marks[item] |= ALONE;
  return { marks, notes, pair, twins };
}
