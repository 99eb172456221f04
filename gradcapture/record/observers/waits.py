"""Follows each collective from its launch to the point where the job may use its results.

We never wait on the job's behalf, and never read what a collective is still writing.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from threading import get_ident
from typing import Any, NamedTuple

import torch.distributed as dist
from msgspec import structs

from gradcapture.ir import Value, Wait
from gradcapture.ir.node import WAIT
from gradcapture.record.tape.context import Origin, in_gradient_hook
from gradcapture.record.tape.in_flight import PendingCollective
from gradcapture.record.tape.mode import RecordingMode
from gradcapture.record.tape.ops import Op
from gradcapture.record.tape.tape import Tape
from gradcapture.store.records import Detail
from gradcapture.torchapi.frames import user_called_c10d
from gradcapture.torchapi.patches import Patches
from gradcapture.torchapi.private import is_coalescing, switched
from gradcapture.torchapi.reduce_ops import watch_reduce_ops

_STREAM_WAITS = ("synchronize", "block_current_stream")
"""Methods of a Work that make an accelerator's stream wait, and so may take the place of `wait`."""


class _EnteredWait(NamedTuple):
    pending: PendingCollective
    where: Origin
    id: int


def _place_of_wait(pending: PendingCollective, where: Origin) -> Origin:
    """In a gradient's hook, a wait belongs to its collective's module, and not to that of the hook's parameter."""
    if not where[1].module or not in_gradient_hook(where):
        return where
    launch = pending.where[1]
    return None, structs.replace(where[1], model=launch.model, module=launch.module)


class Waits:
    def __init__(self, tape: Tape, mode: RecordingMode, patches: Patches) -> None:
        self._tape = tape
        self._mode = mode
        self._in_flight = tape.in_flight
        self._pending: dict[PendingCollective, None] = {}
        self._by_work: weakref.WeakKeyDictionary[Any, list[PendingCollective]] = weakref.WeakKeyDictionary()
        self._coalescing: dict[int, list[PendingCollective]] = {}
        """By thread, what it has launched since it began to coalesce. One Work will stand for all of that."""
        self._newest_work = tape.interest.held
        """Held until its thread's next op, so that the caller is handed this same Python object. It holds tensors."""
        self._deferred: list[tuple[Value, Callable[[], None]]] = []
        self.after_earlier_collective: Callable[[], None] | None = None
        """Called once, when the job has waited for a collective that it launched before the step."""
        if dist.is_available():
            patches.wrap(dist.Work, "wait", self._watch_wait)
            patches.wrap(dist.Work, "is_completed", self._watch_poll)
            patches.wrap(dist.Work, "get_future", self._watch_future)
            for name in _STREAM_WAITS:
                patches.wrap(dist.Work, name, self._watch_stream_wait)
            patches.wrap(dist.ProcessGroup, "_start_coalescing", self._watch_coalescing_start)
            patches.wrap(dist.ProcessGroup, "_end_coalescing", self._watch_coalescing_end)
            watch_reduce_ops(patches)

    @property
    def is_coalescing(self) -> bool:
        return get_ident() in self._coalescing

    def launched(self, pending: PendingCollective, work: Any) -> None:
        self._pending[pending] = None
        self._in_flight.add(pending)
        if self.is_coalescing and not pending.functional:
            pending.coalesced = True
            pending.unseen_wait = False
            self._coalescing[get_ident()].append(pending)
        if work is None:
            return
        self._by_work[work] = [pending]
        self._newest_work[get_ident()] = work
        # A subclass's own `wait` is out of our sight, coalesced collectives are waited for through another Work, and
        # what torch does with the handles of its own collectives is not the user's to change.
        # One that runs on a stream needs no handle: any later wait of its group will do, or a sync.
        if type(work).wait is dist.Work.wait and not is_coalescing() and user_called_c10d() and not pending.queue:
            pending.handle = weakref.ref(work)

    def launcher_of(self, value: Value) -> int | None:
        """The functional collective that `wait_tensor` on this value waits for."""
        return next((each.node for each in self._in_flight.on_storage(value.storage) if each.functional), None)

    def delivered(self, value: Value) -> None:
        """`wait_tensor` has returned this value."""
        for pending in self._in_flight.on_storage(value.storage):
            if pending.functional:
                self._in_flight.remove(pending, [value])
                self._pending.pop(pending, None)
                self._tape.order.used([value])
                self._record_queued_before(pending, observed=True)
            else:  # torch can be told to let `wait_tensor` wait for c10d's collectives too
                pending.handle = None

    def release_work(self) -> None:
        """This thread has been handed the Work of its last collective."""
        self._newest_work.pop(get_ident(), None)

    def record(
        self, pending: PendingCollective, observed: bool, where: Origin | None = None, id: int | None = None
    ) -> None:
        """Add the wait node of a c10d collective, whose results are now safe to read."""
        tape = self._tape
        self._pending.pop(pending, None)
        self._in_flight.remove(pending, pending.receives)
        sparse = None if pending.sparse is None else pending.sparse()
        writes = pending.receives if sparse is None else [tape.value_of(sparse)]
        tape.order.used(writes)
        detail = tape.results(writes, save=True)
        detail.wait = Wait(pending.node, observed)
        where = pending.where if where is None else _place_of_wait(pending, where)
        id = tape.append_plain(WAIT, [pending.receives], pending.receives, writes, where, detail, id=id)
        pending.wait = id, where, detail
        self._note_barrier(pending)
        self._record_queued_before(pending, observed or not pending.unseen_wait, where)
        self.run_deferred()

    def _record_queued_before(self, ended: PendingCollective, observed: bool, where: Origin | None = None) -> None:
        """A wait for one collective is a wait for those that its stream ran earlier."""
        queue = ended.queue
        if queue is not None:
            earlier = [each for each in self._pending if each.node < ended.node and each.queue == queue]
            self._record_all(earlier, observed, where)

    def device_finished(self, device: str) -> None:
        """The job has waited for all the streams of a device."""
        on_streams = [each for each in self._pending if each.queue is not None]
        on_device = [each for each in on_streams if any(value.device == device for value in each.values)]
        self._record_all(on_device, observed=True)
        if on_device:
            self._tape.end_again()

    def _record_all(self, ended: list[PendingCollective], observed: bool, where: Origin | None = None) -> None:
        """Those that torch waits for by itself keep their own wait."""
        for pending in ended:
            if pending in self._pending and not (pending.functional or pending.unseen_wait):
                self.record(pending, observed, where or self._tape.tracker.now(with_callers=True))

    def _note_barrier(self, ended: PendingCollective) -> None:
        barrier = ended.detail.collective
        if barrier is None or barrier.kind != "barrier":
            return
        for pending in self._pending:
            earlier = pending.detail.collective
            if earlier is not None and pending.node < ended.node and not pending.functional:
                is_same_group = (earlier.ranks, earlier.group) == (barrier.ranks, barrier.group)
                pending.behind_barrier |= is_same_group and earlier.runs_on_stream == barrier.runs_on_stream

    def before_op(self, op: Op) -> None:
        """An op that uses what a collective delivers shows that its unseen wait is over."""
        self.release_work()
        if not self._in_flight or op.effects.view:
            return
        here = None, op.where[1]
        for pending in list(self._pending):
            if pending.sparse and pending.unseen_wait and id(pending.sparse()) in map(id, op.tensors):
                self.record(pending, observed=False, where=here)
        for value in (*op.reads, *op.writes):
            for pending in self._in_flight.writing(value):
                if pending.unseen_wait or pending.behind_barrier:
                    self.record(pending, observed=not pending.unseen_wait, where=here)

    def infer(self, since: int = 0) -> None:
        """The job is past the unseen waits of the collectives from node `since` on."""
        self.release_work()
        for pending in list(self._pending):
            if pending.unseen_wait and pending.node >= since:
                self.record(pending, observed=False)

    def finish(self) -> None:
        """At the end of the step. It may be called again, if recording goes on."""
        self.infer()
        for pending in list(self._pending):
            if pending.behind_barrier:
                self.record(pending, observed=True)
        self.run_deferred(everything=True)
        for pending in self._pending:
            if pending.handle is not None:
                self._note_handle(pending, dropped=pending.handle() is None)

    def _note_handle(self, pending: PendingCollective, dropped: bool) -> None:
        """Write the collective's node again. Once the job has let go of the Work, no wait can follow."""
        collective = pending.detail.collective
        assert collective is not None
        if collective.handle_dropped is not dropped:
            collective = structs.replace(collective, handle_dropped=dropped)
            pending.detail = structs.replace(pending.detail, collective=collective)
            forward, context = pending.where
            self._tape.writer.node(pending.signature, context, pending.values, forward, pending.detail, pending.node)

    def when_delivered(self, value: Value, action: Callable[[], None]) -> None:
        """Do something with a value now, or if it is still being written, once the job has waited."""
        self._deferred.append((value, action))
        self.run_deferred()

    def run_deferred(self, everything: bool = False) -> None:
        deferred = self._deferred
        self._deferred = []
        for value, action in deferred:
            if everything or self._can_name(value):
                action()
            else:
                self._deferred.append((value, action))

    def _can_name(self, value: Value) -> bool:
        if value in self._in_flight:
            return False
        return self._tape.can_read(value) or self._tape.order.home_that_can_read(value) is not None

    def _pending_for(self, work: Any) -> list[PendingCollective]:
        self.release_work()
        return [pending for pending in self._by_work.get(work, ()) if pending in self._pending]

    def _enter_wait(self, work: Any) -> list[_EnteredWait]:
        """Put the waits on disk as unfinished, since the job may hang in them."""
        entered = []
        for pending in self._pending_for(work):
            pending.unseen_wait = False
            pending.handle = None
            where = _place_of_wait(pending, self._tape.tracker.now(with_callers=True))
            detail = Detail(wait=Wait(pending.node, observed=True), finished=False)
            id = self._tape.append_plain(WAIT, [pending.receives], pending.receives, pending.receives, where, detail)
            entered.append(_EnteredWait(pending, where, id))
        if entered:
            self._tape.flush()
        return entered

    def _exit_wait(self, work: Any, entered: list[_EnteredWait]) -> None:
        for pending, where, id in entered:
            self.record(pending, True, where, id)
        for pending in self._by_work.get(work, ()):  # Several streams may wait for one Work.
            self._tape.order.used(pending.receives)
        if entered:
            self._tape.end_again()
        elif work not in self._by_work and self.after_earlier_collective:
            self.after_earlier_collective()
            self.after_earlier_collective = None

    def _watch_wait(self, original: Any) -> Any:
        def wait(work: Any, *args: Any, **kwargs: Any) -> Any:
            entered = self._tape.guarded(self._enter_wait, work)
            with switched(self._mode, on=False):  # gloo finishes some collectives here, with ops of its own
                result = original(work, *args, **kwargs)
            if entered is not None:
                self._tape.guarded(self._exit_wait, work, entered)
            return result

        return wait

    def expect_no_wait(self, work: Any) -> None:
        for pending in self._pending_for(work):
            pending.unseen_wait = True

    def _watch_poll(self, original: Any) -> Any:
        def is_completed(work: Any) -> bool:
            done = original(work)
            if done:
                self._tape.guarded(self.expect_no_wait, work)
            return done

        return is_completed

    def _watch_future(self, original: Any) -> Any:
        def get_future(work: Any) -> Any:
            self._tape.guarded(self.expect_no_wait, work)
            return original(work)

        return get_future

    def _stream_waited(self, work: Any) -> None:
        for pending in self._pending_for(work):
            pending.handle = None
            if pending.queue is not None:
                self.record(pending, True, self._tape.tracker.now(with_callers=True))
                self._tape.end_again()

    def _watch_stream_wait(self, original: Any) -> Any:
        def stream_wait(work: Any, *args: Any, **kwargs: Any) -> Any:
            result = original(work, *args, **kwargs)
            self._tape.guarded(self._stream_waited, work)
            return result

        return stream_wait

    def _watch_coalescing_start(self, original: Any) -> Any:
        def start(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            self._coalescing[get_ident()] = []
            return result

        return start

    def _watch_coalescing_end(self, original: Any) -> Any:
        def end(*args: Any, **kwargs: Any) -> Any:
            launched = self._coalescing.pop(get_ident(), [])
            work = original(*args, **kwargs)
            self._tape.guarded(self._coalesced, launched, work)
            return work

        return end

    def _coalesced(self, launched: list[PendingCollective], work: Any) -> None:
        """Where they were not async, the backend has waited, and returns no Work."""
        if work is None:
            self._record_all(launched, observed=True)
        else:
            self._by_work[work] = launched
