"""Gradients agree after the sync, and then only some ranks clip or scale them, or ranks do so by different amounts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from msgspec import structs

from gradcapture.analysis.flow import Flow, action, numbers_in
from gradcapture.analysis.replicas import Drift
from gradcapture.checks.drift_rule import CAUSES, DriftRule, after_sync
from gradcapture.checks.rule import HERE, NAMES, Draft
from gradcapture.checks.step import StepSummary
from gradcapture.ir import Node
from gradcapture.ir.location import location_of
from gradcapture.ir.ops import stem
from gradcapture.text.notation import op_text
from gradcapture.text.wording import ranks_do, some

_EDITS = {"mul", "div", "clamp", "clamp_min", "clamp_max"}
_FIX = "Clip and scale on every rank, by the same amount."


def _edits(node: Node) -> bool:
    return stem(node.op).removeprefix("_foreach_").rstrip("_") in _EDITS


class UnevenUpdate(DriftRule):
    name = "uneven-update"
    follows = (*CAUSES, "unreduced-gradient", "dropped-partial", "ddp-bypassed")

    def explain(self, step: StepSummary, drift: Drift, pair: tuple[int, int]) -> Draft:
        tails = {rank: after_sync(step.flow(rank), drift.name) for rank in pair}
        opening = f"the gradients of {NAMES} agree after the sync, but"
        result = f"The copies drift apart ({drift.evidence})."
        if extra := _first_unshared(step, tails) or _first_extra(tails, 2):
            rank, node = extra
            same = [each for each in drift.ranks if step.summaries[each].structure is step.summaries[rank].structure]
            text = f"{opening} only {ranks_do(same or [rank], 'run')} {op_text(node.op)} {HERE}. {result}"
            fix = _FIX
        elif extra := _first_extra(tails, 3):
            rank, node = extra
            twin = next(b if a is node else a for a, b in zip(*tails.values(), strict=False) if node in (a, b))
            given = [", ".join(map(str, numbers_in(each)[:3])) for each in (node, twin)]
            other = sum(pair) - rank
            text = (
                f"{opening} {op_text(node.op)} {HERE} takes {given[0]} on rank {rank} and {given[1]} on rank {other}."
            )
            text, fix = f"{text} {result}", "Use the same factor and learning rate on every rank."
        else:
            rank = pair[0]
            scaled = [each for each in tails[rank] if _edits(each) and each.phase == "other" and each.reads[1:]]
            scaled = [each for each in scaled if drift.name in step.flow(rank).gradients.names(each.writes)] or scaled
            if not scaled:
                text = f"{opening} the same update {HERE} gives different weights. {result}"
                fix = "Check that all ranks have the same optimizer state, and draw the same random numbers."
                place = location_of(step.flow(rank).updates.get(drift.name))
                return Draft(severity=drift.severity, text=text, fix=fix, key="state", place=place, rank=rank)
            node = scaled[0]
            text = f"{opening} {op_text(node.op)} {HERE} scales them by a tensor that differs by rank. {result}"
            fix = "Reduce the norm or count over all ranks before using it, with each shard counted once."
        return Draft(severity=drift.severity, text=text, fix=fix, key=node.source, place=location_of(node), rank=rank)

    def structure(self, flow: Flow) -> Iterable[Draft]:
        """Every line that scales gradients after their last collective. `across` keeps those that peers lack."""
        nodes = flow.graph.nodes
        reduced = [node.id for node in nodes if node.collective and flow.gradients.names(node.reads or node.writes)]
        lines: dict[object, Draft] = {}
        for node in nodes:
            if node.phase == "other" and _edits(node) and node.id > max(reduced[-1:], default=-1):
                names = flow.gradients.names(node.writes)
                if names:
                    first = Draft(severity="error", text="", key=node.source, place=location_of(node))
                    draft = lines.setdefault(node.source, first)
                    draft.parameters += tuple(names)
        return lines.values()

    def across(self, step: StepSummary, drafts: Sequence[Draft]) -> Iterable[Draft]:
        compared = list(super().across(step, drafts))
        yield from compared
        explained = {name for draft in compared for name in draft.parameters}
        yield from (draft for draft in _one_sided(step, drafts) if explained.isdisjoint(draft.parameters))


def _first_unshared(step: StepSummary, tails: dict[int, list[Node]]) -> tuple[int, Node] | None:
    """The first op on the way to a weight that the other rank runs nowhere after backward."""
    for rank, other in zip(tails, reversed(tails), strict=True):
        theirs = step.flow(other).after_backward
        for node in tails[rank]:
            if node.phase != "backward" and action(node)[:2] not in theirs:
                return rank, node
    return None


def _first_extra(tails: dict[int, list[Node]], detail: int) -> tuple[int, Node] | None:
    """The first op that one rank runs more often than the other, telling ops apart by `detail` of their traits."""
    counts = {rank: Counter(action(node)[:detail] for node in tail) for rank, tail in tails.items()}
    found = [
        (position, rank, node)
        for rank, other in zip(tails, reversed(tails), strict=True)
        for position, node in enumerate(tails[rank])
        if counts[rank][action(node)[:detail]] > counts[other][action(node)[:detail]]
    ]
    return min(found, key=lambda each: each[:2])[1:] if found else None


def _one_sided(step: StepSummary, drafts: Sequence[Draft]) -> Iterator[Draft]:
    """Shards have no copy to drift from, and a clip may have had no effect this time. The ops still show it."""
    runners: dict[object, set[int]] = {}
    for draft in drafts:
        runners.setdefault(draft.place.op, set()).update(draft.ranks)
    for draft in drafts:
        summary = step.summaries[draft.ranks[0]]
        name = draft.parameters[0]
        holding = summary.holdings[name]
        peers = {rank for ranks in (holding.ddp, *holding.copies, *holding.shards) for rank in ranks}
        idle = [
            rank
            for rank in peers - runners[draft.place.op]
            if rank in step.summaries and (other := step.summaries[rank].structure).ended
            if any(other.traits[each].has_gradient for each in draft.parameters if each in other.traits)
        ]
        if idle:
            parted = any(drift.name in draft.parameters for drift in step.drifts)
            harmless = bool(holding.after and not holding.shards and not parted)
            text = (
                f"the gradients of {NAMES} are synced, but only {ranks_do(draft.ranks, 'run')} "
                f"{op_text(draft.place.op)} {HERE} on them, and not {some('rank', idle)}."
            )
            text += " It changed nothing this time; the copies will part when it does." if harmless else ""
            severity, ranks = "warning" if harmless else "error", (*draft.ranks, *idle)
            yield structs.replace(draft, severity=severity, text=text, fix=_FIX, ranks=ranks)
