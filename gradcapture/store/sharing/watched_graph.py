"""Builds a rank's graph so that every read of the rank's own part is noted."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from msgspec import structs

from gradcapture.ir import Fingerprint, Gap, Graph, Node, Storage, Value
from gradcapture.ir.value import collect_values
from gradcapture.store.builder import Builder
from gradcapture.store.reader import TABLES, first_fields
from gradcapture.store.records import RankPart, Shard
from gradcapture.store.sharing.graph_file import GraphFile
from gradcapture.store.sharing.watching import (
    ReadLog,
    Term,
    Watched,
    WatchedGroup,
    WatchedOffset,
    WatchedSequence,
    peek,
)


class Varying(NamedTuple):
    """The offsets and signatures to watch. A result serves only files in which all the others are equal."""

    offsets: frozenset[int] = frozenset()
    """The ids of their values."""
    signatures: frozenset[int] = frozenset()

    def union(self, other: Varying) -> Varying:
        return Varying(self.offsets | other.offsets, self.signatures | other.signatures)

    def covers(self, other: Varying) -> bool:
        return other.offsets <= self.offsets and other.signatures <= self.signatures


def watched_graph(file: GraphFile, gaps: list[Gap], varying: Varying, log: ReadLog) -> Graph:
    program = file.shared.program
    assert program.end is not None
    fields = first_fields(program, file.part, file.path)
    for name in ("rank", "step", "global_step", "environment", "saved"):
        fields[name] = _watch(fields[name], log)
    graph = Graph(**fields, replayable=program.end.replayable)
    graph.gaps = list(gaps)
    builder = _WatchingBuilder(file, varying, log)
    for node in builder.nodes(sorted(program.nodes), program.nodes.__getitem__):
        signature = program.nodes[node.id].signature
        graph.nodes.append(_watch_arguments(node, signature, log) if signature in varying.signatures else node)
    graph.calls = builder.calls()
    graph.regions = builder.regions()
    for table in TABLES:
        setattr(graph, table, builder.table(table))
    builder.close()
    return graph


def _watch(value: Any, log: ReadLog) -> Any:
    """For what hardly any two ranks have in common. Whether it is None is in `GraphFile.outline`."""
    if value is None:
        return None
    return WatchedSequence(value, log) if isinstance(value, tuple) else Watched(value, log)


class _WatchingBuilder(Builder):
    def __init__(self, file: GraphFile, varying: Varying, log: ReadLog) -> None:
        self._log = log
        own = file.part
        offsets = dict(own.offsets)
        for id in varying.offsets:
            offsets[id] = WatchedOffset(own.offsets.get(id, 0), log, Term(id, 1, 0))  # type: ignore[assignment]
        part = RankPart(
            groups=own.groups,  # see `groups`
            stats=own.stats,  # see `fingerprint`
            freed=own.freed,  # see `copy_storage`
            contents=own.contents,  # likewise
            offsets=offsets,
            shards=[Shard(_watch(shard.offset, log), _watch(shard.flat, log)) for shard in own.shards],
            peers={node: _watch(peer, log) for node, peer in own.peers.items()},
            rng={node: _watch(key, log) for node, key in own.rng.items()},
        )
        super().__init__(file.shared.program, part, file.templates)

    def groups(self) -> Iterable[Any]:
        return [WatchedGroup(members, self._log, number) for number, members in enumerate(self.part.groups)]

    def replica_list(self, group: int) -> Any:
        return WatchedGroup(list(self.part.groups[group]), self._log, group)

    def fingerprint(self, slot: int | None) -> Fingerprint | None:
        return _watch(super().fingerprint(slot), self._log)

    def copy_storage(self, id: int) -> Storage:
        storage = _WatchedStorage(*structs.astuple(super().copy_storage(id)))
        for name in ("freed", "saved"):
            setattr(storage, name, _Field(getattr(storage, name), self._log))
        return storage


class _Field(Watched):
    """Its owner hands out the plain value, for readers who ask `is None` or `type(x) is float`."""


def _read_field(owner: object, name: str) -> Any:
    value = object.__getattribute__(owner, name)
    return value._read() if type(value) is _Field else value


class _WatchedStorage(Storage):
    __getattribute__ = _read_field


class _WatchedNode(Node):
    """Which tensors it takes and returns is in `GraphFile.outline`, so asking for those alone is not noted."""

    __getattribute__ = _read_field

    @property
    def inputs(self) -> list[Value]:
        return collect_values((self._peek("args"), self._peek("kwargs")), [])

    @property
    def outputs(self) -> list[Value]:
        return collect_values((self._peek("result"),), [])

    def _peek(self, name: str) -> Any:
        return peek(object.__getattribute__(self, name))


def _signature(file: GraphFile, number: int) -> bytes:
    """Encoded, because as Python values 1, 1.0 and True are equal."""
    return bytes(file.part.signatures[number])


def _watch_arguments(node: Node, signature: int, log: ReadLog) -> Node:
    watched = _WatchedNode(*structs.astuple(node))
    for name in ("args", "kwargs", "result"):
        setattr(watched, name, _Field(getattr(node, name), log, (_signature, signature)))
    return watched
