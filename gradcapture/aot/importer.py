"""Builds a Graph from AOTAutograd's joint graph, naming its inputs and outputs by their descriptors."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from gradcapture.aot.nodes import Nodes
from gradcapture.aot.observer import Mark, Observer
from gradcapture.aot.provenance import Attribution
from gradcapture.aot.sizes import STAND_IN
from gradcapture.frameworks.registry import LOCAL_ATTRIBUTES
from gradcapture.ir import Gap, Graph, Sharding, Snapshot, State, Value
from gradcapture.ir.descriptors import TANGENT, UPDATED
from gradcapture.ir.ops import stem
from gradcapture.store.excerpts import Excerpts
from gradcapture.store.tensors import inline_key
from gradcapture.torchapi.environment import environment
from gradcapture.torchapi.private import hidden

_MAX_LITERAL = 1024
_COPY = torch.ops.aten.copy_.default


@dataclass
class FlatArgument:
    """One of the traced function's flat arguments."""

    table: str
    """The Graph's field in which it belongs."""
    name: str
    needs_grad: bool = False
    aliases: tuple[str, ...] = ()
    sharding: Sharding | None = None


class Importer:
    """Make it before the joint graph is partitioned."""

    def __init__(
        self,
        module: fx.GraphModule,
        observer: Observer,
        given: Mapping[int | str, FlatArgument],
        outputs: Sequence[str],
    ):
        """`given` has the arguments by position, and the tensors that the traced module holds itself by name."""
        if observer.fault is not None:
            raise observer.fault
        self._given = given
        self._outputs = outputs
        self._nodes = Nodes(module, observer.provenance)
        self._calls = [call for call in observer.provenance.calls if call.graph is module.graph]
        self._marks = [mark for mark in observer.marks if mark.node.graph is module.graph]
        *self._joint, last = module.graph.nodes
        self._results: list[tuple[Any, Any]] = [
            (description, node)
            for description, node in zip(last.meta["desc"], _leaves(last.args), strict=False)
            if description is not None and isinstance(node, fx.Node)
        ]
        # Writes to the inputs come last, as `copy_`. Here they become results, which leaves no op in place.
        for node in list(self._joint):
            if node.target is _COPY and node.args[0].op == "placeholder":
                self._joint.remove(node)
                self._results.append((node.args[0].meta["desc"], node.args[1]))
        self._results = [(what, node.args[1] if node.target is _COPY else node) for what, node in self._results]
        self._graph = Graph(threads=torch.get_num_threads(), environment=environment())

    def graph(self, again: Collection[str] = (), *, backward: bool = True, all_markers: bool = True) -> Graph:
        """`again` names the nodes of the backward half. Without `all_markers`, markers' gradients keep no op alive."""
        graph = self._graph
        nodes = self._nodes
        later = self._backward_nodes()
        for node in self._joint:
            if node.op == "placeholder" and (backward or node not in later):
                self._name_input(node)
        marks = [mark for mark in self._marks if all_markers or not mark.attribution.backward or mark.node in later]
        self._add([node for node in self._joint if node not in later], [m for m in marks if not m.attribution.backward])
        self._name_results(result for result in self._results if result[1] not in later and not _is_grad(result[0]))
        self._fill_calls("inputs", "outputs", "saved")
        if backward:
            nodes.in_backward = True
            for node in self._joint:
                if node.name in again and node not in later and node.op == "call_function":
                    del nodes.results[node]
            self._add([node for node in self._joint if node in later], [m for m in marks if m.attribution.backward])
            self._name_results(result for result in self._results if result[1] in later or _is_grad(result[0]))
            self._fill_calls("grad_outputs", "grad_inputs")
        graph.nodes = nodes.nodes
        graph.gaps = nodes.gaps
        graph.symbols = dict(sorted(nodes.sizes.symbols.items()))
        graph.calls = list(nodes.calls.values())
        if nodes.sizes.invented:
            names = ", ".join(nodes.sizes.invented)
            message = f"only the data can say what {names} will be; shapes and arguments here take {STAND_IN} instead"
            graph.gaps.append(Gap("data_dependent", message))
        self._name_constants()
        self._finish()
        return graph

    def _backward_nodes(self) -> set[fx.Node]:
        """Functionalization takes views again when they are next used, so the moment of tracing does not decide."""
        later: set[fx.Node] = set()
        for node in self._joint:
            if node.op == "placeholder":
                belongs = node.meta["desc"].is_tangent()
            else:
                belongs = self._nodes.attributions[node].backward or not later.isdisjoint(self._nodes.uses(node))
            if belongs:
                later.add(node)
        stack = [node for description, node in self._results if _kind(description) == "PlainAOTOutput"]
        while stack:
            if (node := stack.pop()) in later:
                later.remove(node)
                stack += self._nodes.uses(node)
        return later

    def _add(self, nodes: list[fx.Node], marks: list[Mark]) -> None:
        waiting = marks[::-1]
        for node in [*nodes, None]:
            while waiting and (node is None or waiting[-1].attribution.order <= self._nodes.attributions[node].order):
                mark = waiting.pop()
                snapshot = self._snapshot(mark.name, self._nodes.result(mark.node), mark.attribution)
                snapshot.occurrence = mark.occurrence
                snapshot.recompute = mark.attribution.recompute
                occurrences = self._graph.markers.setdefault(mark.name, [])
                occurrences.append(snapshot)
                occurrences.sort(key=lambda each: each.occurrence)
            if node is not None:
                self._nodes.result(node)

    def _snapshot(self, name: str, value: Value, attribution: Attribution | None = None) -> Snapshot:
        snapshot = Snapshot(name=name, value=value, at=len(self._nodes.nodes))
        snapshot.phase = "backward" if self._nodes.in_backward else "forward"
        if attribution is not None:
            snapshot.module = attribution.module
            snapshot.source = attribution.source
            snapshot.call = self._nodes.call(attribution.call)
        return snapshot

    def _input(self, description: Any) -> FlatArgument:
        match _kind(description):
            case "PlainAOTInput":
                return self._given[description.idx]
            case "ParamAOTInput" | "BufferAOTInput":
                return self._given[description.target]
            case "TangentAOTInput":
                return FlatArgument("externals", self._output(description.output) + TANGENT)
            case "SubclassGetAttrAOTInput":
                whole = self._input(description.base)
                return FlatArgument(
                    whole.table, _inner(whole.name, description.attr), whole.needs_grad, (), whole.sharding
                )
            case "SyntheticBaseAOTInput" | "ViewBaseAOTInput":
                view = self._input(description.base_of)
                return FlatArgument(view.table, f"{view.name}.base", view.needs_grad)
        return FlatArgument("externals", description.expr().strip("_"))

    def _output(self, description: Any) -> str:
        match _kind(description):
            case "PlainAOTOutput":
                return self._outputs[description.idx]
            case "InputMutationAOTOutput":
                return self._input(description.mutated_input).name + UPDATED
            case "IntermediateBaseAOTOutput":
                return f"{self._output(description.base_of)}.base"
            case "SubclassGetAttrAOTOutput":
                return _inner(self._output(description.base), description.attr)
        if hasattr(description, "is_tangent"):  # an input, and so the target of a `copy_`
            return self._input(description).name + UPDATED
        return description.expr().strip("_")

    def _name_input(self, node: fx.Node) -> None:
        value = self._nodes.result(node)
        given = self._input(node.meta["desc"])
        if not isinstance(value, Value):
            return
        value.requires_grad = given.needs_grad
        value.sharding = given.sharding
        phase: Any = "backward" if node.meta["desc"].is_tangent() else "forward"
        snapshot = Snapshot(name=given.name, value=value, at=0, phase=phase)
        if given.table in ("parameters", "buffers"):
            snapshot = State(name=given.name, value=value, at=0, trainable=given.needs_grad, aliases=given.aliases)
        getattr(self._graph, given.table)[given.name] = snapshot

    def _name_results(self, results: Iterable[tuple[Any, fx.Node]]) -> None:
        graph = self._graph
        for description, node in results:
            value = self._nodes.result(node)
            if not isinstance(value, Value):
                continue
            if not _is_grad(description):
                name = self._output(description)
                graph.outputs[name] = self._snapshot(name, value, self._nodes.attributions[node])
                continue
            given = self._input(getattr(description, "base", description).grad_of)
            name = _inner(given.name, description.attr) if hasattr(description, "attr") else given.name
            tables = (
                (graph.gradients, graph.local_gradients) if given.table == "parameters" else [graph.input_gradients]
            )
            for table in tables:
                table[name] = self._snapshot(name, value, self._nodes.attributions[node])

    def _fill_calls(self, *fields: str) -> None:
        known = self._nodes.results
        for call in self._calls:
            made = self._nodes.call(call)
            assert made is not None
            for name in fields:
                setattr(made, name, tuple(known.get(node) for node in call.tensors.get(name, ())))  # type: ignore[arg-type]
            if "saved" in fields:
                made.attributes = {name: known[node] for name, node in call.attributes.items() if node in known}

    def _name_constants(self) -> None:
        """Small ones are part of the program, like the numbers among an op's arguments."""
        graph = self._graph
        contents = {}
        literals = {node.args[0] for node in graph.nodes if stem(node.op) in ("lift_fresh", "lift_fresh_copy")}
        for index, (value, tensor) in enumerate(self._nodes.constants.items()):
            name = f"{'literal' if value in literals else 'tensor'}{index}"
            graph.externals[name] = Snapshot(name=name, value=value, at=0, phase="forward")
            if tensor.requires_grad:
                user = next((node.describe() for node in graph.nodes if value in node.inputs), "the model")
                message = (
                    f"{user} uses a tensor that needs a gradient, but is no parameter or argument, so it gets none"
                )
                graph.gaps.append(Gap("constant", message))
            if type(tensor) is torch.Tensor and value.device != "meta" and 0 < value.storage.nbytes <= _MAX_LITERAL:
                with hidden(), contextlib.suppress(RuntimeError):  # sparse and quantized tensors have no plain bytes
                    flat = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
                    data = bytes(flat[: value.storage.nbytes].tolist())
                    contents[inline_key(data)] = data
                    value.storage.saved = ((0, inline_key(data)),)
        graph.saved = Excerpts(contents)

    def _finish(self) -> None:
        graph = self._graph
        end = len(self._graph.nodes)
        for node in graph.nodes:
            for value in (*node.inputs, *node.outputs):
                value.storage.freed = None if value.storage.external else node.id + 1
        for table in (graph.outputs, graph.gradients, graph.input_gradients):
            for snapshot in table.values():
                snapshot.value.storage.freed = None
        used = {value for node in graph.nodes for value in node.inputs} | {s.value for s in graph.outputs.values()}
        graph.externals = {n: s for n, s in graph.externals.items() if s.value in used or s.phase == "backward"}
        for name, state in (*graph.parameters.items(), *graph.buffers.items()):
            state.after = Snapshot(name=name, value=graph.outputs.get(name + UPDATED, state).value, at=end)


def _kind(description: Any) -> str:
    return type(description).__name__


def _is_grad(description: Any) -> bool:
    return _kind(getattr(description, "base", description)) == "GradAOTOutput"


def _inner(name: str, attribute: str) -> str:
    """The local part of a tensor subclass goes by the name of the whole, as in a recording."""
    if attribute in LOCAL_ATTRIBUTES:
        return name
    suffix = next((suffix for suffix in (TANGENT, UPDATED) if name.endswith(suffix)), "")
    return f"{name.removesuffix(suffix)}.{attribute}{suffix}"


def _leaves(tree: Any) -> list[Any]:
    return [leaf for item in tree for leaf in _leaves(item)] if isinstance(tree, list | tuple) else [tree]
