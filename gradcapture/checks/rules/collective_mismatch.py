"""Ranks disagree on a collective's size, dtype, reduce op or root; or a send has no receive."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from gradcapture.analysis.groups import by_value
from gradcapture.analysis.pairing import Break, breaks
from gradcapture.analysis.traffic import describe_calls
from gradcapture.checks.rule import Draft, Rule
from gradcapture.checks.rules.skipped_collective import absent_draft
from gradcapture.checks.step import StepSummary
from gradcapture.text.wording import ranks_do

_FIXES = {
    "size": "Pad to a common size, or exchange the sizes first.",
    "dtype": "Cast to one dtype on every rank.",
    "root": "Pass the same global rank as the root everywhere.",
    "reduce op": "Pass the same op on every rank.",
}
_UNPAIRED = "Give each send one receive with the same peer and tag, in an order that lets one side go first."


class CollectiveMismatch(Rule):
    name = "collective-mismatch"
    follows = ("skipped-collective", "collective-mismatch", "unfinished-step", "recompute-differs")

    def across(self, step: StepSummary, drafts: Sequence[Draft]) -> Iterable[Draft]:
        for found in breaks(step):
            if found.kind == "arguments":
                yield _arguments(found)
            elif found.kind == "absent" and found.line.direct:
                yield absent_draft(step, found, _UNPAIRED)
        for rank, receives in step.traffic.open_receives.items():
            for call, collective in receives:
                others = [other for other in collective.ranks if other != rank and other in step.summaries]
                sends = (each for other in others for each in step.summaries[other].collectives if each.kind == "send")
                whole = len(others) + 1 == len(collective.ranks)
                if not call.done and whole and sum(each.peer == rank for each in sends) < len(receives):
                    text = f"nobody sends what {call.describe(collective)} waits for; {step.traffic.states(others)}."
                    yield Draft(
                        severity="error", text=text, fix=_UNPAIRED, place=call.place, ranks=(rank,), spreads=True
                    )


def _arguments(found: Break) -> Draft:
    entries = found.entries
    text = f"{found.line.describe(found.position)} has no agreed {found.detail}: {describe_calls(entries)}."
    if found.detail == "size" and any(collective.send_splits for _, collective in entries.values()):
        splits = [
            f"rank {rank} sends {list(each.send_splits)} rows and expects {list(each.receive_splits)}"
            for rank, (_, each) in list(entries.items())[:4]
        ]
        text += f" By member, {'; '.join(splits)}."
    if waiting := [rank for rank, (call, _) in entries.items() if not call.done]:
        text += f" {ranks_do(waiting, 'wait').capitalize()} there for a call that fits."
    odd = by_value({rank: call.describe(collective) for rank, (call, collective) in entries.items()})[-1][0]
    call = entries[odd][0]
    return Draft(
        severity="error",
        text=text,
        fix=_FIXES[found.detail],
        key=(found.detail, str(call.place.source)),
        place=call.place,
        parameters=call.carries,
        spreads=True,
        ranks=tuple(entries),
        rank=odd,
    )
