"""A graph as a `torch.export.ExportedProgram`."""

from __future__ import annotations

import torch
from torch import fx

from gradcapture.execute.functionalize import require_graph
from gradcapture.execute.functionalize.out_of_place import CannotTransform
from gradcapture.execute.fx import warn_of_assumptions
from gradcapture.execute.fx.builder import FxBuilder
from gradcapture.execute.fx.decompose import Table, check_decompositions, decompose
from gradcapture.execute.fx.program import program_of
from gradcapture.ir import Graph


def to_exported_program(
    graph: Graph, decompositions: str | Table | None = None, *, guards: bool = True
) -> torch.export.ExportedProgram:
    """The functional form of the graph, for `torch.export.save`. It takes the arguments of `to_fx`, by position.

    >>> torch.export.save(gradcapture.to_exported_program(graph), "step.pt2")
    """
    require_graph(graph, "to_exported_program")
    check_decompositions(decompositions)
    program = program_of(graph, functional=True, guards=guards)
    builder = FxBuilder(program, for_export=True)
    if decompositions is not None:
        decompose(builder.graph, decompositions, builder.fake_mode)
    slots = [slot.meta["val"] for slot in builder.graph.find_nodes(op="placeholder")]
    examples = tuple(torch.empty_strided(v.shape, v.stride(), dtype=v.dtype, device=v.device) for v in slots)
    try:
        with torch.enable_grad():
            exported = torch.export.export(fx.GraphModule(builder.constants, builder.graph), examples, strict=False)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise CannotTransform(f"torch.export cannot take this graph ({cause}); to_fx can run it") from error
    exported.example_inputs = None  # They are blank, and would be saved.
    warn_of_assumptions(program)
    return exported
