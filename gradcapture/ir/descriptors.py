"""A graph's inputs and outputs as two flat lists, each entry saying what it is."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from gradcapture.ir.named import Snapshot
from gradcapture.ir.value import Value

if TYPE_CHECKING:
    from gradcapture.ir.graph import Graph

TANGENT = ".tangent"
"""Ends the name of the external that holds an output's incoming gradient."""
UPDATED = ".updated"
"""Ends the name of the output that holds the new contents of a buffer, a parameter or an input."""


class Descriptor(NamedTuple):
    kind: str
    """Of an input: "parameter", "buffer", "input", "constant" or "tangent". Of an output: "output",
    "parameter_gradient", "input_gradient", "mutated_buffer", "mutated_parameter", "mutated_input" or
    "mutated_constant"."""
    name: str
    """A tangent has its output's name; a gradient or a mutation has its input's."""
    value: Value


class Descriptors(NamedTuple):
    inputs: list[Descriptor]
    outputs: list[Descriptor]


def describe(graph: Graph) -> Descriptors:
    constants = {name: item for name, item in graph.externals.items() if not name.endswith(TANGENT)}
    given: dict[str, Mapping[str, Snapshot]]
    given = {"parameter": graph.parameters, "buffer": graph.buffers, "input": graph.inputs, "constant": constants}
    inputs = [Descriptor(kind, name, item.value) for kind, table in given.items() for name, item in table.items()]
    updates = {each.name + UPDATED: (f"mutated_{each.kind}", each.name) for each in inputs}
    inputs += (Descriptor("tangent", name, item.value) for name, item in graph.tangents.items())
    outputs = [Descriptor(*updates.get(name, ("output", name)), item.value) for name, item in graph.outputs.items()]
    for kind, gradients in (("parameter_gradient", graph.gradients), ("input_gradient", graph.input_gradients)):
        outputs += (Descriptor(kind, name, item.value) for name, item in gradients.items())
    return Descriptors(inputs, outputs)
