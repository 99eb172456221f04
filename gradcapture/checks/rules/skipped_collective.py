"""Some ranks skip a collective, so that the others hang in it, or pair it with one that is meant for something else."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from gradcapture.analysis.calls import CollectiveCall
from gradcapture.analysis.groups import by_value
from gradcapture.analysis.pairing import Mismatch
from gradcapture.analysis.traffic import describe_calls
from gradcapture.checks.rule import Draft, Rule
from gradcapture.checks.step import StepSummary
from gradcapture.text.wording import ranks_do, some

_FIX = "Make the same calls in the same order on all ranks: run the branch everywhere, if need be on no data."


class SkippedCollective(Rule):
    name = "skipped-collective"
    follows = ("skipped-collective", "unfinished-step", "recompute-differs")

    def across(self, step: StepSummary, drafts: Sequence[Draft]) -> Iterable[Draft]:
        arguments_differ = any(found.kind == "arguments" for found in step.mismatches)
        for found in step.mismatches:
            if found.kind == "unaligned":
                yield _unaligned(found)
            elif found.kind == "crossed":
                yield _crossed(found)
            elif found.kind == "absent" and not found.channel.direct and not arguments_differ:
                yield absent_draft(step, found, _FIX)


def _unaligned(found: Mismatch) -> Draft:
    text = (
        f"the calls of {some('rank', found.channel.ranks)} cannot be paired from "
        f"{found.channel.describe(found.position)} on: the job got through, so some lie outside the step."
    )
    return Draft(severity="note", text=text, fix="Mark the steps yourself with hook.step().", key="unaligned")


def _draft(found: Mismatch, rank: int, text: str, fix: str, ranks: Iterable[int]) -> Draft:
    calls = found.calls
    names = dict.fromkeys(name for call, _ in calls.values() for name in call.carries)
    sources = frozenset(str(call.place.source) for call, _ in calls.values())
    return Draft(
        severity="error",
        text=text,
        fix=fix,
        key=(found.kind, sources),
        place=calls[rank].call.place,
        parameters=tuple(names),
        spreads=True,
        ranks=tuple(ranks),
        rank=rank,
    )


def absent_draft(step: StepSummary, found: Mismatch, fix: str) -> Draft:
    calls = found.calls
    absent = step.traffic.absent(found.channel, found.position)
    waiting = [rank for rank, (call, _) in calls.items() if not call.done]
    if waiting:
        result = f"{ranks_do(waiting, 'wait')} there for {some('rank', absent)}"
    elif found.channel.direct:
        result = f"{some('rank', absent)} made no matching call in this step"
    else:
        result = f"it pairs with a later call of {some('rank', absent)}"
    text = (
        f"{found.channel.describe(found.position)} has no partner: {describe_calls(calls)}. "
        f"So {result}; {step.traffic.states(absent)}."
    )
    return _draft(found, next(iter(calls)), text, fix, [*calls, *absent])


def _crossed(found: Mismatch) -> Draft:
    calls = found.calls
    if not all(call.done for call, _ in calls.values()):
        result = "Each waits for the others to make its own call."
    elif found.detail:
        result = f"They even disagree on the {found.detail}."
    else:
        result = "Their sizes are equal, so unrelated data is mixed without an error."
    parties = by_value({rank: _origin(call) for rank, (call, _) in calls.items()})
    rank = max((party[0] for party in parties), key=lambda each: _signs_of_being_skipped(found, each))
    where = found.channel.describe(found.position)
    text = f"{where} pairs calls that do not belong together: {describe_calls(calls)}. {result}"
    return _draft(found, rank, text, _FIX, calls)


def _origin(call: CollectiveCall) -> tuple[object, ...]:
    return call.place.module, call.place.source, call.carries


def _signs_of_being_skipped(found: Mismatch, rank: int) -> tuple[bool, bool, int]:
    """That a rank's call is the one that the others left out, the surest first: they never make it later."""
    call, collective = found.calls[rank]
    made_later: set[object] = set()
    for other, calls in found.channel.calls.items():
        if other != rank:
            made_later.update(_origin(made.call) for made in calls[found.position :])
    in_forward = collective.kind != "barrier" and call.phase == "forward"
    return _origin(call) not in made_later, in_forward, len(found.channel.calls[rank])
