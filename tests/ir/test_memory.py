import itertools
import random

from gradcapture.ir import Storage, Value
from gradcapture.ir.memory import overlap, span

STORAGE = Storage(0, 4096, "cpu", True)


def random_view(rng):
    dims = rng.randrange(3)
    shape = tuple(rng.randrange(4) for _ in range(dims))
    strides = tuple(rng.randrange(7) for _ in range(dims))
    return Value(0, "any", rng.choice([1, 2, 4]), shape, strides, rng.randrange(8), STORAGE)


def bytes_of(value):
    found = set()
    for index in itertools.product(*map(range, value.shape)):
        element = value.offset + sum(i * stride for i, stride in zip(index, value.strides, strict=True))
        found.update(range(element * value.itemsize, (element + 1) * value.itemsize))
    return found


def test_span_and_overlap_agree_with_listing_every_byte():
    rng = random.Random(0)
    for _ in range(3000):
        a, b = random_view(rng), random_view(rng)
        own = bytes_of(a)
        assert overlap(a, b) == bool(own & bytes_of(b))
        start, stop = span(a)
        assert (start, stop) == (min(own), max(own) + 1) if own else start == stop
