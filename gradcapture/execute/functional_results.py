"""What a graph gives back when it is called as a function."""

from __future__ import annotations

import dataclasses

from gradcapture.execute.functional_rewriter import is_view
from gradcapture.ir import Graph, Snapshot, Storage, Value
from gradcapture.render.names import Names

UPDATED = ".updated"
"""Ends the name of the output that holds an input's new contents."""


def results(graph: Graph) -> dict[str, Snapshot]:
    """Outputs, then gradients as "NAME.grad", then the gradients of the markers that a selection was asked for."""
    named = dict(graph.outputs)
    for table in (graph.gradients, graph.local_gradients, graph.input_gradients):
        for name, snapshot in table.items():
            named.setdefault(f"{name}.grad", snapshot)
    for name, occurrences in graph.markers.items():
        if graph.selection and name.endswith(".grad"):
            for snapshot in occurrences:
                named.setdefault(name + (f"@{snapshot.occurrence}" if len(occurrences) > 1 else ""), snapshot)
    return named


def with_results(graph: Graph) -> Graph:
    """Give outputs to the capture of a plain function, whose return value nobody saw.

    They are its marked results; or else the new tensors that it left unused; or else the inputs that it changed.
    """
    if results(graph) or graph.selection or not graph.nodes:
        return graph
    end = graph.nodes[-1].id + 1
    outputs = {
        name + (f"@{snapshot.occurrence}" if snapshot.occurrence else ""): snapshot
        for name, occurrences in graph.markers.items()
        for snapshot in occurrences
        if graph.dataflow.writers[snapshot] or not snapshot.value.storage.external
    }
    if not outputs:
        values = _left_over(graph)
        names = ["output"] if len(values) == 1 else [f"output.{index}" for index in range(len(values))]
        outputs = {name: Snapshot(name=name, value=value, at=end) for name, value in zip(names, values, strict=True)}
    return dataclasses.replace(graph, outputs=outputs)


def _left_over(graph: Graph) -> list[Value]:
    flow = graph.dataflow
    last: dict[Storage, Value] = {}  # For each storage that nothing has read since it was written, its latest face.
    for node in graph.nodes:
        for value in node.reads:
            if value not in node.writes:
                last.pop(value.storage, None)
        if is_view(node):
            source = node.args[0]
            kept_by_autograd = node.op == "aten.detach.default" and node.grad_enabled
            if last.get(source.storage) is source and node.result is node.outputs[0] and not kept_by_autograd:
                last[source.storage] = node.result
            continue
        for value in node.writes:
            whole = value
            while whole in flow.definer and is_view(flow.definer[whole]) and value in node.inputs:
                whole = flow.definer[whole].args[0]
            last[value.storage] = whole
    # Autograd keeps side results alive, such as a norm's mean. They are no outputs if the main result was used.
    used = {
        flow.allocator.get(value.storage) for node in graph.nodes for value in node.reads if value not in node.writes
    }
    new = [value for storage, value in last.items() if not storage.external and flow.allocator.get(storage) not in used]
    alive = [value for value in new if value.storage.freed is None]
    changed = Names(graph).bases
    inputs = dict.fromkeys(changed.get(value, value) for storage, value in last.items() if storage.external)
    return alive or list(inputs) or new[-1:] or graph.nodes[-1].outputs
