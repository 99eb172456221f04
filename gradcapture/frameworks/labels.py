"""Whose work the ops under a profiler label are."""

from __future__ import annotations

import functools

from gradcapture.ir import Role

_ROLES = {
    "FSDP::": Role("fsdp2", "sharding"),
    "FullyShardedDataParallel._": Role("fsdp1", "sharding"),
    "FullyShardedDataParallel.forward": Role("fsdp1", "model_call"),
    "DistributedDataParallel.forward": Role("ddp", "model_call"),
    "DataParallel.forward": Role("data_parallel", "model_call"),
}


@functools.lru_cache(maxsize=4096)
def role_of(label: str) -> Role | None:
    return next((role for start, role in _ROLES.items() if label.startswith(start)), None)
