"""Puts together the pieces of a tensor that carry placements: those of DTensor, FSDP and other frameworks."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace

from gradcapture.checks.diff.values.tensors import TensorSummary, added, placed, pooled
from gradcapture.ir import Sharding
from gradcapture.ir.placement import Kind


def by_placements(pieces: Sequence[TensorSummary]) -> list[TensorSummary]:
    """Each copy of the whole, and nothing for one that lacks a shard. A piece without placements stays as it is."""
    meshes = _mesh_numbers(pieces)
    # For each copy of the whole, and each term of its sum, the shards.
    copies: dict[Hashable, dict[Hashable, list[TensorSummary]]] = defaultdict(lambda: defaultdict(list))
    wholes = []
    for piece in pieces:
        sharding = piece.sharding
        if sharding is None:
            wholes.append(piece)
        elif sharding.flat == (0, math.prod(sharding.shape)):
            wholes.append(placed([(piece, [0])], sharding.shape, flat=True))
        else:
            replica = _coordinates(piece.rank, sharding, "Replicate")
            term = _coordinates(piece.rank, sharding, "Partial")
            copy = piece.microbatch, meshes[piece.rank], sharding.shape, replica
            copies[copy][term].append(piece)
    for terms in copies.values():
        if whole := _join_terms(list(terms.values())):
            wholes.append(whole)
    return sorted(wholes, key=lambda whole: (whole.rank, whole.microbatch))


def wholes_by_rank(pieces: Sequence[TensorSummary]) -> dict[int, TensorSummary]:
    """For each rank, the whole that its own mesh holds. Pipeline stages hold different tensors under one name."""
    meshes = _mesh_numbers(pieces)
    wholes = {meshes[whole.rank]: whole for whole in by_placements(pieces)}
    return {rank: wholes[mesh] for rank, mesh in meshes.items() if mesh in wholes}


def _mesh_numbers(pieces: Sequence[TensorSummary]) -> dict[int, int]:
    """For each rank, a number that it shares with the ranks of its mesh. This is a union-find over the groups."""
    leader: dict[int, int] = {}

    def find(rank: int) -> int:
        while leader.setdefault(rank, rank) != rank:
            rank = leader[rank]
        return rank

    for piece in pieces:
        if piece.sharding is None:
            continue
        for group in piece.sharding.groups:
            low, high = sorted((find(piece.rank), find(group[0])))
            leader[high] = low
    return {piece.rank: find(piece.rank) for piece in pieces}


def _coordinates(rank: int, sharding: Sharding, kind: Kind) -> tuple[int, ...]:
    """The rank's place along each mesh axis that has this kind of placement."""
    axes = [axis for axis in sharding.mesh_axes if axis.placement.kind == kind]
    return tuple(axis.ranks.index(rank) for axis in axes if rank in axis.ranks)


def _join_terms(terms: list[list[TensorSummary]]) -> TensorSummary | None:
    """None if a term or a shard is missing, or if the reduction is neither a sum nor a mean."""
    sharding = terms[0][0].sharding
    assert sharding is not None
    partial_axes = [axis for axis in sharding.mesh_axes if axis.placement.is_partial]
    if len(terms) != math.prod(len(axis.ranks) for axis in partial_axes):
        return None
    reduce_ops = {axis.placement.reduce_op for axis in partial_axes}
    if reduce_ops not in (set(), {"sum"}, {"avg"}):
        return None
    joined = []
    for shards in terms:
        term = _join_shards(shards, sharding)
        if term is None:
            return None
        joined.append(term)
    if not partial_axes:
        return joined[0]
    return added(joined, mean=reduce_ops == {"avg"})


def _join_shards(shards: list[TensorSummary], whole: Sharding) -> TensorSummary | None:
    filled = [shard for shard in shards if shard.numel]
    if not filled or sum(shard.numel for shard in filled) != math.prod(whole.shape):
        return None
    blocks = []
    slices_by_block = defaultdict(list)
    for shard in filled:
        own = shard.sharding
        assert own is not None
        offset = (0,) * len(own.shape) if own.flat and own.flattened == own.shape else own.offset
        if offset is None:  # It is not one block of the whole.
            return replace(pooled(shards), shape=whole.shape)
        if own.flat:
            slices_by_block[offset].append((shard, own.flat[:1]))
        else:
            blocks.append((shard, offset))
    for offset, slices in slices_by_block.items():
        blocks.append((placed(slices, whole.flattened, flat=True), offset))
    return placed(blocks, whole.shape)
