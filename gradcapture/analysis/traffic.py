"""One step's collectives, paired across ranks as the backend pairs them, and who waits for whom."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping

from msgspec import Struct

from gradcapture.analysis.calls import Call
from gradcapture.analysis.summary import Summary
from gradcapture.ir import Collective, Run
from gradcapture.text.wording import op_at, ranks_do, some

Entry = tuple[Call, Collective]
_SHOWN = 4


class Channel(Struct, eq=False):
    """Calls that pair up in order: a group's collectives, or the sends and receives from one rank to another."""

    ranks: tuple[int, ...]
    direct: bool
    calls: dict[int, list[Entry]]

    def __len__(self) -> int:
        return max(map(len, self.calls.values()))

    def at(self, position: int) -> dict[int, Entry]:
        return {rank: calls[position] for rank, calls in sorted(self.calls.items()) if position < len(calls)}

    def describe(self, position: int) -> str:
        if self.direct:
            return f"message {position + 1} from rank {self.ranks[0]} to rank {self.ranks[1]}"
        return f"collective {position + 1} of the group of {some('rank', self.ranks)}"


class Traffic:
    def __init__(self, run: Run, step: int, summaries: Mapping[int, Summary]) -> None:
        self._run, self._step, self._summaries = run, step, summaries
        lines: dict[tuple[object, ...], Channel] = {}
        self.open_receives: dict[int, list[Entry]] = defaultdict(list)
        """Receives from any rank, which have no line."""
        for rank, summary in summaries.items():
            for entry in zip(summary.structure.calls, summary.collectives, strict=True):
                collective, pair = entry[1], None
                if collective.kind in ("send", "recv"):
                    if collective.peer is None:
                        self.open_receives[rank].append(entry)
                        continue
                    pair = (rank, collective.peer) if collective.kind == "send" else (collective.peer, rank)
                key = id(collective.ranks), collective.group, collective.tag, pair  # equal groups are one object
                if key not in lines:
                    lines[key] = Channel(pair or collective.ranks, pair is not None, {})
                lines[key].calls.setdefault(rank, []).append(entry)
        self.lines = [line for line in lines.values() if not (line.direct and line.ranks[1] in self.open_receives)]

    def absent(self, line: Channel, position: int) -> list[int]:
        """The members that are known not to have made this call in this step."""
        return [rank for rank in line.ranks if position >= len(line.calls.get(rank, ())) and self._is_known(rank)]

    def _is_known(self, rank: int) -> bool:
        info = self._run.info.get(rank)
        never_began = info is not None and (info.last_step is None or info.last_step < self._step)
        return rank in self._summaries or never_began

    def stuck(self, rank: int) -> Entry | None:
        """The first collective that a rank entered and did not see the end of."""
        summary = self._summaries.get(rank)
        entries = zip(summary.structure.calls, summary.collectives, strict=True) if summary else ()
        return next((entry for entry in entries if not entry[0].done), None)

    def states(self, ranks: Iterable[int]) -> str:
        """What these ranks did instead of coming."""
        parties: dict[str, list[int]] = defaultdict(list)
        for rank in ranks:
            parties[self._state(rank)].append(rank)
        return "; ".join(f"{some('rank', own)} {state}" for state, own in list(parties.items())[:_SHOWN])

    def _state(self, rank: int) -> str:
        info, summary = self._run.info[rank], self._summaries.get(rank)
        if summary is None:
            return "never began this step" + (f" ({info.error})" if info.error else "")
        if entry := self.stuck(rank):
            call, collective = entry
            awaited = [collective.peer] if collective.kind in ("send", "recv") else collective.ranks
            others = [other for other in awaited if other is not None and other != rank]
            return f"waited for {some('rank', others) if others else 'any rank'} in {call.describe(collective)}"
        if summary.structure.ended:
            return "ran the step to its end without it"
        last = f" after {op_at(summary.structure.last)}" if summary.structure.last.op else ""
        return f"raised {info.error}{last}" if info.error else f"stopped{last}"


def describe_calls(entries: Mapping[int, Entry]) -> str:
    """ "ranks 0-2 call all_reduce ...; rank 3 calls ..."."""
    parties: dict[str, list[int]] = defaultdict(list)
    for rank, (call, collective) in entries.items():
        parties[call.describe(collective)].append(rank)
    parts = [f"{ranks_do(ranks, 'call')} {text}" for text, ranks in parties.items()]
    return "; ".join(parts[:_SHOWN]) + ("; and so on" if parts[_SHOWN:] else "")
