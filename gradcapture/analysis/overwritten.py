"""Named tensors whose bytes change after the moment at which they were named."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from gradcapture.ir import Node, Snapshot, Value
from gradcapture.ir.traversal import in_reverse_time_order
from gradcapture.ir.windows import Bytes


def overwritten_later(
    nodes: Sequence[Node], snapshots: Sequence[Snapshot], written_at_end: Iterable[Value] = ()
) -> list[Snapshot]:
    """In order of time. `written_at_end` are values that change after the last node."""
    written = Bytes(written_at_end)
    unseen = len(snapshots)
    found = []
    for item in in_reverse_time_order(nodes, snapshots):
        if not unseen:
            break
        if isinstance(item, Snapshot):
            unseen -= 1
            if written.touches(item.value):
                found.append(item)
        else:
            for value in item.writes:
                written.add(value)
    return found[::-1]
