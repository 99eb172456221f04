"""Records work that does not go through the dispatcher as one node with its tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from msgspec import Struct

from gradcapture.ir import Value
from gradcapture.record.tape.context import Origin
from gradcapture.record.tape.tape import Tape
from gradcapture.torchapi.tensors import tensors_in


class OpaqueCall(Struct):
    """Made before the work runs. It holds values, not tensors, so the work can free its inputs."""

    op: str
    args: list[Any]
    reads: list[Value]
    writes: list[Value]
    where: Origin


def begin(tape: Tape, op: str, args: Sequence[Any], written: Sequence[Any]) -> OpaqueCall:
    def convert(item: Any) -> Any:
        if isinstance(item, list | tuple):
            return [convert(each) for each in item]
        return tape.value_of(item) if isinstance(item, torch.Tensor) else item

    return begin_on_values(tape, op, convert(args), convert(tensors_in(args)), convert(tensors_in(written)))


def begin_on_values(tape: Tape, op: str, args: list[Any], reads: list[Value], writes: list[Value]) -> OpaqueCall:
    tape.order.used([*reads, *writes])
    tape.first_uses.used([*reads, *writes])
    if tape.saver:
        for value in reads:
            tape.saver.before_use(value)
    tape.tracker.claim_nodes(None, False)
    where = tape.tracker.now(device=reads[0].device if reads else "cpu")
    return OpaqueCall(op, args, reads, writes, where)


def finish(tape: Tape, call: OpaqueCall, result: Any) -> int:
    outputs = [tape.values.find(tensor, made=True) for tensor in tensors_in(result)]
    writes = [*call.writes, *outputs]
    detail = tape.results(writes, save=True)
    id = tape.append_plain(
        call.op, call.args, call.reads, writes, call.where, detail, result=outputs or None, opaque=True
    )
    tape.tracker.recorded(None, id, call.where[1])
    return id
