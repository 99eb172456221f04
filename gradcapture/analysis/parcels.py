"""What each collective carries from which rank to which. Selection and joint replay both work from this."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from msgspec import Struct

from gradcapture.ir import Collective, Node, Value
from gradcapture.ir.memory import is_contiguous_value
from gradcapture.ir.ops import stem
from gradcapture.ir.windows import narrowed, window

Key = tuple[int, int, int]
"""Names a parcel within one collective: (which of the coalesced tensors, sender, receiver), by place in the group."""

REDUCING = ("all_reduce", "reduce_scatter", "reduce")

ANY = -1
"""As sender: all who send it, and their parts are reduced. As receiver: all who ask for it."""


class Parcels(Struct):
    """One rank's part in a collective. What is sent under a key arrives under the same key, element for element."""

    sends: dict[Key, Value]
    receives: dict[Key, Value]


def parcels(node: Node, rank: int) -> Parcels | None:
    """None if the node's tensors do not fit its kind of collective."""
    collective = node.collective
    assert collective is not None
    try:
        return _parcels(collective, node, rank)
    except ValueError:
        return None


def _parcels(collective: Collective, node: Node, rank: int) -> Parcels:
    kind = collective.kind
    size = len(collective.ranks)
    root = collective.peer == rank
    me = collective.ranks.index(rank)
    reads = node.reads
    writes = node.writes
    if kind == "barrier":
        return Parcels({}, {})
    if kind in ("all_reduce", "reduce", "broadcast", "send", "recv"):
        sent = () if kind == "recv" or (kind == "broadcast" and not root) else reads
        received = () if kind == "send" or (kind == "reduce" and not root) else writes or reads
        return Parcels(
            {(lane, ANY, ANY): value for lane, value in enumerate(sent)},
            {(lane, ANY, ANY): value for lane, value in enumerate(received)},
        )
    if kind in ("all_gather", "gather"):
        rows = _by_member(writes, len(reads), size, member_major=True) if kind == "all_gather" or root else []
        return Parcels(
            {(lane, me, ANY): value for lane, value in enumerate(reads)},
            {(lane, sender, ANY): part for lane, row in enumerate(rows) for sender, part in enumerate(row)},
        )
    if kind in ("reduce_scatter", "scatter"):
        rows = _by_member(reads, len(writes), size, member_major=False) if kind == "reduce_scatter" or root else []
        return Parcels(
            {(lane, ANY, receiver): part for lane, row in enumerate(rows) for receiver, part in enumerate(row)},
            {(lane, ANY, me): value for lane, value in enumerate(writes)},
        )
    if kind == "all_to_all":
        send_dim = receive_dim = 0
        if stem(node.op) == "shard_dim_alltoall":
            receive_dim, send_dim = node.args[1:3]
        outgoing = _chunks(reads[0], size, collective.send_splits, send_dim) if len(reads) == 1 else reads
        incoming = _chunks(writes[0], size, collective.receive_splits, receive_dim) if len(writes) == 1 else writes
        return Parcels(
            {(0, me, receiver): part for receiver, part in zip(range(size), outgoing, strict=True)},
            {(0, sender, me): part for sender, part in zip(range(size), incoming, strict=True)},
        )
    raise ValueError(kind)


def _by_member(values: Sequence[Value], lanes: int, size: int, member_major: bool) -> list[Sequence[Value]]:
    """For each lane, one part for each member: chunks of a single tensor, or tensors of their own."""
    if len(values) == lanes:
        return [_chunks(value, size) for value in values]
    if len(values) != lanes * size:
        raise ValueError(len(values))
    if member_major:
        return [values[lane::lanes] for lane in range(lanes)]
    return [values[lane * size : (lane + 1) * size] for lane in range(lanes)]


def _chunks(value: Value, count: int, sizes: Sequence[int] = (), dim: int = 0) -> list[Value]:
    if sizes:
        starts = itertools.accumulate(sizes, initial=0)
        return [narrowed(value, dim, start, size) for start, size in zip(starts, sizes, strict=False)]
    if dim == 0 and len(value.shape) == 2 and value.shape[0] == count:
        return [window(value, value.shape[1:], value.strides[1:], row * value.strides[0]) for row in range(count)]
    if not value.shape or value.shape[dim] % count:
        if not is_contiguous_value(value) or value.numel % count:
            raise ValueError(value)
        value = window(value, (value.numel,), (1,))
    return _chunks(value, count, [value.shape[dim] // count] * count, dim)
