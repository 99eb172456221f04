"""How a tensor is spread over ranks."""

from __future__ import annotations

from msgspec import Struct


class Sharding(Struct, frozen=True):
    """How one rank's tensor relates to the whole tensor."""

    shape: tuple[int, ...]
    """The shape of the whole tensor."""
    placements: tuple[str, ...]
    """One for each mesh axis: "Replicate", "Shard(0)", "Partial(sum)", or "FlatShard" under FSDP1."""
    axes: tuple[str, ...]
    """The names of the mesh axes; "" where the mesh has none."""
    groups: tuple[tuple[int, ...], ...]
    """For each axis, the ranks along it, this one included."""
    offset: tuple[int, ...] | None = None
    """The index of this rank's first element in the whole tensor, when its part is one block."""
    flat: tuple[int, int] | None = None
    """Under FSDP1: this rank holds elements [start, stop) of the flattened tensor."""
