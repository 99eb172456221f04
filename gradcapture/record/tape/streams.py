"""An accelerator's streams, and what each has waited for: the recorder may read on a stream only what that one can see.

Most work is on the default stream of its device, the home stream. Only what happens elsewhere is looked at op by op.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

from gradcapture.ir import Storage, StreamWait, Value
from gradcapture.ir.memory import overlap, strided_parts
from gradcapture.record.tape.interest import Interest
from gradcapture.store.records import StreamWaitRecord
from gradcapture.store.writer import GraphWriter
from gradcapture.torchapi.accelerator import accelerator_type, default_stream

HOST = None
Waiter = int | None
"""A stream's number, or HOST."""
Clock = dict[int, int]
"""For each stream, the id of the first node that is not known to be finished there."""


class Streams:
    """Numbers streams in order of first use, but a device's default stream before its others.

    On the CPU, and on any device without streams, the number is 0.
    """

    def __init__(self) -> None:
        self.kind = accelerator_type()
        self._devices: dict[str, torch.device | None] = {"cpu": None}
        self._numbers: dict[tuple[int, int], int] = {}
        self.used: list[torch.Stream] = []
        self._home_by_index: dict[int, int] = {}
        self.homes: set[int] = {0}

    def device(self, name: str) -> torch.device | None:
        """None if it has no streams."""
        if name not in self._devices:
            self._devices[name] = torch.device(name) if name.partition(":")[0] == self.kind else None
        return self._devices[name]

    def device_of(self, values: Iterable[Value], target: object) -> str:
        """Where an op runs that has these tensors and this `device` argument. Some may be the host's."""
        names = [value.storage.device for value in values]
        if isinstance(target, torch.device):
            names.append(str(target))
        return next(filter(self.device, names), "cpu")

    def current(self, name: str) -> int:
        device = self.device(name)
        return 0 if device is None else self.number(torch.accelerator.current_stream(device))

    def number(self, stream: torch.Stream) -> int:
        key = stream.device_index, stream.stream_id
        if key not in self._numbers:
            if stream.device_index not in self._home_by_index:
                home = self._home_by_index[stream.device_index] = self._add(default_stream(stream))
                self.homes.add(home)
            return self._add(stream)
        return self._numbers[key]

    def _add(self, stream: torch.Stream) -> int:
        number = self._numbers.setdefault((stream.device_index, stream.stream_id), len(self.used))
        if number == len(self.used):
            self.used.append(torch.Stream(stream.stream_id, stream.device_index, stream.device_type))
        return number

    def home(self, stream: int) -> int:
        """That of the same device."""
        return self._home_by_index[self.used[stream].device_index]


class Mark(NamedTuple):
    """A point in a stream's work, as an event marks one."""

    stream: int
    clock: Clock


class StreamOrder:
    def __init__(self, streams: Streams, writer: GraphWriter, written: dict[Storage, int], interest: Interest) -> None:
        self._streams = streams
        self._writer = writer
        self._written = written
        self._interest = interest
        self._clocks: dict[Waiter, Clock] = defaultdict(dict)
        self._side_writes: dict[Storage, dict[tuple[Value, int], int]] = {}
        """The last node by which a stream wrote a value, unless that stream is the home of the value's device."""
        interest.reasons.append(self._side_writes)

    def mark(self, stream: int) -> Mark:
        return Mark(stream, {**self._clocks[stream], stream: self._writer.next_node})

    def wait(self, waiter: Waiter, mark: Mark) -> None:
        """The job has made a stream or the host wait."""
        if waiter != mark.stream:
            self.assume(waiter, mark)
            wait = StreamWait(self._writer.next_node, waiter, mark.stream, mark.clock[mark.stream])
            self._writer.add(StreamWaitRecord(wait))

    def assume(self, waiter: Waiter, mark: Mark) -> None:
        """torch waits here of its own accord."""
        clock = self._clocks[waiter]
        for stream, node in mark.clock.items():
            clock[stream] = max(clock.get(stream, 0), node)

    def backward_ended(self, leaf_streams: Iterable[int]) -> None:
        """The engine makes the current stream of each device wait for those that accumulated its gradients."""
        for stream in leaf_streams:
            current = torch.accelerator.current_stream(self._streams.used[stream].device_index)
            self.assume(self._streams.number(current), self.mark(stream))

    def wrote(self, value: Value, node: int) -> None:
        """On the current stream of the value's device."""
        stream = self._streams.current(value.device)
        if stream not in self._streams.homes:
            self.wrote_on(stream, value, node)

    def wrote_on(self, stream: int, value: Value, node: int) -> None:
        self._side_writes.setdefault(value.storage, {})[value, stream] = node
        self._interest.storages.add(value.storage)

    def reader_of(self, device: str) -> Waiter:
        return HOST if self._streams.device(device) is None else self._streams.current(device)

    def used(self, values: Iterable[Value], device: str | None = None) -> None:
        """The job uses these on that device, or else on their own. So it has waited, if only out of our sight."""
        for value in values:
            reader = self.reader_of(device if device and value.device == "cpu" else value.device)
            for stream, node in list(self._unfinished_writes(value, reader)):
                self.assume(reader, Mark(stream, {stream: node + 1}))

    def can_read(self, value: Value) -> bool:
        """On the current stream of its device, or if it is in host memory, on the host."""
        reader = self.reader_of(value.device)
        if not self._side_writes and (reader is HOST or reader in self._streams.homes):
            return True
        return next(self._unfinished_writes(value, reader), None) is None

    def home_that_can_read(self, value: Value) -> torch.Stream | None:
        """The home stream of the value's device, if it has waited for the value and the current one has not."""
        if self._streams.device(value.device) is None or self.can_read(value):
            return None
        home = self._streams.home(self._streams.current(value.device))
        return None if next(self._unfinished_writes(value, home), None) else self._streams.used[home]

    def _unfinished_writes(self, value: Value, reader: Waiter) -> Iterator[tuple[int, int]]:
        """The stream and node of each write to a value for which the reader has not waited."""
        for part in strided_parts([value]):
            for stream, node in self._writes(part, reader):
                finished = max(self._clocks[reader].get(stream, 0), self._clocks[HOST].get(stream, 0))
                if stream != reader and node >= finished:
                    yield stream, node

    def _writes(self, value: Value, reader: Waiter) -> Iterator[tuple[int, int]]:
        side_writes = self._side_writes.get(value.storage, {})
        for (other, stream), node in side_writes.items():
            if overlap(value, other):
                yield stream, node
        last = self._written.get(value.storage)
        if reader is not HOST and value.device != "cpu" and last is not None and last not in side_writes.values():
            yield self._streams.home(reader), last
