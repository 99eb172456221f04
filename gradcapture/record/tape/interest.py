"""Which ops the recorder's observers must see as they happen. Most ops concern none of them."""

from __future__ import annotations

from collections.abc import Container
from typing import Any

from gradcapture.ir import Storage


class Interest:
    """An observer adds what it looks out for, and must still expect any op.

    They also see every op outside the three main phases, and all ops that `Backlog` cannot take.
    """

    def __init__(self) -> None:
        self.storages: set[Storage] = set()
        """Ops that take a tensor on one of these. Whoever adds one must have it in one of the `reasons`."""
        self.reasons: list[Container[Storage]] = []
        self.names: set[str] = set()
        """Ops with these names. It must be filled before the first op."""
        self.autograd: set[str] = set()
        """Ops that run under these autograd nodes."""
        self.held: dict[int, Any] = {}
        """Every op while this is not empty: by thread, what an observer holds until that thread's next op."""

    def review(self, storage: Storage) -> None:
        """Lose interest in a storage, unless a reason is left."""
        if storage in self.storages:
            for reason in self.reasons:
                if storage in reason:
                    return
            self.storages.remove(storage)
