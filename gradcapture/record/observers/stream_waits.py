"""Follows what streams and the host wait for: events, syncs, and copies between a device and the host."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch

from gradcapture.analysis.flow import ITEM
from gradcapture.record.observers.waits import Waits
from gradcapture.record.tape.mode import RecordingMode
from gradcapture.record.tape.ops import Op, Ops
from gradcapture.record.tape.streams import HOST, Mark
from gradcapture.record.tape.tape import Tape
from gradcapture.torchapi.accelerator import device_syncs, python_class
from gradcapture.torchapi.patches import Patches
from gradcapture.torchapi.private import is_tracing, mode_is_on

_DEVICE_COPIES = frozenset({"_to_copy", "copy_", "_foreach_copy_"})


class StreamWaits:
    def __init__(self, tape: Tape, mode: RecordingMode, ops: Ops, waits: Waits, patches: Patches) -> None:
        self._tape = tape
        self._mode = mode
        self._waits = waits
        self._streams = tape.tracker.streams
        self._order = tape.order
        self._marks: weakref.WeakKeyDictionary[Any, Mark] = weakref.WeakKeyDictionary()
        """By event."""
        if self._streams.kind is None:
            return
        ops.observers.insert(0, self._before_op)
        ops.before_results.append(self._ran)
        if event := python_class("Event"):
            patches.wrap(event, "record", self._then(self._event_recorded))
            patches.wrap(event, "wait", self._then(self._stream_waited))
            patches.wrap(event, "synchronize", self._then(self._event_finished))
            patches.wrap(event, "query", self._then(self._event_finished))
        if stream := python_class("Stream"):
            patches.wrap(stream, "synchronize", self._then(self._stream_finished))
            patches.wrap(stream, "query", self._then(self._stream_finished))
        for owner, name in device_syncs():
            patches.wrap(owner, name, self._then(self._device_finished))

    def _then(self, note: Callable[..., None]) -> Callable[[Any], Any]:
        """Makes a wrapper that passes a call's arguments on to `note`, unless it is a query that says no."""

        def noted(*args: Any) -> None:
            note(*args)
            self._waits.run_deferred()

        def make(original: Any) -> Any:
            def call(*args: Any, **kwargs: Any) -> Any:
                result = original(*args, **kwargs)
                if torch.compiler.is_dynamo_compiling() or result is False:
                    return result
                if mode_is_on(self._mode) and not is_tracing():
                    self._tape.guarded(noted, *args, *kwargs.values())
                return result

            return call

        return make

    def _number(self, stream: torch.Stream | None) -> int:
        return self._streams.number(stream or torch.accelerator.current_stream())

    def _event_recorded(self, event: Any, stream: torch.Stream | None = None) -> None:
        self._marks[event] = self._order.mark(self._number(stream))

    def _stream_waited(self, event: Any, stream: torch.Stream | None = None) -> None:
        if mark := self._marks.get(event):
            self._order.wait(self._number(stream), mark)

    def _event_finished(self, event: Any) -> None:
        if mark := self._marks.get(event):
            self._order.wait(HOST, mark)

    def _stream_finished(self, stream: torch.Stream) -> None:
        self._order.wait(HOST, self._order.mark(self._number(stream)))

    def _device_finished(self, index: int = -1) -> None:
        index = torch.accelerator.current_device_index() if index < 0 else index
        self._waits.device_finished(f"{self._streams.kind}:{index}")
        for number, stream in enumerate(self._streams.used):
            if stream.device_index == index:
                self._order.wait(HOST, self._order.mark(number))

    def _before_op(self, op: Op) -> None:
        if not op.effects.view:
            self._order.used((*op.reads, *op.writes), op.device)
            self._waits.run_deferred()

    def _ran(self, op: Op) -> None:
        """A copy to the host either waits for its stream, or is part of that stream's work."""
        on_host = [value for value in op.writes if value.device == "cpu"]
        is_copy = bool(on_host) and op.effects.name in _DEVICE_COPIES
        if op.device == "cpu" or not (is_copy or op.effects.name == ITEM):
            return
        stream = self._streams.current(op.device)
        named = dict(zip(op.effects.arguments, op.signature.args, strict=False)) | op.signature.kwargs
        if named.get("non_blocking"):
            for value in on_host:
                self._order.wrote_on(stream, value, self._tape.writer.next_node)
        else:
            self._order.assume(HOST, self._order.mark(stream))
