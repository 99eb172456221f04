"""Copies of a parameter already differ when the step begins; or they part, and may or may not be replicas."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from gradcapture.analysis.flow import owner
from gradcapture.analysis.replicas import Drift
from gradcapture.checks.advice import lacks_fingerprints
from gradcapture.checks.drift_rule import CAUSES, DRIFTS, DriftRule
from gradcapture.checks.rule import NAMES, Draft
from gradcapture.checks.step import StepSummary
from gradcapture.ir import Run
from gradcapture.ir.location import Location

_SAME_START = "Seed all ranks alike, or broadcast the weights, after building or loading the model."
_DECLARE = "If they are replicas, say so with --replicated GLOB, or give a one-process run with --reference DIR."


class ReplicaDrift(DriftRule):
    name = "replica-drift"
    follows = (*CAUSES, *DRIFTS)

    def explain(self, step: StepSummary, drift: Drift, pair: tuple[int, int]) -> Draft:
        place = Location(module=owner(drift.name))
        if drift.basis == "none":
            text = f"the copies of {NAMES} started equal and then parted. They were taken for shards or experts."
            return Draft(severity="note", text=text, fix=_DECLARE, key="unknown", place=place)
        text = f"the copies of {NAMES} already differ when the step begins ({drift.evidence}). {drift.reason}"
        fix = f"To see them part, capture the steps before step {step.number}." if step.number else _SAME_START
        return Draft(severity="warning" if drift.basis == "guess" else "error", text=text, fix=fix, place=place)

    def across(self, step: StepSummary, drafts: Sequence[Draft]) -> Iterable[Draft]:
        yield from super().across(step, drafts)
        if step.number == step.run.steps[0]:
            yield from _never_equal(step)

    def finish(self, run: Run, drafts: Sequence[Draft]) -> Iterable[Draft]:
        yield from (draft for draft in super().finish(run, drafts) if draft.key != "rejoined")
        if run.world_size > 1 and lacks_fingerprints(run):
            text = "replicas cannot be compared, because the capture has no fingerprints."
            yield Draft(severity="note", text=text, fix="Capture with capture.stats=params.", key="stats")


def _never_equal(step: StepSummary) -> Iterable[Draft]:
    """Parameters of the same name and shape about which torch knows nothing, and on which no two ranks agree."""
    (rank, summary), *others = step.summaries.items()
    known = {drift.name for drift in step.drifts}
    synced = {
        name: collective.ranks
        for call, collective in zip(summary.structure.calls, summary.collectives, strict=True)
        if collective.kind == "all_reduce"
        for name in call.carries
    }
    for name, holding in summary.holdings.items():
        trait = summary.structure.traits[name]
        if not holding.before or holding.ddp or holding.part or trait.flags or name in known:
            continue
        twins = {
            other: each.holdings[name]
            for other, each in others
            if name in each.holdings and each.structure.traits[name].shape == trait.shape
        }
        if not twins or any(twin.before == holding.before for twin in twins.values()):
            continue
        gradient, place = holding.gradient, Location(module=owner(name))
        same = [other for other in synced.get(name, ()) if other in twins and twins[other].gradient == gradient]
        if same and gradient and not gradient.constant:
            text = f"the gradient of {NAMES} is all-reduced as a replica's is, but the ranks hold different weights."
            ranks = (rank, *same)
            yield Draft(
                severity="error", text=text, fix=_SAME_START, key="start", parameters=(name,), ranks=ranks, place=place
            )
        elif step.number:
            text = f"ranks hold different values of {NAMES}, and no earlier step shows whether they are shards."
            fix = f"Add step 0 to capture.steps. {_DECLARE}"
            yield Draft(severity="note", text=text, fix=fix, key="late", parameters=(name,), ranks=(rank, *twins))
