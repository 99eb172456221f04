"""A graph as a `torch.fx.GraphModule`."""

from __future__ import annotations

import warnings

import torch
from torch import fx

from gradcapture.errors import GradcaptureWarning
from gradcapture.execute.by_products import rnn_layer_without_grad
from gradcapture.execute.functionalize import require_graph
from gradcapture.execute.fx.builder import FxBuilder
from gradcapture.execute.fx.decompose import Table, check_decompositions, decompose
from gradcapture.execute.fx.module import StepModule
from gradcapture.execute.fx.program import FxProgram, program_of
from gradcapture.ir import Graph
from gradcapture.text.notation import printable


def to_fx(graph: Graph, decompositions: str | Table | None = None, *, guards: bool = True) -> fx.GraphModule:
    """A module that runs the graph on new tensors of the same shapes, and updates those that the step updated.

    It returns the model's output, or a dict of results by name. `decompositions` is "core_aten", "prims" or a table.
    What Python read from tensors is checked on each call; with `guards=False` it is only listed, in
    `module.meta["assumptions"]`.

    >>> module = gradcapture.to_fx(gradcapture.select(graph, "head.weight"))
    >>> gradient = module(x, **model.state_dict())["head.weight.grad"]
    """
    require_graph(graph, "to_fx")
    check_decompositions(decompositions)
    program = program_of(graph, functional=decompositions is not None, guards=guards)
    builder = FxBuilder(program)
    if decompositions is not None:
        decompose(builder.graph, decompositions, builder.fake_mode)
    _keep_out_of_grad_mode(builder.graph)
    module = StepModule(builder.constants, builder.graph, "Step")
    module.meta["assumptions"] = [*program.unguarded, *program.notes]
    warn_of_assumptions(program)
    return module


def _keep_out_of_grad_mode(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        if node.meta.get("no_grad") and node.target is torch.ops.aten.mkldnn_rnn_layer.default:
            with graph.inserting_before(node):
                call = graph.call_function(rnn_layer_without_grad, node.args)
            node.replace_all_uses_with(call, propagate_meta=True)
            graph.erase_node(node)


def warn_of_assumptions(program: FxProgram) -> None:
    lines = list(dict.fromkeys(program.unguarded))
    if lines:
        more = f"; and {len(lines) - 3} more" if len(lines) > 3 else ""
        message = f"the graph may not do what the job would do with other inputs: {'; '.join(lines[:3])}{more}"
        warnings.warn(printable(message), GradcaptureWarning, stacklevel=3)
