"""The backward pass in two halves, as zero-bubble pipeline schedules run it."""

from __future__ import annotations

import dataclasses

from msgspec import Struct

from gradcapture.errors import ConfigError
from gradcapture.ir import Graph, Snapshot
from gradcapture.ir.dataflow import Dataflow
from gradcapture.ir.windows import Bytes
from gradcapture.passes.part import Part, cut_out, outside_backward
from gradcapture.passes.select import keep_only
from gradcapture.passes.select.goals import goal_of
from gradcapture.passes.select.leftovers import leftover_gradients
from gradcapture.passes.select.liveness import find_needs
from gradcapture.passes.select.prune import prune
from gradcapture.passes.select.targets import Targets


class Split(Struct, frozen=True):
    input_graph: Graph
    """Computes the gradients of the inputs. It runs first, and its `outputs` are what it hands over."""
    weight_graph: Graph
    """Computes the gradients of the parameters. Its `inputs` are saved activations and what is handed over."""
    handed: dict[str, Snapshot]
    """The tensors that pass from one to the other, by the names that they have in both."""

    @property
    def handed_bytes(self) -> int:
        return Bytes(self.weight_graph.inputs[name].value for name in self.handed).count


def split(graph: Graph) -> Split:
    """Split a backward pass into the work for the inputs' gradients, and what is then left for the parameters'.

    >>> halves = split(graph)
    >>> halves.input_graph.input_gradients, halves.weight_graph.gradients, halves.handed_bytes
    """
    if not isinstance(graph, Graph):
        raise ConfigError(f"split takes one rank's graph, not a {type(graph).__name__}; pass run.graph(rank, step)")
    graph = graph.whole if isinstance(graph, Part) else graph
    leftovers = leftover_gradients(graph)
    gradients = {name: gradient for name, gradient in graph.gradients.items() if name not in leftovers}
    if not (gradients or graph.input_gradients):
        raise ConfigError("this graph has no gradients to split; capture a step that runs backward")
    (whole,) = keep_only([graph], [Targets(gradients, graph.input_gradients)])
    (outside,) = outside_backward([whole])
    alone = graph.world_size == 1

    inputs = Targets(input_gradients=whole.input_gradients)
    first = goal_of(whole, inputs, alone, outside)
    (first_needs,) = find_needs([first])
    waits = {node.id: node.wait.collective for node in whole.nodes if node.wait}
    given = first_needs.valid | {id: first_needs.valid[at] for id, at in waits.items() if at in first_needs.valid}

    weights = Targets(gradients=whole.gradients)
    second = dataclasses.replace(goal_of(whole, weights, alone, outside), given=given)
    weight_graph = cut_out(prune(find_needs([second]), [weights])[0], second, set(weights.snapshots()))

    writers = Dataflow(whole.nodes, weight_graph.sources.values()).writers
    handed = {
        name: source
        for name, source in weight_graph.sources.items()
        if any(node.id not in outside for node in writers[source])
    }
    pruned = dataclasses.replace(prune([first_needs], [inputs])[0], outputs=handed)
    input_graph = cut_out(pruned, first, {*inputs.snapshots(), *handed.values()}, taken=weight_graph.inputs)
    input_graph.selection = tuple(f"input:{name}" for name in whole.input_gradients) or ("input:*",)
    weight_graph.selection = ("param:*",)
    return Split(input_graph, weight_graph, dict(input_graph.outputs))
