"""The record of one step as it grows: nodes, named tensors, statistics and gaps."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from gradcapture.config import CaptureConfig
from gradcapture.ir import Constant, Gap, Storage, Value
from gradcapture.record import torch_private
from gradcapture.record.fingerprint import PendingFingerprint, start_fingerprint
from gradcapture.record.place import Origin, Place
from gradcapture.record.saving import Saver
from gradcapture.record.tensors import short_name
from gradcapture.record.torch_private import hidden, never_compiled
from gradcapture.record.torch_sharded import unwrap
from gradcapture.record.values import ValueTable
from gradcapture.store import records
from gradcapture.store.records import TENSOR, Context, Detail, Signature
from gradcapture.store.writer import GraphWriter, complex_argument, positions

T = TypeVar("T")
_PLAIN = {int, float, bool, str, type(None)}
CONSTANTS = {
    torch.dtype: "dtype",
    torch.device: "device",
    torch.layout: "layout",
    torch.memory_format: "memory_format",
}
_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
_RECORDS_PER_CHUNK = 4096
MAX_NODES = 5_000_000


class Tape:
    """Everything here runs under `guarded`, which takes the lock: backward and callbacks have threads of their own."""

    def __init__(
        self,
        writer: GraphWriter,
        values: ValueTable,
        place: Place,
        saver: Saver | None,
        config: CaptureConfig,
        fail: Callable[[Exception], None],
        warn: Callable[[str], None],
    ) -> None:
        self.writer, self.values, self.place, self.saver = writer, values, place, saver
        self.fail, self.warn = fail, warn
        self.lock = threading.RLock()
        self.active = True
        self.paused = False
        self.busy = False
        """The thread that holds the lock is running our code, not the job's."""
        self.op_stats = config.stats == "ops" or config.tensors
        """Replay needs every op's fingerprint to name the first one that differs."""
        self.named_stats = config.stats != "none" or config.tensors
        self.written: dict[Storage, int] = {}
        """The last node that wrote to each storage."""
        self.named: set[Storage] = set()
        self.in_flight: Callable[[Value], bool] = lambda value: False
        self._slots = 0
        self._on_device: list[tuple[int, PendingFingerprint]] = []
        self._devices: set[str] = set()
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
            try:
                with torch_private.no_torch_function():  # looking at a tensor must not run its subclass's code
                    return action(*args)
            except Exception as error:
                self.fail(error)
                return None
            except BaseException:  # Ctrl-C in the middle of a record: what came before it is sound, what follows is not
                self.active = False
                with contextlib.suppress(OSError):
                    self.writer.flush()
                raise
            finally:
                self.busy = False

    def template(self, item: Any, values: list[Value], find: Callable[[torch.Tensor], Value]) -> Any:
        """An argument or result as a signature holds it. Its tensors are added to `values`."""
        kind = type(item)
        if kind in _PLAIN:
            return item
        if isinstance(item, torch.Tensor):
            values.append(find(item))
            return TENSOR
        if isinstance(item, list | tuple):
            return [each if type(each) is int else self.template(each, values, find) for each in item]
        if kind in CONSTANTS:
            return Constant(CONSTANTS[kind], short_name(item))
        if isinstance(item, Value):
            values.append(item)
            return TENSOR
        if isinstance(item, torch.UntypedStorage | torch.TypedStorage):
            memory = getattr(item, "_untyped_storage", item)
            with hidden():
                values.append(self.values.find(torch.empty(0, dtype=torch.uint8, device=memory.device).set_(memory)))
            return TENSOR
        return complex_argument(item) if kind is complex else _describe(item)

    def value_of(self, tensor: torch.Tensor) -> Value:
        """The value of a tensor as the user's code holds it, which may be a DTensor."""
        if type(tensor) in _PLAIN_TENSORS and torch_private.outside_transforms(tensor) is tensor:
            return self.values.find(tensor)
        with hidden():
            plain, sharding = unwrap(tensor)
            value = self.values.find(plain)
        self.values.shard(value, sharding)
        return value

    def append(
        self, signature: Signature, values: list[Value], where: Origin, detail: Detail | None, id: int | None = None
    ) -> int:
        writer = self.writer
        if self.values.dead:
            self.values.note_frees()
        id = writer.node(signature, where[1], values, where[0], detail, id)
        for position in signature.writes:
            value = values[position]
            for part in value.parts or (value,):
                self.written[part.storage] = id
        if len(writer.pending) > _RECORDS_PER_CHUNK:
            writer.flush()
            if id > MAX_NODES:
                raise RuntimeError(f"the step has passed {MAX_NODES:,} ops; if it is many steps, call hook.step()")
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
        args, result = (self.template(item, values, self.values.find) for item in (args, result))
        signature = Signature(op, args, {}, result, positions(values, reads), positions(values, writes), opaque)
        return self.append(signature, values, where, detail, id)

    def stats(self, value: Value) -> int | None:
        """Fingerprint a value now. Returns the slot in which the result will be written."""
        if self.in_flight(value):
            return None
        sharding = value.sharding
        flat = (sharding.shape, sharding.flat[0]) if sharding and sharding.flat else None
        with hidden():
            tensor = self.values.tensor(value)
            stream = 0 if value.device == "cpu" else self.place.stream(value.device)
            pending = None if tensor is None else start_fingerprint(tensor, flat, stream)
        if pending is None:
            return None
        self._slots += 1
        self._on_device.append((self._slots, pending))
        if value.device == "cpu":
            self._write_stats(len(self._on_device) - 1)
        else:
            self._devices.add(value.device)
        return self._slots

    def _write_stats(self, first: int) -> None:
        with hidden():
            for slot, pending in self._on_device[first:]:
                self.writer.add(records.StatsRecord(slot, records.pack_stats(pending.result())))
        del self._on_device[first:]

    def collect_stats(self) -> None:
        """Bring the fingerprints back from their devices: the only point at which the recorder synchronises."""
        while self._devices:
            torch.accelerator.synchronize(torch.device(self._devices.pop()))
        self._write_stats(0)

    def results(self, writes: Sequence[Value], save: bool = False) -> Detail:
        """The statistics of what a node wrote, and with `save` the elements too, as far as the settings ask."""
        detail = Detail()
        if self.op_stats:
            detail.stats = tuple(map(self.stats, writes))
        if save and self.saver:
            detail.saved = tuple(map(self.saver.elements, writes))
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
    ) -> None:
        """Name what a value holds now.

        Without `stats` it is fingerprinted only if every op is. Without `contents` it is not read at all.
        """
        self.named.add(value.storage)
        slot = self.stats(value) if contents and (self.named_stats if stats else self.op_stats) else None
        saved = None
        if contents and self.saver and not self.in_flight(value):
            self.saver.before_use(value)
            saved = self.saver.elements(value) if save else None
        place = value.id, self.writer.next_node, self.writer.context(context)
        self.writer.add(records.NamedRecord(table, model, name, *place, slot, after, occurrence, saved))

    def gap(self, kind: str, message: str, node: int | None = None) -> bool:
        """List a gap, unless it is listed already. Returns whether it is new."""
        new = (kind, message) not in self._gaps
        if new:
            self._gaps.add((kind, message))
            self.writer.add(records.GapRecord(Gap(kind, message, node)))
        return new


def reduce_op_name(argument: Any) -> str:
    if isinstance(argument, str):
        return argument.lower()
    return dist.ReduceOp.RedOpType(argument.op()).name.lower()


def _describe(item: Any) -> Any:
    if isinstance(item, torch.Generator):
        return Constant("generator", str(item.device))
    if isinstance(item, torch.ScriptObject):
        name = torch_private.script_class(item)
        if name == "ReduceOp":
            return Constant("reduce_op", reduce_op_name(item))
        if name == "ProcessGroup":
            return _describe(torch_private.process_group(item))
        return Constant("object", name)
    if dist.is_available() and isinstance(item, dist.ProcessGroup):
        return Constant("group", str(torch_private.all_groups().get(item, "?")))
    return Constant("object", getattr(item, "__qualname__", type(item).__name__))
