"""What a graph gives back when it is called as a function."""

from __future__ import annotations

import dataclasses
import re

from gradcapture.execute.functionalize.rewriter import is_view
from gradcapture.ir import Graph, Node, Snapshot, Storage, Value
from gradcapture.ir.ops import is_foreach, stem
from gradcapture.passes.select import targets

_SIDE_RESULT_WORD = re.compile(r"\w*(norm|pool|loss|dropout|attention)([123]d)?")
"""Words in the names of kernels, torch's or the user's, whose further results are kept alive only by autograd."""


def results(graph: Graph) -> dict[str, Snapshot]:
    """Outputs, then gradients as "NAME.grad", then the gradients of the markers that a selection was asked for."""
    named = dict(graph.outputs)
    for table in (graph.gradients, graph.local_gradients, graph.input_gradients):
        for name, snapshot in table.items():
            named.setdefault(f"{name}.grad", snapshot)
    known = targets.GradientNames(graph)
    for pattern in graph.selection:
        kind, glob = targets.resolve(pattern, [known]) or ("", "")
        if kind == "marker":
            for name in known.gradients(kind, glob):
                named |= _occurrences(name, graph.markers[name])
    return named


def _occurrences(name: str, snapshots: list[Snapshot]) -> dict[str, Snapshot]:
    """Numbered as the inputs of several calls are."""
    return {name + (f"@{item.occurrence}" if item.occurrence else ""): item for item in snapshots}


def with_results(graph: Graph) -> Graph:
    """Give outputs to the capture of a plain function, whose return value nobody saw.

    They are its marked results, and the new tensors that it left unused, or else the inputs that it changed.
    """
    if results(graph) or graph.selection or not graph.nodes:
        return graph
    end = graph.nodes[-1].id + 1
    outputs = {
        name: snapshot
        for marker, occurrences in graph.markers.items()
        for name, snapshot in _occurrences(marker, occurrences).items()
        if graph.dataflow.writers[snapshot] or not snapshot.value.storage.external
    }
    marked = {snapshot.value for snapshot in outputs.values()}
    values = [value for value in _left_over(graph) if value not in marked]
    names = ["output"] if len(values) == 1 else [f"output.{index}" for index in range(len(values))]
    outputs |= {name: Snapshot(name=name, value=value, at=end) for name, value in zip(names, values, strict=True)}
    return dataclasses.replace(graph, outputs=outputs)


def _side_results(node: Node) -> list[Value]:
    """The results that a kernel returns for its backward alone, such as a norm's mean."""
    if not node.grad_enabled or is_foreach(node.op):
        return []
    if not any(map(_SIDE_RESULT_WORD.fullmatch, stem(node.op).split("_"))):
        return []
    return node.outputs[1:]


def _left_over(graph: Graph) -> list[Value]:
    flow = graph.dataflow
    last: dict[Storage, Value] = {}  # For each storage that nothing has read since it was written, its latest view.
    for node in graph.nodes:
        for value in node.reads:
            if value not in node.writes:
                last.pop(value.storage, None)
        if is_view(node):
            source: Value = node.args[0]
            kept_by_autograd = node.op == "aten.detach.default" and node.grad_enabled
            if node.result is node.outputs[0] and not kept_by_autograd and last.get(source.storage) == source:
                last[source.storage] = node.result
            continue
        side_results = _side_results(node)
        for value in node.writes:
            while value in flow.definer and is_view(flow.definer[value]) and value.nbytes < value.storage.nbytes:
                value = flow.definer[value].args[0]
            if value not in side_results:
                last[value.storage] = value
    new = [value for storage, value in last.items() if not storage.external]
    alive = [value for value in new if value.storage.freed is None]
    inputs = [value for storage, value in last.items() if storage.external]
    return alive or inputs or new[-1:] or graph.nodes[-1].outputs
