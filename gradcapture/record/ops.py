"""Records ordinary ops: what they were given, what they read and wrote, and what they returned."""

from __future__ import annotations

import ctypes
import hashlib
from collections.abc import Callable
from typing import Any

import torch
from msgspec import Struct, structs

from gradcapture.ir import Value
from gradcapture.record.effects import READ, WRITE, Effects
from gradcapture.record.place import Origin
from gradcapture.record.tape import Tape
from gradcapture.record.tensors import random_state
from gradcapture.record.torch_private import hidden, is_tracing
from gradcapture.store.records import ContentsRecord, Detail, Signature
from gradcapture.store.tensors import inline_key

_MAX_LITERAL = 64
_MEASURED_DRAWS = 4


class Op(Struct):
    """An op between its arguments being looked at and its result."""

    func: Any
    effects: Effects
    signature: Signature
    values: list[Value]
    identities: list[int]
    """The `id` of each tensor argument, to recognise those that come back as results."""
    where: Origin
    rng: str | None = None
    leaves: list[torch.Tensor] | None = None
    """Trainable arguments from outside the step that have no name. Dropped before the op runs."""
    differentiable: bool = False

    @property
    def reads(self) -> list[Value]:
        return [self.values[position] for position in self.signature.reads]

    @property
    def writes(self) -> list[Value]:
        return [self.values[position] for position in self.signature.writes]


class Ops:
    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._draws = 0
        self.observers: list[Callable[[Op], None]] = []
        """Called before each op runs, in order. They may add nodes and names that belong before it."""
        self.followers: list[Callable[[Op], None]] = []
        """Called once an op is recorded."""

    def describe(self, func: Any, effects: Effects, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Op:
        tape = self._tape
        values: list[Value] = []
        identities: list[int] = []
        leaves: list[torch.Tensor] = []
        signature = Signature(effects.op, [], {}, None, [], [], effects.opaque)
        access = effects.access_for(args)
        differentiable = False

        def find(tensor: torch.Tensor) -> Value:
            nonlocal differentiable
            differentiable = differentiable or tensor.requires_grad
            identities.extend([0] * (len(values) - len(identities)))  # a storage argument has no tensor
            identities.append(id(tensor))
            value = tape.values.find(tensor)
            if tensor.requires_grad and value.storage.external and value.storage not in tape.named and tensor.is_leaf:
                leaves.append(tensor)
            return value

        def take(name: str, argument: Any) -> Any:
            first = len(values)
            template = tape.template(argument, values, find)
            if len(values) > first:
                if access[name] & READ:
                    signature.reads += range(first, len(values))
                if access[name] & WRITE:
                    signature.writes += range(first, len(values))
            return template

        signature.args = list(map(take, effects.arguments, args))
        if kwargs:
            signature.kwargs = {name: take(name, argument) for name, argument in kwargs.items()}
        place = tape.place
        differentiable = differentiable and effects.name != "detach" and torch.is_grad_enabled()
        made_node = place.claim_nodes(func, differentiable)
        device = values[0].device if values else str(kwargs.get("device") or "cpu")
        forward, context = place.now(effects.communicates, device)
        if made_node and context.phase == "other":  # a second loss, computed after the first one's backward
            context = structs.replace(context, phase="forward")
        return Op(func, effects, signature, values, identities, (forward, context), None, leaves, differentiable)

    def before(self, func: Any, effects: Effects, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Op:
        op, tape = self.describe(func, effects, args, kwargs), self._tape
        for observe in self.observers:
            observe(op)
        if tape.saver:
            if not effects.view or effects.name == "lift_fresh":
                self.save_inputs(op)
        elif effects.name == "lift_fresh":
            self._keep_literal(op.values[0])
        if effects.random and tape.named_stats:
            op.rng = self._generator_state(op, args, kwargs)
        return op

    def _generator_state(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        generator = next((each for each in (*args, *kwargs.values()) if isinstance(each, torch.Generator)), None)
        device = torch.device(kwargs.get("device") or (op.values[0].device if op.values else "cpu"))
        if device.type == "meta" or is_tracing():
            return None
        with hidden():
            state = generator.get_state() if generator is not None else random_state(device)
            if self._tape.saver:
                return self._tape.saver.generator(state)
            return inline_key(hashlib.blake2b(state.numpy().data, digest_size=8).digest())

    def _keep_literal(self, value: Value) -> None:
        """`torch.tensor(0.5)` is part of the program, like a number among an op's arguments."""
        memory = self._tape.values.memory(value.storage)
        if memory is not None and value.device == "cpu" and value.storage.external and memory.nbytes() <= _MAX_LITERAL:
            data = ctypes.string_at(memory.data_ptr(), memory.nbytes())
            self._tape.writer.add(ContentsRecord(value.storage.id, 0, inline_key(data)))

    def save_inputs(self, op: Op) -> None:
        saver = self._tape.saver
        if saver:
            for value in op.reads:
                saver.before_use(value)
            for value in op.writes:
                saver.before_use(value, overwritten=True)

    def take_result(self, op: Op, result: Any) -> None:
        """Complete an op's signature and values from what it returned."""
        table, signature, values = self._tape.values, op.signature, op.values
        inputs, first_new = len(values), table.storages

        def find(tensor: torch.Tensor) -> Value:
            if id(tensor) in op.identities:
                position = op.identities.index(id(tensor))
                before = values[position]
                if _unchanged(before, tensor) and table.storage_of(tensor) is before.storage:
                    return before
                if position in signature.writes:  # an `out=` argument that was resized
                    signature.writes[signature.writes.index(position)] = len(values)
            return table.find(tensor, True)

        signature.result = self._tape.template(result, values, find)
        if not op.effects.uninitialised:
            for position in range(inputs, len(values)):
                value = values[position]
                new = any(part.storage.id >= first_new for part in value.parts or (value,))
                if new and position not in signature.writes:
                    signature.writes.append(position)
        if op.effects.name == "all_gather_copy_in":
            signature.writes.append(inputs)
        if len(values) > inputs and not signature.writes and not op.effects.opaque:
            signature.reads = []  # it only made views, whatever its schema says
        elif op.effects.view:
            self.save_inputs(op)  # `reshape` and `to` reach the mode under inference_mode, and may copy

    def after(self, op: Op, result: Any) -> None:
        tape = self._tape
        self.take_result(op, result)
        detail = None
        if op.signature.writes and (tape.op_stats or (op.effects.random and self._measures_draw())):
            # Random numbers are saved where replay on the CPU could not draw them again.
            writes = op.writes
            detail = tape.results(writes, save=op.effects.opaque or (op.effects.random and writes[0].device != "cpu"))
            detail.stats = detail.stats or tuple(map(tape.stats, writes))
        if op.rng is not None:
            detail = detail or Detail()
            detail.rng = op.rng
        tape.place.recorded(op.func, tape.append(op.signature, op.values, op.where, detail), op.where[1])
        for follow in self.followers:
            follow(op)

    def _measures_draw(self) -> bool:
        """The first few random results show whether two runs drew alike; every dropout mask would cost too much."""
        self._draws += 1
        return self._tape.named_stats and self._draws <= _MEASURED_DRAWS

    def raised(self, op: Op) -> None:
        op.signature.writes = []
        self._tape.append(op.signature, op.values, op.where, Detail(finished=False))
        self._tape.writer.flush()


def _unchanged(value: Value, tensor: torch.Tensor) -> bool:
    if value.layout != "strided":
        return False
    return value.shape == tensor.size() and value.strides == tensor.stride() and value.offset == tensor.storage_offset()
