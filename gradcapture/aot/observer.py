"""Follows custom Functions and `log_tensor` markers while AOTAutograd traces."""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import fx

from gradcapture import marker, signals
from gradcapture.aot.provenance import Attribution, Provenance, TracedCall
from gradcapture.text.notation import encodable
from gradcapture.torchapi import private
from gradcapture.torchapi.compiler import aot_autograd
from gradcapture.torchapi.compiler.aot_autograd import node_of
from gradcapture.torchapi.compiler.notes import CALLS
from gradcapture.torchapi.functions import watch_functions
from gradcapture.torchapi.patches import Patches


@dataclass(eq=False)
class Mark:
    name: str
    node: fx.Node
    attribution: Attribution
    occurrence: int
    meta: dict[str, Any]
    """Where the traced code is a graph, the metadata of its `log_tensor` call."""
    gradient_of: Mark | None = None
    wants_total_gradient: bool = False
    """Otherwise its gradient, if it has one, is what one Function's backward returned."""


@dataclass
class _Running:
    """A Function whose forward has begun."""

    call: TracedCall
    inputs: Sequence[Any]
    differentiable: bool
    ctx: Any
    """Given where only `forward` could be wrapped, so that the outputs take no hook: see `torchapi.functions`."""
    on_outputs: list[Callable[[list[Any]], None]] = field(default_factory=list)
    on_gradients: list[Callable[[list[Any]], None]] = field(default_factory=list)


_observers: list[Observer] = []


def mark(tensor: Any, name: str) -> None:
    """Stands for `log_tensor` in Dynamo's graph. It is no operator, so tracing that graph leaves no node for it."""
    for observer in _observers[-1:]:
        observer.log_tensor(tensor, name)


def note_saved(tensors: Sequence[Any]) -> None:
    """Stands for `save_for_backward` in Dynamo's graph."""
    for observer in _observers[-1:]:
        observer.saved(tensors)


def _as_list(result: Any) -> list[Any]:
    return list(result) if isinstance(result, tuple | list) else [result]


class Observer:
    def __init__(self, provenance: Provenance) -> None:
        self.provenance = provenance
        self.marks: list[Mark] = []
        self.fault: Exception | None = None
        self.made_early: list[fx.Node] = []
        """Looking at a tensor whose base has been written to brings it up to date, as its next use would have."""
        self._thread = threading.get_ident()
        self._uses: Counter[tuple[fx.Graph, str]] = Counter()
        self._forwards: list[_Running] = []
        self._by_number: dict[int, _Running] = {}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        patches = Patches()
        patches.wrap(*aot_autograd.CREATE_NODE, self._watch_nodes)
        watch_functions(patches, self._around_forward)
        patches.wrap(torch.autograd.function.FunctionCtx, "save_for_backward", self._watch_save)
        for name in ("apply", "apply_boxed"):
            patches.wrap(torch.autograd.function.BackwardCFunction, name, self._watch_backward)
        marker.listeners.append(self.log_tensor)
        _observers.append(self)
        try:
            yield
        finally:
            _observers.remove(self)
            marker.listeners.remove(self.log_tensor)
            patches.restore()
            self._by_number.clear()

    def _graph(self) -> fx.Graph | None:
        return aot_autograd.graph_being_traced() if threading.get_ident() == self._thread else None

    def _guarded(self, action: Callable[..., None], *args: Any) -> None:
        """A fault of ours spoils the graph that we write, and not the job's compilation."""
        try:
            action(*args)
        except Exception as error:
            signals.pass_on(error)
            self.fault = self.fault or error

    def _node_of(self, item: Any) -> fx.Node | None:
        known = self.provenance.attributions
        earlier = len(known)
        found: list[fx.Node | None] = []
        self._guarded(lambda: found.append(node_of(item)))
        self.made_early += reversed(list(itertools.islice(reversed(known), len(known) - earlier)))
        return found[0] if found else None

    def _watch_nodes(self, original: Any) -> Any:
        def create_node(*args: Any, **kwargs: Any) -> fx.Node:
            node = original(*args, **kwargs)
            if threading.get_ident() == self._thread:
                self._guarded(self.provenance.created, node)
            return node

        return create_node

    @private.passes_through
    def _around_forward(self, cls: type, args: tuple[Any, ...], run: Callable[[], Any], ctx: Any) -> Any:
        graph = self._graph()
        # Dynamo runs the user's Function through one of torch's own.
        stands_in = cls.__name__ == "ApplyTemplate" and CALLS in (aot_autograd.interpreted_meta() or ())
        if graph is None or (cls.__module__.startswith("torch.") and not stands_in):
            return run()
        inputs = list(map(self._node_of, args))
        attribution = self.provenance.now(graph)
        call = (stands_in and attribution.call) or self.provenance.new_call(cls.__name__, attribution.call, graph)
        call.tensors["inputs"] = inputs
        differentiable = torch.is_grad_enabled() and any(getattr(a, "requires_grad", None) is True for a in args)
        running = _Running(call, args, differentiable, ctx)
        number = private.next_sequence_nr() if ctx is None else private.sequence_nr(ctx)
        self._forwards.append(running)
        self.provenance.open.append(call)
        try:
            result = run()
        finally:
            self._forwards.pop()
            self.provenance.open.pop()
        if differentiable:
            self._by_number[number] = running
            self.provenance.origins[number] = replace(
                attribution, call=call, forward=self.provenance.last_forward(graph)
            )
        self._returned(running, _as_list(result))
        return result

    def _returned(self, running: _Running, outputs: list[Any]) -> None:
        running.call.tensors["outputs"] = list(map(self._node_of, outputs))
        for ctx in (running.ctx, *(getattr(output, "grad_fn", None) for output in outputs)):
            if running.differentiable and isinstance(ctx, torch.autograd.function.FunctionCtx):
                running.call.attributes = {name: self._node_of(item) for name, item in vars(ctx).items()}
        for notify in running.on_outputs:
            notify(outputs)

    def saved(self, tensors: Sequence[Any]) -> None:
        if self._forwards and self._graph() is not None:
            self._forwards[-1].call.tensors["saved"] = list(map(self._node_of, tensors))

    def _watch_save(self, original: Any) -> Any:
        def save_for_backward(ctx: Any, *tensors: Any) -> Any:
            returned = next((each for each in reversed(self._by_number.values()) if each.ctx is ctx), None)
            if returned is not None:  # in a `setup_context` that came after our wrapper
                returned.call.tensors["saved"] = list(map(self._node_of, tensors))
            elif not private.function_class(ctx).__module__.startswith("torch."):
                self.saved(tensors)
            return original(ctx, *tensors)

        return save_for_backward

    def _watch_backward(self, original: Any) -> Any:
        def apply(ctx: Any, *grads: Any) -> Any:
            running = None if self._graph() is None else self._by_number.get(private.sequence_nr(ctx))
            if running is None:
                return original(ctx, *grads)
            given = grads[0] if grads and isinstance(grads[0], list) else grads
            running.call.tensors["grad_outputs"] = list(map(self._node_of, given))
            self.provenance.open.append(running.call)
            try:
                result = original(ctx, *grads)
                running.call.tensors["grad_inputs"] = list(map(self._node_of, _as_list(result)))
                for notify in running.on_gradients:
                    notify(_as_list(result))
            finally:
                self.provenance.open.pop()
            return result

        return apply

    def log_tensor(self, tensor: Any, name: str, meta: dict[str, Any] | None = None) -> None:
        self._guarded(self._mark, tensor, name, meta or aot_autograd.interpreted_meta() or {})

    def _mark(self, tensor: Any, name: str, meta: dict[str, Any]) -> None:
        """A marker's gradient means what it means in a recording."""
        graph = self._graph()
        node = None if graph is None else self._node_of(tensor)
        if graph is None or node is None:
            return
        name = encodable(str(name))
        attribution = self.provenance.now(graph, meta)
        mark = Mark(name, node, attribution, self._uses[graph, name], meta)
        self._uses[graph, name] += 1
        self.marks.append(mark)

        def name_gradient(grad: Any) -> None:
            if (found := self._node_of(grad)) is not None:
                there = replace(attribution, backward=True, order=len(self.provenance.attributions))
                self.marks.append(Mark(f"{name}.grad", found, there, mark.occurrence, meta, mark))

        def follow(tensor: torch.Tensor) -> None:
            if tensor.requires_grad:
                mark.wants_total_gradient = True
                tensor.register_hook(name_gradient)

        running = next((each for each in reversed(self._forwards) if each.differentiable), None)
        if running is None:
            return follow(tensor) if not self.provenance.open or torch.is_grad_enabled() else None

        def follow_if_returned(outputs: list[Any]) -> None:
            index = next((index for index, output in enumerate(outputs) if output is tensor), None)
            if index is not None and running.ctx is not None:
                running.ctx.register_prehook(lambda grads: name_gradient(grads[index]))
            elif index is not None:
                follow(tensor)

        position = next((index for index, given in enumerate(running.inputs) if given is tensor), None)
        if position is not None:
            running.on_gradients.append(lambda grads: name_gradient(grads[position] if position < len(grads) else None))
        else:
            running.on_outputs.append(follow_if_returned)
