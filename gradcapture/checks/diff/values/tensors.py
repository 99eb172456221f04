"""Tensors as `diff` knows them: a fingerprint, and the elements where they were saved. Joins and measures them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from msgspec import structs

from gradcapture.ir import Fingerprint, Graph, Sharding, Snapshot, Value
from gradcapture.ir.fingerprint import SKETCHES, join

_NUMPY_TYPES = {"bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"}


@dataclass(frozen=True, eq=False)
class TensorSummary:
    shape: tuple[int, ...]
    dtype: str
    stats: Fingerprint
    rank: int = 0
    microbatch: int = 0
    sharding: Sharding | None = None
    ordered: bool = True
    """False if it was pooled from pieces whose places are unknown, which leaves the sketches meaningless."""
    summed: bool = False
    """It was added up from parts, which leaves only the sum and the sketches."""
    elements: Callable[[], Any] | None = None
    """Reads it as a float64 numpy array."""

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def constant(self) -> bool:
        return not self.summed and self.stats.min >= self.stats.max


def snapshot_summary(graph: Graph, snapshot: Snapshot) -> TensorSummary | None:
    """None if it has no fingerprint. A gradient's loss scale is taken out."""
    value = snapshot.value
    stats = snapshot.stats
    if stats is not None and snapshot.loss_scale != 1:
        stats = stats.divided(snapshot.loss_scale)
    tensor = value_summary(graph, value, stats, snapshot.microbatch)
    key = snapshot.saved
    decodable = value.dtype in _NUMPY_TYPES or value.dtype == "bfloat16"
    if tensor is None or key is None or not graph.replayable or not decodable:
        return tensor
    return replace(tensor, elements=lambda: _decode(graph.saved[key], value) / snapshot.loss_scale)


def value_summary(graph: Graph, value: Value, stats: Fingerprint | None, microbatch: int) -> TensorSummary | None:
    if stats is None:
        return None
    return TensorSummary(value.shape, value.dtype, stats, graph.rank, microbatch, value.sharding)


def _decode(data: bytes, value: Value) -> Any:
    import numpy as np

    if value.dtype == "bfloat16":  # the high half of a float32
        array = (np.frombuffer(data, np.uint16).astype(np.uint32) << 16).view(np.float32)
    else:
        array = np.frombuffer(data, value.dtype)
    return np.nan_to_num(array.astype(np.float64), nan=0, posinf=0, neginf=0).reshape(value.shape)


def placed(
    blocks: Sequence[tuple[TensorSummary, Sequence[int]]], shape: tuple[int, ...], flat: bool = False
) -> TensorSummary:
    """The whole of disjoint blocks, each with its offset. `flat` ones are FSDP1's, which are fingerprinted in place."""

    def elements() -> Any:
        import numpy as np

        whole = np.zeros(math.prod(shape) if flat else shape)
        for block, offset in blocks:
            if block.elements and block.numel:
                index = (slice(start, start + size) for start, size in zip(offset, block.shape, strict=True))
                whole[tuple(index)] = block.elements()
        return whole.reshape(shape)

    parts = [block for block, _ in blocks]
    stats = join(block.stats if flat else block.stats.shifted(offset) for block, offset in blocks)
    return _combined(parts, shape, stats, elements)


def stacked(parts: Sequence[TensorSummary], dim: int) -> TensorSummary | None:
    """The parts end to end along a dim; None if their other sizes differ."""
    other_sizes = {(*part.shape[:dim], *part.shape[dim + 1 :]) for part in parts}
    if len(other_sizes) > 1:
        return None
    shape = parts[0].shape
    blocks = []
    length = 0
    for part in parts:
        offset = [0] * len(shape)
        offset[dim] = length
        blocks.append((part, offset))
        length += part.shape[dim]
    return placed(blocks, (*shape[:dim], length, *shape[dim + 1 :]))


def pooled(parts: Sequence[TensorSummary]) -> TensorSummary:
    """All the parts' elements, in no known order."""
    numel = sum(part.numel for part in parts)
    stats = join(part.stats for part in parts)
    return replace(_combined(parts, (numel,), stats, elements=None), ordered=False)


def added(parts: Sequence[TensorSummary], mean: bool = False) -> TensorSummary | None:
    """Their sum or mean; None if their shapes differ."""
    if len({part.shape for part in parts}) > 1:
        return None
    weight = 1 / len(parts) if mean else 1.0

    def elements() -> Any:
        return sum(part.elements() for part in parts if part.elements) * weight

    total = join(part.stats for part in parts)
    stats = structs.replace(total, sum=total.sum * weight, sketches=tuple(each * weight for each in total.sketches))
    whole = _combined(parts, parts[0].shape, stats, elements)
    return replace(whole, summed=whole.summed or len(parts) > 1)


def _combined(
    parts: Sequence[TensorSummary], shape: tuple[int, ...], stats: Fingerprint, elements: Callable[[], Any] | None
) -> TensorSummary:
    return TensorSummary(
        shape,
        parts[0].dtype,
        stats,
        min(part.rank for part in parts),
        min(part.microbatch for part in parts),
        ordered=all(part.ordered for part in parts),
        summed=any(part.summed for part in parts),
        elements=elements if all(part.elements or not part.numel for part in parts) else None,
    )


def distance(reference: TensorSummary, other: TensorSummary, ratio: float = 1.0) -> float:
    """An estimate of the norm of `other / ratio - reference`."""
    a, b = reference.stats, other.stats
    if bool(a.nonfinite) != bool(b.nonfinite):
        return math.inf
    # All but the sketches are lower bounds. They see what sketches see least of, such as a constant offset.
    estimates = [abs(b.sum / ratio - a.sum) / math.sqrt(max(reference.numel, 1))]
    if reference.ordered and other.ordered:
        apart = math.hypot(*(abs(y / ratio - x) for x, y in zip(a.sketches, b.sketches, strict=True)))
        estimates.append(apart / math.sqrt(SKETCHES))
    if not reference.summed and not other.summed:
        if (a.nans, a.posinfs + a.neginfs) != (b.nans, b.posinfs + b.neginfs):
            return math.inf
        estimates.append(abs(b.norm / abs(ratio) - a.norm))
        if a.min <= a.max and b.min <= b.max and reference.numel == other.numel:
            low, high = sorted((b.min / ratio, b.max / ratio))
            estimates += [abs(low - a.min), abs(high - a.max)]
    return max(estimates)


def likely_ratio(reference: TensorSummary, other: TensorSummary) -> float | None:
    """The constant that best turns the reference into the other; `distance` tells whether it does."""
    # The sum and the sketches are linear in the elements, so they scale as the tensor does.
    expected = [complex(reference.stats.sum)]
    found = [complex(other.stats.sum)]
    if reference.ordered and other.ordered:
        expected += reference.stats.sketches
        found += other.stats.sketches
    dot = sum((y * x.conjugate()).real for x, y in zip(expected, found, strict=True))

    ratio = 0.0
    if reference.summed or other.summed:  # There is no norm, so this is the least-squares ratio.
        if squares := sum(abs(x) * abs(x) for x in expected):
            ratio = dot / squares
    elif reference.stats.norm:
        ratio = math.copysign(other.stats.norm / reference.stats.norm, dot)
        if ratio and len(expected) == 1:
            # A sum near zero has the sign of its rounding error. The extremes tell better.
            ratio = min((ratio, -ratio), key=lambda each: distance(reference, other, each))
    return ratio if ratio and math.isfinite(ratio) else None
