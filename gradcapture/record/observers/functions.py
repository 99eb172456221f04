"""Follows custom `autograd.Function`s through forward and backward, with no change to them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from msgspec import structs

from gradcapture.frameworks import registry
from gradcapture.ir import Value
from gradcapture.record.observers.function_kernels import Accumulator, FunctionKernels
from gradcapture.record.tape.context import Origin
from gradcapture.record.tape.tape import Tape
from gradcapture.store.records import CallRecord
from gradcapture.torchapi import private
from gradcapture.torchapi.functions import watch_functions, watch_unpacking
from gradcapture.torchapi.patches import Patches
from gradcapture.torchapi.private import never_compiled, passes_through


@dataclass(eq=False)
class FunctionRun:
    record: CallRecord | None
    """None for torch's own Functions, such as checkpointing's, whose names would only hide the user's."""
    parent: FunctionRun | None
    inputs: list[Value | None]
    differentiable: bool
    origin: Origin
    first_node: int
    in_forward: bool = True
    saved: list[Value] = field(default_factory=list)
    accumulators: list[Accumulator] = field(default_factory=list)
    on_outputs: list[Callable[[list[Any]], None]] = field(default_factory=list)
    on_gradients: list[Callable[[list[Any]], None]] = field(default_factory=list)
    """Called with what forward and backward return."""
    on_grad_outputs: dict[int, list[Callable[[Any], None]]] | None = None
    """By position, where the outputs could take no hook, as only `forward` was wrapped: see `torchapi.functions`."""


def _as_list(result: Any) -> list[Any]:
    return list(result) if isinstance(result, tuple | list) else [result]


class Functions:
    def __init__(self, tape: Tape, patches: Patches, kernels: FunctionKernels) -> None:
        self._tape = tape
        self._kernels = kernels
        self._count = 0
        self._calls: dict[int, FunctionRun] = {}
        """By the identity of their origin, which autograd's sequence number leads back to."""
        self._by_context: dict[int, FunctionRun] = {}
        """Those whose `setup_context` comes after all that we could wrap, by sequence number."""
        watch_functions(patches, self._around_forward)
        watch_unpacking(patches, self._note_unpacked)
        patches.wrap(torch.autograd.function.FunctionCtx, "save_for_backward", self._watch_save)
        for name in ("apply", "apply_boxed"):
            patches.wrap(torch.autograd.function.BackwardCFunction, name, self._watch_backward)

    def new_record(self, name: str, parent: int | None = None) -> CallRecord:
        self._count += 1
        return CallRecord(self._count - 1, name, parent)

    def _values(self, items: Sequence[Any]) -> list[Value | None]:
        return [self._tape.value_of(item) if isinstance(item, torch.Tensor) else None for item in items]

    def _values_in(self, items: Any, depth: int = 2) -> list[Value]:
        """Of the tensors among arguments or attributes, and in lists and dicts among them."""
        found = []
        for item in items.values() if isinstance(items, dict) else items:
            if isinstance(item, torch.Tensor):
                found.append(self._tape.value_of(item))
            elif depth > 1 and type(item) in (list, tuple, dict):
                found += self._values_in(item, depth - 1)
        return found

    def _update(self, call: FunctionRun, field: str, items: Sequence[Any]) -> list[Value]:
        """Set a field of the call's record, if it has one. Returns the values of the tensors among `items`."""
        if call.record is None:
            return []
        values = self._values(items)
        change: dict[str, Any] = {field: tuple(value and value.id for value in values)}
        call.record = structs.replace(call.record, **change)
        self._tape.writer.add(call.record)
        return [value for value in values if value is not None]

    @passes_through
    def _around_forward(self, cls: type, args: tuple[Any, ...], run: Callable[[], Any], ctx: Any) -> Any:
        entered = None if private.is_tracing() else self._tape.guarded(self._enter_forward, cls, args, ctx)
        result = None
        try:
            result = run()
            return result
        finally:
            if entered is not None:
                self._tape.guarded(self._exit_forward, *entered, result, ctx)

    def _enter_forward(self, cls: type, args: tuple[Any, ...], ctx: Any) -> tuple[FunctionRun, int]:
        tape = self._tape
        tracker = self._tape.tracker
        scope = tracker.thread.scopes[-1]
        record = None
        if not cls.__module__.startswith("torch."):
            record = self.new_record(cls.__name__, scope.call_id)
        differentiable = torch.is_grad_enabled() and any(getattr(arg, "requires_grad", False) is True for arg in args)
        tracker.claim_nodes(None, False)
        context = tracker.now()[1]
        call = FunctionRun(
            record, scope.call, self._values(args), differentiable, (None, context), tape.writer.next_node
        )
        self._update(call, "inputs", args)
        number = tracker.thread.sequence_nr if ctx is None else private.sequence_nr(ctx)
        role = registry.function_role(cls, args) or scope.role
        if record is None:
            tracker.push(call=call, role=role)
        else:
            forward = scope.forward or differentiable or not tracker.backwards
            tracker.push(call=call, role=role, call_id=record.id, forward=forward)
            call.accumulators = self._kernels.accumulators(args) if differentiable else []
            self._kernels.enter(record.name, self._values_in(args))
        return call, number

    def _exit_forward(self, call: FunctionRun, number: int, result: Any, ctx: Any) -> None:
        tracker = self._tape.tracker
        outputs = _as_list(result)
        nodes = (output.grad_fn for output in outputs if isinstance(output, torch.Tensor))
        node = next((node for node in nodes if isinstance(node, torch.autograd.function.FunctionCtx)), ctx)
        kept = vars(node) if node is not None and call.differentiable else {}
        if call.record is not None:
            self._kernels.exit(outputs, [*call.saved, *self._values_in(kept)])
        tracker.pop()
        call.in_forward = False
        if ctx is not None:
            call.on_grad_outputs = defaultdict(list)
            self._by_context[number] = call
        thread = tracker.thread
        tracker.claim_nodes(None, False)
        if call.differentiable:
            ran = thread.last is not None and (thread.last[0] or 0) >= call.first_node
            call.origin = (thread.last[0] if ran and thread.last else None), call.origin[1]
            thread.origins[number] = call.origin
            self._calls[id(call.origin)] = call
        if call.record is not None:
            tensors = {name: item for name, item in kept.items() if isinstance(item, torch.Tensor)}
            attributes = {name: self._tape.value_of(tensor).id for name, tensor in tensors.items()}
            call.record = structs.replace(call.record, attributes=attributes)
            self._update(call, "outputs", outputs)
        for notify in call.on_outputs:
            notify(outputs)

    def _watch_save(self, original: Any) -> Any:
        def note(ctx: Any, tensors: tuple[Any, ...]) -> None:
            returned = self._by_context.get(private.sequence_nr(ctx)) if self._by_context else None
            call = returned or self._tape.tracker.thread.scopes[-1].call
            if call is not None and (returned or call.in_forward):
                call.saved = self._update(call, "saved", tensors)

        def save_for_backward(ctx: Any, *tensors: Any) -> Any:
            if not torch.compiler.is_dynamo_compiling() and not private.is_tracing():
                self._tape.guarded(note, ctx, tensors)
            return original(ctx, *tensors)

        return save_for_backward

    @never_compiled
    def _note_unpacked(self, saved: Sequence[Any]) -> None:
        if self._kernels.is_running() and not private.is_tracing():
            self._tape.guarded(self._kernels.unpacked, saved)

    def _watch_backward(self, original: Any) -> Any:
        def apply(ctx: Any, *grads: Any) -> Any:
            call = None if private.is_tracing() else self._tape.guarded(self._enter_backward, ctx, grads)
            result = None
            try:
                result = original(ctx, *grads)
                return result
            finally:
                if call is not None:
                    self._tape.guarded(self._exit_backward, call, result)

        return apply

    def _enter_backward(self, ctx: Any, grads: tuple[Any, ...]) -> FunctionRun:
        tracker = self._tape.tracker
        call = self._calls.get(id(tracker.origin_of(ctx)))
        if call is None:  # its forward ran before the step, or on a thread that we do not watch
            cls = private.function_class(ctx)
            record = None if cls.__module__.startswith("torch.") else self.new_record(cls.__name__)
            call = FunctionRun(record, None, [], True, (None, tracker.now()[1]), 0, in_forward=False)
        given = grads[0] if grads and isinstance(grads[0], list) else grads
        for position, listeners in (call.on_grad_outputs or {}).items():
            for notify in listeners:
                notify(given[position])
        grad_outputs = self._update(call, "grad_outputs", given)
        if call.record is None:
            tracker.push(call=call)
        else:
            tracker.push(call=call, call_id=call.record.id, origin=call.origin, forward=False)
            at_hand = [*grad_outputs, *self._values_in(vars(ctx))]
            self._kernels.enter(f"{call.record.name}Backward", at_hand, call.accumulators)
        return call

    def _exit_backward(self, call: FunctionRun, result: Any) -> None:
        gradients = _as_list(result)
        if call.record is not None:
            self._kernels.exit(gradients)
        self._update(call, "grad_inputs", gradients)
        for notify in call.on_gradients:
            notify(gradients)
        self._tape.tracker.pop()
