"""Writes a program as an FX graph."""

from __future__ import annotations

import operator
import re
from typing import Any

import torch
from torch import fx

from gradcapture.analysis.overwritten import overwritten_later
from gradcapture.execute.by_products import argument_to_track, needs_no_grad
from gradcapture.execute.functionalize.rewriter import is_view
from gradcapture.execute.fx.guards import guard_read, guard_shapes, reads_into_python
from gradcapture.execute.fx.program import FxProgram
from gradcapture.ir import Constant, Node, Snapshot, State, Value
from gradcapture.ir.ops import blocking_arguments
from gradcapture.ir.traversal import in_time_order
from gradcapture.ir.value import values_in
from gradcapture.text.notation import identifier, printable
from gradcapture.torchapi.compiler.fx import check_size, fake_mode, schema
from gradcapture.torchapi.operators import UnsafeOperator, find_operator, to_torch

aten = torch.ops.aten


class FxBuilder:
    """Grad mode is not a region of the result. An op that ran without it is given detached tensors, so the graph stays
    flat, and a capture of it gives the same graph again. A graph that has its own backward pass needs no autograd."""

    def __init__(self, program: FxProgram, *, for_export: bool = False) -> None:
        self.graph = fx.Graph()
        self.constants: dict[str, torch.Tensor] = {}
        self.fake_mode = fake_mode()
        self._program = program
        self._for_export = for_export
        self._differentiable = not any(node.phase in ("backward", "optimizer") for node in program.graph.nodes)
        self._tensors: dict[Value, fx.Node] = {}
        self._base: dict[fx.Node, fx.Node] = {}
        self._tracked: set[fx.Node] = set()
        """The tensors that may need a gradient, each standing for its views too."""
        self._detached: dict[fx.Node, fx.Node] = {}
        self._meta: dict[str, Any] = {}
        self._build()

    def _build(self) -> None:
        program = self._program
        self._arguments()
        taken = self._body()
        updated = {}
        for value, end in program.updates.items():
            target = updated[end.value] = self._tensors[value]
            tracked = self._differentiable and self._is_tracked(taken[end])
            self._result(
                aten.copy_.default, [self._plain(target, tracked), self._plain(taken[end], tracked)], {}, value
            )
        returned = {name: updated.get(end.value, taken[end]) for name, end in program.returns.items()}
        if list(returned) == ["output"]:
            self.graph.output(returned["output"])
        else:
            in_order = returned and list(returned) == [f"output.{index}" for index in range(len(returned))]
            self.graph.output(tuple(returned.values()) if in_order else returned)

    def _body(self) -> dict[Snapshot, fx.Node]:
        """Add the ops. Returns the tensor for each result and update."""
        program = self._program
        ends = sorted({*program.returns.values(), *program.updates.values()}, key=lambda end: end.name, reverse=True)
        overwritten = set(overwritten_later(program.nodes, ends, program.updates))
        taken: dict[Snapshot, fx.Node] = {}
        for item in in_time_order(program.nodes, ends):
            if isinstance(item, Node):
                self._node(item)
            elif item in overwritten:  # as a gradient is when it is clipped
                source = self._plain(self._tensors[item.value], self._differentiable)
                taken[item] = self._result(aten.clone.default, [source], {}, item.value)
            else:
                taken[item] = self._tensors[item.value]
        return taken

    def _arguments(self) -> None:
        program = self._program
        written = {value.storage for node in program.nodes for value in node.writes}
        for argument in program.arguments:
            value = argument.value
            snapshot = argument.snapshot
            tensor = self._tensors[value] = self.graph.placeholder(argument.identifier)
            changed = value.storage in written or value in program.updates
            tensor.meta["custom"] = {"name": argument.name, "updated": changed}
            self._describe(tensor, value)
            frozen = isinstance(snapshot, State) and program.graph.parameters.get(snapshot.name) is not snapshot
            if _is_floating(value) and not frozen:
                self._tracked.add(tensor)
        for value, constant in program.literals.items():
            name = f"literal_{len(self.constants)}"
            self.constants[name] = constant if value.device == "cpu" else constant.to(value.device)
            self._tensors[value] = self.graph.get_attr(name)
            self._describe(self._tensors[value], value)

    def _node(self, node: Node) -> None:
        target = find_operator(node.op)
        if not set(node.kwargs) <= {parameter.name for parameter in schema(target).arguments}:
            raise UnsafeOperator(f"{node.describe()} has arguments that its operator does not take")
        self._meta = _provenance(node)
        if target is aten.detach.default:
            self._tensors[node.result] = self._plain(self._tensors[node.args[0]], tracked=False)
            return
        tracks = self._differentiable and node.grad_enabled
        touched = {*node.reads, *node.writes, *(node.args[:1] if is_view(node) else ())}

        def convert(item: Any) -> Any:
            if isinstance(item, Value):
                return self._plain(self._tensors[item], tracks or item not in touched)
            if isinstance(item, list | tuple):
                return [convert(part) for part in item]
            if isinstance(item, Constant):
                return to_torch(item)
            if item is None or type(item) in (bool, int, float, complex, str):
                return item
            raise UnsafeOperator(f"{node.describe()} has an argument of type {type(item).__name__}")

        positional, named = blocking_arguments(node)
        args = convert(positional)
        kwargs = {key: convert(item) for key, item in named.items()}
        if reads_into_python(node):
            guard_read(self._call, node, args, kwargs)
            return
        new = [value for value in node.outputs if value not in self._tensors]
        position = argument_to_track(node)
        if position is not None:
            alias = self._result(aten.alias.default, [args[position]], {}, node.args[position])
            args[position] = self._result(aten.requires_grad_.default, [alias], {}, node.args[position])
        made = self._result(target, args, kwargs, node.result, new)
        if needs_no_grad(node):
            made.meta["no_grad"] = True
        if position is not None:
            product = self._tensors[node.result[0]]
            self._tracked.add(product)
            self._tensors[node.result[0]] = self._plain(product, tracks)
        if is_view(node):
            self._base.update((self._tensors[value], self._base.get(args[0], args[0])) for value in new)
        elif tracks and any(self._is_tracked(self._tensors[value]) for value in node.reads):
            floating = (self._tensors[value] for value in node.writes if _is_floating(value))
            self._tracked.update(self._base.get(tensor, tensor) for tensor in floating)
        if node in self._program.guarded or position is not None:
            results = [made] if isinstance(node.result, Value) else [self._tensors[value] for value in node.outputs]
            guard_shapes(self._call, node, results, check_size if self._for_export else None)

    def _call(self, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        made = self.graph.call_function(target, args, kwargs)
        made.meta.update(self._meta)
        return made

    def _result(self, target: Any, args: Any, kwargs: Any, result: Any, new: list[Value] | None = None) -> fx.Node:
        """Add a call, and bind those of its results that are `new`."""
        named = isinstance(result, Value) and new and self._program.names.get(result.id)
        made = self.graph.create_node(
            "call_function", target, tuple(args), kwargs, identifier(named) if named else None
        )
        made.meta.update(self._meta)
        self._describe(made, result)
        self._bind(made, result, set(new or ()))
        return made

    def _bind(self, made: fx.Node, result: Any, new: set[Value]) -> None:
        if isinstance(result, Value) and result in new:
            self._tensors[result] = made
        elif isinstance(result, list | tuple):
            for index, part in enumerate(result):
                wanted = [value for value in values_in(part) if value in new]
                if wanted:
                    self._result(operator.getitem, [made, index], {}, part, wanted)

    def _describe(self, made: fx.Node, result: Any) -> None:
        def fake(item: Any) -> Any:
            if isinstance(item, list | tuple):
                return [fake(part) for part in item]
            if not isinstance(item, Value):
                return None
            dtype = to_torch(Constant("dtype", item.dtype))
            with self.fake_mode:
                if item.layout != "strided":
                    return torch.empty(item.shape, dtype=dtype, device=item.device)
                return torch.empty_strided(item.shape, item.strides, dtype=dtype, device=item.device)

        made.meta["val"] = fake(result)
        if isinstance(result, Value) and result.layout != "strided":
            made.meta["sparse"] = True

    def _is_tracked(self, tensor: fx.Node) -> bool:
        return self._base.get(tensor, tensor) in self._tracked

    def _plain(self, tensor: fx.Node, tracked: bool) -> fx.Node:
        """The tensor, detached unless it is to be `tracked` or cannot need a gradient."""
        if tracked or not self._is_tracked(tensor):
            return tensor
        if tensor not in self._detached:
            made = self.graph.create_node(
                "call_function", aten.detach.default, (tensor,), name=f"{tensor.name}_detached"
            )
            made.meta = self._meta | {"val": tensor.meta["val"]}
            self._detached[tensor] = made
        return self._detached[tensor]


def _is_floating(value: Value) -> bool:
    return bool(re.match("b?float|complex", value.dtype))


def _provenance(node: Node) -> dict[str, Any]:
    meta: dict[str, Any] = {"custom": {"phase": node.phase, "module": node.module}}
    if source := node.source:
        place = f'File "{printable(source.file)}", line {source.line}, in {printable(source.function) or "<module>"}'
        meta["stack_trace"] = f"  {place}\n    {printable((source.text or '').strip())}\n"
    return meta
