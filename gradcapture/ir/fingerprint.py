"""Fingerprints: a few numbers that stand for a tensor. docs/format.md defines them; the format fixes the constants."""

from __future__ import annotations

import cmath
import functools
import itertools
import math
from collections.abc import Iterable, Sequence

from msgspec import Struct, structs

SKETCHES = 3
WORD = 1 << 64


@functools.cache
def _prime(index: int) -> int:
    primes = (n for n in itertools.count(2) if all(n % d for d in range(2, math.isqrt(n) + 1)))
    return next(itertools.islice(primes, index, None))


def _root_bits(index: int) -> int:
    """The first 64 bits of the fraction of the square root of prime number `index`."""
    return math.isqrt(_prime(index) << 128) % WORD


@functools.cache
def frequency(sketch: int, dim: int) -> float:
    """Radians per index step. Dims count from the last, so a leading dim of size 1 changes nothing."""
    return 2 * math.pi * _root_bits(dim * (SKETCHES + 1) + sketch) / WORD


@functools.cache
def multiplier(dim: int) -> int:
    """The hash's factor per index step. It is 5 modulo 8, which gives the longest period modulo 2**64."""
    return _root_bits(dim * (SKETCHES + 1) + SKETCHES) & ~7 | 5


class Fingerprint(Struct, frozen=True):
    """Statistics of one tensor. NaN and infinite elements are counted and hashed, and otherwise taken as zero."""

    hash: int
    """Of the elements' bits and positions; strides and device do not matter."""
    norm: float
    sum: float
    min: float
    max: float
    nans: int
    posinfs: int
    neginfs: int
    sketches: tuple[complex, ...]
    """Linear in the tensor: those of partial sums add up, and those of `2 * x` are twice those of `x`."""

    @property
    def nonfinite(self) -> int:
        return self.nans + self.posinfs + self.neginfs

    def shifted(self, offset: Sequence[int]) -> Fingerprint:
        """The fingerprint of this block when it starts at index `offset` of a larger tensor."""
        steps = [(dim, start) for dim, start in enumerate(reversed(offset)) if start]
        if not steps:
            return self
        factor = math.prod(pow(multiplier(dim), start, WORD) for dim, start in steps)
        turns = [cmath.exp(1j * sum(frequency(k, dim) * start for dim, start in steps)) for k in range(SKETCHES)]
        sketches = tuple(sketch * turn for sketch, turn in zip(self.sketches, turns, strict=True))
        return structs.replace(self, hash=self.hash * factor % WORD, sketches=sketches)

    def divided(self, divisor: float) -> Fingerprint:
        """The fingerprint of this tensor over a positive number, except that the hash stays."""
        sizes = {name: getattr(self, name) / divisor for name in ("norm", "sum", "min", "max")}
        return structs.replace(self, sketches=tuple(sketch / divisor for sketch in self.sketches), **sizes)

    def distance(self, other: Fingerprint) -> float:
        """An estimate of the norm of the difference between the two tensors."""
        apart = math.hypot(*(abs(a - b) for a, b in zip(self.sketches, other.sketches, strict=True)))
        return max(apart / math.sqrt(SKETCHES), abs(self.norm - other.norm))


EMPTY = Fingerprint(0, 0.0, 0.0, math.inf, -math.inf, 0, 0, 0, (0j,) * SKETCHES)


def join(blocks: Iterable[Fingerprint]) -> Fingerprint:
    """The fingerprint of a whole tensor from those of its disjoint blocks, each `shifted` to its place."""
    parts = [EMPTY, *blocks]
    return Fingerprint(
        hash=sum(part.hash for part in parts) % WORD,
        norm=math.hypot(*(part.norm for part in parts)),
        sum=sum(part.sum for part in parts),
        min=min(part.min for part in parts),
        max=max(part.max for part in parts),
        nans=sum(part.nans for part in parts),
        posinfs=sum(part.posinfs for part in parts),
        neginfs=sum(part.neginfs for part in parts),
        sketches=tuple(sum(part.sketches[k] for part in parts) for k in range(SKETCHES)),
    )
