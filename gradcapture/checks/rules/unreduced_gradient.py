"""A replicated weight gets a gradient from its own rank's data only, and nothing reduces it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from gradcapture.analysis.replicas import Drift
from gradcapture.checks.advice import more_ranks
from gradcapture.checks.drift_rule import DriftRule, added_after_sync, reduces_over
from gradcapture.checks.finding import Severity
from gradcapture.checks.rule import HERE, NAMES, Draft
from gradcapture.checks.step import StepSummary
from gradcapture.ir import Run
from gradcapture.text.wording import op_at, some, where


class UnreducedGradient(DriftRule):
    name = "unreduced-gradient"

    def explain(self, step: StepSummary, drift: Drift, pair: tuple[int, int]) -> Draft:
        rank, other = pair
        if drift.name not in step.flow(rank).graph.gradients:
            rank, other = other, rank
        flow = step.flow(rank)
        syncs = flow.syncs(drift.name)
        sync = syncs[-1] if syncs else None
        fix = "All-reduce it over these ranks before the update."
        if sync is None or sync.collective is None:
            key = "none"
            end = "the update" if drift.updated else "the end of the capture, which has no update"
            why = f"no collective lies between the gradient and {end}"
        elif reduces_over(flow, drift, other) and (late := added_after_sync(flow, drift.name)):
            key = "late"
            why = f"the backward of {where(late.module, late.source)} adds to it outside its {op_at(sync)}"
            fix = "Sync after the last backward pass, or let that pass sync too."
        elif other not in sync.collective.ranks:
            key = "group"
            why = f"its {op_at(sync)} covers only {some('rank', sync.collective.ranks)}"
        else:
            key = "kind"
            why = f"its only collective, {op_at(sync)}, does not give every rank the result"

        severity: Severity
        if drift.updated:
            severity = drift.severity
            text = f"the copies of {NAMES}, used {HERE}, drift apart: the gradient differs by rank"
        else:
            communicates = bool(step.summaries[rank].structure.calls)
            severity = "warning" if communicates else "note"
            text = f"the gradient of {NAMES}, used {HERE}, differs by rank"
        text += f" ({drift.evidence}), and {why}. {drift.reason}"
        return Draft(severity=severity, text=text, fix=fix, key=key, place=flow.use_of(drift.name), rank=rank)

    def finish(self, run: Run, drafts: Sequence[Draft]) -> Iterable[Draft]:
        yield from super().finish(run, drafts)
        if run.world_size > 1 and run.steps and len(run.ranks) == 1:
            text = "replicas cannot be compared, because only one rank is in the capture."
            yield Draft(severity="note", text=text, fix=more_ranks(run))
