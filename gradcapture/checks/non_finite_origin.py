"""Finds where a NaN or Inf first appears in one graph, for the rule `non-finite`."""

from __future__ import annotations

import math
from collections.abc import Iterator

from msgspec import structs

from gradcapture.checks.rule import HERE, Draft
from gradcapture.ir import Fingerprint, Graph, Node, Snapshot, Value
from gradcapture.ir.location import Location, location_of
from gradcapture.ir.memory import overlap
from gradcapture.ir.node import REGION_OUTPUT, UNINITIALISED
from gradcapture.ir.traversal import by_id, reachable
from gradcapture.text.notation import non_finite_counts, op_text
from gradcapture.text.wording import where

# The keys of drafts that do not show the origin to be in this rank's step.
RECEIVED = "received"
"""A collective delivered the values."""
UNPLACED = "unplaced"
"""No fingerprint shows where they came from."""
IN_WEIGHTS = "in weights"
"""They were in the weights when the step began."""
AFTER_COLLECTIVE = "after collective"
"""They first show after the forward pass communicated, so they may be another rank's doing."""

_CAPTURE_OPS = "Capture with capture.stats=ops to see the first op."
_CHECK_BATCH = "Check the batch and how it is prepared."


def count_text(stats: Fingerprint | None) -> str:
    """As in "3 NaN and 1 +inf"."""
    return " and ".join(non_finite_counts(stats)) if stats else ""


def has_dry_run(graph: Graph) -> bool:
    """A pipeline first runs on memory that nothing wrote, to find the shapes. That pass may hold any values."""
    return any(node.op == UNINITIALISED for node in graph.nodes)


def origin_among_named_tensors(graph: Graph, losses: list[Snapshot], in_gradients: bool) -> Draft:
    """Without a fingerprint for each op, the named tensors still bound the place."""
    if in_weights := _origin_in_weights(graph):
        return in_weights
    candidates = list(_non_finite_named_tensors(graph, losses))
    if has_dry_run(graph):
        candidates = [(kind, snapshot) for kind, snapshot in candidates if snapshot.microbatch > 0]
    if not candidates:
        when = "in backward, or on another rank; the loss is finite" if in_gradients else "in the update"
        return Draft(severity="error", text=f"a NaN or Inf is born {when}.", fix=_CAPTURE_OPS, key=UNPLACED)

    kind, first = min(candidates, key=lambda candidate: candidate[1].at)
    producers = graph.producers(first)
    producer = location_of(producers[-1] if producers else None)
    place = Location(node=producer.node, module=first.module, source=first.source or producer.source)
    counts = count_text(first.stats)
    text = f"the first named tensor that is not finite is the {kind} {first.name!r} {HERE}, with {counts}."
    fix = _CHECK_BATCH if kind == "input" and not producers else _CAPTURE_OPS
    # A gather of sharded weights brings in nothing that another rank computed in this step.
    communicated = any(node.collective and not node.is_sharding for node in graph.ancestors([first]))
    key = AFTER_COLLECTIVE if communicated else (kind, place.source)
    return Draft(severity="error", text=text, fix=fix, key=key, place=place)


def _non_finite_named_tensors(graph: Graph, losses: list[Snapshot]) -> Iterator[tuple[str, Snapshot]]:
    """Each with the word for its kind."""
    for snapshot in (*graph.inputs.values(), *graph.externals.values()):
        if _has_nan_or_posinf(snapshot.stats):
            yield "input", snapshot
    for occurrences in graph.markers.values():
        for snapshot in occurrences:
            if _has_nan_or_posinf(snapshot.stats):
                yield "marker", snapshot
    for snapshot in losses:
        yield "output", snapshot


def _has_nan_or_posinf(stats: Fingerprint | None) -> bool:
    """-inf alone is no sign of a fault, as masks hold it."""
    return bool(stats and (stats.nans or stats.posinfs))


def _origin_in_weights(graph: Graph) -> Draft | None:
    for name, state in (*graph.parameters.items(), *graph.buffers.items()):
        stats = state.stats
        # An infinity that is not trained may be meant, as the start of a running minimum is.
        if stats and (stats.nans or (stats.posinfs and state.trainable)):
            text = f"{name} holds {count_text(stats)} before the step begins."
            if graph.step == 0:
                fix = "Check how the weights are made or loaded."
            else:
                fix = "capture.steps=all capture.keep=2 keeps the step in which it first appears."
            return Draft(severity="error", text=text, fix=fix, key=IN_WEIGHTS, place=Location(module=state.module))
    return None


def origin_among_ops(graph: Graph, affected: list[Snapshot], last_with_nan: Node | None) -> Draft | None:
    """The first op that wrote non-finite values on the way to these tensors or that node, if fingerprints show one."""
    if not any(node.stats for node in graph.nodes):
        return None
    ends = {last_with_nan} if last_with_nan else set()
    on_the_way = ends | reachable([*affected, *ends], lambda item: _carriers(graph, item))
    suspects = by_id(node for node in on_the_way if _non_finite_writes(node))

    # -inf is how masks work: it counts only if nothing worse comes of it, or if arithmetic made it.
    masks: set[Node] = set()
    for node in suspects:
        reads_a_mask = not masks.isdisjoint(_carriers(graph, node))
        if not _writes_a_mask(graph, node, reads_a_mask):
            return _explain_op(graph, node, from_mask=reads_a_mask)
        masks.add(node)
    if in_weights := _origin_in_weights(graph):
        return in_weights
    return _explain_op(graph, suspects[-1], from_mask=True) if suspects else None


def _non_finite_writes(node: Node) -> list[Fingerprint]:
    return [stats for stats in node.stats if stats and stats.nonfinite]


def _carriers(graph: Graph, item: Node | Snapshot) -> list[Node]:
    """The nodes that handed an item non-finite values, or may have."""
    values = item.reads if isinstance(item, Node) else (item.value,)
    return [writer for writer in graph.dataflow.writers[item] if _may_have_spoiled(writer, values)]


def _may_have_spoiled(writer: Node, values: tuple[Value, ...]) -> bool:
    if not writer.stats:  # A collective and an op inside a compiled region have no fingerprints.
        return bool(writer.region or writer.collective)
    for written, stats in zip(writer.writes, writer.stats, strict=False):
        if stats and stats.nonfinite and any(overlap(value, written) or value.parts for value in values):
            return True
    return False


def _writes_a_mask(graph: Graph, node: Node, reads_a_mask: bool) -> bool:
    """It writes only -inf, and does so because the code says so, or because a mask that it reads has it."""
    if any(map(_has_nan_or_posinf, _non_finite_writes(node))):
        return False
    arguments = (*node.args, *node.kwargs.values())
    if any(isinstance(argument, float) and math.isinf(argument) for argument in arguments):
        return True
    if node.wait:
        return False
    given = (*graph.inputs.values(), *graph.externals.values(), *graph.buffers.values())
    given_masks = [snapshot for snapshot in given if snapshot.stats and snapshot.stats.neginfs]
    return reads_a_mask or any(_reads(node, mask) for mask in given_masks)


def _reads(node: Node, snapshot: Snapshot) -> bool:
    return any(overlap(value, snapshot.value) for value in node.reads)


def _explain_op(graph: Graph, node: Node, from_mask: bool) -> Draft:
    counts = count_text(_non_finite_writes(node)[0])
    if node.wait and node.wait.collective is not None:
        launch = graph.node(node.wait.collective)
        text = f"{op_text(launch.op)} {HERE} delivers {counts}, although what this rank put in was finite."
        fix = "If no rank is named as the source, the sum overflowed, or the source was not captured."
        return Draft(severity="error", text=text, fix=fix, key=RECEIVED, place=location_of(launch))

    place = location_of(node)
    key = node.op, node.source
    given = {**graph.externals, **graph.inputs, **graph.buffers, **graph.parameters}
    for name, snapshot in given.items():
        if _has_nan_or_posinf(snapshot.stats) and _reads(node, snapshot):
            if name in graph.parameters and (in_weights := _origin_in_weights(graph)):
                return in_weights
            counts = count_text(snapshot.stats)
            text = f"{name!r} comes into the step with {counts}; {op_text(node.op)} {HERE} reads it first."
            return Draft(severity="error", text=text, fix=_CHECK_BATCH, key=key, place=place)

    op = "a compiled region" if node.op == REGION_OUTPUT else op_text(node.op)
    fix = "Keep its inputs away from zero and within the range of the dtype."
    if node.opaque and not node.reads:
        text = f"memory that no op wrote holds {counts}, and is used {HERE}."
        fix = "Fill the buffer before it is read."
    elif node.forward is not None:
        forward = graph.node(node.forward)
        place = structs.replace(place, source=forward.source or node.source)
        if node.source != place.source:
            op += f" ({where('', node.source)})"
        text = f"{op}, in the backward of {op_text(forward.op)} {HERE}, makes {counts} from finite inputs."
    elif from_mask:
        text = f"{op} {HERE} makes {counts} from a mask's -inf."
        fix = "Leave no row masked as a whole."
    else:
        text = f"{op} {HERE} makes {counts} from finite inputs."
    return Draft(severity="error", text=text, fix=fix, key=key, place=place)
