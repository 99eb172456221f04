"""Pairs up the nodes with which different ranks took part in the same collective."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from msgspec import Struct

from gradcapture.ir.graph import Graph
from gradcapture.ir.node import Collective, Node


class ChannelKey(NamedTuple):
    """The backend pairs up the calls that have the same key, in the order in which each rank makes them."""

    members: tuple[int, ...]
    group: int
    tag: int
    endpoints: tuple[int, int] | None

    @property
    def ranks(self) -> tuple[int, ...]:
        """Who must take part: the group, or (sender, receiver)."""
        return self.endpoints or self.members


def is_point_to_point(collective: Collective) -> bool:
    return collective.kind in ("send", "recv")


def endpoints(collective: Collective, rank: int) -> tuple[int, int] | None:
    """(sender, receiver) of a send or receive that `rank` makes. None for other kinds, and if it names no peer."""
    if collective.peer is None or not is_point_to_point(collective):
        return None
    if collective.kind == "send":
        return rank, collective.peer
    return collective.peer, rank


def channel_key(collective: Collective, rank: int) -> ChannelKey | None:
    """None for a receive from anyone, whose channel is not known beforehand."""
    pair = endpoints(collective, rank)
    if pair is None and is_point_to_point(collective):
        return None
    return ChannelKey(collective.ranks, collective.group, collective.tag, pair)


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
    matches: dict[tuple[ChannelKey, int], Match] = {}
    open_receives: list[tuple[int, Node, Collective]] = []
    for graph in graphs:
        for node in graph.nodes:
            collective = node.collective
            if collective is None:
                continue
            key = channel_key(collective, graph.rank)
            if key is None:
                open_receives.append((graph.rank, node, collective))
            else:
                match = matches.setdefault((key, collective.position), Match(key.ranks, {}))
                match.nodes[graph.rank] = node
    return [*matches.values(), *_match_open_receives(open_receives, matches)]


def _match_open_receives(
    receives: list[tuple[int, Node, Collective]], matches: dict[tuple[ChannelKey, int], Match]
) -> list[Match]:
    """Give each receive from anyone the next unmatched send, if all those come from one rank. Returns the rest."""
    sends: dict[tuple[object, ...], list[Match]] = defaultdict(list)
    for (key, _), match in matches.items():
        if key.endpoints is not None:
            sender, receiver = key.endpoints
            if sender in match.nodes and receiver not in match.nodes:
                sends[key.members, key.group, key.tag, receiver].append(match)
    unmatched = []
    for rank, node, collective in receives:
        candidates = sends[collective.ranks, collective.group, collective.tag, rank]
        senders = {match.ranks[0] for match in candidates}
        if len(senders) == 1:
            candidates.pop(0).nodes[rank] = node
        else:
            unmatched.append(Match((rank,), {rank: node}))
    return unmatched
