"""How a tensor is spread over ranks."""

from __future__ import annotations

import functools
import re
from typing import Literal, NamedTuple

from msgspec import Struct

Kind = Literal["Replicate", "Shard", "StridedShard", "Partial", "FlatShard", "unknown"]


class Placement(Struct, frozen=True):
    """What the ranks along one mesh axis hold of a tensor. `str` gives the form that a capture stores."""

    kind: Kind
    """"FlatShard" is a slice of the flattened tensor. "unknown" is text that this version cannot read."""
    dim: int | None = None
    """The dim that a Shard or StridedShard splits."""
    split_factor: int | None = None
    """Of a StridedShard: into how many parts later axes have split that dim already."""
    reduce_op: str | None = None
    """How the terms of a Partial give the whole: "sum", "avg", ..."""

    @property
    def is_replicate(self) -> bool:
        return self.kind == "Replicate"

    @property
    def is_partial(self) -> bool:
        return self.kind == "Partial"

    def __str__(self) -> str:
        details = [str(each) for each in (self.dim, self.split_factor, self.reduce_op) if each is not None]
        return f"{self.kind}({', '.join(details)})" if details else self.kind


@functools.lru_cache(maxsize=256)
def parse_placement(text: str) -> Placement:
    if text == "Replicate":
        return Placement("Replicate")
    if text == "FlatShard":
        return Placement("FlatShard")
    if found := re.fullmatch(r"Shard\((-?[0-9]{1,9})\)", text):
        return Placement("Shard", dim=int(found[1]))
    if found := re.fullmatch(r"StridedShard\((-?[0-9]{1,9}), ([0-9]{1,9})\)", text):
        return Placement("StridedShard", dim=int(found[1]), split_factor=int(found[2]))
    if found := re.fullmatch(r"Partial\((.+)\)", text):
        return Placement("Partial", reduce_op=found[1])
    return Placement("unknown")


class MeshAxis(NamedTuple):
    placement: Placement
    ranks: tuple[int, ...]
    """The ranks along it, this one included."""


class Sharding(Struct, frozen=True):
    """How one rank's tensor relates to the whole tensor."""

    shape: tuple[int, ...]
    """The shape of the whole tensor."""
    placements: tuple[str, ...]
    """One for each mesh axis: "Replicate", "Shard(0)", "Partial(sum)", or "FlatShard" under FSDP1. See `mesh_axes`."""
    axes: tuple[str, ...]
    """The names of the mesh axes; "" where the mesh has none."""
    groups: tuple[tuple[int, ...], ...]
    """For each axis, the ranks along it, this one included."""
    offset: tuple[int, ...] | None = None
    """The index of this rank's first element in the whole tensor, when its part is one block."""
    flat: tuple[int, int] | None = None
    """With a FlatShard: this rank holds elements [start, stop) of the flattened tensor, or block: see `flattened`."""

    @property
    def flattened(self) -> tuple[int, ...]:
        """The shape in which `flat` counts: the whole's, or where other axes cut it evenly, this rank's block's."""
        shape = list(self.shape)
        for axis in self.mesh_axes:
            if axis.placement.dim is not None and axis.ranks and abs(axis.placement.dim) < len(shape):
                shape[axis.placement.dim] //= len(axis.ranks)
        return tuple(shape)

    @property
    def mesh_axes(self) -> list[MeshAxis]:
        """`placements` as data, each with its group."""
        pairs = zip(self.placements, self.groups, strict=False)
        return [MeshAxis(parse_placement(text), ranks) for text, ranks in pairs]

    @property
    def is_partial(self) -> bool:
        """This rank holds one term of a reduction that is still to come."""
        return any(axis.placement.is_partial for axis in self.mesh_axes)

    @property
    def is_flat(self) -> bool:
        """This rank holds a slice of the flattened tensor."""
        return any(axis.placement.kind == "FlatShard" for axis in self.mesh_axes)
