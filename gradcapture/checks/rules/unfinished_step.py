"""A rank raised, hung or was killed during a captured step."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from gradcapture.checks.rule import HERE, Draft, Rule
from gradcapture.checks.step import StepSummary
from gradcapture.text.notation import clipped, op_text

_EXPLAINED_BY = ("recompute-differs", "skipped-collective", "collective-mismatch", "non-finite", "missing-wait")


class UnfinishedStep(Rule):
    name = "unfinished-step"
    follows = (*_EXPLAINED_BY, "ddp-bypassed", "no-gradient", "unfinished-step")

    def across(self, step: StepSummary, drafts: Sequence[Draft]) -> Iterable[Draft]:
        for rank, summary in step.summaries.items():
            info, last = step.run.info[rank], summary.structure.last
            if summary.structure.ended or info.outcome == "finished":
                continue
            stuck = step.traffic.stuck(rank)
            if stuck:
                place, at = stuck[0].place, f"in the {stuck[1].kind} {HERE}"
            else:
                place, at = last, f"at or after {op_text(last.op)} {HERE}" if last.op else "before its first op"
            key = info.error and info.error.partition(":")[0], place.source
            if info.error and not info.error.startswith(("KeyboardInterrupt", "SystemExit")):
                # An error of a rank's own making is why the others hang, unless a checkpoint's check raised it.
                own = stuck is None and not any(word in info.error for word in ("CheckpointError", "reduction"))
                text = f"the job raised {at}: {clipped(info.error.rstrip('.'), 200)}."
                draft = Draft(severity="error", text=text, key=key, place=place, ranks=(rank,), spreads=own)
                draft.is_cause = own and any(map(step.traffic.stuck, step.summaries))
                yield draft
            else:
                text = f"the recording stops {at}: the job hung there, was stopped, or is still running."
                yield Draft(severity="warning", text=text, key=key, place=place, ranks=(rank,))
