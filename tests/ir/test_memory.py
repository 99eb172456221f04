import itertools
import random

from gradcapture.ir import Storage, Value
from gradcapture.ir.memory import contiguous_strides, is_contiguous, mark_range, overlap, span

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


def test_contiguous_means_row_major_without_gaps():
    assert contiguous_strides((2, 3, 4)) == (12, 4, 1)
    assert contiguous_strides((2, 0, 4)) == (4, 4, 1)
    assert is_contiguous((2, 1, 4), (4, 99, 1))
    assert is_contiguous((2, 0), (1, 1))
    assert not is_contiguous((2, 3), (1, 2))
    assert not is_contiguous((2, 3), (4, 1))


def test_marked_ranges_agree_with_a_set():
    rng = random.Random(0)
    edges = []
    expected = set()
    for _ in range(500):
        start, stop = sorted(rng.sample(range(30), 2))
        inside = rng.random() < 0.5
        mark_range(edges, start, stop, inside)
        if inside:
            expected.update(range(start, stop))
        else:
            expected.difference_update(range(start, stop))
        assert {n for low, high in zip(edges[::2], edges[1::2], strict=True) for n in range(low, high)} == expected
