"""Writes that never reach the dispatcher: Triton kernels become nodes, and the rest become gaps where they show."""

from __future__ import annotations

import ctypes
import sys
import zlib
from collections.abc import Iterable
from typing import Any

import torch

from gradcapture.ir import Storage, Value
from gradcapture.ir.node import UNINITIALISED, UNSEEN_WRITE
from gradcapture.record.observers.blanks import Blanks
from gradcapture.record.observers.function_kernels import FunctionKernels
from gradcapture.record.observers.triton_kernels import written_arguments
from gradcapture.record.tape import opaque
from gradcapture.record.tape.mode import RecordingMode
from gradcapture.record.tape.ops import Op, Ops
from gradcapture.record.tape.tape import Tape
from gradcapture.store.records import Table
from gradcapture.torchapi.accelerator import graph_classes
from gradcapture.torchapi.frames import is_users
from gradcapture.torchapi.patches import Patches
from gradcapture.torchapi.private import has_own_dispatch, hidden, is_tracing, mode_is_on, switched, was_emptied

_MAX_WATCHED = 64 << 20
"""Watched memory is checksummed at each use, so larger storages are left alone."""
_MAX_WATCHED_FOR_A_SLICE = 1 << 20


class UnseenWrites:
    def __init__(
        self, tape: Tape, mode: RecordingMode, ops: Ops, patches: Patches, blanks: Blanks, kernels: FunctionKernels
    ) -> None:
        self._tape = tape
        self._mode = mode
        self._blanks = blanks
        self._kernels = kernels
        self._watched: dict[Storage, tuple[int | None, int | None]] = {}
        """Memory that numpy or a raw pointer can reach: its last writer and its checksum, when last looked at."""
        self._placeholders: set[Storage] = set()
        """What a pipeline put in the place of an output that it freed, and whatever is computed from that."""
        tape.interest.reasons += self._watched, self._placeholders
        patches.add(tape.before_naming, self._before_naming)
        patches.add(kernels.before_return, self.check_all)
        ops.observers.append(self._before_op)
        ops.followers.append(self._after_op)
        for name in ("numpy", "data_ptr", "__dlpack__"):
            patches.wrap(torch.Tensor, name, self._watch_export)
        patches.when_imported("triton.runtime.jit", lambda m: patches.wrap(m.JITFunction, "run", self._watch_kernel))
        patches.when_imported(
            "triton.runtime.interpreter", lambda m: patches.wrap(m.GridExecutor, "__call__", self._watch_kernel)
        )
        patches.wrap(torch.UntypedStorage, "resize_", self._watch_resize)
        for graph in graph_classes():
            patches.wrap(graph, "replay", self._watch_graph_replay)

    def _checksum(self, storage: Storage) -> int | None:
        memory = self._tape.values.memory(storage)
        if memory is None or storage.device != "cpu" or not 0 < memory.nbytes() <= _MAX_WATCHED:
            return None
        return zlib.crc32((ctypes.c_char * memory.nbytes()).from_address(memory.data_ptr()))

    def _watch(self, value: Value) -> None:
        if self._tape.saver:
            self._tape.saver.before_use(value)
        if self._tape.can_read(value):
            self._tape.interest.storages.add(value.storage)
            self._watched[value.storage] = self._tape.written.get(value.storage), self._checksum(value.storage)

    def _check(self, value: Value) -> None:
        writer, checksum = self._watched[value.storage]
        seen = writer != self._tape.written.get(value.storage) or not self._tape.can_read(value)
        if not seen and self._checksum(value.storage) not in (checksum, None):
            self._report(value, "through numpy or a raw pointer")
        elif seen:
            self._watch(value)

    def _report(self, value: Value, how: str) -> None:
        tape = self._tape
        storage = value.storage
        whole = tape.values.window(value, -value.offset, (storage.nbytes // value.itemsize,))
        if storage in self._watched and self._kernels.claim(whole):
            return self._watch(value)
        blank = self._blanks.of(value)
        self._blanks.forget(storage)
        op = UNINITIALISED if blank and blank.by_torch and storage not in self._watched else UNSEEN_WRITE
        where = None, tape.tracker.now()[1]
        detail = tape.results([whole], save=True)
        id = tape.append_plain(op, [whole], [], [whole], where, detail, opaque=True)
        if op == UNSEEN_WRITE and storage not in self._placeholders:
            tape.gap("unseen_write", f"something other than a torch op wrote to a tensor, {how}", id)
        if storage in self._watched:
            self._watch(value)

    def _before_op(self, op: Op) -> None:
        if op.effects.view or not (self._watched or self._blanks):
            return
        if self._watched:
            self.check_all((*op.reads, *op.writes))
        for value in op.reads:
            if self._blanks.of(value) and self._blanks.computes_with(op, value):
                if _was_freed(op, value):
                    self._placeholders.add(value.storage)
                self._report(value, "such as a C++ or CUDA extension, or else the job read uninitialised memory")
        self._blanks.keep_padding(op)
        self._blanks.before_writes(op)

    def is_placeholder(self, tensor: torch.Tensor) -> bool:
        return was_emptied(tensor) or self._tape.value_of(tensor).storage in self._placeholders

    def _after_op(self, op: Op) -> None:
        if self._placeholders and any(value.storage in self._placeholders for value in op.reads):
            results = [value.storage for value in op.writes if value.numel == 1]
            self._placeholders.update(results)
            self._tape.interest.storages.update(results)
        if op.effects.name == "lift_fresh" and self._is_borrowed(op.values[0]):
            self._watch(op.values[0])
        if self._watched:
            for value in op.writes:
                if value.storage in self._watched:
                    self._watch(value)

    def _is_borrowed(self, value: Value) -> bool:
        """Whether its memory is, or has been, numpy's to write. What a DataLoader's worker hands over is not."""
        if value.device != "cpu" or value.layout != "strided":
            return False
        memory = self._tape.values.memory(value.storage)
        return memory is not None and not memory.resizable() and not memory.is_shared()

    def _before_naming(self, table: Table, value: Value) -> None:
        """A batch that `from_numpy` made before the step may be filled again during it."""
        storage = value.storage
        if storage in self._watched:
            self._check(value)
        elif table in ("inputs", "externals") and storage.external and self._is_borrowed(value):
            is_of_data_set = storage.nbytes > max(2 * value.nbytes, _MAX_WATCHED_FOR_A_SLICE)
            if not is_of_data_set:
                self._watch(value)

    def check_all(self, values: Iterable[Value]) -> None:
        if not self._watched:
            return
        for value in values:
            if value.storage in self._watched:
                self._check(value)

    def _watch_export(self, original: Any) -> Any:
        def exported(tensor: torch.Tensor) -> None:
            self._kernels.note_export()
            with hidden():
                if not has_own_dispatch(type(tensor)) and tensor.layout is torch.strided and tensor.is_cpu:
                    value = self._tape.value_of(tensor)
                    if value.storage in self._watched:
                        self._check(value)
                    else:
                        self._watch(value)

        def export(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            result = original(tensor, *args, **kwargs)
            if torch.compiler.is_dynamo_compiling() or self._tape.busy or is_tracing() or not mode_is_on(self._mode):
                return result
            # torch's own code asks for addresses all the time, only to compare them.
            if not isinstance(result, int) or is_users(sys._getframe(1).f_code.co_filename):
                self._tape.guarded(exported, tensor)
            return result

        return export

    def _watch_resize(self, original: Any) -> Any:
        def resize_(memory: torch.UntypedStorage, size: int) -> Any:
            if torch.compiler.is_dynamo_compiling():
                return original(memory, size)
            before = memory.nbytes()
            result = original(memory, size)
            self._tape.guarded(self._tape.values.resized, memory, before)
            return result

        return resize_

    def _watch_kernel(self, original: Any) -> Any:
        tape = self._tape

        def begin(kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> opaque.OpaqueCall:
            named = {**dict(zip(kernel.arg_names, args, strict=False)), **kwargs}
            given = [named[name] for name in kernel.arg_names if name in named]
            written = [named.get(name) for name in written_arguments(kernel.fn, tuple(kernel.arg_names))]
            return opaque.begin(tape, f"triton.{kernel.fn.__name__}", given, written)

        def run(kernel: Any, *args: Any, **kwargs: Any) -> Any:
            if kwargs.get("warmup") or not mode_is_on(self._mode) or is_tracing():
                return original(kernel, *args, **kwargs)
            call = tape.guarded(begin, kernel, args, kwargs)
            with switched(self._mode, on=False):
                result = original(kernel, *args, **kwargs)
            if call is not None:
                tape.guarded(opaque.finish, tape, call, None)
            return result

        return run

    def _watch_graph_replay(self, original: Any) -> Any:
        tape = self._tape
        message = "a CUDA graph was replayed, and its kernels and what they wrote are not in this graph"

        def replay(*args: Any, **kwargs: Any) -> Any:
            if mode_is_on(self._mode):
                tape.guarded(tape.first_uses.read_all)
                tape.guarded(lambda: tape.gap("cuda_graph", message, tape.writer.next_node))
            return original(*args, **kwargs)

        return replay


def _was_freed(op: Op, value: Value) -> bool:
    return any(given is value and was_emptied(tensor) for given, tensor in zip(op.values, op.tensors, strict=False))
