"""Says what was compared, what could not be, and what to do about that."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from gradcapture.checks.diff.messages.wording import percent, some
from gradcapture.checks.diff.result import Difference
from gradcapture.checks.diff.sides import Plan
from gradcapture.checks.diff.values.culprit import has_op_stats
from gradcapture.checks.diff.values.group import Values
from gradcapture.text.notation import counted, listed


def _all(lists: Iterable[Iterable[str]]) -> list[str]:
    return list(dict.fromkeys(name for names in lists for name in names))


def _unequal(values: Sequence[Values]) -> list[tuple[str, str]]:
    """What differs at the start, each with the way to make it equal."""
    starts, alike = [each.start for each in values], values[0].pairing.alike
    found = []
    if names := _all([*start.weights, *start.buffers] for start in starts):
        remedy = "build the whole model from the same seed, or load the same checkpoint, before it is split or wrapped"
        found.append((f"the starting weights differ ({listed(names)})", remedy))
    if names := _all([*start.inputs, *start.doubtful] for start in starts):
        remedy = "give the reference the whole batch: the rows of all the run's ranks and micro-batches together"
        found.append((f"the inputs differ ({listed(names)})", "feed both the same batches" if alike else remedy))
    if names := _all(start.draws for start in starts):
        remedy = "set dropout and other noise to zero on both sides, since ranks cannot draw what one process draws"
        found.append((f"the random draws differ ({listed(names)})", "seed both alike" if alike else remedy))
    return found


def unequal_starts(values: Sequence[Values]) -> str:
    return " and ".join(what for what, _ in _unequal(values))


def incomparable(values: Sequence[Values], step: int, agreed: int | None) -> Difference:
    weights = _all(each.start.weights for each in values)
    remedies = [remedy for _, remedy in _unequal(values)]
    advice = f"For a valid reference, {'; and '.join(remedies)}."
    if weights and agreed is not None:
        between = list(range(agreed + 1, step))
        advice = f"Both sides still agreed in step {agreed}, so they parted " + (
            f"in {some('step', between)}: add that to capture.steps." if between else "after its update."
        )
    return Difference(
        kind="incomparable",
        message=f"The values are not comparable: {unequal_starts(values)}. Only structure was compared. {advice}",
        step=step,
        parameters=weights,
    )


def about_capture(values: Sequence[Values]) -> Iterator[str]:
    sides = {
        "reference": [graph for each in values for graph in each.pairing.reference],
        "run": [graph for each in values for graph in each.pairing.run],
    }
    for label, graphs in sides.items():
        ranks: dict[str, list[int]] = {}
        for graph in graphs:
            for gap in graph.gaps:
                ranks.setdefault(gap.message, []).append(graph.rank)
        yield from (f"gap in the {label}, {some('rank', on)}: {message}" for message, on in ranks.items())
        snapshots = (snapshot for graph in graphs for snapshot in graph.snapshots())
        if not any(snapshot.stats for snapshot in snapshots):
            yield f"the {label} has no fingerprints, so no values were compared; capture it with capture.stats=params"
        absent = sorted(set(range(graphs[0].world_size)) - {graph.rank for graph in graphs})
        if absent and not values[0].pairing.alike:
            yield f"what the {label} holds on {some('rank', absent)} was not compared; that needs all ranks"


def about_values(values: Sequence[Values], agree: bool) -> Iterator[str]:
    first = values[0]
    gradients = _all([*each.gradients.agreeing, *(each.noise.names & each.pairing.holders.keys())] for each in values)
    markers = [marker for each in values for marker in each.markers if marker.kind == "marker"]
    unsure = _all([m.name for m in each.markers if m.kind == "marker" and not each.is_right(m)] for each in values)
    if agree and (gradients or markers):
        exact = all(e.pairing.alike and e.gradients.bit_for_bit for e in values)
        exact = exact and all(marker.fit and marker.fit.error == 0 for marker in markers)
        within = f"within {percent(first.pairing.tolerance.rtol)}, the tolerance for {first.pairing.tolerance.dtype}"
        right = {marker.name for marker in markers} - set(unsure)
        yield f"{counted(len(gradients), 'gradient')} and {counted(len(right), 'marker')} agree " + (
            "bit for bit" if exact else within
        )
        if unsure:
            yield f"found no way to put these markers together, and the gradients show no fault: {listed(unsure)}"
        if any(each.start.may_differ for each in values):
            yield f"it seems that {unequal_starts(values)}, but that changed no result"
        if all(each.updates is None for each in values) and gradients:
            yield "the update was not compared, since one side or both made none"
    if names := _all(each.gradients.unchecked for each in values):
        yield f"these gradients could not be put together, and were not compared: {listed(names)}"
    if names := _all(each.lacking for each in values):
        yield f"the run lacks these markers: {listed(names)}"
    if names := _all(sorted(each.start.unordered) for each in values):
        yield f"the shards of {listed(names)} interleave, so their gradients were compared regardless of order"
    if not all(each.start.batch_in_order for each in values):
        yield "the run has the batch in another order, so markers were compared regardless of order"
    if any(each.gradients.before_sync for each in values):
        yield "the ranks' gradients were added up here, since the capture has them before any sync"
    sides = first.pairing.reference[:1], first.pairing.run[:1]
    if first.gradients.differing and not first.only_scaled and not all(map(has_op_stats, sides)):
        yield "capture both sides with capture.stats=ops to see the first op that differs"


def about_steps(plan: Plan) -> Iterator[str]:
    if all(a == b for a, b in plan.steps) and not plan.steps_chosen:
        for side in (plan.reference, plan.run):
            if alone := sorted(set(side.steps) - {step for step, _ in plan.steps}):
                yield f"only the {side.label} has {some('step', alone)}"
