"""Checks that a graph keeps the rules of the graph type. Every pass must return one that does."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from gradcapture.analysis.parcels import Key, parcels
from gradcapture.errors import GradcaptureError
from gradcapture.ir import Graph, Node, Storage, Value
from gradcapture.ir.matching import match_collectives
from gradcapture.ir.memory import span
from gradcapture.passes.relink import all_values


class InvalidGraph(GradcaptureError):
    """A graph contradicts itself: it was damaged, or changed by a faulty pass."""


def validate(*graphs: Graph) -> None:
    """Raise InvalidGraph for the first problem. Several graphs must be ranks of one step, with matching collectives."""
    for graph in graphs:
        for problem in itertools.chain(_values(graph), _order(graph), _references(graph)):
            raise InvalidGraph(f"the graph of rank {graph.rank}, step {graph.step} is not valid: {problem}")
    if len(graphs) > 1:
        for problem in _collectives(graphs):
            raise InvalidGraph(f"the graphs of step {graphs[0].step} do not fit together: {problem}")


def _values(graph: Graph) -> Iterator[str]:
    values: dict[int, Value] = {}
    storages: dict[int, Storage] = {}
    for value in all_values(graph):
        storage = value.storage
        if value.id < 0 or values.setdefault(value.id, value) is not value:
            yield f"{value} has no id of its own"
        if storages.setdefault(storage.id, storage) is not storage:
            yield f"two storages have the id {storage.id}"
        if len(value.shape) != len(value.strides):
            yield f"{value} has strides {value.strides}"
        elif value.numel and value.layout == "strided":
            start, stop = span(value)
            if start < 0 or stop > storage.nbytes:
                yield f"{value} covers bytes {start} to {stop} of a storage of {storage.nbytes}"


def _order(graph: Graph) -> Iterator[str]:
    for before, node in itertools.pairwise(graph.nodes):
        if node.id <= before.id:
            yield f"{node.describe()} comes after node {before.id}"
    made: set[Storage] = set()
    launched: set[int] = set()
    for node in graph.nodes:
        for value in node.inputs:
            for part in value.parts or (value,):
                if part.numel and not part.storage.external and part.storage not in made:
                    yield f"{node.describe()} uses {value} before any node allocates it"
        made.update(part.storage for value in (*node.outputs, *node.writes) for part in (value, *value.parts))
        if node.wait and node.wait.collective is not None and node.wait.collective not in launched:
            yield f"{node.describe()} waits for node {node.wait.collective}, which is no earlier collective"
        if node.collective:
            launched.add(node.id)
            if graph.rank not in node.collective.ranks:
                yield f"{node.describe()} runs on ranks {node.collective.ranks}"
        yield from _counts(node)
    for snapshot in graph.snapshots():
        for part in snapshot.value.parts or (snapshot.value,):
            if part.numel and not part.storage.external and part.storage not in made:
                yield f"no node allocates {snapshot.name!r}"


def _counts(node: Node) -> Iterator[str]:
    for field, values in (("stats", node.writes), ("saved", node.writes), ("sent", node.reads)):
        if len(getattr(node, field)) not in (0, len(values)):
            yield f"{node.describe()} has {len(getattr(node, field))} `{field}` entries for {len(values)} tensors"


def _references(graph: Graph) -> Iterator[str]:
    calls = {None, *graph.calls}
    regions = {None, *graph.regions}
    for node in graph.nodes:
        if node.call not in calls or node.region not in regions:
            yield f"{node.describe()} belongs to a Function call or region that the graph does not list"
    for call in graph.calls:
        if call.parent not in calls:
            yield f"the caller of Function {call.name} is not listed"


def _collectives(graphs: Sequence[Graph]) -> Iterator[str]:
    present = {graph.rank for graph in graphs}
    for match in match_collectives(graphs):
        rank, node = next(iter(match.nodes.items()))
        if absent := present.intersection(match.missing):
            yield f"{node.describe()} on rank {rank} has no partner on rank {min(absent)}"
        sizes: dict[Key, int] = {}
        for rank, node in match.nodes.items():
            carried = parcels(node, rank)
            if carried is None:
                yield f"the tensors of {node.describe()} on rank {rank} do not fit its kind of collective"
                continue
            for key, part in (*carried.sends.items(), *carried.receives.items()):
                if not part.parts and sizes.setdefault(key, part.nbytes) != part.nbytes:
                    yield f"{node.describe()} on rank {rank} moves {part.nbytes} bytes where others move {sizes[key]}"
