"""Tensors from `empty` of which ops have set only a part, such as the padding around what a kernel computes."""

from __future__ import annotations

from dataclasses import dataclass

from gradcapture.ir import Storage, Value
from gradcapture.ir.memory import span_nbytes
from gradcapture.record.tape.ops import Op
from gradcapture.record.tape.tape import Tape


@dataclass
class _Progress:
    whole: Value
    bytes_set: int = 0
    last_writer: int | None = None


class PartlyFilled:
    """It counts bytes. Those that ops set twice count twice, so it may miss an unset part, and never makes one up."""

    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._progress: dict[Storage, _Progress] = {}
        tape.interest.reasons.append(self._progress)

    def __bool__(self) -> bool:
        return bool(self._progress)

    def before_write(self, value: Value, blank: Value | None) -> None:
        """`blank` is the whole tensor, if no op has written to it yet."""
        if blank is not None:
            self._progress[blank.storage] = _Progress(blank)
        elif (progress := self._progress.get(value.storage)) and self._is_outdated(progress):
            self._forget(value.storage)

    def _is_outdated(self, progress: _Progress) -> bool:
        """Whether a collective or a kernel's node has written to it."""
        return progress.last_writer != self._tape.written.get(progress.whole.storage)

    def after_op(self, op: Op) -> None:
        for value in op.writes if self._progress else ():
            progress = self._progress.get(value.storage)
            if progress is None:
                continue
            progress.bytes_set += value.nbytes
            progress.last_writer = self._tape.written.get(value.storage)
            self._tape.interest.storages.add(value.storage)
            if progress.bytes_set >= progress.whole.nbytes:
                self._forget(value.storage)

    def whole_of(self, value: Value) -> Value | None:
        """The tensor that this value is a part of, if the value has more bytes than ops have set there."""
        progress = self._progress.get(value.storage)
        if progress is None or self._is_outdated(progress):
            return None
        return progress.whole if 0 < progress.bytes_set < min(value.nbytes, span_nbytes(value)) else None

    def _forget(self, storage: Storage) -> None:
        if self._progress.pop(storage, None):
            self._tape.interest.review(storage)
