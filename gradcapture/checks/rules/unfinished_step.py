"""A rank raised, hung or was killed during a captured step."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from gradcapture.checks.rule import HERE, Draft, Rule
from gradcapture.checks.step import StepSummary
from gradcapture.text.notation import clipped, op_text

_STOP_REQUESTS = ("KeyboardInterrupt", "SystemExit")
_SYMPTOMS = ("CheckpointError", "reduction")
"""Words in the errors with which checkpointing and DDP report a fault that lies elsewhere."""


class UnfinishedStep(Rule):
    name = "unfinished-step"
    follows = (
        "recompute-differs",
        "skipped-collective",
        "collective-mismatch",
        "non-finite",
        "missing-wait",
        "ddp-bypassed",
        "no-gradient",
        "unfinished-step",
    )

    def across(self, step: StepSummary, drafts: Sequence[Draft]) -> Iterable[Draft]:
        for rank, summary in step.summaries.items():
            if not summary.structure.ended and step.run.info[rank].outcome != "finished":
                yield _explain(step, rank)


def _explain(step: StepSummary, rank: int) -> Draft:
    stuck = step.traffic.stuck(rank)
    if stuck:
        call, collective = stuck
        place = call.place
        when = f"in the {collective.kind} {HERE}"
    else:
        place = step.summaries[rank].structure.last
        when = f"at or after {op_text(place.op)} {HERE}" if place.op else "before its first op"

    error = step.run.info[rank].error
    error_type = error and error.partition(":")[0]
    key = error_type, place.source
    if not error or error.startswith(_STOP_REQUESTS):
        text = f"the recording stops {when}: the job hung there, was stopped, or is still running."
        return Draft(severity="warning", text=text, key=key, place=place, ranks=(rank,))

    # An error of a rank's own making is why the others hang.
    is_own_error = stuck is None and not any(word in error for word in _SYMPTOMS)
    return Draft(
        severity="error",
        text=f"the job raised {when}: {clipped(error.rstrip('.'), 200)}.",
        key=key,
        place=place,
        ranks=(rank,),
        spreads=is_own_error,
        is_cause=is_own_error and any(map(step.traffic.stuck, step.summaries)),
    )
