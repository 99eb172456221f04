"""Records an op at once, and shows it to the observers: what it was given, what it read and wrote, and its result."""

from __future__ import annotations

import ctypes
import hashlib
from collections.abc import Callable
from typing import Any

import torch
from msgspec import Struct, structs

from gradcapture.ir import Value
from gradcapture.ir.ops import family
from gradcapture.ir.randomness import switches
from gradcapture.record.tape.context import Origin
from gradcapture.record.tape.forms import completed
from gradcapture.record.tape.tape import Tape
from gradcapture.store.records import ContentsRecord, Detail, Signature
from gradcapture.store.tensors import inline_key
from gradcapture.torchapi.arguments import template
from gradcapture.torchapi.effects import RESIZING, Effects
from gradcapture.torchapi.private import hidden, is_tracing, next_sequence_nr
from gradcapture.torchapi.tensors import random_state

_MAX_LITERAL = 64
_MEASURED_DRAWS = 4


class Op(Struct, gc=False):
    """An op between its arguments being looked at and its result."""

    effects: Effects
    signature: Signature
    values: list[Value]
    tensors: list[torch.Tensor]
    """The arguments behind the first `values`. An Op is dropped when its call returns."""
    where: Origin
    device: str = "cpu"
    """That of the stream on which it runs."""
    draws: bool = False
    """This call draws random numbers."""
    rng: str | None = None
    generator_moved: Callable[[], bool] | None = None
    """For an op of which only torch's tag says that it may draw."""

    @property
    def reads(self) -> list[Value]:
        return list(map(self.values.__getitem__, self.signature.reads))

    @property
    def writes(self) -> list[Value]:
        return list(map(self.values.__getitem__, self.signature.writes))

    @property
    def needs_its_device(self) -> bool:
        """Replay on the CPU could not repeat it: it would draw other numbers."""
        return self.draws and any(value.device != "cpu" for value in self.writes[:1])

    @property
    def differentiable(self) -> bool:
        """Ask before the op runs."""
        wanted = torch.is_grad_enabled() and self.effects.name != "detach"
        return wanted and any(tensor.requires_grad for tensor in self.tensors)


class Ops:
    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._draws = 0
        self.observers: list[Callable[[Op], None]] = []
        """Called before an op runs, in order; see `Interest`. They may add nodes and names that belong before it."""
        self.before_results: list[Callable[[Op], None]] = []
        """Called once it has run, before its results are read."""
        self.followers: list[Callable[[Op], None]] = []
        """Called once it is recorded."""
        tape.interest.names.add("lift_fresh")

    def describe(self, effects: Effects, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Op:
        tape = self._tape
        tracker = tape.tracker
        tensors: list[torch.Tensor] = []
        arguments = template(args, tensors)
        named = {name: template(item, tensors) for name, item in kwargs.items()} if kwargs else kwargs
        values = list(map(tape.values.find, tensors))
        device = tracker.streams.device_of(values, kwargs.get("device")) if tracker.streams.kind else "cpu"
        where = tracker.now(effects.communicates, device)
        op = Op(effects, tape.forms.find(effects, arguments, named).signature, values, tensors, where, device)
        op.draws = effects.may_draw and effects.draws(arguments, named)
        thread = tracker.thread
        number = next_sequence_nr()
        made_node = number != thread.sequence_nr and thread.claim_nodes(number, effects.func, op.differentiable)
        if made_node and where[1].phase == "other":  # a second loss, computed after the first one's backward
            op.where = where[0], structs.replace(where[1], phase="forward")
        return op

    def before(self, effects: Effects, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Op:
        tape = self._tape
        op = self.describe(effects, args, kwargs)
        for observe in self.observers:
            observe(op)
        if tape.saver:
            if not effects.view or effects.name == "lift_fresh":
                self.save_inputs(op)
        elif effects.name == "lift_fresh":
            self._keep_literal(op.values[0])
        if op.draws and tape.named_stats:
            self._note_generator(op, args, kwargs)
        return op

    def _note_generator(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        generator = next((each for each in (*args, *kwargs.values()) if isinstance(each, torch.Generator)), None)
        device = torch.device(kwargs.get("device") or (op.values[0].device if op.values else "cpu"))
        if device.type == "meta" or is_tracing():
            return

        def read_state() -> torch.Tensor:
            return generator.get_state() if generator is not None else random_state(device)

        def has_moved() -> bool:
            with hidden():
                return not torch.equal(state, read_state())

        with hidden():
            state = read_state()
            if self._tape.saver:
                op.rng = self._tape.saver.generator(state)
            else:
                op.rng = inline_key(hashlib.blake2b(state.numpy().data, digest_size=8).digest())
        if switches(op.effects.op) is None:
            op.generator_moved = has_moved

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
        table = self._tape.values
        values = op.values
        signature = op.signature
        inputs = len(values)
        first_new = table.storages
        new = []
        tensors: list[torch.Tensor] = []
        returned = template(result, tensors)
        given = list(map(id, op.tensors))
        for tensor in tensors:
            position = given.index(id(tensor)) if id(tensor) in given else None
            if position is not None and table.is_still(values[position], tensor):
                value = values[position]
            else:
                value = table.find(tensor, True)
                if position in signature.writes:  # an `out=` argument that was resized
                    writes = [len(values) if each == position else each for each in signature.writes]
                    signature = structs.replace(signature, writes=writes)
            values.append(value)
            newest = max(part.storage.id for part in value.parts) if value.parts else value.storage.id
            new.append(newest >= first_new)
        op.signature = completed(signature, op.effects, inputs, returned, new)
        if op.effects.view and op.signature.reads:
            self.save_inputs(op)  # `reshape` and `to` can be recorded whole, and may copy

    def after(self, op: Op, result: Any) -> None:
        tape = self._tape
        self.take_result(op, result)
        for prepare in self.before_results:
            prepare(op)
        if op.generator_moved is not None and not op.generator_moved():
            op.rng = None
        detail = self._detail(op) if tape.op_stats or op.draws else None
        id = tape.append(op.signature, op.values, op.where, detail)
        tape.tracker.thread.recorded(op.effects.func, id, op.where[1])
        if tape.saver and family(op.effects.op) in RESIZING and op.values[0].storage in tape.written:
            tape.saver.growth(op.values[0].storage)
        for follow in self.followers:
            follow(op)

    def ran_unannounced(self, effects: Effects, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        """For an op that `Backlog` ran and could not note. Such an op leaves its arguments' shapes as they were."""
        self.after(self.describe(effects, args, kwargs), result)

    def raised_unannounced(self, effects: Effects, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.raised(self.describe(effects, args, kwargs))

    def _detail(self, op: Op) -> Detail | None:
        tape = self._tape
        detail = None
        if op.signature.writes and (tape.op_stats or self._measures_draw()):
            writes = op.writes
            detail = tape.results(writes, save=op.effects.opaque or op.needs_its_device)
            detail.stats = detail.stats or tape.result_stats(writes)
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
