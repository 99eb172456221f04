"""The memory that collectives are still writing, which the recorder must not read."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gradcapture.ir import Storage, Value
from gradcapture.ir.memory import overlap
from gradcapture.record.tape.context import Origin
from gradcapture.record.tape.interest import Interest
from gradcapture.store.records import Detail, Signature


@dataclass(eq=False)
class PendingCollective:
    """A collective between its launch and its wait. It holds no tensor."""

    node: int
    signature: Signature
    values: list[Value]
    where: Origin
    detail: Detail
    """With the three above, what its node was written from."""
    receives: list[Value]
    functional: bool = False
    unseen_wait: bool = False
    """It will be waited for in C++ or through a future, so the wait has to be inferred."""
    behind_barrier: bool = False
    """The job has waited for a later barrier of its group, and so may use the results with no wait of their own."""
    coalesced: bool = False
    """It was launched between the start and end of coalescing."""
    sparse: weakref.ref[Any] | None = None
    """A sparse tensor that it reduces. The backend gives it new index and value tensors, out of sight."""
    handle: weakref.ref[Any] | None = None
    """Its Work, as long as a call of that object's `wait` is the only way in which the job could wait for it."""
    wait: tuple[int, Origin, Detail] | None = None
    """The id of its wait node, and what that was written from."""

    @property
    def queue(self) -> tuple[object, ...] | None:
        """Collectives with the same queue finish in order. None where the backend promises no order."""
        collective = self.detail.collective
        if collective is None or not collective.runs_on_stream:
            return None
        has_own_stream = collective.kind in ("send", "recv") and not self.coalesced
        return collective.ranks, collective.group, collective.peer if has_own_stream else None


class InFlight:
    def __init__(self, interest: Interest) -> None:
        self._interest = interest
        self._by_storage: dict[Storage, list[PendingCollective]] = {}
        interest.reasons.append(self._by_storage)

    def __bool__(self) -> bool:
        return bool(self._by_storage)

    def __contains__(self, value: Value) -> bool:
        return value.storage in self._by_storage and bool(self.writing(value))

    def on_storage(self, storage: Storage) -> Sequence[PendingCollective]:
        return self._by_storage.get(storage, ())

    def writing(self, value: Value) -> list[PendingCollective]:
        """The collectives that receive into this value. A sparse or empty one has no bytes, and counts by identity."""
        return [
            pending
            for pending in self.on_storage(value.storage)
            if any(value is received or overlap(value, received) for received in pending.receives)
        ]

    def add(self, pending: PendingCollective) -> None:
        for storage in {value.storage for value in pending.receives}:
            self._by_storage.setdefault(storage, []).append(pending)
            self._interest.storages.add(storage)

    def remove(self, pending: PendingCollective, delivered: Sequence[Value]) -> None:
        for storage in {value.storage for value in delivered}:
            others = [other for other in self._by_storage.pop(storage, ()) if other is not pending]
            if others:
                self._by_storage[storage] = others
            self._interest.review(storage)
