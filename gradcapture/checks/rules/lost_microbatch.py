"""A micro-batch's gradient is overwritten or cleared, not added, so it never reaches the update."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from gradcapture.analysis.flow import Flow
from gradcapture.checks.rule import HERE, NAMES, Draft, Rule
from gradcapture.ir import Node, Snapshot, Storage, Value
from gradcapture.ir.location import Location, location_of
from gradcapture.ir.memory import RangeMap, overlap, span, strided_parts
from gradcapture.ir.node import UNINITIALISED
from gradcapture.ir.ops import stem
from gradcapture.text.notation import numbers_text, op_text


class LostMicrobatch(Rule):
    name = "lost-microbatch"

    def structure(self, flow: Flow) -> Iterable[Draft]:
        graph = flow.graph
        backward = [node for node in graph.nodes if node.forward is not None]
        if len({node.microbatch for node in backward}) < 2 or not graph.ended:
            return
        if any(node.id < backward[-1].id for node in flow.updates.values()):
            return  # a closure or a perturbation: each pass has had its effect on the weights
        trained = _trained(flow)
        arrived = _arrivals(flow)
        anywhere = 0
        for mask in arrived.values():
            anywhere |= mask
        probes = _probes(flow)
        for name, mask in arrived.items():
            expected = [batch for batch, names in trained.items() if name in names and batch not in probes]
            kept = [batch for batch in expected if mask >> batch & 1]
            # A pass that trains other parameters too, as a GAN's does, may clear these on purpose.
            lost = [
                batch
                for batch in expected
                if batch not in kept
                and (not anywhere >> batch & 1 or any(trained[batch] == trained[other] for other in kept))
            ]
            if lost and kept:
                yield _explain(flow, name, sorted(lost), sorted(kept))


def _trained(flow: Flow) -> dict[int, set[str]]:
    """For each micro-batch, the parameters that its backward went through."""
    trained: dict[int, set[str]] = defaultdict(set)
    calls = {node.call for node in flow.graph.nodes if node.call and node.phase == "backward"}
    for name, nodes in flow.uses.items():
        for node in nodes:
            if node.id in flow.differentiated or node.call in calls:
                trained[node.microbatch].add(name)
    return trained


def _probes(flow: Flow) -> set[int]:
    """Micro-batches whose gradients were never meant for the update: a dry run, or one that is only measured."""
    nodes = flow.graph.nodes
    accumulated = {node.microbatch for node in nodes if node.autograd == "AccumulateGrad"}
    measured = flow.upstream(node for node in nodes if stem(node.op) == "_local_scalar_dense")
    probes = {node.microbatch for node in measured if node.forward is not None} - accumulated
    piped = any(node.collective and node.collective.kind in ("send", "recv") for node in nodes)
    if piped and (0 not in accumulated or any(node.op == UNINITIALISED for node in nodes)):
        probes.add(0)
    return probes


def _arrivals(flow: Flow) -> dict[str, int]:
    """For each gradient, a bit for each micro-batch whose backward went into it."""
    graph = flow.graph
    masks: dict[Storage, RangeMap[int]] = defaultdict(lambda: RangeMap(0))

    def mask_of(values: Iterable[Value]) -> int:
        total = 0
        for value in strided_parts(values):
            for _, _, mask in masks[value.storage].get(*span(value)) if value.storage in masks else ():
                total |= mask
        return total

    arrived: dict[str, int] = {}
    waiting: list[Snapshot] = sorted(graph.gradients.values(), key=lambda each: -each.at)
    for node in [*graph.nodes, None]:
        while waiting and (node is None or waiting[-1].at <= node.id):
            arrived[waiting[-1].name] = mask_of([waiting[-1].value])
            waiting.pop()
        if node is None or not node.writes:
            continue
        own = 1 << node.microbatch if node.forward is not None and not flow.passes_on(node) else 0
        each_its_own = "_foreach_" in node.op and len(node.reads) % len(node.writes) == 0
        for number, written in enumerate(node.writes):
            reads = node.reads[number :: len(node.writes)] if each_its_own else node.reads
            # In place, each byte keeps what it had: a bucket's all_reduce does not mix its gradients.
            in_place = written in reads
            new = own | mask_of(value for value in reads if not (in_place and value in node.writes))
            for value in strided_parts([written]):
                start, stop = span(value)
                strided = stop - start > value.nbytes
                for low, high, old in list(masks[value.storage].get(start, stop)):
                    masks[value.storage].set(low, high, new | (old if in_place or strided else 0))
    return arrived


def _explain(flow: Flow, name: str, lost: list[int], kept: list[int]) -> Draft:
    culprit = _overwriter(flow, name, lost[0])
    text = (
        f"only micro-batch{'es' * (len(kept) > 1)} {numbers_text(kept)} of {numbers_text(sorted(lost + kept))} "
        f"reach{'es' * (len(kept) == 1)} the update of {NAMES}: the gradient of {numbers_text(lost)} is "
    )
    if culprit is not None:
        place, text = location_of(culprit), f"{text}overwritten by {op_text(culprit.op)} {HERE}."
    else:
        after = (node for node in flow.graph.nodes if node.phase == "backward" and node.microbatch == kept[0])
        entry = next(after, None)
        place = Location(entry.id, entry.op, "", entry.source) if entry else flow.use_of(name)
        text += f"dropped, as zero_grad() or an assignment to .grad does, around the backward pass {HERE}."
    fix = "Add to the gradient, and clear it once for each update."
    return Draft(severity="error", text=text, fix=fix, key=place.source, place=place, parameters=(name,))


def _overwriter(flow: Flow, name: str, batch: int) -> Node | None:
    """The first op that replaces the contents of a gradient's buffer once a micro-batch has written to it."""
    buffer, filled = flow.graph.gradients[name].value, False
    for node in flow.graph.nodes:
        if any(overlap(value, buffer) for value in node.writes) and not node.is_sharding:
            if filled and not any(overlap(value, buffer) for value in node.reads) and not node.wait:
                return node
            filled = filled or (node.microbatch == batch and node.phase != "forward" and bool(node.reads))
    return None
