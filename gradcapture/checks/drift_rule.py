"""What the rules about disagreeing replicas share. Each drift goes to exactly one of them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import lru_cache

from msgspec import structs

from gradcapture.analysis.flow import Flow
from gradcapture.analysis.replicas import Drift, Replicas
from gradcapture.checks.rule import NAMES, Draft, Rule
from gradcapture.checks.step import StepSummary
from gradcapture.ir import Node, Run

CAUSES: tuple[str, ...] = ("unread-collective", "missing-wait", "skipped-collective", "collective-mismatch")
CAUSES += ("no-gradient", "not-optimized", "recompute-differs", "lost-microbatch", "non-finite")
DRIFTS = ("ddp-bypassed", "dropped-partial", "uneven-update", "unreduced-gradient")


class DriftRule(Rule):
    follows = CAUSES
    _replicas: Replicas | None = None

    def explain(self, step: StepSummary, drift: Drift, pair: tuple[int, int]) -> Draft:
        """`pair` is two ranks to look into, with the same graphs as the two that disagree."""
        raise NotImplementedError

    def across(self, step: StepSummary, drafts: Sequence[Draft]) -> Iterable[Draft]:
        self._replicas = step.replicas
        for drift, pair, rule in _sorted(step):
            if rule == self.name:
                draft = self.explain(step, drift, pair)
                yield structs.replace(draft, parameters=(drift.name,), ranks=drift.ranks)

    def finish(self, run: Run, drafts: Sequence[Draft]) -> Iterable[Draft]:
        _sorted.cache_clear()
        rejoined = self._replicas.rejoined if self._replicas else set()
        for draft in drafts:
            if draft.parameters and draft.parameters[0] in rejoined:
                text = f"the copies of {NAMES} part, but a later step begins with equal copies again."
                fix = "Something outside the captured steps brings them together, as local SGD does."
                draft = structs.replace(draft, severity="note", text=text, fix=fix, key="rejoined")
            yield draft


@lru_cache(maxsize=1)
def _sorted(step: StepSummary) -> list[tuple[Drift, tuple[int, int], str]]:
    """Each drift with its rule. Ranks with the same graphs stand in for each other, so that few graphs are read."""
    stand_ins: dict[object, tuple[int, int]] = {}
    paired = []
    for drift in step.drifts:
        key = drift.name, drift.basis, *(step.summaries[rank].structure for rank in drift.pair)
        paired.append((stand_ins.setdefault(key, drift.pair), drift))
    return [(drift, pair, _rule_for(step, drift, pair)) for pair, drift in sorted(paired, key=lambda each: each[0])]


def _rule_for(step: StepSummary, drift: Drift, pair: tuple[int, int]) -> str:
    if drift.basis == "none" or drift.stage == "before":
        return "replica-drift"
    flows = step.flow(pair[0]), step.flow(pair[1])
    gradient = flows[0].graph.gradients.get(drift.name)
    if drift.stage == "update":
        return "dropped-partial" if left_pending(flows[0], drift) else "uneven-update"
    if not any(flow.syncs(drift.name) for flow in flows):
        if drift.basis == "ddp":
            return "ddp-bypassed"
        marked = gradient is not None and gradient.sharding is not None
        return "dropped-partial" if marked and drift.basis == "dtensor" else "unreduced-gradient"
    if all(reduces_over(flow, drift, rank) for flow, rank in zip(flows, pair[::-1], strict=True)):
        return "unreduced-gradient" if added_after_sync(flows[0], drift.name) else "uneven-update"
    return "dropped-partial" if drift.basis == "dtensor" else "unreduced-gradient"


def left_pending(flow: Flow, drift: Drift) -> bool:
    """A Partial gradient went into the update with no collective on the way."""
    gradient, after = flow.graph.gradients.get(drift.name), flow.graph.parameters[drift.name].after
    if not (gradient and after and gradient.sharding and "Partial" in "".join(gradient.sharding.placements)):
        return False
    return not any(node.collective for node in flow.upstream([after], gradient.at - 1))


def reduces_over(flow: Flow, drift: Drift, other: int) -> bool:
    """Whether a collective that leaves all its members the same result joins this rank's gradient with `other`'s."""
    collectives = [node.collective for node in flow.syncs(drift.name) if node.collective]
    return any(other in each.ranks and each.kind in ("all_reduce", "all_gather", "broadcast") for each in collectives)


def after_sync(flow: Flow, name: str) -> list[Node]:
    """The ops between a parameter's gradient sync and its new value, in order."""
    graph = flow.graph
    named = [each for each in (graph.gradients.get(name), graph.parameters[name].after) if each]
    syncs = flow.syncs(name)
    start = syncs[-1].id if syncs else max((node.id for node in graph.nodes if node.forward is not None), default=-1)
    return sorted((node for node in flow.upstream(named, start) if not node.wait), key=lambda node: node.id)


def added_after_sync(flow: Flow, name: str) -> Node | None:
    """A backward op whose result joins the gradient after the sync, or goes round it."""
    stack, seen = list(flow.writers(flow.graph.gradients[name])), set()
    while stack:
        node = stack.pop()
        if node not in seen and not node.collective and not node.wait and node.phase != "forward":
            seen.add(node)
            if not flow.passes_on(node):
                return node
            stack += flow.writers(node)
    return None
