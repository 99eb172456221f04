"""Gradients that a step names without having computed them: what an earlier step left in `.grad`."""

from __future__ import annotations

from gradcapture.ir import Graph, Node, Snapshot
from gradcapture.ir.ops import stem
from gradcapture.passes.select.local import WriteHistory

_CLEARS = {"zero_", "_foreach_zero_"}


def leftover_gradients(graph: Graph) -> set[str]:
    """The parameters whose gradient the step did not touch, or only cleared or scaled in place."""
    # A traced gradient may be the very tangent that was given, and a selection holds only what passed this test.
    if graph.origin in ("traced", "compiled") or graph.selection:
        return set()
    writers = graph.dataflow.snapshot_writers
    doubtful = {
        name: gradient
        for name, gradient in graph.gradients.items()
        if gradient.value.numel and not any(map(_delivers, writers[gradient]))
    }
    if not doubtful:
        return set()
    history = WriteHistory(graph)
    return {name for name, gradient in doubtful.items() if _is_left_over(gradient, history)}


def _delivers(node: Node) -> bool:
    """What a collective wrote may have been computed by another rank."""
    return node.phase == "backward" or node.collective is not None


def _is_left_over(gradient: Snapshot, history: WriteHistory) -> bool:
    at = gradient.at
    while node := history.last_writer(gradient.value, at):
        if _delivers(node):
            return False
        if stem(node.op) in _CLEARS:
            return True
        if history.source(node, gradient.value) is not gradient.value:
            return False
        at = node.id
    return True
