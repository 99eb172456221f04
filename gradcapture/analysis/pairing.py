"""Finds the first place in each line of collectives at which the ranks do not mean the same thing."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Literal

from msgspec import Struct

from gradcapture.analysis.calls import Call
from gradcapture.analysis.groups import by_value
from gradcapture.analysis.traffic import Channel, Entry
from gradcapture.checks.step import StepSummary

_SYMMETRIC = {"all_reduce", "all_gather", "reduce_scatter", "all_to_all"}


class Break(Struct):
    line: Channel
    position: int
    kind: Literal["absent", "crossed", "arguments", "unaligned"]
    """Some ranks never came; they came from different places; they disagree on an argument; or the steps that were
    captured begin at different points, so that nothing can be said."""
    detail: str = ""

    @property
    def entries(self) -> dict[int, Entry]:
        return self.line.at(self.position)


@lru_cache(maxsize=1)
def breaks(step: StepSummary) -> list[Break]:
    """The first break of each line, in the order in which they happened."""
    found = [each for line in step.traffic.lines if (each := next(_breaks(step, line), None))]
    return sorted(found, key=lambda each: (each.kind == "absent", min(call.index for call, _ in each.entries.values())))


def _breaks(step: StepSummary, line: Channel) -> Iterator[Break]:
    finished = all(step.run.info[rank].outcome == "finished" for rank in line.calls)
    for position in range(len(line)):
        entries = line.at(position)
        stuck = not all(call.done for call, _ in entries.values())
        detail = _disagreement(line, entries)
        if detail == "kind" and finished and not stuck:
            yield Break(line, position, "unaligned")  # no backend would have let these through as a pair
        elif not line.direct and (detail == "kind" or _crossed(step, line, entries, bool(detail))):
            yield Break(line, position, "crossed", detail)
        elif detail:
            yield Break(line, position, "arguments", detail)
        elif absent := step.traffic.absent(line, position):
            # A rank that was killed loses the end of its recording, but never a collective that it entered.
            if stuck or not all(call.late for call, _ in entries.values()):
                through = not stuck and any(collective.kind != "send" for _, collective in entries.values())
                calm = finished and all(step.run.info[rank].outcome == "finished" for rank in absent)
                rooted = all(collective.kind not in _SYMMETRIC for _, collective in entries.values())
                yield Break(line, position, "unaligned" if through and calm and rooted else "absent")
            return


def _purpose(call: Call) -> tuple[object, ...]:
    """What a call is for, in terms that are the same on all ranks that run the same code."""
    if call.by:
        return call.by, call.carries
    return str(call.place.source), call.carries or call.place.module


def _crossed(step: StepSummary, line: Channel, entries: Mapping[int, Entry], disagree: bool) -> bool:
    """Calls from different places can be meant for each other: `if rank == 0`, or two pipeline stages.

    They are not if one rank makes the other's call at another time, or has the module that the other's is for.
    """
    parties = by_value({rank: _purpose(call) for rank, (call, _) in entries.items()}) if _varied(entries) else []
    for party in parties[1:]:
        a, b = parties[0][0], party[0]
        if (
            not disagree
            and entries[a][1].kind not in _SYMMETRIC
            and entries[a][0].place.source != entries[b][0].place.source
        ):
            continue
        if (step.summaries[a].fed_by is None) != (step.summaries[b].fed_by is None):
            continue
        for rank, other in ((a, b), (b, a)):
            if _purpose(entries[rank][0]) in {_purpose(call) for call, _ in line.calls[other]}:
                return True
        first, second = entries[a][0], entries[b][0]
        differ = (first.by, first.carries or first.place.module) != (second.by, second.carries or second.place.module)
        if differ and _has(step, b, first) and _has(step, a, second):
            return True
    return False


def _varied(entries: Mapping[int, Entry]) -> bool:
    return len({id(call) for call, _ in entries.values()}) > 1


def _has(step: StepSummary, rank: int, call: Call) -> bool:
    names = step.summaries[rank].holdings
    if call.carries:
        return all(name in names for name in call.carries)
    return bool(call.place.module) and any(name.startswith(f"{call.place.module}.") for name in names)


def _disagreement(line: Channel, entries: Mapping[int, Entry]) -> str:
    """The first argument on which the ranks disagree, or ""."""
    calls = [call for call, _ in entries.values()]
    collectives = [collective for _, collective in entries.values()]
    kind = collectives[0].kind
    if not line.direct and any(each.kind != kind for each in collectives):
        return "kind"
    if kind == "barrier":
        return ""
    if len({call.dtype for call in calls if call.dtype}) > 1:
        return "dtype"
    if not line.direct and len({each.peer for each in collectives}) > 1:
        return "root"
    if len({each.reduce_op for each in collectives}) > 1:
        return "reduce op"
    return "" if _sizes_fit(kind, line, entries) else "size"


def _sizes_fit(kind: str, line: Channel, entries: Mapping[int, Entry]) -> bool:
    calls = {rank: call for rank, (call, _) in entries.items()}
    if kind == "all_to_all":
        seats = {rank: seat for seat, rank in enumerate(line.ranks)}
        out = {rank: _shares(call.sent, each.send_splits, len(seats)) for rank, (call, each) in entries.items()}
        into = {rank: _shares(call.received, each.receive_splits, len(seats)) for rank, (call, each) in entries.items()}
        return all(out[a][seats[b]] == into[b][seats[a]] for a in out for b in into if out[a] and into[b])
    if kind in ("all_gather", "gather", "reduce_scatter", "scatter"):
        gathers = "gather" in kind
        wholes = {sum(whole) for call in calls.values() if (whole := call.received if gathers else call.sent)}
        shares = [call.sent if gathers else call.received for call in calls.values()]
        if len(wholes) == 1 and len(calls) == len(line.ranks) and all(shares):
            return sum(map(sum, shares)) in wholes
        return len(wholes) <= 1 and (bool(wholes) or len({sum(share) for share in shares if share}) <= 1)
    return len({sum(call.sent or call.received) for call in calls.values()}) == 1


def _shares(sizes: tuple[int, ...], splits: tuple[int, ...], members: int) -> list[int]:
    """The elements that go to, or come from, each member. Empty if the recording ends before that is known."""
    if len(sizes) != 1:
        return list(sizes) if len(sizes) == members else []
    rows = list(splits) if len(splits) == members else [1] * members
    return [sizes[0] * count // (sum(rows) or 1) for count in rows]
