"""What a graph costs to run."""

from __future__ import annotations

from msgspec import Struct, structs

from gradcapture.errors import ConfigError
from gradcapture.ir import Graph
from gradcapture.passes.flops import flops
from gradcapture.passes.windows import Bytes


class Cost(Struct, frozen=True):
    """Costs subtract, so `cost(graph) - cost(selection)` is what a selection saves."""

    ops: int
    flops: int
    saved_activation_bytes: int
    """What backward reads of the forward pass's results and inputs. Weights and buffers do not count."""
    communication_bytes: int
    """The sum of `Collective.bytes`."""

    def __sub__(self, other: Cost) -> Cost:
        return Cost(*(a - b for a, b in zip(structs.astuple(self), structs.astuple(other), strict=True)))


def cost(graph: Graph) -> Cost:
    """Count one rank's ops, FLOPs, saved activations and communication.

    >>> cost(graph) - cost(select(graph, "bias"))
    Cost(ops=9, flops=144, saved_activation_bytes=32, communication_bytes=0)
    """
    if not isinstance(graph, Graph):
        raise ConfigError(f"cost takes one rank's graph, not a {type(graph).__name__}; pass run.graph(rank, step)")
    return Cost(
        ops=len(graph.nodes),
        flops=sum(map(flops, graph.nodes)),
        saved_activation_bytes=_saved_activation_bytes(graph),
        communication_bytes=sum(node.collective.bytes for node in graph.nodes if node.collective),
    )


def _saved_activation_bytes(graph: Graph) -> int:
    states = (*graph.parameters.values(), *graph.buffers.values())
    weights = {value.storage for state in states for value in (state.value, *state.gathered)}
    named = (*graph.inputs.values(), *graph.externals.values())
    given = sorted((snapshot for snapshot in named if snapshot.phase != "backward"), key=lambda snapshot: -snapshot.at)
    activations, saved = Bytes(), Bytes()
    for node in graph.nodes:
        while given and given[-1].at <= node.id:
            activations.add(given.pop().value)
        if node.phase == "backward":
            for value in node.reads:
                for storage, start, stop in activations.within(value):
                    if storage not in weights:
                        saved.mark(storage, start, stop, inside=True)
            for value in node.writes:
                activations.remove(value)
        elif node.phase == "forward":
            for value in node.writes:
                activations.add(value)
    return saved.count
