"""What no rule could look at: ranks, steps and ops that are not in the capture."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from gradcapture.checks.advice import more_ranks
from gradcapture.checks.rule import Draft, Rule
from gradcapture.checks.step import StepSummary
from gradcapture.ir import Graph, RankInfo, Run
from gradcapture.ir.location import Location
from gradcapture.text.notation import clipped
from gradcapture.text.wording import some

_KEEP_LAST_STEPS = "capture.steps=all capture.keep=2"


class IncompleteCapture(Rule):
    name = "incomplete-capture"
    needs_real_values = False

    def values(self, graph: Graph) -> Iterable[Draft]:
        if graph.origin != "recorded":
            if graph.origin == "simulated":
                text = "the graph is simulated, so its values were not checked."
            else:
                text = f"the graph is {graph.origin}, so it is not a whole step, and was not checked."
            yield Draft(severity="note", text=text, fix="Capture the real job with `gradcapture run`.", key="origin")
        for gap in graph.gaps:
            text = f"the graph has a gap, in which no rule can see: {gap.message}."
            yield Draft(severity="note", text=text, key=gap.kind, place=Location(gap.node))

    def across(self, step: StepSummary, drafts: Sequence[Draft]) -> Iterable[Draft]:
        for draft in drafts:
            step_stopped = draft.key in ("unfinished", "interrupted")
            if step_stopped and step.run.info[draft.ranks[0]].outcome != "finished":
                continue  # `unfinished-step` reports where a job stopped
            yield draft
        without_step = tuple(rank for rank in step.run.ranks if rank not in step.summaries)
        if without_step:
            text = "nothing was captured, so the other ranks could not be compared with these."
            yield Draft(severity="note", text=text, key="step", ranks=without_step)

    def finish(self, run: Run, drafts: Sequence[Draft]) -> Iterable[Draft]:
        yield from drafts
        absent = [rank for rank in range(run.world_size) if rank not in run.info]
        if absent:
            text = f"the capture lacks {some('rank', absent)}, whose collectives and replicas were not checked."
            fix = "Copy their folders here." if run.missing_ranks else more_ranks(run)
            yield Draft(severity="note", text=text, fix=fix, key="ranks")
        if not run.steps:
            text = "the capture holds no step, so nothing was checked."
            for note in run.info[run.ranks[0]].notes:
                text += f" It says: {note}."
            yield Draft(severity="note", text=text, fix=f"Capture with {_KEEP_LAST_STEPS}.", key="empty")
        for rank, info in run.info.items():
            if info.last_step is not None and _stopped_outside_capture(info):
                yield _explain_stop(rank, info.last_step, info.error)


def _stopped_outside_capture(info: RankInfo) -> bool:
    if info.outcome == "finished":
        return False
    if info.last_step not in info.steps:
        return True
    # Its last step was captured. The job leaves this note if it failed after that step had ended.
    return bool(info.error) and any("the job failed" in note for note in info.notes)


def _explain_stop(rank: int, last_step: int, error: str | None) -> Draft:
    when = f"in or after step {last_step}, outside what was captured"
    text = f"the job failed {when} ({clipped(error, 120)})." if error else f"the job was last seen {when}."
    fix = f"Capture with 'capture.steps=[{last_step},{last_step + 1}]', or with {_KEEP_LAST_STEPS}."
    return Draft(severity="note", text=text, fix=fix, key=("outside", last_step), ranks=(rank,))
