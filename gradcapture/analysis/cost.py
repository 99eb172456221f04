"""What a graph costs to run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from msgspec import Struct, structs

from gradcapture.analysis.activations import saved_activations
from gradcapture.analysis.flops import flops
from gradcapture.analysis.memory import live_bytes
from gradcapture.errors import ConfigError
from gradcapture.ir import Graph, Node, Storage
from gradcapture.ir.collector import collector_paused


class Cost(Struct, frozen=True):
    """Costs subtract, so `cost(graph) - cost(selection)` is what a selection saves."""

    ops: int
    flops: int
    saved_activation_bytes: int
    """What backward reads of the forward pass's results and inputs. Weights and buffers do not count."""
    communication_bytes: int
    """The sum of `Collective.bytes`."""
    peak_bytes: int
    """An estimate of the most tensor memory that is live at once."""

    def __sub__(self, other: Cost) -> Cost:
        return Cost(*(a - b for a, b in zip(structs.astuple(self), structs.astuple(other), strict=True)))


def cost(graph: Graph) -> Cost:
    """Count one rank's ops, FLOPs, saved activations, communication and peak memory.

    >>> cost(graph) - cost(select(graph, "bias"))
    Cost(ops=9, flops=144, saved_activation_bytes=32, communication_bytes=0, peak_bytes=64)
    """
    if not isinstance(graph, Graph):
        raise ConfigError(f"cost takes one rank's graph, not a {type(graph).__name__}; pass run.graph(rank, step)")
    return total(node_costs(graph))


@collector_paused()
def node_costs(graph: Graph) -> list[Cost]:
    saved = _saved_bytes_by_node(graph)
    return [
        Cost(1, flops(node), saved.get(node, 0), node.collective.bytes if node.collective else 0, live)
        for node, live in zip(graph.nodes, live_bytes(graph), strict=True)
    ]


def total(costs: Sequence[Cost]) -> Cost:
    return Cost(
        ops=sum([each.ops for each in costs]),
        flops=sum([each.flops for each in costs]),
        saved_activation_bytes=sum([each.saved_activation_bytes for each in costs]),
        communication_bytes=sum([each.communication_bytes for each in costs]),
        peak_bytes=max([each.peak_bytes for each in costs], default=0),
    )


def _saved_bytes_by_node(graph: Graph) -> Counter[Node]:
    """The bytes by the node that made them. An input's count for the first node that uses it."""
    unassigned: dict[Storage, int] = {}
    for storage, start, stop, _ in saved_activations(graph).spans():
        unassigned[storage] = unassigned.get(storage, 0) + stop - start
    by_node: Counter[Node] = Counter()
    for node in graph.nodes:
        if not unassigned:
            break
        for value in (*node.reads, *node.writes):
            for part in value.parts or (value,):
                if part.storage in unassigned:
                    by_node[node] += unassigned.pop(part.storage)
    return by_node
