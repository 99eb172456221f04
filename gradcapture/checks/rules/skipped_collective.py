"""Some ranks skip a collective, so that the others hang in it, or pair it with one that is meant for something else."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from msgspec import structs

from gradcapture.analysis.groups import by_value
from gradcapture.analysis.pairing import Break, breaks
from gradcapture.analysis.traffic import describe_calls
from gradcapture.checks.rule import Draft, Rule
from gradcapture.checks.step import StepSummary
from gradcapture.ir import Run
from gradcapture.text.wording import ranks_do, some

_FIX = "Make the same calls in the same order on all ranks: run the branch everywhere, if need be on no data."


class SkippedCollective(Rule):
    name = "skipped-collective"
    follows = ("skipped-collective", "unfinished-step", "recompute-differs")

    def across(self, step: StepSummary, drafts: Sequence[Draft]) -> Iterable[Draft]:
        found = breaks(step)
        for each in found:
            if each.kind == "unaligned":
                text = (
                    f"the calls of {some('rank', each.line.ranks)} cannot be paired from "
                    f"{each.line.describe(each.position)} on: the job got through, so some lie outside the step."
                )
                yield Draft(
                    severity="note", text=text, fix="Mark the steps yourself with hook.step().", key="unaligned"
                )
            elif each.kind == "crossed":
                yield _crossed(step, each)
            elif each.kind == "absent" and not each.line.direct and not any(b.kind == "arguments" for b in found):
                yield absent_draft(step, each, _FIX)

    def finish(self, run: Run, drafts: Sequence[Draft]) -> Iterable[Draft]:
        breaks.cache_clear()
        return drafts


def _draft(found: Break, rank: int, text: str, fix: str, ranks: Iterable[int]) -> Draft:
    entries = found.entries
    place = entries[rank][0].place
    names = tuple(dict.fromkeys(name for call, _ in entries.values() for name in call.carries))
    key = found.kind, frozenset(str(call.place.source) for call, _ in entries.values())
    draft = Draft(severity="error", text=text, fix=fix, key=key, place=place, parameters=names, spreads=True)
    return structs.replace(draft, ranks=tuple(ranks), rank=rank)


def absent_draft(step: StepSummary, found: Break, fix: str) -> Draft:
    entries, absent = found.entries, step.traffic.absent(found.line, found.position)
    waiting = [rank for rank, (call, _) in entries.items() if not call.done]
    if waiting:
        result = f"{ranks_do(waiting, 'wait')} there for {some('rank', absent)}"
    elif found.line.direct:
        result = f"{some('rank', absent)} made no matching call in this step"
    else:
        result = f"it pairs with a later call of {some('rank', absent)}"
    text = (
        f"{found.line.describe(found.position)} has no partner: {describe_calls(entries)}. "
        f"So {result}; {step.traffic.states(absent)}."
    )
    return _draft(found, next(iter(entries)), text, fix, [*entries, *absent])


def _crossed(step: StepSummary, found: Break) -> Draft:
    entries, line = found.entries, found.line
    if not all(call.done for call, _ in entries.values()):
        result = "Each waits for the others to make its own call."
    elif found.detail:
        result = f"They even disagree on the {found.detail}."
    else:
        result = "Their sizes are equal, so unrelated data is mixed without an error."
    # The call to point at is the one that was skipped: the one that the other ranks never make.
    parties = by_value(
        {rank: (call.place.module, call.place.source, call.carries) for rank, (call, _) in entries.items()}
    )
    rank = max((party[0] for party in parties), key=lambda each: _ahead(found, each))
    text = (
        f"{line.describe(found.position)} pairs calls that do not belong together: {describe_calls(entries)}. {result}"
    )
    return _draft(found, rank, text, _FIX, entries)


def _ahead(found: Break, rank: int) -> tuple[bool, bool, int]:
    call, collective = found.entries[rank]
    others = [each for other, calls in found.line.calls.items() if other != rank for each, _ in calls[found.position :]]
    made = any(
        (each.place.module, each.place.source, each.carries) == (call.place.module, call.place.source, call.carries)
        for each in others
    )
    return not made, collective.kind != "barrier" and call.phase == "forward", len(found.line.calls[rank])
