"""What every excerpt of one graph says alike, worked out once."""

from __future__ import annotations

from collections import Counter, defaultdict
from functools import cached_property
from typing import NamedTuple

from gradcapture.ir import PHASES, Collective, Graph, Node, Snapshot, Storage, Value
from gradcapture.ir.ops import stem
from gradcapture.render.names import VariableNames
from gradcapture.text.notation import collective_text, counted, listed, sharding_text, wait_text

_NEVER_HIDDEN = ("parameter", "buffer", "input", "optimizer state")
_NUMBERS = (bool, int, float, complex)

Use = tuple[Node, Value, Node | None]
"""A node, one of its inputs, and the node that made that."""


class NodeGroup(NamedTuple):
    """Some of a graph's nodes, with their collectives and source files."""

    nodes: list[Node]
    collectives: list[Collective]
    paths: set[str]

    @classmethod
    def of(cls, nodes: list[Node]) -> NodeGroup:
        collectives = [node.collective for node in nodes if node.collective]
        sources = {id(node.source): node.source for node in nodes if node.source is not None}.values()
        paths = {source.file for source in sources}
        paths.update(source.project.file for source in sources if source.project is not None)
        return cls(nodes, collectives, paths)


class ShownGraph:
    """A graph that is being shown, with the names of its tensors."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.names = names = VariableNames(graph)
        self.hidden_views = {
            value: base for value, base in names.bases.items() if names.roles.get(value, ("",))[0] not in _NEVER_HIDDEN
        }
        """The views that no op took and that are best shown as pieces of their bases, with those bases."""
        self._written = [value.storage for node in graph.nodes for value in node.writes]
        devices = Counter([storage.device for storage in self._written])
        self.device = max(devices, key=devices.__getitem__, default="cpu")
        """Where most results are."""
        self._gaps: dict[int | None, list[str]] = {}
        for gap in graph.gaps:
            self._gaps.setdefault(gap.node, []).append(f"GAP: {gap.kind}")

    @cached_property
    def phases(self) -> dict[str, NodeGroup]:
        groups = defaultdict(list)
        for node in self.graph.nodes:
            groups[node.phase].append(node)
        return {phase: NodeGroup.of(groups[phase]) for phase in PHASES}

    @cached_property
    def whole(self) -> NodeGroup:
        groups = self.phases.values()
        collectives = [collective for group in groups for collective in group.collectives]
        return NodeGroup(self.graph.nodes, collectives, {path for group in groups for path in group.paths})

    @cached_property
    def crossings(self) -> list[Use]:
        """In order, each phase's first use of each value that it did not make."""
        flow = self.graph.dataflow
        found = []
        definer = flow.definer
        seen: dict[str, set[Value]] = {phase: set() for phase in PHASES}
        for node, inputs in flow.inputs.items():
            for value in inputs:
                maker = definer.get(value)
                if (maker is None or maker.phase != node.phase) and value not in seen[node.phase]:
                    seen[node.phase].add(value)
                    found.append((node, value, maker))
        return found

    @cached_property
    def weights(self) -> dict[Storage, Value | None]:
        """The parameter that a storage holds, or None if it holds several."""
        found: dict[Storage, Value | None] = {}
        for state in self.graph.parameters.values():
            for value in (state.value, *state.gathered):
                found[value.storage] = None if value.storage in found else value
        return found

    @cached_property
    def results(self) -> dict[str, Snapshot]:
        """The graph's outputs and gradients."""
        graph = self.graph
        named = dict(graph.outputs)
        for table in (graph.gradients, graph.input_gradients):
            named.update((f"{name}.grad", snapshot) for name, snapshot in table.items())
        for name, snapshot in graph.local_gradients.items():
            named.setdefault(f"{name}.grad", snapshot)
        return named

    @cached_property
    def finishers(self) -> dict[Snapshot, Node | Snapshot]:
        """The last producer of each of `results`, or the result itself if it has none."""
        found = {snapshot: self.graph.producers(snapshot) for snapshot in self.results.values()}
        return {snapshot: producers[-1] if producers else snapshot for snapshot, producers in found.items()}

    @cached_property
    def updaters(self) -> list[tuple[Node, Value]]:
        """The last nodes to write each parameter, buffer or optimizer state in place, then all that write inputs."""
        graph = self.graph
        definer = graph.dataflow.definer
        writers = graph.dataflow.snapshot_writers
        found = [
            (node, state.value)
            for table in (graph.parameters, graph.buffers, graph.optimizer_state)
            for state in table.values()
            if state.after
            for node in writers[state.after]
            if node is not definer.get(state.value)
        ]
        inputs = {snapshot.value.storage: snapshot for snapshot in graph.inputs.values()}
        if inputs.keys().isdisjoint(self._written):
            return found
        return found + [
            (node, inputs[value.storage].value)
            for node in graph.nodes
            for value in node.writes
            if value.storage in inputs and node.id >= inputs[value.storage].at
        ]

    def remarks(self, node: Node) -> list[str]:
        """What a reader should know about a node, beyond its op and arguments. For most there is nothing."""
        remarks = []
        if not node.finished:
            remarks.append("UNFINISHED: the step stopped here")
        if node.collective:
            remarks.append(collective_text(node.collective))
        if node.wait:
            remarks.append(wait_text(node, self.find(node.wait.collective)))
        if node.opaque:
            remarks.append("opaque: only the user's code can compute it")
        if new := self.names.made.get(node):
            first = new[0]
            plain = len(new) == 1 and (not node.writes or node.writes == new)
            if not plain or first.sharding or first.storage.device != self.device:
                remarks += self._result_remarks(node, new)
        elif type(node.result) is not Value and isinstance(node.result, _NUMBERS):
            remarks.append(f"Python reads {node.result!r}")
        if node.stream:
            remarks.append(f"stream {node.stream}")
        if node.symbolic:
            remarks += [f"{name}={expression}" for name, expression in node.symbolic.items()]
        if node.annotations:
            remarks += [f"{key}={item!r}" for key, item in node.annotations.items()]
        if node.stats and (bad := sum([stats.nonfinite for stats in node.stats if stats])):
            remarks.append(counted(bad, "non-finite value"))
        if self._gaps:
            remarks += self._gaps.get(node.id, ())
        return remarks

    def _result_remarks(self, node: Node, new: tuple[Value, ...]) -> list[str]:
        remarks = []
        own = set(new)
        if not (own.issuperset(node.writes) or node.collective or _declares_writes(node)):
            remarks.append(f"also writes {listed([self.names[value] for value in node.writes if value not in own])}")
        remarks += dict.fromkeys([sharding_text(value.sharding) for value in new[:3] if value.sharding])
        remarks += dict.fromkeys([f"on {value.device}" for value in new if value.storage.device != self.device])
        return remarks

    def differentiates(self, node: Node) -> str:
        """ "AddmmBackward0 of addmm_4", for a backward op."""
        forward = None if node.forward is None else self.find(node.forward)
        if forward is None or (node.call and forward.call is node.call):
            return node.autograd or ""
        targets = forward.outputs or forward.writes
        if targets and self.graph.dataflow.definer.get(targets[0]) is forward:
            what = self.names[targets[0]]
        else:
            what = f"node {forward.id}"
        return f"{node.autograd or 'backward'} of {what}"

    def find(self, id: int | None) -> Node | None:
        try:
            return None if id is None else self.graph.node(id)
        except KeyError:
            return None


def _declares_writes(node: Node) -> bool:
    return "out" in node.kwargs or stem(node.op).endswith("_")
