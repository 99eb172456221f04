"""Follows each collective from its launch to the point where the job may use its results.

We never wait on the job's behalf, and never read what a collective is still writing.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from threading import get_ident
from typing import Any

import torch.distributed as dist

from gradcapture.ir import Storage, Value, Wait
from gradcapture.ir.memory import hull
from gradcapture.ir.node import WAIT
from gradcapture.record.tape.context import Origin
from gradcapture.record.tape.mode import RecordingMode
from gradcapture.record.tape.ops import Op
from gradcapture.record.tape.tape import Tape
from gradcapture.store.records import Detail
from gradcapture.torchapi.patches import Patches
from gradcapture.torchapi.private import switched
from gradcapture.torchapi.reduce_ops import watch_reduce_ops


@dataclass(eq=False)
class PendingCollective:
    node: int
    receives: list[Value]
    where: Origin
    functional: bool = False
    unseen_wait: bool = False
    """It will be waited for in C++ or through a future, so the wait has to be inferred."""
    sparse: weakref.ref[Any] | None = None
    """A sparse tensor that it reduces. The backend gives it new index and value tensors, out of sight."""


def _overlap(a: Value, b: Value) -> bool:
    (a_start, a_stop), (b_start, b_stop) = (hull(v.shape, v.strides, v.offset, v.itemsize) for v in (a, b))
    return a is b or (a.storage is b.storage and a_start < b_stop and b_start < a_stop)


class Waits:
    def __init__(self, tape: Tape, mode: RecordingMode, patches: Patches) -> None:
        self._tape, self._mode = tape, mode
        self._flights: dict[PendingCollective, None] = {}
        self._by_storage: dict[Storage, list[PendingCollective]] = {}
        self._by_work: weakref.WeakKeyDictionary[Any, PendingCollective] = weakref.WeakKeyDictionary()
        self._newest_work = tape.interest.held
        """Held until its thread's next op, so that the caller is handed this same Python object. It holds tensors."""
        self._deferred: list[tuple[Value, Callable[[], None]]] = []
        tape.interest.reasons.append(self._by_storage)
        tape.in_flight = lambda value: bool(self._by_storage and self._covering(value))
        if dist.is_available():
            patches.wrap(dist.Work, "wait", self._watch_wait)
            patches.wrap(dist.Work, "is_completed", self._watch_poll)
            patches.wrap(dist.Work, "get_future", self._watch_future)
            watch_reduce_ops(patches)

    def _covering(self, value: Value) -> list[PendingCollective]:
        flights = self._by_storage.get(value.storage, ())
        return [flight for flight in flights if any(_overlap(value, received) for received in flight.receives)]

    def launched(self, flight: PendingCollective, work: Any) -> None:
        self._flights[flight] = None
        for storage in {value.storage for value in flight.receives}:
            self._by_storage.setdefault(storage, []).append(flight)
            self._tape.interest.storages.add(storage)
        if work is not None:
            self._by_work[work], self._newest_work[get_ident()] = flight, work

    def _forget(self, flight: PendingCollective, storages: set[Storage]) -> None:
        for storage in storages:
            others = [other for other in self._by_storage.pop(storage, ()) if other is not flight]
            if others:
                self._by_storage[storage] = others
            self._tape.interest.review(storage)

    def launcher_of(self, value: Value) -> int | None:
        """The functional collective that `wait_tensor` on this value waits for."""
        return next((flight.node for flight in self._by_storage.get(value.storage, ()) if flight.functional), None)

    def landed(self, value: Value) -> None:
        for flight in self._by_storage.get(value.storage, ()):
            if flight.functional:
                self._forget(flight, {value.storage})
                self._flights.pop(flight, None)

    def record(
        self, flight: PendingCollective, observed: bool, where: Origin | None = None, id: int | None = None
    ) -> None:
        """Add the wait node of a c10d collective, whose results are now safe to read."""
        self._flights.pop(flight, None)
        self._forget(flight, {value.storage for value in flight.receives})
        tape, sparse = self._tape, None if flight.sparse is None else flight.sparse()
        writes = flight.receives if sparse is None else [tape.value_of(sparse)]
        detail = tape.results(writes, save=True)
        detail.wait = Wait(flight.node, observed)
        tape.append_plain(WAIT, [flight.receives], flight.receives, writes, where or flight.where, detail, id=id)
        self.run_deferred()

    def before_op(self, op: Op) -> None:
        self._newest_work.pop(get_ident(), None)
        if self._by_storage and not op.effects.view:
            for flight in [each for each in self._flights if each.sparse and each.unseen_wait]:
                if flight.sparse and id(flight.sparse()) in map(id, op.tensors):
                    self.record(flight, False, (None, op.where[1]))
            for value in (*op.reads, *op.writes):
                for flight in self._covering(value):
                    if flight.unseen_wait:
                        self.record(flight, False, (None, op.where[1]))

    def infer(self, since: int = 0) -> None:
        """The job is past the unseen waits of the collectives from node `since` on."""
        self._newest_work.pop(get_ident(), None)
        for flight in list(self._flights):
            if flight.unseen_wait and flight.node >= since:
                self.record(flight, observed=False)

    def when_delivered(self, value: Value, action: Callable[[], None]) -> None:
        """Do something with a value now, or if a collective is still writing it, once the job has waited."""
        self._deferred.append((value, action))
        self.run_deferred()

    def run_deferred(self, everything: bool = False) -> None:
        deferred, self._deferred = self._deferred, []
        for value, action in deferred:
            if everything or not self._tape.in_flight(value):
                action()
            else:
                self._deferred.append((value, action))

    def _flight_of(self, work: Any) -> PendingCollective | None:
        self._newest_work.pop(get_ident(), None)
        flight = self._by_work.get(work)
        return flight if flight in self._flights else None

    def _enter_wait(self, work: Any) -> tuple[PendingCollective, Origin, int] | None:
        flight = self._flight_of(work)
        if flight is None:
            return None
        flight.unseen_wait = False
        where = self._tape.tracker.now(with_callers=True)
        detail, tensors = Detail(wait=Wait(flight.node, True), finished=False), flight.receives
        id = self._tape.append_plain(WAIT, [tensors], tensors, tensors, where, detail)
        self._tape.flush()
        return flight, where, id

    def _watch_wait(self, original: Any) -> Any:
        def wait(work: Any, *args: Any, **kwargs: Any) -> Any:
            entered = self._tape.guarded(self._enter_wait, work)
            with switched(self._mode, on=False):  # gloo finishes some collectives here, with ops of its own
                result = original(work, *args, **kwargs)
            if entered is not None:
                self._tape.guarded(self.record, entered[0], True, *entered[1:])
            return result

        return wait

    def _expect_no_wait(self, work: Any) -> None:
        if flight := self._flight_of(work):
            flight.unseen_wait = True

    def _watch_poll(self, original: Any) -> Any:
        def is_completed(work: Any) -> bool:
            done = original(work)
            if done:
                self._tape.guarded(self._expect_no_wait, work)
            return done

        return is_completed

    def _watch_future(self, original: Any) -> Any:
        def get_future(work: Any) -> Any:
            self._tape.guarded(self._expect_no_wait, work)
            return original(work)

        return get_future
