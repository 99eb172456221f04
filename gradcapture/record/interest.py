"""Which ops the recorder's observers are shown. Most ops concern none of them, and asking each would cost too much."""

from __future__ import annotations

from typing import Any

from gradcapture.ir import Storage
from gradcapture.record.effects import Effects
from gradcapture.store.records import Context


class Interest:
    """An observer adds what it looks out for, and must still expect any op: it is shown those of the others too.

    Always shown are ops that draw random numbers, return uninitialised memory, lie in a region or outside the three
    main phases, or take a tensor that is complex, not strided, or from outside the step and without a name.
    """

    def __init__(self, everything: bool) -> None:
        self.everything = everything
        self.storages: set[Storage] = set()
        """Ops that take a tensor on one of these."""
        self.names: set[str] = set()
        """Ops with these names. Like `autograd`, it must be filled before the first op."""
        self.autograd: set[str] = set()
        """Ops that run under these autograd nodes."""
        self.held: dict[int, Any] = {}
        """Every op while this is not empty: by thread, what an observer holds until that thread's next op."""

    def in_op(self, effects: Effects) -> bool:
        return self.everything or effects.random or effects.uninitialised or effects.name in self.names

    def in_context(self, context: Context) -> bool:
        return context.phase == "other" or context.region is not None or context.autograd in self.autograd
