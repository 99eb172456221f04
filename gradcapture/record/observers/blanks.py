"""Tensors from `empty` that no op has written. If an op computes with one, something else must have filled it."""

from __future__ import annotations

from typing import NamedTuple

from gradcapture.ir import Storage, Value
from gradcapture.ir.ops import out_of_place_stem
from gradcapture.record.observers.partly_filled import PartlyFilled
from gradcapture.record.observers.torch_literals import record_literal, will_hold_literal
from gradcapture.record.tape.ops import Op, Ops
from gradcapture.record.tape.tape import Tape
from gradcapture.torchapi.frames import caller_file, is_users

_COPIES = {"_to_copy", "clone", "_pin_memory", "repeat", "cat", "stack"}
_FILLS_IN = {
    *("scatter", "scatter_add", "scatter_reduce", "masked_scatter", "select_scatter", "slice_scatter"),
    *("diagonal_scatter", "as_strided_scatter", "index_copy", "index_fill", "masked_fill", "where"),
    *("index_put", "_index_put_impl", "_unsafe_index_put", "_unsafe_masked_index_put_accumulate"),
    *("index_reduce", "put", "fill", "fill_diagonal", "_fill_mem_eff_dropout_mask", "chunk_cat", "_chunk_cat"),
}
"""Ops that jobs apply to a fresh `empty` tensor on purpose."""
_MASKS = {"where", "masked_fill", "index_fill", "fill_diagonal"}
_CPP_FUNCTION = "CppNode<"
"""How the autograd node of a custom Function that is written in C++ is named."""


class Blank(NamedTuple):
    whole: Value
    by_torch: bool
    """torch or a framework's sharding code made it, and may well compute with it as it is."""
    probe: int | None = None
    """With `capture.tensors`, the slot of the fingerprint of what it held when it was made."""


class Blanks:
    """A copy of a blank tensor is blank too."""

    def __init__(self, tape: Tape, ops: Ops) -> None:
        self._tape = tape
        self._blanks: dict[Storage, Blank] = {}
        self._literals: set[Storage] = set()
        """The blank ones that torch fills with a list of numbers."""
        self.partly_filled = PartlyFilled(tape)
        tape.interest.reasons.append(self._blanks)
        ops.observers.append(self._before_op)
        ops.followers.append(self._after_op)

    def __bool__(self) -> bool:
        return bool(self._blanks or self.partly_filled)

    def of(self, value: Value) -> Blank | None:
        """The blank tensor that this value is, or is a part of."""
        if value.storage in self._tape.written or not value.numel:
            return None
        return self._blanks.get(value.storage)

    def forget(self, storage: Storage) -> None:
        if self._blanks.pop(storage, None):
            self._tape.interest.review(storage)

    def computes_with(self, op: Op, value: Value) -> bool:
        """Whether an op that reads this blank value depends on what it holds."""
        by_torch = self._blanks[value.storage].by_torch
        name = op.effects.name
        if op.effects.communicates or name == "copy_":
            return by_torch or value.numel > 1  # a job may send one element only to synchronise
        if name == "cat" and _is_sharding(op):
            return by_torch  # padding, which goes into a collective with the rest
        if name in _COPIES:
            return self.passes_on(op, value) and self._has_changed(value)
        return value not in op.writes and not may_ignore(op, value)

    def _has_changed(self, value: Value) -> bool:
        blank = self._blanks[value.storage]
        if blank.probe is None:
            return False
        measurements = self._tape.measurements
        now = measurements.probe(blank.whole)
        return now is not None and measurements.differ(blank.probe, now, may_wait=True) is True

    def keep_padding(self, op: Op) -> None:
        """Unset bytes that the job joins to a tensor, or sends along with one, show in what replay compares."""
        saver = self._tape.saver
        if saver is None:
            return
        for value in op.reads:
            is_joined = op.effects.name in _COPIES and self.of(value) and self.passes_on(op, value)
            if is_joined or (op.effects.communicates and self.partly_filled.whole_of(value)):
                saver.padding(value.storage)

    def passes_on(self, op: Op, value: Value) -> bool:
        """Whether an op updates this blank value in place, or joins it to others that are not blank."""
        if op.effects.name in _COPIES:
            return not all(map(self.of, op.reads))
        return value in op.writes and not may_ignore(op, value)

    def _before_op(self, op: Op) -> None:
        if self._literals and not op.effects.view:
            for value in op.reads:
                if value.storage in self._literals and self.of(value):
                    record_literal(self._tape, value)

    def before_writes(self, op: Op) -> None:
        """Call it once every node that belongs before the op has been added."""
        for value in op.writes:
            blank = self.of(value)
            self.partly_filled.before_write(value, blank.whole if blank and not blank.by_torch else None)

    def _after_op(self, op: Op) -> None:
        self.partly_filled.after_op(op)
        if op.effects.uninitialised:
            self._note(Blank(op.values[-1], _is_sharding(op) or not _is_the_jobs(op)))
            if will_hold_literal(op):
                self._literals.add(op.values[-1].storage)
        elif not self._blanks:
            return
        elif op.effects.name in _COPIES and op.reads and all(map(self.of, op.reads)):
            self._note(Blank(op.values[-1], self._blanks[op.reads[0].storage].by_torch))
            self._tape.written.pop(op.values[-1].storage, None)
        else:
            for value in op.writes:
                self.forget(value.storage)

    def _note(self, blank: Blank) -> None:
        if self._tape.saver and not blank.by_torch and blank.whole.layout == "strided":
            blank = blank._replace(probe=self._tape.measurements.probe(blank.whole))
        self._blanks[blank.whole.storage] = blank
        self._tape.interest.storages.add(blank.whole.storage)


def _is_sharding(op: Op) -> bool:
    role = op.where[1].role
    return role is not None and role.work == "sharding"


def _is_the_jobs(op: Op) -> bool:
    return is_users(caller_file()) or (op.where[1].autograd or "").startswith(_CPP_FUNCTION)


def masks_out(op: Op) -> bool:
    """Whether it overrides some elements and keeps the others, as is done to a result more often than to `empty`."""
    name = out_of_place_stem(op.effects.op)
    return name in _MASKS or (name == "index_put" and not op.reads[-1].shape)


def may_ignore(op: Op, value: Value) -> bool:
    """Whether the op may well do without what this argument holds."""
    unused_addend = op.signature.kwargs.get("beta") == 0 and value is op.values[0]
    # Kernels pass workspaces that they may never fill from forward to backward.
    is_workspace = op.effects.opaque or (op.effects.name.endswith("_backward") and value is not op.values[0])
    return unused_addend or is_workspace or out_of_place_stem(op.effects.op) in _FILLS_IN
