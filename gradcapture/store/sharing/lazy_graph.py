"""A graph whose nodes and tables are built when they are first looked at."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from gradcapture.ir import Graph, Node
from gradcapture.store.builder import Builder
from gradcapture.store.reader import TABLES, changed_unseen, first_fields
from gradcapture.store.records import STATS_BYTES
from gradcapture.store.sharing.derivations import Derivations, Deriver
from gradcapture.store.sharing.graph_file import GraphFile
from gradcapture.store.stream import reporting_damage

T = TypeVar("T")
_LAZY_FIELDS = ("nodes", "calls", "regions", *TABLES)


class _Parts:
    """Builds each node once, whether it is asked for alone or with all the others."""

    def __init__(self, file: GraphFile) -> None:
        self.builder = Builder(file.shared.program, file.part, file.templates)
        self._file = file
        self._records = file.shared.program.nodes
        self._nodes: dict[int, Node] = {}

    def field(self, name: str) -> Any:
        if name == "nodes":
            return self.nodes(sorted(self._records))
        with reporting_damage(self._file.path):
            if name == "calls":
                return self.builder.calls()
            if name == "regions":
                return self.builder.regions()
            return self.builder.table(name)

    def node(self, id: int) -> Node:
        if id not in self._records:
            raise KeyError(id)
        return self._nodes.get(id) or self.nodes([id])[0]

    def nodes(self, ids: list[int]) -> list[Node]:
        missing = [id for id in ids if id not in self._nodes]
        with reporting_damage(self._file.path):
            self._nodes.update(zip(missing, self.builder.nodes(missing, self._records.__getitem__), strict=True))
        return [self._nodes[id] for id in ids]


class LazyGraph(Graph):
    """A copy from `dataclasses.replace` has all its fields, and neither of these two."""

    _parts: _Parts | None = None
    _deriver: Deriver | None = None

    def __getattr__(self, name: str) -> Any:
        if name not in _LAZY_FIELDS or self._parts is None:
            raise AttributeError(name)
        built = vars(self)[name] = self._parts.field(name)
        return built

    def node(self, id: int) -> Node:
        return super().node(id) if self._parts is None else self._parts.node(id)

    def derive(self, function: Callable[[Graph], T]) -> T:
        if self._deriver is not None:
            with contextlib.suppress(TypeError):  # C code, such as an encoder, refuses a watched value
                return self._deriver.derive(function)
        return function(self)


def _check_part(file: GraphFile) -> None:
    """What a plain read would stumble over, although nobody may look at it here."""
    part = file.part
    named = part.freed.keys() | {each.storage for each in part.contents}
    if not named <= file.shared.program.storages.keys():
        raise ValueError("it names a storage that does not exist")
    if set(map(len, part.stats.values())) - {STATS_BYTES}:
        raise ValueError("a fingerprint has the wrong size")


def lazy_graph(file: GraphFile, derivations: Derivations) -> Graph:
    """The graph of a file that is whole."""
    program = file.shared.program
    assert program.end is not None
    _check_part(file)
    graph = LazyGraph(**first_fields(program, file.part, file.path), replayable=program.end.replayable)
    for name in _LAZY_FIELDS:
        delattr(graph, name)
    graph._parts = _Parts(file)
    weakref.finalize(graph, graph._parts.builder.close)
    written = file.shared.written_storages(file.templates)
    graph.gaps += changed_unseen(graph, lambda storages: storages - written)
    graph._deriver = Deriver(file, graph.gaps, derivations)
    return graph
