"""Records ordinary ops: what they were given, what they read and wrote, and what they returned.

This runs for every op, so whatever does not depend on the tensors is worked out once for each form of call.
"""

from __future__ import annotations

import ctypes
import hashlib
from collections.abc import Callable
from typing import Any

import msgspec
import torch
from msgspec import Struct, structs
from torch import Tensor, is_grad_enabled
from torch.nn import Parameter

from gradcapture.ir import Value
from gradcapture.record.arguments import PLAIN, keyword_templates, template
from gradcapture.record.effects import READ, WRITE, Effects
from gradcapture.record.place import Origin, ThreadState
from gradcapture.record.tape import Tape
from gradcapture.record.tensors import random_state
from gradcapture.record.torch_private import hidden, is_tracing, next_sequence_nr
from gradcapture.store.records import TENSOR, ContentsRecord, Detail, Signature
from gradcapture.store.tensors import inline_key

_MAX_LITERAL = 64
_MEASURED_DRAWS = 4
_VIEW, _NEW, _SAME = range(3)
"""The usual results: one tensor that is a view, that has a new storage, or that is the first argument."""


class Form(Struct, gc=False):
    """An operator with all its arguments but the tensors."""

    signature: Signature
    """Without a result. Ops share it, so it is never changed."""
    observed: bool
    completed: list[tuple[Signature, int] | None]
    """For each usual result that it has had, the whole signature and its number."""


class Op(Struct, gc=False):
    """An op between its arguments being looked at and its result."""

    func: Any
    effects: Effects
    form: Form
    signature: Signature
    values: list[Value]
    tensors: list[Tensor]
    """The arguments behind the first `values`. An Op is dropped when its call returns."""
    where: Origin
    thread: ThreadState
    observed: bool
    rng: str | None = None

    @property
    def reads(self) -> list[Value]:
        return [self.values[position] for position in self.signature.reads]

    @property
    def writes(self) -> list[Value]:
        return [self.values[position] for position in self.signature.writes]

    def position(self, tensor: object) -> int | None:
        """Where this very tensor is among the arguments."""
        for position, argument in enumerate(self.tensors):
            if argument is tensor:
                return position
        return None


def is_differentiable(effects: Effects, tensors: list[Tensor]) -> bool:
    if is_grad_enabled() and effects.name != "detach":
        for tensor in tensors:
            if tensor.requires_grad:
                return True
    return False


class Ops:
    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._draws = 0
        self._forms: dict[bytes, Form] = {}
        # Keyed by their encoding, because as dict keys 1, 1.0 and True are the same, and so are 0.0 and -0.0.
        self._encode = msgspec.msgpack.Encoder(enc_hook=lambda item: template(item, [])).encode
        self.observers: list[Callable[[Op], None]] = []
        """Called before each op of `tape.interest` runs. They may add nodes and names that belong before it."""
        self.followers: list[Callable[[Op], None]] = []
        """Called once such an op is recorded."""
        tape.interest.names.add("lift_fresh")

    def describe(self, func: Any, effects: Effects, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Op:
        tape = self._tape
        tensors: list[Tensor] = []
        call: list[Any] = [effects.op]
        for argument in args:
            kind = type(argument)
            if kind is Tensor or kind is Parameter:
                tensors.append(argument)
                call.append(TENSOR)
            elif kind in PLAIN or (kind is list and argument and type(argument[0]) is int):
                call.append(argument)
            else:
                call.append(template(argument, tensors))
        if kwargs:
            call.append(keyword_templates(kwargs, tensors))
        key = self._encode(call)
        form = self._forms.get(key) or self._forms.setdefault(key, self._form(effects, args, kwargs))

        table, interest, values, observed = tape.values, tape.interest, [], form.observed
        for tensor in tensors:
            value = table.find(tensor)
            values.append(value)
            storage = value.storage
            if storage in interest.storages or (storage.external and storage not in tape.named):
                observed = True

        place = tape.place
        thread = place.thread
        made_node = next_sequence_nr() != thread.sequence_nr and place.claim_nodes(
            func, is_differentiable(effects, tensors)
        )
        device = values[0].storage.device if values else str(kwargs.get("device") or "cpu")
        where = place.of_op(thread, effects.communicates, device)
        context = where[1]
        if made_node and context.phase == "other":  # a second loss, computed after the first one's backward
            context = structs.replace(context, phase="forward")
            where = where[0], context
        observed = observed or bool(interest.held) or interest.in_context(context)
        return Op(func, effects, form, form.signature, values, tensors, where, thread, observed)

    def _form(self, effects: Effects, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Form:
        signature = Signature(effects.op, [], {}, None, [], [], effects.opaque)
        access = effects.access_for(args)
        tensors: list[Tensor] = []

        def take(name: str, argument: Any) -> Any:
            first, taken = len(tensors), template(argument, tensors)
            if len(tensors) > first:
                if access[name] & READ:
                    signature.reads += range(first, len(tensors))
                if access[name] & WRITE:
                    signature.writes += range(first, len(tensors))
            return taken

        signature.args = list(map(take, effects.arguments, args))
        signature.kwargs = {name: take(name, argument) for name, argument in kwargs.items()}
        return Form(signature, self._tape.interest.in_op(effects), [None] * 3)

    def before(self, func: Any, effects: Effects, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Op:
        op = self.describe(func, effects, args, kwargs)
        if not op.observed:
            return op
        tape = self._tape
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
        """Add what an op returned to its values, and give it a whole signature of its own."""
        table, values = self._tape.values, op.values
        inputs, first_new, writes = len(values), table.storages, op.signature.writes.copy()
        tensors: list[Tensor] = []
        returned = template(result, tensors)
        positions = {id(op.tensors[position]): position for position in reversed(range(len(op.tensors)))}
        for tensor in tensors:
            position = positions.get(id(tensor))
            if position is not None and table.is_still(values[position], tensor):
                values.append(values[position])
                continue
            if position in writes:  # an `out=` argument that was resized
                writes[writes.index(position)] = len(values)
            values.append(table.find(tensor, True))
        if not op.effects.uninitialised:
            for position in range(inputs, len(values)):
                value = values[position]
                new = any(part.storage.id >= first_new for part in value.parts or (value,))
                if new and position not in writes:
                    writes.append(position)
        op.signature = _completed(op, returned, writes, bool(tensors))
        if op.effects.view and op.signature.reads:
            self.save_inputs(op)  # `reshape` and `to` reach the mode under inference_mode, and may copy

    def _take_usual_result(self, op: Op, result: Tensor) -> tuple[Signature, int] | None:
        """`take_result` for one tensor from an op that is not observed. None if it is not a usual result after all."""
        values = op.values
        if op.effects.in_place and result is op.tensors[0]:
            kind = _SAME
            values.append(values[0])
        else:
            for tensor in op.tensors:
                if tensor is result:
                    return None
            table = self._tape.values
            first_new, value = table.storages, table.find(result, True)
            kind = value.storage.id >= first_new
            if value.parts:
                kind = any(part.storage.id >= first_new for part in value.parts)
            values.append(value)
        completed = op.form.completed[kind]
        if completed is None:
            signature = _completed(op, TENSOR, op.signature.writes + [len(values) - 1] * (kind == _NEW), True)
            completed = op.form.completed[kind] = signature, self._tape.writer.signature(signature)
        return completed

    def after(self, op: Op, result: Any) -> None:
        tape = self._tape
        kind = type(result)
        usual = not op.observed and (kind is Tensor or kind is Parameter) and self._take_usual_result(op, result)
        if usual:
            op.signature, number = usual
        else:
            self.take_result(op, result)
            number = tape.writer.signature(op.signature)
        detail = self._detail(op) if tape.op_stats or op.effects.random else None
        node = tape.append_numbered(number, op.signature.writes, op.values, op.where, detail)
        op.thread.recorded(op.func, node, op.where[1])
        if op.observed:
            for follow in self.followers:
                follow(op)

    def _detail(self, op: Op) -> Detail | None:
        tape, detail = self._tape, None
        if op.signature.writes and (tape.op_stats or self._measures_draw()):
            # Random numbers are saved where replay on the CPU could not draw them again.
            writes = op.writes
            detail = tape.results(writes, save=op.effects.opaque or (op.effects.random and writes[0].device != "cpu"))
            detail.stats = detail.stats or tuple(map(tape.stats, writes))
        if op.rng is not None:
            detail = detail or Detail()
            detail.rng = op.rng
        return detail

    def _measures_draw(self) -> bool:
        """The first few random results show whether two runs drew alike; every dropout mask would cost too much."""
        self._draws += 1
        return self._tape.named_stats and self._draws <= _MEASURED_DRAWS

    def raised(self, op: Op) -> None:
        self._tape.append(structs.replace(op.signature, writes=[]), op.values, op.where, Detail(finished=False))
        self._tape.flush()


def _completed(op: Op, result: Any, writes: list[int], has_tensors: bool) -> Signature:
    if op.effects.name == "all_gather_copy_in":
        writes.append(len(op.tensors))
    only_views = has_tensors and not writes and not op.effects.opaque  # whatever its schema says
    return structs.replace(op.signature, result=result, reads=[] if only_views else op.signature.reads, writes=writes)
