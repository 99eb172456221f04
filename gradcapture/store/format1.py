"""Brings the records of format version 1 up to the current version. What it knows is frozen with that version."""

from __future__ import annotations

import msgspec
from msgspec import structs

from gradcapture.ir import Role
from gradcapture.store.records import AnyRecord, Context

_ROLES_BY_LABEL = {
    "FSDP::": Role("fsdp2", "sharding"),
    "FullyShardedDataParallel._": Role("fsdp1", "sharding"),
    "FullyShardedDataParallel.forward": Role("fsdp1", "model_call"),
    "DistributedDataParallel.forward": Role("ddp", "model_call"),
    "DataParallel.forward": Role("data_parallel", "model_call"),
}
"""Version 1 has no roles, but it has the profiler labels that the torch releases of its time began with these."""


_decode = msgspec.msgpack.Decoder(list[AnyRecord]).decode


def decode(payload: bytes) -> list[AnyRecord]:
    """A chunk of version 1 is one list of records, as a writer is given them."""
    return [_with_role(record) if type(record) is Context and record.scope else record for record in _decode(payload)]


def _with_role(context: Context) -> Context:
    for start, role in _ROLES_BY_LABEL.items():
        if context.scope.startswith(start):
            return structs.replace(context, role=role)
    return context
