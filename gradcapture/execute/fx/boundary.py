"""Cuts a graph loose from its job, so that one process can call it on new tensors.

Inputs and labels become arguments even where the step made them itself, by slicing a batch or moving it to a device.
What a collective or an opaque op delivered becomes an argument, and what it was given becomes a result.
"""

from __future__ import annotations

from collections import defaultdict

from msgspec import structs

from gradcapture.analysis.activations import weight_storages
from gradcapture.execute.functionalize.aliases import RECEIVED
from gradcapture.execute.functionalize.rewriter import is_view
from gradcapture.execute.functionalize.windows import WindowRewriter, is_dense
from gradcapture.ir import Graph, Node, Role, Snapshot, Storage, Value
from gradcapture.ir.memory import span_contains
from gradcapture.ir.node import UNINITIALISED
from gradcapture.text.notation import op_word

MAKES_INPUT = Role("gradcapture", "makes_input")
"""The role of an op whose work the caller now does. Unlike other random ops, it is dropped if nothing needs it."""


class Boundary(WindowRewriter):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self.notes: list[str] = []
        """What is no longer computed."""
        self._moved: dict[Value, Value] = {}
        self._active: dict[Storage, list[Value]] = defaultdict(list)
        self._named = {snapshot.value for snapshot in graph.inputs.values()}
        self._written: set[Storage] = set()
        self._cuts, self._makers = self._find_cuts()

    def _find_cuts(self) -> tuple[list[tuple[int, Value]], set[Node]]:
        """Each input that the step made, with the moment at which it was ready, last first; and what made them."""
        graph = self.graph
        weights = weight_storages(graph)
        outputs = {snapshot.value.storage: snapshot.at for snapshot in graph.outputs.values()}
        from_model: set[Node] = set()
        last_write: dict[Storage, int] = {}
        for node in graph.nodes:
            storages = [value.storage for value in node.reads]
            direct = any(storage in weights or outputs.get(storage, node.id + 1) <= node.id for storage in storages)
            if direct or node.phase == "backward" or not from_model.isdisjoint(graph.producers(node)):
                from_model.add(node)
            last_write.update((value.storage, node.id) for value in node.writes)
        cuts = {}
        makers = []
        for snapshot in (*graph.inputs.values(), *graph.externals.values()):
            value = snapshot.value
            producers = graph.producers(snapshot)
            if not producers or value.parts or not from_model.isdisjoint(producers):
                continue
            ready = producers[-1].id + 1
            is_output = outputs.get(value.storage, snapshot.at + 1) <= snapshot.at
            if not is_output and value not in cuts:
                cuts[value] = ready
                makers.append(snapshot)
                if last_write.get(value.storage, -1) >= ready:
                    self._written.add(value.storage)
        order = sorted(((ready, value) for value, ready in cuts.items()), key=lambda cut: -cut[0])
        return order, set(graph.ancestors(makers))

    def _cut_until(self, moment: int) -> None:
        while self._cuts and self._cuts[-1][0] <= moment:
            _, value = self._cuts.pop()
            storage = self.new_storage(value.storage.nbytes, value.device, external=True)
            earlier = self._active[value.storage]
            if earlier and value.storage in self._written:
                storage = self._moved[earlier[0]].storage
            self._moved[value] = structs.replace(value, storage=storage)
            self._active[value.storage].append(value)

    def value(self, value: Value) -> Value:
        """What lies within an input comes from that input. Memory that is still to be written stays in one piece."""
        if value not in self._moved:
            for given in self._active.get(value.storage, ()):
                within = value not in self._named and is_dense(given) and span_contains(given, value)
                if within or value.storage in self._written:
                    self._moved[value] = structs.replace(value, storage=self._moved[given].storage)
                    break
        return self._moved.get(value, value)

    def snapshot(self, snapshot: Snapshot) -> Value:
        self._cut_until(snapshot.at)
        return self.value(snapshot.value)

    def node(self, node: Node) -> None:
        self._cut_until(node.id)
        if not node.finished or node.op == UNINITIALISED:
            return
        if node.wait:
            self._wait(node)
        elif node.collective or node.opaque:
            self._exchange(node)
        else:
            if is_view(node) and any(value is node.result for _, value in self._cuts):
                return  # The caller gives this view.
            if is_view(node) and self.value(node.args[0]) is not node.args[0]:
                storage = self.value(node.args[0]).storage
                for value in node.outputs:
                    self._moved.setdefault(value, structs.replace(value, storage=storage))
            self.keep(node, role=MAKES_INPUT if node in self._makers else node.role)

    def _wait(self, node: Node) -> None:
        if node.wait and node.wait.collective is None:  # It was launched before this step.
            self._exchange(structs.replace(node, reads=()))
            return
        new = [value for value in node.writes or node.outputs if value not in node.inputs]
        for value, source in zip(new, node.reads or node.inputs, strict=False):
            self._moved[value] = self.value(source)

    def _exchange(self, node: Node) -> None:
        word = node.collective.kind if node.collective else op_word(node.op)
        prefix = f"{word}_{node.id}"
        if node.collective or node not in self._makers:
            for name, value in _numbered(f"{prefix}.sent", node.reads):
                self.name("outputs", name, self.value(value))
        self.origin = structs.replace(node, role=RECEIVED)
        given = {value.storage for value in node.inputs}
        for name, value in _numbered(f"{prefix}.received", node.writes):
            argument = self.fresh_dense(value)
            for part in (argument, *argument.parts):
                part.storage.external = True
            self.name("externals", name, argument, at=0)
            if value.storage in given or not (is_dense(value) or value.parts):
                self.emit_copy(self.value(value), argument)
            else:
                self.emit("aten.clone.default", [argument], value)
        if node.writes or node.reads:
            self.notes.append(f"{node.describe()} is not run: see {prefix}.sent and {prefix}.received")


def _numbered(prefix: str, values: tuple[Value, ...]) -> list[tuple[str, Value]]:
    return [(prefix if len(values) == 1 else f"{prefix}.{index}", value) for index, value in enumerate(values)]
