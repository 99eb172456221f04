"""What no rule could look at: ranks, steps and ops that are not in the capture."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from gradcapture.checks.advice import more_ranks
from gradcapture.checks.rule import Draft, Rule
from gradcapture.checks.step import StepSummary
from gradcapture.ir import Graph, Run
from gradcapture.ir.location import Location
from gradcapture.text.notation import clipped
from gradcapture.text.wording import some

_KEEP = "capture.steps=all capture.keep=2"


class IncompleteCapture(Rule):
    name = "incomplete-capture"
    needs_real_values = False

    def values(self, graph: Graph) -> Iterable[Draft]:
        if graph.origin != "recorded":
            unchecked = "its values were" if graph.origin == "simulated" else "it is not a whole step, and was"
            text = f"the graph is {graph.origin}, so {unchecked} not checked."
            yield Draft(severity="note", text=text, fix="Capture the real job with `gradcapture run`.", key="origin")
        for gap in graph.gaps:
            text = f"the graph has a gap, in which no rule can see: {gap.message}."
            yield Draft(severity="note", text=text, key=gap.kind, place=Location(gap.node))

    def across(self, step: StepSummary, drafts: Sequence[Draft]) -> Iterable[Draft]:
        for draft in drafts:  # `unfinished-step` reports where a job stopped
            if draft.key not in ("unfinished", "interrupted") or step.run.info[draft.ranks[0]].outcome == "finished":
                yield draft
        if lacking := tuple(rank for rank in step.run.ranks if rank not in step.summaries):
            text = "nothing was captured, so the other ranks could not be compared with these."
            yield Draft(severity="note", text=text, key="step", ranks=lacking)

    def finish(self, run: Run, drafts: Sequence[Draft]) -> Iterable[Draft]:
        yield from drafts
        if absent := [rank for rank in range(run.world_size) if rank not in run.info]:
            text = f"the capture lacks {some('rank', absent)}, whose collectives and replicas were not checked."
            fix = "Copy their folders here." if run.missing_ranks else more_ranks(run)
            yield Draft(severity="note", text=text, fix=fix, key="ranks")
        if not run.steps:
            notes = "".join(f" It says: {note}." for note in run.info[run.ranks[0]].notes)
            text = f"the capture holds no step, so nothing was checked.{notes}"
            yield Draft(severity="note", text=text, fix=f"Capture with {_KEEP}.", key="empty")
        for rank, info in run.info.items():
            last = info.last_step
            if info.outcome != "finished" and last is not None and (last not in info.steps or info.error):
                if last in info.steps and not any("the job failed" in note for note in info.notes):
                    continue
                what, error = ("failed", f" ({clipped(info.error, 120)})") if info.error else ("was last seen", "")
                text = f"the job {what} in or after step {last}, outside what was captured{error}."
                fix = f"Capture with 'capture.steps=[{last},{last + 1}]', or with {_KEEP}."
                yield Draft(severity="note", text=text, fix=fix, key=("outside", last), ranks=(rank,))
