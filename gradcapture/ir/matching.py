"""Pairs up the nodes with which different ranks took part in the same collective."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from msgspec import Struct

from gradcapture.ir.graph import Graph
from gradcapture.ir.node import Collective, Node


class Match(Struct, eq=False):
    """One collective, or one send with its receive, paired as the backend pairs them: by group and order."""

    ranks: tuple[int, ...]
    """Who must take part: the group, or (sender, receiver)."""
    nodes: dict[int, Node]
    """By rank. A rank is absent if it was not captured, or never made the call."""

    @property
    def missing(self) -> list[int]:
        return [rank for rank in self.ranks if rank not in self.nodes]


def match_collectives(graphs: Iterable[Graph]) -> list[Match]:
    """Match the graphs of one step, one for each rank. Ranks that call different kinds still match, as they do live."""
    matches: dict[tuple[object, ...], Match] = {}
    from_anyone: list[tuple[int, Node, Collective]] = []
    for graph in graphs:
        for node in graph.nodes:
            collective = node.collective
            if collective is None:
                continue
            ranks, pair = collective.ranks, None
            if collective.kind in ("send", "recv"):
                if collective.peer is None:
                    from_anyone.append((graph.rank, node, collective))
                    continue
                ranks = pair = (graph.rank, collective.peer)[:: 1 if collective.kind == "send" else -1]
            key = (collective.ranks, collective.group, collective.tag, pair, collective.position)
            matches.setdefault(key, Match(ranks, {})).nodes[graph.rank] = node
    return [*matches.values(), *_match_open_receives(from_anyone, matches.values())]


def _match_open_receives(receives: list[tuple[int, Node, Collective]], matches: Iterable[Match]) -> list[Match]:
    """Give each receive from anyone the next unmatched send, if all those come from one rank. Returns the rest."""
    sends: dict[tuple[object, ...], list[Match]] = defaultdict(list)
    for match in matches:
        sent = match.nodes[match.ranks[0]].collective if match.ranks[0] in match.nodes else None
        if sent and sent.kind == "send" and match.missing:
            sends[sent.ranks, sent.group, sent.tag, sent.peer].append(match)
    unmatched = []
    for rank, node, collective in receives:
        candidates = sends[collective.ranks, collective.group, collective.tag, rank]
        if len({match.ranks[0] for match in candidates}) == 1:
            candidates.pop(0).nodes[rank] = node
        else:
            unmatched.append(Match((rank,), {rank: node}))
    return unmatched
