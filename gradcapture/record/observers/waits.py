"""Follows each collective from its launch to the point where the job may use its results.

We never wait on the job's behalf, and never read what a collective is still writing.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from threading import get_ident
from typing import Any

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
        self._by_work: weakref.WeakKeyDictionary[Any, PendingCollective] = weakref.WeakKeyDictionary()
        self._newest_work = tape.interest.held
        """Held until its thread's next op, so that the caller is handed this same Python object. It holds tensors."""
        self._deferred: list[tuple[Value, Callable[[], None]]] = []
        if dist.is_available():
            patches.wrap(dist.Work, "wait", self._watch_wait)
            patches.wrap(dist.Work, "is_completed", self._watch_poll)
            patches.wrap(dist.Work, "get_future", self._watch_future)
            for name in _STREAM_WAITS:
                patches.wrap(dist.Work, name, self._watch_stream_wait)
            watch_reduce_ops(patches)

    def launched(self, pending: PendingCollective, work: Any) -> None:
        self._pending[pending] = None
        self._in_flight.add(pending)
        if work is None:
            return
        self._by_work[work] = pending
        self._newest_work[get_ident()] = work
        # A subclass's own `wait` is out of our sight, coalesced collectives are waited for through another Work, and
        # what torch does with the handles of its own collectives is not the user's to change.
        if type(work).wait is dist.Work.wait and not is_coalescing() and user_called_c10d():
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
        detail = tape.results(writes, save=True)
        detail.wait = Wait(pending.node, observed)
        where = pending.where if where is None else _place_of_wait(pending, where)
        id = tape.append_plain(WAIT, [pending.receives], pending.receives, writes, where, detail, id=id)
        pending.wait = id, where, detail
        self._note_barrier(pending)
        self.run_deferred()

    def _note_barrier(self, ended: PendingCollective) -> None:
        barrier = ended.detail.collective
        if barrier is None or barrier.kind != "barrier":
            return
        for pending in self._pending:
            earlier = pending.detail.collective
            if earlier is not None and pending.node < ended.node and not pending.functional:
                pending.behind_barrier |= (earlier.ranks, earlier.group) == (barrier.ranks, barrier.group)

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
        """Do something with a value now, or if a collective is still writing it, once the job has waited."""
        self._deferred.append((value, action))
        self.run_deferred()

    def run_deferred(self, everything: bool = False) -> None:
        deferred = self._deferred
        self._deferred = []
        for value, action in deferred:
            if everything or value not in self._in_flight:
                action()
            else:
                self._deferred.append((value, action))

    def _pending_for(self, work: Any) -> PendingCollective | None:
        self.release_work()
        pending = self._by_work.get(work)
        return pending if pending in self._pending else None

    def _enter_wait(self, work: Any) -> tuple[PendingCollective, Origin, int] | None:
        """Put the wait on disk as unfinished, since the job may hang in it."""
        pending = self._pending_for(work)
        if pending is None:
            return None
        pending.unseen_wait = False
        pending.handle = None
        where = _place_of_wait(pending, self._tape.tracker.now(with_callers=True))
        detail = Detail(wait=Wait(pending.node, observed=True), finished=False)
        id = self._tape.append_plain(WAIT, [pending.receives], pending.receives, pending.receives, where, detail)
        self._tape.flush()
        return pending, where, id

    def _watch_wait(self, original: Any) -> Any:
        def wait(work: Any, *args: Any, **kwargs: Any) -> Any:
            entered = self._tape.guarded(self._enter_wait, work)
            with switched(self._mode, on=False):  # gloo finishes some collectives here, with ops of its own
                result = original(work, *args, **kwargs)
            if entered is not None:
                pending, where, id = entered
                self._tape.guarded(self.record, pending, True, where, id)
                self._tape.guarded(self._tape.end_again)
            return result

        return wait

    def expect_no_wait(self, work: Any) -> None:
        if pending := self._pending_for(work):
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

    def _stop_following_handle(self, work: Any) -> None:
        if pending := self._pending_for(work):
            pending.handle = None

    def _watch_stream_wait(self, original: Any) -> Any:
        def stream_wait(work: Any, *args: Any, **kwargs: Any) -> Any:
            self._tape.guarded(self._stop_following_handle, work)
            return original(work, *args, **kwargs)

        return stream_wait
