"""Makes a node of what a custom Function computes outside the dispatcher, as with a kernel of a C++ extension.

Nobody sees such a kernel run, or what it reads. It shows in a tensor that the Function returns or computes with,
although no op wrote it, or although it no longer has the fingerprint that the last op left. The node is taken to read
all that the Function had at hand.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from threading import get_ident
from typing import Any, NamedTuple

import torch

from gradcapture.frameworks import registry
from gradcapture.ir import Storage, Value
from gradcapture.ir.memory import span_contains
from gradcapture.record.observers.blanks import Blanks, masks_out, may_ignore
from gradcapture.record.tape import opaque
from gradcapture.record.tape.evidence import ZEROS, Doubt
from gradcapture.record.tape.ops import Op, Ops
from gradcapture.record.tape.tape import Tape
from gradcapture.torchapi import private
from gradcapture.torchapi.tensors import tensors_in

_ZERO_FACTORIES = {"zeros", "zeros_like", "new_zeros"}


class Accumulator(NamedTuple):
    """A gradient that a framework keeps beside a parameter, and into which a Function's backward may add by itself."""

    position: int
    """That of the parameter among the Function's inputs."""
    value: Value


@dataclass(eq=False)
class _Pass:
    """A Function's forward or backward, while it runs."""

    name: str
    given: list[Value]
    first_storage: int
    first_node: int
    received: list[Value] = field(default_factory=list)
    """What its collectives deliver, which may lie in a buffer that is older than the Function."""
    zeroed: list[Storage] = field(default_factory=list)
    has_exported: bool = False
    """It has handed a tensor to numpy, or taken its address."""
    accumulators: dict[Accumulator, int | None] = field(default_factory=dict)
    """Each with the slot of its fingerprint at the start."""


class FunctionKernels:
    def __init__(self, tape: Tape, ops: Ops, blanks: Blanks) -> None:
        self._tape = tape
        self._blanks = blanks
        self._passes: dict[int, list[_Pass]] = defaultdict(list)
        """By thread, innermost last."""
        self._zeroed: dict[Storage, tuple[Value, int]] = {}
        """The tensors of zeros that running Functions have made, each with the node that did."""
        self._literals: set[Storage] = set()
        self._nodes: set[int] = set()
        self._unfused: set[tuple[str, Value]] = set()
        """The Functions that have been seen to leave an accumulator to ops, so that they need no more watching."""
        self.before_return: list[Callable[[Iterable[Value]], None]] = []
        """Called with what a Function returns, and may `claim` some of it."""
        tape.interest.reasons.append(self._zeroed)
        if tape.named_stats:
            tape.interest.names.update(_ZERO_FACTORIES)
        ops.observers.append(self._before_op)
        ops.followers.append(self._after_op)

    @property
    def _running(self) -> list[_Pass]:
        return self._passes[get_ident()]

    def is_running(self) -> bool:
        """Whether this thread is inside one of the user's Functions. It needs no lock."""
        return bool(self._passes.get(get_ident()))

    def accumulators(self, args: Sequence[Any]) -> list[Accumulator]:
        found = []
        for position, arg in enumerate(args):
            if isinstance(arg, torch.Tensor) and arg.requires_grad and registry.has_gradient_attribute(arg):
                gradient = registry.gradient_of(arg)
                if gradient is not None:
                    found.append(Accumulator(position, self._tape.value_of(gradient)))
        return found

    def enter(self, name: str, given: list[Value], accumulators: Sequence[Accumulator] = ()) -> None:
        tape = self._tape
        entered = _Pass(name, given, tape.values.storages, tape.writer.next_node)
        for accumulator in accumulators:
            if (name, accumulator.value) not in self._unfused and tape.can_read(accumulator.value):
                entered.accumulators[accumulator] = self._probe(accumulator.value)
        self._running.append(entered)
        if tape.values.departed is None:
            tape.values.departed = []

    def unpacked(self, saved: Sequence[Any]) -> None:
        """After checkpointing or offloading, these are not the tensors that forward saved."""
        self._running[-1].given += map(self._tape.value_of, tensors_in(saved))

    def note_export(self) -> None:
        if self.is_running():
            self._running[-1].has_exported = True

    def exit(self, results: Sequence[Any], kept: Sequence[Value] = ()) -> None:
        """`kept` is what forward leaves for backward."""
        current = self._running[-1]
        self._look_at_results(current, results, kept)
        self._running.pop()
        for storage in current.zeroed:
            self._forget_zeros(storage)
        if not any(self._passes.values()):
            self._tape.values.departed = None

    def claim(self, value: Value) -> bool:
        """Something has changed this value. If a running Function made it, give that Function a node which does."""
        owner = self._owner(value)
        if owner is not None:
            blank = self._filled(owner, value)
            self._record(owner, [blank] if blank else [], [] if blank else [value])
        return owner is not None

    def _owner(self, value: Value) -> _Pass | None:
        if value.storage.external:
            return None
        return next((each for each in reversed(self._running) if each.first_storage <= value.storage.id), None)

    def _before_op(self, op: Op) -> None:
        if op.effects.view or not self.is_running():
            return
        if op.effects.communicates:
            self._running[-1].received += op.writes
        for value in op.reads:
            if owner := self._owner(value):
                self._before_read(owner, op, value)

    def _before_read(self, owner: _Pass, op: Op, value: Value) -> None:
        blanks = self._blanks
        if filled := self._filled(owner, value):
            if blanks.computes_with(op, value) or blanks.passes_on(op, value) or masks_out(op):
                self._record(owner, [filled], [])
        elif whole := blanks.partly_filled.whole_of(value):
            if not op.effects.communicates and not may_ignore(op, value):  # a collective may send padding
                self._record(owner, [], [whole])
        elif self._is_zeroed(value):
            # Most zeros are made for ops to add into, and a fingerprint of each would cost too much.
            changed = self._changed(owner, value) if self._tape.op_stats or value not in op.writes else None
            self._forget_zeros(value.storage)
            if changed:
                self._record(owner, [], [changed])

    def _after_op(self, op: Op) -> None:
        if not self.is_running():
            return
        result = op.values[-1] if op.values else None
        name = op.effects.name
        if result is None or result.layout != "strided":
            return
        if name == "lift_fresh":
            self._after_lift(self._running[-1], result)
        elif name in _ZERO_FACTORIES or (name == "zero_" and self._owner(result)):
            self._zeroed[result.storage] = result, self._tape.writer.next_node - 1
            self._tape.interest.storages.add(result.storage)
            self._running[-1].zeroed.append(result.storage)

    def _after_lift(self, current: _Pass, result: Value) -> None:
        """The job has made a tensor from an array or from Python's numbers."""
        memory = self._tape.values.memory(result.storage)
        if current.has_exported and result.numel > 1 and self._foreign(current, result):
            self._record(current, [result], [])
        elif memory is None or memory.resizable():  # `torch.tensor`, and not `torch.from_numpy`
            self._literals.add(result.storage)

    def _is_zeroed(self, value: Value) -> bool:
        zeros = self._zeroed.get(value.storage)
        return zeros is not None and zeros[1] == self._tape.written.get(value.storage)

    def _forget_zeros(self, storage: Storage) -> None:
        if self._zeroed.pop(storage, None):
            self._tape.interest.review(storage)

    def _look_at_results(self, current: _Pass, results: Sequence[Any], kept: Sequence[Value]) -> None:
        tape = self._tape
        tensors = [registry.local_part(tensor)[0] for tensor in tensors_in(results)]
        tensors = [tensor for tensor in tensors if _is_plain(tensor)]
        fresh = [tensor for tensor in tensors if tape.values.storage_of(tensor) is None]
        returned = [tape.values.find(tensor) for tensor in tensors if tape.values.storage_of(tensor) is not None]
        if not tensors:  # Checkpointing stops a recomputation, by an exception, once it has what forward saves.
            returned = [value for value in kept if self._filled(current, value)]
        filled: list[Value] = []
        changed: list[Value] = []
        for value in {value.storage: value for value in returned}.values():
            if whole := self._filled(current, value) or self._foreign(current, value):
                filled.append(whole)
            elif whole := self._partly_filled(current, value) or self._changed(current, value):
                changed.append(whole)
        doubted = self._doubted_accumulators(current, results, fresh, [*filled, *changed])
        added = [value for value, _, _ in doubted]
        if fresh or filled or changed or added:
            id = self._record(current, filled, [*changed, *added], fresh, returned, kept)
            message = f"a kernel in {current.name} added into a gradient that it did not return"
            for _, before, after in doubted:
                if before is not None and after is not None:
                    tape.evidence.doubts.append(Doubt(before, after, message, id))
        for check in self.before_return:
            check(returned)

    def _filled(self, current: _Pass, value: Value) -> Value | None:
        """If this is blank memory that the Function took for itself: all of that."""
        blank = self._blanks.of(value)
        if blank is None or blank.by_torch or value.storage.id < current.first_storage:
            return None
        return blank.whole if span_contains(blank.whole, value) else value

    def _partly_filled(self, current: _Pass, value: Value) -> Value | None:
        is_own = value.storage.id >= current.first_storage
        return self._blanks.partly_filled.whole_of(value) if is_own else None

    def _foreign(self, current: _Pass, value: Value) -> Value | None:
        """The result itself, if it lies in memory that no op made: numpy's, or a buffer that kernels use again."""
        storage = value.storage
        if not storage.external or storage in self._literals:
            return None
        writer = self._tape.written.get(storage)
        is_new = writer is None and storage.id >= current.first_storage
        is_reused = writer is not None and writer in self._nodes and writer < current.first_node
        if not (is_new or is_reused) or any(storage is given.storage for given in current.given):
            return None
        return value

    def _changed(self, current: _Pass, value: Value) -> Value | None:
        """What an op last wrote on this value's storage, if its fingerprint shows that it has changed since."""
        tape = self._tape
        if self._is_zeroed(value):
            written = self._zeroed[value.storage][0]
            before = ZEROS
        elif tape.op_stats and (result := tape.evidence.last_result(value.storage)):
            written, before, _ = result
        else:
            return None
        after = self._probe(written) if tape.can_read(written) else None
        if after is None:
            return None
        differs = tape.measurements.differ(before, after, may_wait=tape.saver is not None)
        if differs is None:
            message = f"a kernel in {current.name} changed a tensor that an op had written"
            tape.evidence.doubts.append(Doubt(before, after, message, tape.written.get(value.storage)))
        return written if differs else None

    def _doubted_accumulators(
        self, current: _Pass, gradients: Sequence[Any], fresh: list[torch.Tensor], unseen: list[Value]
    ) -> list[tuple[Value, int | None, int | None]]:
        """Those that a kernel has added into, or may have, each with its fingerprints before and after."""
        tape = self._tape
        doubted = []
        for (position, value), before in current.accumulators.items():
            gradient = gradients[position] if position < len(gradients) else None
            is_added_by_op = tape.written.get(value.storage, -1) >= current.first_node
            if is_added_by_op or self._is_computed(gradient, fresh, unseen):
                self._unfused.add((current.name, value))
                continue
            after = self._probe(value) if tape.can_read(value) else None
            differs = None
            if before is not None and after is not None:
                differs = tape.measurements.differ(before, after, may_wait=tape.saver is not None)
            if differs is not False:
                doubted.append((value, before, after))
        return doubted

    def _is_computed(self, gradient: Any, fresh: list[torch.Tensor], unseen: list[Value]) -> bool:
        """Whether ops have computed a gradient that backward returns. Any other may be a stand-in."""
        if not isinstance(gradient, torch.Tensor):
            return False
        plain = registry.local_part(gradient)[0]
        if any(plain is tensor for tensor in fresh):
            return False
        value = self._tape.values.find(plain)
        if self._is_zeroed(value) or any(value.storage is each.storage for each in unseen):
            return False
        return bool(value.parts) or not value.storage.external

    def _probe(self, value: Value) -> int | None:
        return self._tape.measurements.probe(value) if self._tape.named_stats else None

    def _record(
        self,
        current: _Pass,
        filled: list[Value],
        changed: list[Value],
        fresh: Sequence[torch.Tensor] = (),
        returned: Sequence[Value] = (),
        kept: Sequence[Value] = (),
    ) -> int:
        """Add the node. It sets `filled`, updates `changed`, and has allocated `fresh` by itself."""
        tape = self._tape
        for value in current.given:
            outer = self._owner(value)
            if outer is not None and outer is not current and (whole := self._filled(outer, value)):
                self._record(outer, [whole], [])
        made = tape.values.made_since(current.first_storage)
        if fresh or filled:  # by-products for backward, such as a norm's statistics
            on_hand = {value.storage for value in kept}
            filled = filled + [whole for v in made if v.storage in on_hand and (whole := self._filled(current, v))]
        writes = list(dict.fromkeys([*filled, *changed]))
        results = {value.storage for value in (*writes, *returned)}
        received = [value for value in current.received if value not in returned]
        at_hand = [*current.given, *received, *(value for value in made if value.storage not in results)]
        usable = [value for value in at_hand if value.numel and not (self._blanks.of(value) or value in tape.in_flight)]
        reads = list(dict.fromkeys([*usable, *changed]))
        args = list(dict.fromkeys([*reads, *writes]))
        call = opaque.begin_on_values(tape, f"function.{current.name}", args, reads, writes)
        id = opaque.finish(tape, call, fresh)
        self._nodes.add(id)
        for value in writes:
            self._blanks.forget(value.storage)
        return id


def _is_plain(tensor: torch.Tensor) -> bool:
    """Whether it is one that a kernel could have filled through a pointer."""
    if private.has_own_dispatch(type(tensor)) or tensor.layout is not torch.strided or tensor.is_nested:
        return False
    return tensor.numel() > 0
