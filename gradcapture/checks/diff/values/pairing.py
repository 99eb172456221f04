"""One group's tensors, by the reference's names: whole on its side, and in pieces on the run's."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from gradcapture.checks.diff.sides import Group
from gradcapture.checks.diff.values.layouts import Fit, arrangements, best_fit, by_placements, poolings
from gradcapture.checks.diff.values.names import Renaming, module_renaming, renamings
from gradcapture.checks.diff.values.tensors import Tensor, distance, named, stacked
from gradcapture.checks.diff.values.tolerance import Tolerance, storage_rtol
from gradcapture.ir import Graph, Snapshot, State

Found = tuple[Graph, Snapshot]
Table = Callable[[Graph, str], Snapshot | None]


def before(graph: Graph, name: str) -> Snapshot | None:
    return graph.parameters.get(name)


def after(graph: Graph, name: str) -> Snapshot | None:
    return graph.parameters[name].after


def gradient(graph: Graph, name: str) -> Snapshot | None:
    return graph.gradients.get(name)


class Pairing:
    def __init__(self, group: Group, tolerance: Tolerance, renamed: dict[int, Renaming]) -> None:
        """`renamed` has what earlier steps showed, and gains what this one does."""
        self.group, self.tolerance = group, tolerance
        self.reference, self.run, self.alike = group.reference, group.run, group.alike
        self.states: dict[str, State] = {}
        for graph in self.reference:
            self.states.update({name: state for name, state in graph.parameters.items() if name not in self.states})
        if new := [graph for graph in self.run if graph.rank not in renamed and not self.alike]:
            renamed.update(renamings(self.states, new))
        self.holders: dict[str, list[tuple[Graph, str]]] = defaultdict(list)
        """For each of the reference's parameters, the run's graphs that hold it, and their names for it."""
        self.own_names: dict[Graph, dict[str, list[str]]] = {graph: {} for graph in self.run}
        """The same by graph: for each of the reference's parameters that it holds, its names for it."""
        strangers: dict[str, None] = {}
        self._modules: dict[Graph, dict[str, str]] = {}
        for graph in self.run:
            renaming = {} if self.alike else renamed[graph.rank]
            self._modules[graph] = module_renaming(self.states, graph, renaming)
            for name in graph.parameters:
                to = name if self.alike else renaming.get(name)
                if to is not None and to in self.states:
                    self.holders[to].append((graph, name))
                    self.own_names[graph].setdefault(to, []).append(name)
                elif name in graph.gradients:
                    strangers[name] = None
        self.strangers = list(strangers)

    def module(self, graph: Graph, module: str) -> str:
        """The reference's name for a module of either side."""
        known, path = self._modules.get(graph, {}), module
        while known and path not in known and path:
            path = path.rpartition(".")[0]
        if path not in known:
            return module
        return ".".join(filter(None, (known[path], module[len(path) :].lstrip("."))))

    def tensors(self, found: Iterable[Found], placements: bool = True) -> list[Tensor]:
        """Joined as far as their placements allow. Empty if one has no fingerprint."""
        pieces = [named(graph, snapshot) for graph, snapshot in found]
        return self.joined(pieces, placements)

    def joined(self, pieces: Sequence[Tensor | None], placements: bool = True) -> list[Tensor]:
        known = [piece for piece in pieces if piece is not None]
        if len(known) < len(pieces):
            return []
        return by_placements(known) if placements and not self.alike else [replace(p, sharding=None) for p in known]

    def held(self, table: Table, name: str) -> list[Found]:
        found = ((graph, table(graph, own)) for graph, own in self.holders.get(name, ()))
        return [(graph, snapshot) for graph, snapshot in found if snapshot is not None]

    def pieces(self, table: Table, name: str) -> list[Tensor]:
        return self.tensors(self.held(table, name))

    def whole(self, table: Table, name: str) -> Tensor | None:
        """The reference's tensor. None if its own ranks split the parameter in a way that nothing declares."""
        graphs = [graph for graph in self.reference if name in graph.parameters]
        if len(graphs) > 1:
            starts = self.tensors((graph, graph.parameters[name]) for graph in graphs)
            if not starts or not all(_equal(starts[0], other) for other in starts[1:]):
                return None
        found = ((graph, table(graph, name)) for graph in graphs)
        copies = self.tensors((graph, snapshot) for graph, snapshot in found if snapshot is not None)
        return copies[0] if copies and not copies[0].summed else None


def _equal(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and distance(a, b) <= storage_rtol(a.dtype) * a.stats.norm


def of_batch(pieces: Sequence[Tensor]) -> Tensor | None:
    """The reference's activation. If it ran in several parts too, they are taken as consecutive rows."""
    distinct = list({(piece.shape, piece.stats.hash): piece for piece in pieces}.values())
    if len(distinct) > 1:
        return stacked(distinct, 0) if all(piece.shape for piece in distinct) else None
    return distinct[0] if distinct and not distinct[0].summed else None


def fit_in_any_order(reference: Tensor, pieces: Sequence[Tensor], rtol: float, atol: float = 0.0) -> Fit | None:
    """In order if possible. Smaller pieces may also hold the same elements in an order that we cannot see."""
    fit = best_fit(reference, arrangements(reference.shape, pieces), rtol, atol)
    if (fit and fit.agrees) or all(piece.shape == reference.shape for piece in pieces):
        return fit
    unordered = best_fit(reference, poolings(reference.numel, pieces), rtol, atol)
    return unordered if unordered and (unordered.agrees or fit is None) else fit
