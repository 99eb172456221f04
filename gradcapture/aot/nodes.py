"""Turns the nodes of a functional FX graph into ours, on demand, from the fake tensors that the tracer left."""

from __future__ import annotations

import itertools
import operator
from typing import Any

import torch
from torch import fx

from gradcapture.aot import sizes
from gradcapture.aot.provenance import Attribution, Provenance, TracedCall
from gradcapture.ir import Constant, FunctionCall, Gap, Node, Storage, Value, Wait
from gradcapture.ir.memory import span
from gradcapture.ir.ops import family
from gradcapture.ir.value import values_in
from gradcapture.torchapi import collectives
from gradcapture.torchapi.arguments import CONSTANTS
from gradcapture.torchapi.compiler import aot_autograd
from gradcapture.torchapi.effects import READ, WRITE, effects_of
from gradcapture.torchapi.tensors import short_name

_CHECKS = ("_assert_scalar", "_assert_tensor_metadata", "sym_constrain_range", "sym_constrain_range_for_size")
"""What the compiler assumes of shapes, written as ops."""


class Nodes:
    def __init__(self, module: fx.GraphModule, provenance: Provenance) -> None:
        self._module = module
        self._provenance = provenance
        # The partitioner is about to change the graph.
        self._arguments = provenance.arguments | {node: (node.args, node.kwargs) for node in module.graph.nodes}
        self.attributions: dict[fx.Node, Attribution] = dict(provenance.attributions)
        for node in module.graph.nodes:
            self.attributions.setdefault(node, self.attributions.get(node.prev, Attribution()))
        self.sizes = sizes.Sizes()
        self.nodes: list[Node] = []
        self.gaps: list[Gap] = []
        self.results: dict[fx.Node, Any] = {}
        self.ids: dict[fx.Node | None, int] = {}
        self.calls: dict[TracedCall, FunctionCall] = {}
        self.constants: dict[Value, torch.Tensor] = {}
        """The tensors that the graph holds itself."""
        self.in_backward = False
        self._values = itertools.count()
        self._storages = itertools.count()
        self._external: dict[int, Storage] = {}
        self._held: dict[int, Value] = {}
        self._launchers: dict[Storage, int] = {}
        self._describer = collectives.CollectiveDescriber()

    def uses(self, node: fx.Node) -> list[fx.Node]:
        found: list[fx.Node] = []
        fx.map_arg(self._arguments[node], found.append)
        return found

    def result(self, wanted: fx.Node) -> Any:
        """What a node gives, after adding it and whatever it needs that has not been added yet."""
        stack = [wanted]
        while stack:
            missing = [] if stack[-1] in self.results else [n for n in self.uses(stack[-1]) if n not in self.results]
            if missing:
                stack += reversed(missing)
            elif (node := stack.pop()) not in self.results:
                self.results[node] = self._convert(node)
        return self.results[wanted]

    def call(self, call: TracedCall | None) -> FunctionCall | None:
        if call is not None and call not in self.calls:
            parent = self.call(call.parent)
            self.calls[call] = FunctionCall(len(self.calls), call.name, parent)
        return None if call is None else self.calls[call]

    def _convert(self, node: fx.Node) -> Any:
        example = node.meta.get("val")
        if node.op == "placeholder":
            return self._tree(example, self._external, external=True)
        if node.op == "get_attr":
            held = operator.attrgetter(str(node.target))(self._module)
            if not isinstance(held, torch.Tensor):
                return Constant("object", "subgraph" if isinstance(held, fx.GraphModule) else type(held).__name__)
            if id(held) not in self._held:
                self._held[id(held)] = self._tree(held, self._external, external=True)
                self.constants[self._held[id(held)]] = held
            return self._held[id(held)]
        args = self._arguments[node][0]
        if node.target is operator.getitem and isinstance(self.results[args[0]], list):
            return self.results[args[0]][args[1]]
        name = getattr(node.target, "__name__", "").partition(".")[0]
        higher_order = isinstance(node.target, aot_autograd.HigherOrderOperator)
        if not higher_order and not isinstance(node.target, aot_autograd.Operator):
            return self._tree(example, {})  # arithmetic on sizes
        if not higher_order and (name in _CHECKS or effects_of(node.target).noise):
            return self._argument(args[0]) if isinstance(example, torch.Tensor) else self._tree(example, {})
        made = self._start(node)
        if higher_order:
            self._higher_order(made, name, example)
        else:
            self._operator(made, node, example)
        self.ids.setdefault(node, made.id)
        self.nodes.append(made)
        return made.result

    def _start(self, node: fx.Node) -> Node:
        attribution = self.attributions[node]
        args, kwargs = self._arguments[node]
        return Node(
            id=len(self.nodes),
            op=str(node.target),
            args=tuple(map(self._argument, args)),
            kwargs={key: self._argument(item) for key, item in kwargs.items()},
            phase="backward" if self.in_backward else "forward",
            module=attribution.module,
            source=attribution.source,
            call=self.call(attribution.call),
            recompute=self.in_backward and (attribution.recompute or node in self.ids),
            forward=self.ids.get(attribution.forward) if self.in_backward else None,
            autograd=attribution.autograd if self.in_backward else None,
            annotations=attribution.annotations,
        )

    def _operator(self, made: Node, node: fx.Node, example: Any) -> None:
        effects = effects_of(node.target)
        args, kwargs = self._arguments[node]
        examples = fx.map_arg({**dict(zip(effects.arguments, args, strict=False)), **kwargs}, _example)
        named = {**dict(zip(effects.arguments, made.args, strict=False)), **made.kwargs}
        made.symbolic = {name: sizes.text(item) for name, item in examples.items() if sizes.is_open(item)}
        if effects.name in collectives.WAITS:
            awaited = tuple(values_in(made.args[:1]))
            made.result = made.args[0]
            made.reads = awaited
            made.writes = awaited
            made.wait = Wait(self._launchers.get(awaited[0].storage), observed=True)
            return
        access = effects.access_for(made.args)
        made.reads = tuple(values_in([item for name, item in named.items() if access[name] & READ]))
        written = tuple(values_in([item for name, item in named.items() if access[name] & WRITE]))
        memory = {key: value.storage for key, value in self._memory(node).items()}
        if effects.view:
            memory |= {aot_autograd.memory_of(view): made.args[0].storage for view in _tensors(example)}
        given = {value.storage for value in made.inputs}
        in_place = len(written) == 1 and isinstance(example, torch.Tensor) and effects.name.endswith("_")
        made.result = written[0] if in_place else self._tree(example, memory)
        new = tuple(value for value in made.outputs if value.storage not in given)
        made.writes = written + (() if effects.uninitialised else new)
        made.opaque = effects.opaque
        if made.outputs and not made.writes and not made.opaque:
            made.reads = ()
        form = collectives.FORMS.get(family(effects.op))
        if form is not None:
            made.opaque = False
            made.reads = tuple(values_in(named.get(form.sends or "")))
            group = {"group_name": aot_autograd.real_object(examples["group_name"])}
            made.collective = self._describer.describe(form, effects, named | group, list(made.reads or made.writes))
            self._launchers.update((value.storage, made.id) for value in made.writes)

    def _higher_order(self, made: Node, name: str, example: Any) -> None:
        made.op = f"higher_order.{name}"
        made.opaque = True
        made.result = self._tree(example, {})
        made.reads = tuple(made.inputs)
        made.writes = tuple(made.outputs)
        if Constant("object", "subgraph") in made.args:
            message = f"{made.describe()} is one opaque node; a recording shows the ops inside it"
            self.gaps.append(Gap("higher_order", message, made.id))

    def _memory(self, node: fx.Node) -> dict[int, Value]:
        """The node's tensor arguments, by the memory of their fakes."""
        pairs = (zip(_tensors(_example(each)), values_in(self.results[each]), strict=False) for each in self.uses(node))
        return {
            aot_autograd.memory_of(fake): value for pair in pairs for fake, value in pair if value.layout == "strided"
        }

    def _argument(self, item: Any) -> Any:
        if isinstance(item, fx.Node):
            return self.results[item]
        if isinstance(item, list | tuple):
            return [self._argument(each) for each in item]
        if isinstance(item, dict):  # only higher-order ops take one, and the format has none
            return [[str(key), self._argument(each)] for key, each in item.items()]
        return self._tree(item, {})

    def _tree(self, item: Any, memory: dict[int, Storage], external: bool = False) -> Any:
        if isinstance(item, torch.Tensor):
            return self._value(item, memory, external)
        if isinstance(item, list | tuple):
            return [self._tree(each, memory, external) for each in item]
        if item is None or isinstance(item, (bool, int, float, complex, str, *sizes.SYMBOLIC)):
            return self.sizes.number(item)
        if type(item) in CONSTANTS:
            return Constant(CONSTANTS[type(item)], short_name(item))
        return Constant("object", str(item) if isinstance(item, aot_autograd.Operator) else type(item).__name__)

    def _value(self, tensor: torch.Tensor, memory: dict[int, Storage], external: bool) -> Value:
        strided = tensor.layout is torch.strided
        shape = self.sizes.numbers(tensor.shape)
        strides = self.sizes.numbers(tensor.stride()) if strided else (0,) * len(shape)
        offset = self.sizes.number(tensor.storage_offset()) if strided else 0
        key = aot_autograd.memory_of(tensor) if strided else id(tensor)
        if key not in memory:
            memory[key] = Storage(next(self._storages), 0, str(tensor.device), external)
        storage = memory[key]
        value = Value(next(self._values), short_name(tensor.dtype), tensor.itemsize, shape, strides, offset, storage)
        value.layout = short_name(tensor.layout)
        value.conj = tensor.is_conj()
        value.neg = tensor.is_neg()
        if value.numel:
            storage.nbytes = max(storage.nbytes, span(value)[1])
        value.symbolic = tuple(map(sizes.text, tensor.shape)) if sizes.is_open(tensor.shape) else ()
        return value


def _example(node: fx.Node) -> Any:
    return node.meta.get("val")


def _tensors(item: Any) -> list[torch.Tensor]:
    if isinstance(item, list | tuple):
        return [tensor for each in item for tensor in _tensors(each)]
    return [item] if isinstance(item, torch.Tensor) and item.layout is torch.strided else []
