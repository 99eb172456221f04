"""A NaN or Inf is born on one rank, reaches the loss, gradients or weights, and spreads through collectives."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from msgspec import structs

from gradcapture.analysis.flow import UNSCALE, Flow
from gradcapture.checks.advice import lacks_fingerprints
from gradcapture.checks.rule import HERE, NAMES, Draft, Rule
from gradcapture.checks.step import StepSummary
from gradcapture.ir import Fingerprint, Graph, Node, Run, Snapshot
from gradcapture.ir.location import Location, location_of
from gradcapture.ir.memory import overlap
from gradcapture.ir.node import REGION_OUTPUT, UNINITIALISED
from gradcapture.ir.ops import stem
from gradcapture.text.notation import op_text
from gradcapture.text.wording import op_at, some, where

_MORE = "Capture with capture.stats=ops to see the first op."
_RECEIVED, _UNPLACED, _OLD = "received", "unplaced", "old"
"""Keys of sightings that are no birth: it came from another rank; it may have; it was in the weights already."""


def _bad(snapshot: Snapshot | None) -> bool:
    return bool(snapshot and snapshot.stats and snapshot.stats.nonfinite)


def _count(stats: Fingerprint | None) -> str:
    counts = ((stats.nans, "NaN"), (stats.posinfs, "+inf"), (stats.neginfs, "-inf")) if stats else ()
    return " and ".join(f"{count:,} {kind}" for count, kind in counts if count)


class NonFinite(Rule):
    name = "non-finite"
    follows = ("non-finite", "missing-wait")

    def values(self, graph: Graph) -> Iterable[Draft]:
        weights = {
            name: state.after
            for name, state in graph.parameters.items()
            if state.after and _bad(state.after) and _count(state.after.stats) != _count(state.stats)
        }
        gradients = {name: each for name, each in graph.gradients.items() if _bad(each)}
        losses = [each for name, each in graph.outputs.items() if name.partition("@")[0] == "loss" and _bad(each)]
        ended = graph.ended
        if not ended and not (gradients or losses):  # the job may have tested its loss and raised
            losses = [each for each in graph.outputs.values() if each.stats and each.stats.nans]
        last = None if ended else next((n for n in reversed(graph.nodes) if any(s and s.nans for s in n.stats)), None)
        if not (weights or gradients or losses or last):
            return
        stems = {stem(node.op) for node in graph.nodes if node.phase in ("other", "optimizer")}
        updated = any(
            s.stats and s.after and s.after.stats and s.stats.hash != s.after.stats.hash
            for s in graph.parameters.values()
        )
        guarded = UNSCALE in stems or (ended and not updated and stems & {"isnan", "isinf", "isfinite", "ne"})
        if guarded and not weights and gradients:
            text = "gradients overflowed and the update was left out, as loss scaling does now and then."
            yield Draft(severity="note", text=text, fix="It is a fault only if every step does.", key="skipped")
            return
        if not (weights or gradients) and any(node.op == UNINITIALISED for node in graph.nodes):
            return  # a pipeline's dry run
        sinks = [*losses, *gradients.values(), *weights.values()]
        recorded = any(node.stats for node in graph.nodes)
        draft = _trace(Flow(graph), sinks, last) if recorded else None
        draft = draft or _from_names(graph, losses, bool(gradients))
        names = tuple({**gradients, **weights})
        reach = [f"the {'weights' if weights else 'gradient'} of {NAMES}"] if names else []
        reach = ["the loss"] * bool(losses) + reach
        draft.text += f" It reaches {' and '.join(reach)}." if reach else ""
        draft.severity = "error" if names or not ended else "warning"
        yield structs.replace(draft, parameters=names, spreads=True)

    def across(self, step: StepSummary, drafts: Sequence[Draft]) -> Iterable[Draft]:
        faults = [draft for draft in drafts if draft.severity != "note"]
        yield from (draft for draft in drafts if draft.severity == "note")
        births = [draft for draft in faults if draft.key not in (_RECEIVED, _UNPLACED, _OLD)]
        if not births:
            yield from faults
            return
        # A loss that is non-finite after the forward pass communicated may be another rank's doing.
        births = [draft for draft in births if draft.key != "joint loss"] or births
        recipients = {draft.ranks[0] for draft in faults} - {draft.ranks[0] for draft in births}
        for draft in births:
            told = f" It spreads through collectives to {some('rank', recipients)}." if recipients else ""
            yield structs.replace(draft, text=draft.text + told, severity="error" if recipients else draft.severity)
        for draft in faults:
            if draft.ranks[0] in recipients:
                through = f" through {op_at(draft.place)}" if draft.key == _RECEIVED else ""
                text = f"the non-finite values come from another rank{through}."
                yield structs.replace(draft, text=text, fix="", key="recipient")

    def finish(self, run: Run, drafts: Sequence[Draft]) -> Iterable[Draft]:
        yield from drafts
        if lacks_fingerprints(run):
            text = "no tensor was looked at for NaN or Inf, because the capture has no fingerprints."
            yield Draft(severity="note", text=text, fix="Capture with capture.stats=params, or ops.", key="stats")


def _old_weights(graph: Graph) -> Draft | None:
    for name, state in (*graph.parameters.items(), *graph.buffers.items()):
        if state.stats and (state.stats.nans or state.stats.posinfs) and (state.trainable or state.stats.nans):
            text = f"{name} holds {_count(state.stats)} before the step begins."
            fix = "capture.steps=all capture.keep=2 keeps the step in which it first appears."
            fix = fix if graph.step else "Check how the weights are made or loaded."
            return Draft(severity="error", text=text, fix=fix, key=_OLD, place=Location(module=state.module))
    return None


def _from_names(graph: Graph, losses: list[Snapshot], in_gradients: bool) -> Draft:
    """Without a fingerprint for each op, the named tensors still bound the place."""
    if old := _old_weights(graph):
        return old
    markers = (each for occurrences in graph.markers.values() for each in occurrences)
    named = [("input", each) for each in (*graph.inputs.values(), *graph.externals.values())]
    named += [("marker", each) for each in markers]
    dry = any(node.op == UNINITIALISED for node in graph.nodes)
    named = [(kind, each) for kind, each in named if each.stats and (each.stats.nans or each.stats.posinfs)]
    named = [item for item in (*named, *(("output", each) for each in losses)) if item[1].microbatch or not dry]
    if not named:
        when = "in backward, or on another rank; the loss is finite" if in_gradients else "in the update"
        return Draft(severity="error", text=f"a NaN or Inf is born {when}.", fix=_MORE, key=_UNPLACED)
    kind, first = min(named, key=lambda item: item[1].at)
    writers = graph.producers(first)
    place = Location(
        writers[-1].id if writers else None, "", first.module, first.source or (writers[-1].source if writers else None)
    )
    joint = any(node.collective and not node.scope.startswith("FSDP") for node in graph.ancestors([first]))
    text = f"the first named tensor that is not finite is the {kind} {first.name!r} {HERE}, with {_count(first.stats)}."
    fix = "Check the batch and how it is prepared." if kind == "input" and not writers else _MORE
    return Draft(severity="error", text=text, fix=fix, key="joint loss" if joint else (kind, place.source), place=place)


def _written(node: Node) -> list[Fingerprint]:
    return [stats for stats in node.stats if stats and stats.nonfinite]


def _is_mask(node: Node) -> bool:
    """It puts in an infinity because the code says so."""
    given = (*node.args, *node.kwargs.values())
    return any(isinstance(each, float) and math.isinf(each) for each in given) and not any(
        s.nans for s in _written(node)
    )


def _carriers(flow: Flow, item: Node | Snapshot) -> list[Node]:
    """The nodes that handed an item non-finite values, or may have, as those inside a compiled region."""
    values = item.reads if isinstance(item, Node) else (item.value,)
    return [
        writer
        for writer in flow.writers(item)
        if (not writer.stats and (writer.region or writer.collective))
        or any(
            stats and stats.nonfinite and any(overlap(value, written) or value.parts for value in values)
            for written, stats in zip(writer.writes, writer.stats, strict=False)
        )
    ]


def _trace(flow: Flow, sinks: list[Snapshot], last: Node | None) -> Draft | None:
    graph = flow.graph
    stack = [node for sink in sinks for node in _carriers(flow, sink)] + ([last] if last else [])
    found: set[Node] = set()
    while stack:
        node = stack.pop()
        if node not in found:
            found.add(node)
            stack += _carriers(flow, node)
    masked: set[Node] = set()
    bad = [node for node in sorted(found, key=lambda each: each.id) if _written(node)]
    for node in bad:
        only_low = not any(stats.nans or stats.posinfs for stats in _written(node))
        # -inf is how masks work: it counts only if nothing worse comes of it, or if arithmetic made it.
        if only_low and (_is_mask(node) or (not node.wait and _passes_mask(flow, node, masked))):
            masked.add(node)
        else:
            return _birth(flow, node, any(each in masked for each in _carriers(flow, node)))
    return _old_weights(graph) or (_birth(flow, bad[-1], True) if bad else None)


def _passes_mask(flow: Flow, node: Node, masked: set[Node]) -> bool:
    graph = flow.graph
    given = (*graph.inputs.values(), *graph.externals.values(), *graph.buffers.values())
    masks = [each.value for each in given if each.stats and each.stats.neginfs]
    outside = any(overlap(value, mask) for value in node.reads for mask in masks)
    return outside or any(each in masked for each in _carriers(flow, node))


def _birth(flow: Flow, node: Node, from_mask: bool) -> Draft:
    graph, count = flow.graph, _count(_written(node)[0])
    place, key = location_of(node), (node.op, node.source)
    if node.wait and node.wait.collective is not None:
        launch = graph.node(node.wait.collective)
        text = f"{op_text(launch.op)} {HERE} delivers {count}, although what this rank put in was finite."
        fix = "If no rank is named as the source, the sum overflowed, or the source was not captured."
        return Draft(severity="error", text=text, fix=fix, key=_RECEIVED, place=location_of(launch))
    given = {**graph.externals, **graph.inputs, **graph.buffers, **graph.parameters}
    for name, each in given.items():
        if each.stats and (each.stats.nans or each.stats.posinfs) and any(overlap(each.value, v) for v in node.reads):
            if name in graph.parameters and (old := _old_weights(graph)):
                return old
            text = f"{name!r} comes into the step with {_count(each.stats)}; {op_text(node.op)} {HERE} reads it first."
            return Draft(
                severity="error", text=text, fix="Check the batch and how it is prepared.", key=key, place=place
            )
    what = "a compiled region" if node.op == REGION_OUTPUT else op_text(node.op)
    fix = "Keep its inputs away from zero and within the range of the dtype."
    if node.opaque and not node.reads:
        text, fix = f"memory that no op wrote holds {count}, and is used {HERE}.", "Fill the buffer before it is read."
    elif node.forward is not None:
        forward = graph.node(node.forward)
        place = structs.replace(place, source=forward.source or node.source)
        own = f" ({where('', node.source)})" if node.source != place.source else ""
        text = f"{what}{own}, in the backward of {op_text(forward.op)} {HERE}, makes {count} from finite inputs."
    elif from_mask:
        text, fix = f"{what} {HERE} makes {count} from a mask's -inf.", "Leave no row masked as a whole."
    else:
        text = f"{what} {HERE} makes {count} from finite inputs."
    return Draft(severity="error", text=text, fix=fix, key=key, place=place)
