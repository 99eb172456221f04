"""Cuts a collective on flat buffers, and its wait, down to the elements that some rank needs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from msgspec import Struct, structs

from gradcapture.ir import Node, Value
from gradcapture.ir.memory import Range, is_contiguous_value
from gradcapture.ir.ops import family
from gradcapture.ir.windows import is_flat, window
from gradcapture.passes.select.liveness import Exchange
from gradcapture.store.excerpts import excerpt_key

# The c10d ops that can be narrowed, each with the op that does the same for several tensors.
_COALESCED = {
    "c10d.allreduce_": "c10d.allreduce_coalesced_",
    "c10d.allreduce_coalesced_": "c10d.allreduce_coalesced_",
    "c10d._allgather_base_": "c10d.allgather_into_tensor_coalesced_",
    "c10d.allgather_into_tensor_coalesced_": "c10d.allgather_into_tensor_coalesced_",
    "c10d._reduce_scatter_base_": "c10d.reduce_scatter_tensor_coalesced_",
    "c10d.reduce_scatter_tensor_coalesced_": "c10d.reduce_scatter_tensor_coalesced_",
}
_TAKES_ONE_TENSOR = {"c10d._allgather_base_", "c10d._reduce_scatter_base_"}

Lanes = dict[int, list[Range] | None]
"""The coalesced tensors that stay, each with the elements that stay of every parcel; None for all."""


class Cut(Struct):
    """The same elements of each of the `rows` equal parts of a tensor."""

    whole: Value
    part: Value
    elements: Range | None
    rows: int


def lanes_to_keep(exchange: Exchange) -> Lanes | None:
    """None if the collective stays as it is. The answer is the same for every rank."""
    if exchange.whole or any(family(node.op) not in _COALESCED for node in exchange.nodes.values()):
        return None
    lanes: Lanes = dict(exchange.lanes())
    unchanged = True
    for carried in exchange.parcels.values():
        assert carried is not None
        for (lane, _, _), parcel in (*carried.sends.items(), *carried.receives.items()):
            if lane in lanes and (not is_flat(parcel) or lanes[lane] == [(0, parcel.numel)]):
                lanes[lane] = None
            unchanged &= lane in lanes and lanes[lane] is None
    return None if unchanged else lanes


def narrow_collective(node: Node, lanes: Lanes) -> tuple[Node, list[Cut]]:
    """The node on windows of its tensors, and how what it receives relates to what it received before."""
    assert node.collective is not None
    kind = node.collective.kind
    size = len(node.collective.ranks)
    sent = _cuts(node.reads, lanes, size if kind == "reduce_scatter" else 1)
    received = sent if kind == "all_reduce" else _cuts(node.writes, lanes, size if kind == "all_gather" else 1)
    reads = [cut.part for cut in sent]
    writes = [cut.part for cut in received]
    op = family(node.op)
    rest = node.args[1:] if kind == "all_reduce" else node.args[2:]
    if len(reads) > 1 and op == "c10d.allreduce_":
        rest = (*rest[:2], *rest[3:])  # The coalesced op has no `sparse_indices`.
    if len(reads) > 1:
        op = _COALESCED[op]
    tensors: tuple[Any, ...] = (writes,) if kind == "all_reduce" else (writes, reads)
    if op in _TAKES_ONE_TENSOR:
        tensors = writes[0], reads[0]
    nbytes = sum(value.nbytes for value in reads)
    coalesced = op in _COALESCED.values()
    collective = structs.replace(node.collective, bytes=nbytes, coalesced=coalesced)
    changes = {"op": f"{op}.default", "args": (*tensors, *rest), "collective": collective}
    return structs.replace(node, reads=tuple(reads), writes=tuple(writes), **changes), received


def narrow_wait(node: Node, received: Sequence[Cut]) -> Node:
    keys = dict(zip(node.writes, node.saved, strict=False))
    cuts = [cut for cut in received if cut.whole in node.writes]
    parts = tuple(cut.part for cut in cuts)
    saved = tuple(_key(cut, keys[cut.whole]) for cut in cuts) if keys else ()
    return structs.replace(node, args=(list(parts),), reads=parts, writes=parts, saved=saved)


def _key(cut: Cut, key: str | None) -> str | None:
    if key is None or cut.elements is None:
        return key
    start, stop = (index * cut.whole.itemsize for index in cut.elements)
    return excerpt_key(key, start, stop, cut.rows)


def _cuts(values: Sequence[Value], lanes: Lanes, rows: int) -> list[Cut]:
    cuts = []
    for lane, ranges in lanes.items():
        whole = values[lane]
        if ranges is None:
            cuts.append(Cut(whole, whole, None, rows))
            continue
        width = whole.numel // rows if is_contiguous_value(whole) else whole.strides[0]
        for start, stop in ranges:
            if rows > 1:
                part = window(whole, (rows, stop - start), (width, 1), start)
            else:
                part = window(whole, (stop - start,), (1,), start)
            cuts.append(Cut(whole, part, (start, stop), rows))
    return cuts
