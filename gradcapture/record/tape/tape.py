"""The record of one step as it grows: nodes, named tensors, statistics and gaps."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from gradcapture import signals
from gradcapture.config import CaptureConfig
from gradcapture.frameworks.registry import local_part
from gradcapture.ir import Gap, Storage, Value
from gradcapture.record.tape.backlog_writer import BacklogWriter
from gradcapture.record.tape.context import ContextTracker, Origin
from gradcapture.record.tape.evidence import Doubt, Evidence
from gradcapture.record.tape.first_uses import FirstUses
from gradcapture.record.tape.forms import CallForms
from gradcapture.record.tape.in_flight import InFlight
from gradcapture.record.tape.interest import Interest
from gradcapture.record.tape.measurements import Measurements
from gradcapture.record.tape.saving import Saver
from gradcapture.record.tape.streams import StreamOrder
from gradcapture.record.tape.values import ValueTable
from gradcapture.store import records
from gradcapture.store.records import Context, Detail, Signature
from gradcapture.store.writer import GraphWriter, positions
from gradcapture.torchapi import private
from gradcapture.torchapi.arguments import template
from gradcapture.torchapi.private import hidden, never_compiled
from gradcapture.torchapi.tensors import PLAIN_TYPES

T = TypeVar("T")
_RECORDS_PER_CHUNK = 4096
MAX_NODES = 5_000_000
_KINDS: dict[records.Table, str] = {
    "parameters": "parameter",
    "buffers": "buffer",
    "optimizer_state": "optimizer state",
    "inputs": "input",
    "externals": "external",
    "outputs": "result",
    "gradients": "the gradient of",
    "local_gradients": "the gradient of",
    "input_gradients": "the gradient of",
    "markers": "marker",
}


class Tape:
    """Everything here runs under `guarded`, which takes the lock: backward and callbacks have threads of their own."""

    def __init__(
        self,
        writer: GraphWriter,
        values: ValueTable,
        interest: Interest,
        tracker: ContextTracker,
        saver: Saver | None,
        config: CaptureConfig,
        fail: Callable[[Exception], None],
        warn: Callable[[str], None],
    ) -> None:
        self.writer = writer
        self.values = values
        self.interest = interest
        self.tracker = tracker
        self.saver = saver
        self.fail = fail
        self.warn = warn
        self.lock = threading.RLock()
        self.active = True
        self.paused = False
        self.has_ended = False
        """The step is whole on disk, though recording goes on."""
        self.busy = False
        """The thread that holds the lock is running our code, not the job's."""
        self.fast_path_ok = False
        """Ops may go to the backlog."""
        self.op_stats = config.stats == "ops" or config.tensors
        """Replay needs every op's fingerprint to name the first one that differs."""
        self.named_stats = config.stats != "none" or config.tensors
        self.written: dict[Storage, int] = {}
        """The last node that wrote to each storage."""
        self.named: set[Storage] = set()
        self.in_flight = InFlight(interest)
        self.order = StreamOrder(tracker.streams, writer, self.written, interest)
        self.first_uses = FirstUses(tracker.streams, self.written, interest)
        self.forms = CallForms()
        self.evidence = Evidence(self.written)
        self.measurements = Measurements(writer, values, tracker.streams, self.evidence)
        self.backlog_writer = BacklogWriter(
            writer, values, tracker, self.forms, self.measurements, self.written, self.evidence
        )
        self.before_naming: list[Callable[[records.Table, Value], None]] = []
        """They may add nodes that belong before the name."""
        self._gaps: set[tuple[str, str]] = set()

    @never_compiled
    def guarded(self, action: Callable[..., T], *args: Any) -> T | None:
        """Do some recording. A fault of ours stops the capture, and reaches the job only with `capture.strict`."""
        with self.lock:
            if not self.active or self.paused:
                return None
            if self.busy:
                return action(*args)
            self.busy = True
            self.fast_path_ok = False
            try:
                if self.values.queue:
                    self.backlog_writer.write()
                    self.flush_if_full()
                with private.no_torch_function():  # looking at a tensor must not run its subclass's code
                    result = action(*args)
                is_recording = self.active and not self.paused
                self.fast_path_ok = is_recording and not self.interest.held and self.tracker.in_main_phase
                return result
            except BaseException as error:
                if not isinstance(error, Exception) or signals.from_handler(error):
                    self._stop_here()
                    raise
                self.fail(error)
                return None
            finally:
                self.busy = False

    def interrupt(self) -> None:
        """A signal came between an op and its entry in the backlog."""
        self.guarded(self._stop_here)

    def _stop_here(self) -> None:
        """After a signal in the middle of a record, what came before it is sound, and what follows would not be."""
        self.stop()
        for part in (self.measurements.write_ready, self.writer.flush):
            with signals.suppress(Exception):  # a fingerprint may be half staged
                part()

    def stop(self) -> None:
        self.active = self.fast_path_ok = False

    def pause(self, paused: bool) -> None:
        self.paused = paused
        self.fast_path_ok = False

    def value_of(self, tensor: torch.Tensor) -> Value:
        """The value of a tensor as the user's code holds it, which may stand for one that is spread over ranks."""
        if type(tensor) in PLAIN_TYPES and not private.is_transformed(tensor):
            return self.values.find(tensor)
        with hidden():
            plain, sharding = local_part(tensor)
            value = self.values.find(plain)
        if (
            private.has_own_dispatch(type(plain))
            and value.device != "meta"
            and self.values.memory(value.storage) is None
        ):
            kind = type(plain).__name__
            self.values.unreadable(f"a {kind} has no data of its own, and no __tensor_flatten__ that says where it is")
        self.values.shard(value, sharding)
        return value

    def append(
        self, signature: Signature, values: list[Value], where: Origin, detail: Detail | None, id: int | None = None
    ) -> int:
        if self.values.freed:
            self.values.write_freed()
        id = self.writer.node(signature, where[1], values, where[0], detail, id)
        for position in signature.writes:
            value = values[position]
            for part in value.parts or (value,):
                self.written[part.storage] = id
                if part.storage.device != "cpu":
                    self.order.wrote(part, id)
        self.flush_if_full()
        return id

    def append_plain(
        self,
        op: str,
        args: list[Any],
        reads: Sequence[Value],
        writes: Sequence[Value],
        where: Origin,
        detail: Detail | None,
        *,
        result: Any = None,
        opaque: bool = False,
        id: int | None = None,
    ) -> int:
        """`append` for nodes that are not on the hot path. The tensors in `args` and `result` are Values."""
        values: list[Value] = []
        args = template(args, values)
        result = template(result, values)
        values = [each if isinstance(each, Value) else self.values.find(each) for each in values]
        signature = Signature(op, args, {}, result, positions(values, reads), positions(values, writes), opaque)
        return self.append(signature, values, where, detail, id)

    def can_read(self, value: Value) -> bool:
        """Whether all that writes to it has been waited for."""
        return value not in self.in_flight and (self.tracker.streams.kind is None or self.order.can_read(value))

    def stats(self, value: Value, what: str | None, slot: int | None = None) -> int | None:
        """Fingerprint a value now. Returns the slot in which the result will be written, which may be given.

        If it turns out to have changed without an op, `what` names it in a gap.
        """
        slot = self.measurements.take(value, slot) if self.can_read(value) else None
        if slot is None:
            return None
        earlier = self.evidence.see(value, slot, self.writer.next_node)
        if earlier is not None and what is not None:
            self.evidence.doubts.append(Doubt(earlier, slot, f"{what} changed, and no op in this graph changed it"))
        return slot

    def result_stats(self, writes: Sequence[Value]) -> tuple[int | None, ...]:
        """Fingerprint what the node that is about to be added wrote."""
        slots = tuple(self.measurements.take(value) if self.can_read(value) else None for value in writes)
        for value, slot in zip(writes, slots, strict=True):
            if slot is not None:
                self.evidence.results[value.storage] = value, slot, self.writer.next_node + 1
        return slots

    def finish_stats(self) -> None:
        """Write all fingerprints, waiting for devices, and list the writes that they show and no node does."""
        self.measurements.write_all()
        confirmed = list(self.evidence.confirmed())
        for doubt in confirmed:
            if doubt.node is not None:
                self.gap("unseen_write", doubt.message, doubt.node)
        unplaced = [doubt.message for doubt in confirmed if doubt.node is None]
        if unplaced:
            others = f" (and {len(unplaced) - 1} more)" if len(unplaced) > 1 else ""
            self.gap("unseen_write", unplaced[0] + others)

    def flush(self) -> None:
        """Put on disk all that can be had without waiting for a device."""
        self.measurements.write_ready()
        self.writer.flush()

    def end(self) -> None:
        """Put the step on disk as whole. It reads so for as long as no later record is written."""
        self.finish_stats()
        if self.saver:
            self.saver.flush()
        self.writer.add(records.End(replayable=self.saver is not None and self.saver.whole))
        self.flush()
        self.has_ended = True

    def end_again(self) -> None:
        """A collective after the update is over, so a step that was whole is so again."""
        if self.has_ended and not self.in_flight:
            self.end()

    def flush_if_full(self) -> None:
        if len(self.writer.pending) > _RECORDS_PER_CHUNK and not self.has_ended:
            self.flush()
            if self.writer.next_node > MAX_NODES:
                raise RuntimeError(f"the step has passed {MAX_NODES:,} ops; if it is many steps, call hook.step()")

    def results(self, writes: Sequence[Value], save: bool = False) -> Detail:
        """The statistics of what a node wrote, and with `save` the elements too, as far as the settings ask."""
        detail = Detail()
        if self.op_stats:
            detail.stats = self.result_stats(writes)
        if save and self.saver:
            detail.saved = tuple(self.saver.elements(value) if self.can_read(value) else None for value in writes)
        return detail

    def name(
        self,
        table: records.Table,
        model: int | None,
        name: str,
        value: Value,
        context: Context,
        *,
        contents: bool = True,
        stats: bool = True,
        save: bool = False,
        after: bool = False,
        occurrence: int = 0,
        loss_scale: float = 1.0,
        at: int | None = None,
        measured: Value | None = None,
    ) -> None:
        """Name what a value holds now.

        Without `stats` it is fingerprinted only if every op is. Without `contents` it is not read at all.
        A value inside a compiled region is named afterwards: `at` is its moment, and `measured` holds its contents.
        """
        for prepare in self.before_naming:
            prepare(table, value)
        self.note_named(value.storage)
        measured = measured or value
        slot = None
        saved = None
        if contents and (self.named_stats if stats else self.op_stats):
            # Readers find for themselves a weight that changed although no op wrote to it, also in older captures.
            is_left_to_readers = table == "parameters" and value.storage not in self.written
            what = None if is_left_to_readers else f"{_KINDS[table]} {name}"
            if not after and self.first_uses.must_wait(table, measured):
                slot = self.measurements.reserve()
                self.first_uses.add(table, measured, functools.partial(self._read, measured, what, False, slot))
            else:
                slot, saved = self._read(measured, what, save)
        at = self.writer.next_node if at is None else at
        context_number = self.writer.context(context)
        details = slot, after, occurrence, saved, loss_scale
        self.writer.add(records.NamedRecord(table, model, name, value.id, at, context_number, *details))

    def _read(
        self, value: Value, what: str | None, save: bool, slot: int | None = None
    ) -> tuple[int | None, str | None]:
        """The slot of its fingerprint, and with `save` the key of its elements."""
        if home := self.order.home_that_can_read(value):
            with home:
                return self._read(value, what, save, slot)
        slot = self.stats(value, what, slot)
        if not (self.saver and self.can_read(value)):
            return slot, None
        self.saver.before_use(value)
        return slot, self.saver.elements(value) if save else None

    def note_named(self, storage: Storage) -> None:
        self.named.add(storage)
        if self.saver is None:  # which must see every use of what comes from outside the step
            self.values.named(storage)

    def gap(self, kind: str, message: str, node: int | None = None) -> bool:
        """List a gap, unless it is listed already. Returns whether it is new."""
        new = (kind, message) not in self._gaps
        if new:
            self._gaps.add((kind, message))
            self.writer.add(records.GapRecord(Gap(kind, message, node)))
        return new
