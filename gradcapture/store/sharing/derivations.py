"""Keeps the results of `Graph.derive`, each with what another file must have in common to get the same."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

from msgspec import structs

from gradcapture.ir import Gap, Graph
from gradcapture.store.records import RankPart
from gradcapture.store.sharing.graph_file import GraphFile
from gradcapture.store.sharing.watched_graph import Varying, watched_graph
from gradcapture.store.sharing.watching import ReadLog
from gradcapture.store.stream import reporting_damage

T = TypeVar("T")
_MAX_KEPT = 8


class Derivation:
    """The results of functions on one file's graph, and what they read of it."""

    def __init__(self, file: GraphFile, gaps: list[Gap], varying: Varying) -> None:
        self.file = file
        self.gaps = gaps
        self.varying = varying
        self.log = ReadLog(file)
        self.results: dict[Callable[[Graph], Any], Any] = {}

    def holds_for(self, file: GraphFile, gaps: list[Gap]) -> bool:
        """Each entry of the rank's own part is equal in both files, or was watched."""
        if gaps != self.gaps or file.outline != self.file.outline or _common_header(file) != _common_header(self.file):
            return False
        return self.varying.covers(_differences(self.file.part, file.part)) and self.log.holds_for(file)


class Derivations:
    """Those of one program."""

    def __init__(self, first: RankPart) -> None:
        self.kept: deque[Derivation] = deque(maxlen=_MAX_KEPT)
        self._last = first
        self._varying = Varying()

    def begin(self, file: GraphFile, gaps: list[Gap]) -> Derivation:
        """Watching every offset and signature would be slow, so it is those that have differed so far."""
        self._varying = self._varying.union(_differences(self._last, file.part))
        self._last = file.part
        self.kept.appendleft(Derivation(file, gaps, self._varying))
        return self.kept[0]


class Deriver:
    """`Graph.derive` for one file."""

    def __init__(self, file: GraphFile, gaps: list[Gap], derivations: Derivations) -> None:
        self._file = file
        self._gaps = list(gaps)
        self._derivations = derivations
        self._own: tuple[Derivation, Graph] | None = None

    def derive(self, function: Callable[[Graph], T]) -> T:
        for derivation in self._derivations.kept:
            if function in derivation.results and derivation.holds_for(self._file, self._gaps):
                return derivation.results[function]
        if self._own is None:
            derivation = self._derivations.begin(self._file, self._gaps)
            with reporting_damage(self._file.path), derivation.log.opened():
                self._own = derivation, watched_graph(self._file, self._gaps, derivation.varying, derivation.log)
        derivation, graph = self._own
        # Copying reads whatever watched value the function put into its result, and leaves the plain one.
        with derivation.log.opened():
            result = derivation.results[function] = copy.deepcopy(function(graph))
        return result


def _common_header(file: GraphFile) -> object:
    """The header without the fields that are watched."""
    header = file.part.header
    assert header is not None
    global_step = None if header.global_step is None else 0
    return structs.replace(header, rank=0, step=0, global_step=global_step, environment={})


def _differences(a: RankPart, b: RankPart) -> Varying:
    offsets = frozenset(id for id, _ in a.offsets.items() ^ b.offsets.items())
    pairs = enumerate(zip(a.signatures, b.signatures, strict=False))
    return Varying(offsets, frozenset(number for number, (first, second) in pairs if first != second))
