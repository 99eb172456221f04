"""A step's fingerprints, from the moment that each is asked for until its record is written."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from gradcapture import signals
from gradcapture.ir import Fingerprint, Value
from gradcapture.record.tape.context import ContextTracker
from gradcapture.record.tape.evidence import Evidence
from gradcapture.record.tape.values import RawTensor, ValueTable
from gradcapture.store.records import StatsRecord, pack_stats
from gradcapture.store.writer import GraphWriter
from gradcapture.torchapi.fingerprint.device import PendingFingerprint, start_fingerprint
from gradcapture.torchapi.fingerprint.host import DTYPES, Batches, Copy, HostLayout, copy_from, layout_of
from gradcapture.torchapi.private import hidden
from gradcapture.torchapi.tensors import short_name


def copy_of(raw: RawTensor) -> Copy:
    """A small tensor's elements, to be fingerprinted later. It needs no lock, and raises for any other tensor."""
    known, (dtype, shape, _, _), strides, offset = raw
    layout = _layout(dtype, shape, strides)
    memory = known()
    assert memory is not None
    if not layout.batch or known.storage.device != "cpu" or not memory.data_ptr():
        raise ValueError("the tensor is too large to copy, or not in host memory")
    return copy_from(memory.data_ptr() + offset * dtype.itemsize, layout)


@functools.lru_cache(maxsize=4096)
def _layout(dtype: torch.dtype, shape: torch.Size, strides: tuple[int, ...]) -> HostLayout:
    return layout_of(short_name(dtype), tuple(shape), strides)


class _OnDevice(NamedTuple):
    pending: PendingFingerprint
    device: str
    stream: int


class Measurements:
    def __init__(self, writer: GraphWriter, values: ValueTable, tracker: ContextTracker, evidence: Evidence) -> None:
        self._values = values
        self._tracker = tracker
        hashes = self._hashes = evidence.hashes

        def write(slot: int, stats: Fingerprint) -> None:
            hashes[slot] = stats.hash
            if slot > 0:
                writer.add(StatsRecord(slot, pack_stats(stats)))

        self._write = write
        self._host = Batches(write)
        self._slots = 0
        self._probes = 0
        self._on_device: dict[int, _OnDevice] = {}
        self._devices: set[str] = set()
        self.has_seen_device = False

    def take(self, value: Value) -> int | None:
        """Fingerprint what a value holds now, if it can be read. Returns the slot that the result will have."""
        if not self._measure(value, self._slots + 1):
            return None
        self._slots += 1
        return self._slots

    def probe(self, value: Value) -> int | None:
        """`take`, for a fingerprint that is only compared. Its slot is negative, and it is not written."""
        self._probes -= 1
        return self._probes if self._measure(value, self._probes) else None

    def differ(self, first: int, second: int, may_wait: bool) -> bool | None:
        """Whether two fingerprints differ. None if only a wait for a device could tell, and may not or cannot.

        With `may_wait` it waits for the current stream, as saving a tensor does.
        """
        for slot in (first, second):
            waiting = self._on_device.get(slot)
            if waiting is None:
                continue
            if not may_wait or waiting.stream != self._tracker.stream(waiting.device):
                return None
            with hidden():
                self._write(slot, self._on_device.pop(slot).pending.result())
        self.write_ready()
        return self._hashes[first] != self._hashes[second]

    def _measure(self, value: Value, slot: int) -> bool:
        sharding = value.sharding
        flat = (sharding.flattened, sharding.flat[0]) if sharding and sharding.flat else None
        on_host = value.storage.device == "cpu"
        if on_host and value.dtype in DTYPES and value.layout == "strided" and not (flat or value.neg):
            memory = self._values.memory(value.storage)
            layout = layout_of(value.dtype, value.shape, value.strides)
            start = value.offset * value.itemsize
            # FSDP frees a tensor by shrinking its storage.
            if memory is None or (layout.span and memory.nbytes() < start + layout.span):
                return False
            self._host.add(slot, memory.data_ptr() + start, layout)
            return True
        with hidden():
            stream = 0 if on_host else self._tracker.stream(value.device)
            pending = self._start(value, flat, stream)
            if pending is None:
                return False
            if on_host:
                self._write(slot, pending.result())
            else:
                self._on_device[slot] = _OnDevice(pending, value.device, stream)
                self._devices.add(value.device)
                self.has_seen_device = True
        return True

    def _start(self, value: Value, flat: tuple[Sequence[int], int] | None, stream: int) -> PendingFingerprint | None:
        """This runs kernels, which a dtype may lack, and takes memory, which a device may not have."""
        try:
            tensor = self._values.tensor(value)
            return None if tensor is None else start_fingerprint(tensor, flat, stream)
        except RuntimeError as error:
            signals.pass_on(error)
            self._values.unreadable(f"a {value.dtype} tensor could not be measured ({type(error).__name__})")
            return None

    def take_copy(self, copy: Copy) -> int:
        self._slots += 1
        self._host.add_copy(self._slots, copy)
        return self._slots

    def write_ready(self) -> None:
        self._host.drain()

    def write_all(self) -> None:
        """Bring the fingerprints back from their devices: the only point at which the recorder synchronises."""
        self.write_ready()
        while self._devices:
            torch.accelerator.synchronize(torch.device(self._devices.pop()))
        with hidden():
            for slot, waiting in self._on_device.items():
                self._write(slot, waiting.pending.result())
        self._on_device.clear()
