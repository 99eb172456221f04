"""One group's tensors, by the reference's names: whole on its side, and in pieces on the run's."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from gradcapture.analysis.flow import Flow
from gradcapture.checks.diff.sides import GraphGroup
from gradcapture.checks.diff.values.renaming import Renaming, module_renaming, renamings
from gradcapture.checks.diff.values.shards import by_placements
from gradcapture.checks.diff.values.tensors import TensorSummary, distance, snapshot_summary, stacked
from gradcapture.checks.diff.values.tolerance import Tolerance, storage_rtol
from gradcapture.ir import Graph, Snapshot, State
from gradcapture.ir.matching import is_point_to_point

GraphSnapshot = tuple[Graph, Snapshot]
SnapshotLookup = Callable[[Graph, str], Snapshot | None]
"""Gives one of a parameter's tensors, by its name in that graph: `before`, `after` or `gradient`."""


def before(graph: Graph, name: str) -> Snapshot | None:
    return graph.parameters.get(name)


def after(graph: Graph, name: str) -> Snapshot | None:
    return graph.parameters[name].after


def gradient(graph: Graph, name: str) -> Snapshot | None:
    return graph.gradients.get(name)


class PairedTensors:
    def __init__(self, group: GraphGroup, tolerance: Tolerance, renamed: dict[int, Renaming]) -> None:
        """`renamed` has what earlier steps showed, and gains what this one does."""
        self.group = group
        self.tolerance = tolerance
        self.reference = group.reference
        self.run = group.run
        self.same_plan = group.same_plan
        self._reference_flow = Flow(self.reference[0])
        self.states: dict[str, State] = {}
        """The reference's parameters, each from the first rank that has it."""
        for graph in self.reference:
            for name, state in graph.parameters.items():
                self.states.setdefault(name, state)
        new_ranks = [graph for graph in self.run if graph.rank not in renamed]
        if new_ranks and not self.same_plan:
            renamed.update(renamings(self.states, new_ranks))

        self.holders: dict[str, list[tuple[Graph, str]]] = defaultdict(list)
        """For each of the reference's parameters, the run's graphs that hold it, and their names for it."""
        self.own_names: dict[Graph, dict[str, list[str]]] = {graph: {} for graph in self.run}
        """The same by graph: for each of the reference's parameters that it holds, its names for it."""
        self._modules: dict[Graph, dict[str, str]] = {}
        unmatched = []
        idle_copies = {} if self.same_plan else _idle_copies(self.run, renamed)
        for graph in self.run:
            renaming = {} if self.same_plan else renamed[graph.rank]
            self._modules[graph] = module_renaming(self.states, graph, renaming, self._users)
            for own_name in graph.parameters:
                if own_name in idle_copies.get(graph, ()):
                    continue
                reference_name = own_name if self.same_plan else renaming.get(own_name)
                if reference_name is not None and reference_name in self.states:
                    self.holders[reference_name].append((graph, own_name))
                    self.own_names[graph].setdefault(reference_name, []).append(own_name)
                elif own_name in graph.gradients:
                    unmatched.append(own_name)
        self.unmatched = list(dict.fromkeys(unmatched))
        """The parameters that the run trains and the reference lacks."""

    def _users(self, name: str) -> list[str]:
        return [node.module for node in self._reference_flow.uses.get(name, ())]

    def module(self, graph: Graph, module: str) -> str:
        """The reference's name for a module of either side."""
        renamed = self._modules.get(graph)
        if not renamed:
            return module
        parent = module
        while parent and parent not in renamed:
            parent = parent.rpartition(".")[0]
        if parent not in renamed:
            return module
        rest = module.removeprefix(parent).lstrip(".")
        return ".".join(filter(None, (renamed[parent], rest)))

    def tensors(self, found: Iterable[GraphSnapshot], placements: bool = True) -> list[TensorSummary]:
        """Joined as far as their placements allow. Empty if one has no fingerprint."""
        pieces = [snapshot_summary(graph, snapshot) for graph, snapshot in found]
        return self.joined(pieces, placements)

    def joined(self, pieces: Sequence[TensorSummary | None], placements: bool = True) -> list[TensorSummary]:
        known = [piece for piece in pieces if piece is not None]
        if len(known) < len(pieces):
            return []
        if placements and not self.same_plan:
            return by_placements(known)
        return [replace(piece, sharding=None) for piece in known]

    def held(self, lookup: SnapshotLookup, name: str) -> list[GraphSnapshot]:
        """The run's snapshots of one of the reference's parameters."""
        found = []
        for graph, own_name in self.holders.get(name, ()):
            if snapshot := lookup(graph, own_name):
                found.append((graph, snapshot))
        return found

    def pieces(self, lookup: SnapshotLookup, name: str) -> list[TensorSummary]:
        """The run's pieces of the tensor."""
        return self.tensors(self.held(lookup, name))

    def whole(self, lookup: SnapshotLookup, name: str) -> TensorSummary | None:
        """The reference's tensor. None if its own ranks split the parameter in a way that nothing declares."""
        graphs = [graph for graph in self.reference if name in graph.parameters]
        if len(graphs) > 1:
            starts = self.tensors((graph, graph.parameters[name]) for graph in graphs)
            if not starts or not all(_equal(starts[0], other) for other in starts[1:]):
                return None
        found = []
        for graph in graphs:
            if snapshot := lookup(graph, name):
                found.append((graph, snapshot))
        copies = self.tensors(found)
        if not copies or copies[0].summed:
            return None
        return copies[0]


def _idle_copies(graphs: Sequence[Graph], renamed: dict[int, Renaming]) -> dict[Graph, set[str]]:
    """For each pipeline stage, the parameters that it holds and never uses, and that another rank trains."""
    trained = {renamed[graph.rank].get(name) for graph in graphs for name in graph.gradients} - {None}
    idle = {}
    for graph in graphs:
        names = [name for name in graph.parameters if name not in graph.gradients]
        names = [name for name in names if renamed[graph.rank].get(name) in trained]
        if not names or not any(node.collective and is_point_to_point(node.collective) for node in graph.nodes):
            continue
        used = {value.storage for node in graph.nodes if node.phase == "forward" for value in node.reads}
        idle[graph] = {name for name in names if graph.parameters[name].value.storage not in used}
    return idle


def _equal(a: TensorSummary, b: TensorSummary) -> bool:
    return a.shape == b.shape and distance(a, b) <= storage_rtol(a.dtype) * a.stats.norm


def whole_batch(pieces: Sequence[TensorSummary]) -> TensorSummary | None:
    """The reference's activation. If it ran in several parts too, they are taken as consecutive rows."""
    by_contents = {(piece.shape, piece.stats.hash): piece for piece in pieces}
    distinct = list(by_contents.values())
    if not distinct:
        return None
    if len(distinct) == 1:
        return None if distinct[0].summed else distinct[0]
    has_rows = all(piece.shape for piece in distinct)
    return stacked(distinct, 0) if has_rows else None
