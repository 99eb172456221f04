"""Saved activations: the bytes that backward reads of the forward pass's results and inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from gradcapture.analysis.masks import EVERYBODY, Mask, MaskedBytes, intersection
from gradcapture.ir import Graph, Node, Snapshot, Storage
from gradcapture.ir.traversal import in_time_order


def weight_storages(graph: Graph) -> set[Storage]:
    """The storages of parameters and buffers, and of the copies that FSDP gathers."""
    storages = set()
    for state in (*graph.parameters.values(), *graph.buffers.values()):
        storages.add(state.value.storage)
        storages.update(value.storage for value in state.gathered)
    return storages


def saved_activations(graph: Graph, selections: Mapping[int, Sequence[tuple[Mask, Node]]] | None = None) -> MaskedBytes:
    """Those of the whole graph, or of many selections from it at once. Weights and buffers do not count.

    `selections` has, by node id, each form in which the node is kept, after the mask of the selections that keep it so.
    """
    weights = weight_storages(graph)
    named = (*graph.inputs.values(), *graph.externals.values())
    inputs = [snapshot for snapshot in named if snapshot.phase != "backward"]
    activations = MaskedBytes()
    saved = MaskedBytes()
    for item in in_time_order(graph.nodes, inputs):
        if isinstance(item, Snapshot):
            activations.add(item.value, EVERYBODY)
            continue
        forms = ((EVERYBODY, item),) if selections is None else selections.get(item.id, ())
        for mask, node in forms:
            if item.phase == "forward":
                for value in node.writes:
                    activations.add(value, mask)
            elif item.phase == "backward":
                for storage, start, stop, holders in activations.within(node.reads):
                    if storage not in weights:
                        saved.mark(storage, start, stop, intersection(mask, holders))
                for value in node.writes:
                    activations.remove(value, mask)
    return saved
