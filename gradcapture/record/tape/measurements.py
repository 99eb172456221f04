"""A step's fingerprints, from the moment that each is asked for until its record is written."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch

from gradcapture import signals
from gradcapture.ir import Fingerprint, Value
from gradcapture.record.tape.evidence import Evidence
from gradcapture.record.tape.streams import Streams
from gradcapture.record.tape.values import RawTensor, ValueTable
from gradcapture.store.records import StatsRecord, pack_stats
from gradcapture.store.writer import GraphWriter
from gradcapture.torchapi.fingerprint.device import DeviceMeter, fingerprint, read_back
from gradcapture.torchapi.fingerprint.host import DTYPES, Batches, Copy, HostLayout, copy_from, layout_of
from gradcapture.torchapi.fingerprint.pieces import FlatPart, pieces_of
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


class _OnStream(NamedTuple):
    meter: DeviceMeter
    measured: torch.Event | None
    """It follows the meter's last kernel. None on a device without streams."""


class Measurements:
    def __init__(self, writer: GraphWriter, values: ValueTable, streams: Streams, evidence: Evidence) -> None:
        self._values = values
        self._writer = writer
        self._streams = streams
        hashes = self._hashes = evidence.hashes

        def write(slot: int, stats: Fingerprint) -> None:
            hashes[slot] = stats.hash
            if slot > 0:
                writer.add(StatsRecord(slot, pack_stats(stats)))

        self._write = write
        self._host = Batches(write)
        self._slots = 0
        self._probes = 0
        self._meters: dict[str, dict[int, _OnStream]] = {}
        """By device and stream."""
        self._unread: set[int] = set()
        """The slots whose results are still on a device."""

    def take(self, value: Value, reserved: int | None = None) -> int | None:
        """Fingerprint what a value holds now, if it can be read. Returns the slot that the result will have."""
        if not self._measure(value, reserved or self._slots + 1):
            return None
        return reserved or self.reserve()

    def reserve(self) -> int:
        self._slots += 1
        return self._slots

    def probe(self, value: Value) -> int | None:
        """`take`, for a fingerprint that is only compared. Its slot is negative, and it is not written."""
        self._probes -= 1
        return self._probes if self._measure(value, self._probes) else None

    def differ(self, first: int, second: int, may_wait: bool) -> bool | None:
        """Whether two fingerprints differ. None if only a wait for a device could tell, and it may not wait."""
        if first in self._unread or second in self._unread:
            if not may_wait:
                return None
            self.write_all()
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
        # This runs kernels, which a dtype may lack, and takes memory, which a device may not have.
        try:
            with hidden():
                tensor = self._values.tensor(value)
                if tensor is None:
                    return False
                return self._on_host(slot, tensor, flat) if on_host else self._on_device(slot, tensor, flat)
        except RuntimeError as error:
            signals.pass_on(error)
            self._values.unreadable(f"a {value.dtype} tensor could not be measured ({type(error).__name__})")
            return False

    def _on_host(self, slot: int, tensor: torch.Tensor, flat: FlatPart | None) -> bool:
        stats = fingerprint(tensor, flat)
        if stats is not None:
            self._write(slot, stats)
        return stats is not None

    def _on_device(self, slot: int, tensor: torch.Tensor, flat: FlatPart | None) -> bool:
        pieces = pieces_of(tensor, flat)
        if pieces is None:
            return False
        device = str(tensor.device)
        stream = self._streams.current(device)
        by_stream = self._meters.setdefault(device, {})
        if stream not in by_stream:
            event = torch.Event(tensor.device) if self._streams.device(device) else None
            by_stream[stream] = _OnStream(DeviceMeter(stream), event)
        meter, measured = by_stream[stream]
        meter.add(slot, pieces)
        if measured is not None:
            measured.record(self._streams.used[stream])
        self._unread.add(slot)
        return True

    def take_copy(self, copy: Copy) -> int:
        self._slots += 1
        self._host.add_copy(self._slots, copy)
        return self._slots

    def write_ready(self) -> None:
        self._host.drain()

    def write_all(self) -> None:
        """Bring the fingerprints back, in one read for each device.

        That waits for the current stream and for our own kernels on others, never for a whole device: a receive that
        the job has posted for its next step would not return.
        """
        self.write_ready()
        if self._meters:
            self._writer.flush()  # The device may hang in what the step has given it.
        while self._meters:
            device, by_stream = self._meters.popitem()
            current = self._streams.current(device)
            for stream, (_, measured) in by_stream.items():
                if measured is not None and stream != current:
                    measured.wait(self._streams.used[current])
            with hidden():
                found = read_back([each.meter for each in by_stream.values()], current)
            for slot, stats in found.items():
                self._write(slot, stats)
        self._unread.clear()
