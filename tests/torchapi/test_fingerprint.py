"""Fingerprints against their definition, written out in plain Python."""

import cmath
import itertools
import math
import random
import struct
from types import SimpleNamespace

import numpy
import pytest
import torch
from msgspec import structs

import gradcapture
from gradcapture.ir.fingerprint import SKETCHES, frequency, join, multiplier
from gradcapture.torchapi.fingerprint import device as module
from gradcapture.torchapi.fingerprint.blocks import axes, blocks, window
from gradcapture.torchapi.fingerprint.device import fingerprint
from gradcapture.torchapi.fingerprint.host import DTYPES


def by_definition(x):
    hash, sketches = 0, [0j] * SKETCHES
    for index, element in zip(itertools.product(*map(range, x.shape)), x.flatten().tolist(), strict=True):
        steps = list(enumerate(reversed(index)))
        (bits,) = struct.unpack("<i", struct.pack("<f", element))
        hash += (bits + (bits >> 21)) * math.prod(pow(multiplier(dim), i, 2**64) for dim, i in steps)
        for k in range(SKETCHES):
            sketches[k] += element * cmath.exp(1j * sum(frequency(k, dim) * i for dim, i in steps))
    return hash % 2**64, sketches


@pytest.mark.parametrize(
    "shape",
    [(), (0, 3), (7,), (3, 5), (2, 3, 4, 5), (9001,), (2, 4100), (5000, 2), (1, 70, 1, 65), (2, 4099), (4099, 3)],
)
def test_it_is_what_the_format_defines(shape):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    stats, (hash, sketches) = fingerprint(x), by_definition(x)
    assert stats.hash == hash and stats.sketches == pytest.approx(sketches, abs=1e-8)
    assert (stats.norm, stats.sum) == pytest.approx((x.double().norm().item(), x.double().sum().item()))


def test_the_constants_are_fixed():
    assert (multiplier(0), multiplier(1)) == (0xA54FF53A5F1D36F5, 0x5BE0CD19137E217D)
    assert frequency(0, 0) == pytest.approx(2 * math.pi * (math.sqrt(2) - 1))
    assert frequency(2, 1) == pytest.approx(2 * math.pi * (math.sqrt(17) - 4))


def test_shards_and_partial_sums_add_up():
    x = torch.randn(300, 500, dtype=torch.float64)
    whole = fingerprint(x)
    rows = join([fingerprint(x[:130]), fingerprint(x[130:]).shifted((130, 0))])
    columns = join([fingerprint(x[:, :7]), fingerprint(x[:, 7:]).shifted((0, 7))])
    flat = join(fingerprint(x.flatten()[a:b], (x.shape, a)) for a, b in [(0, 3), (3, 70_777), (70_777, 150_000)])
    for joined in (rows, columns, flat):
        assert joined.hash == whole.hash and joined.distance(whole) < 1e-9
    part = torch.randn_like(x)
    summed = [a + b for a, b in zip(fingerprint(part).sketches, fingerprint(x - part).sketches, strict=True)]
    assert summed == pytest.approx(whole.sketches, abs=1e-9)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.int64, torch.complex64])
def test_it_notices_small_changes_but_not_layout(dtype):
    x = (torch.randn(6, 6, generator=torch.Generator().manual_seed(1)) * 50).to(dtype)
    flipped, bit = x.clone(), x.clone()
    flipped[0, :2] *= -1
    bit.view(torch.uint8)[5, 0] ^= 1
    assert len({fingerprint(each).hash for each in (x, x.t(), x.flip(0), -x, flipped, bit)}) == 6
    assert fingerprint(x).distance(fingerprint(x.flip(0))) > 10
    assert fingerprint(x.t().contiguous().t()) == fingerprint(x)


def test_non_finite_elements_are_counted_and_left_out():
    stats = fingerprint(torch.tensor([3.0, math.nan, math.inf, -math.inf, -math.inf, 4.0]))
    assert (stats.nans, stats.posinfs, stats.neginfs, stats.nonfinite) == (1, 1, 2, 4)
    assert (stats.norm, stats.min, stats.max) == (5, 3, 4)


def awkward_tensors():
    generator = torch.Generator().manual_seed(2)
    for dtype in map(vars(torch).get, DTYPES):
        for shape in [(), (0,), (5,), (3, 5), (2, 32, 64), (9001,), (70, 600), (5000, 2)]:
            x = torch.randn(shape, generator=generator) * 50
            yield (x > 0 if dtype is torch.bool else x).to(dtype)
        yield x.to(dtype).t()[:, 3::2]
        yield x.to(dtype)[7].expand(3, 2)
        if dtype.is_floating_point:
            yield torch.tensor([-0.0, math.nan, 2, math.inf, -math.inf], dtype=dtype)
            yield torch.full((5,), math.nan, dtype=dtype)


def test_the_code_for_devices_gives_what_that_for_the_host_does(monkeypatch):
    expected = [fingerprint(x) for x in awkward_tensors()]
    monkeypatch.setattr(module, "host", SimpleNamespace(DTYPES={}))
    monkeypatch.setattr(module, "_BLOCK", 8192)
    for x, host in zip(awkward_tensors(), expected, strict=True):
        device = fingerprint(x)
        assert structs.replace(device, norm=host.norm, sum=host.sum, sketches=host.sketches) == host
        assert (device.norm, device.sum, *device.sketches) == pytest.approx(
            (host.norm, host.sum, *host.sketches), abs=1e-6
        )


def test_a_marker_has_the_bits_of_its_tensor_alone_whatever_is_measured_with_it():
    tensors = [each for x in awkward_tensors() for each in (x, x.roll(1), x)]
    with numpy.errstate(all="raise"), gradcapture.capture(formats=[], strict=True) as cap:
        for x in tensors:
            gradcapture.log_tensor(x, "x")
            gradcapture.log_tensor(x.clone(), "overwritten").zero_()
    for name in ("x", "overwritten"):
        assert [marker.stats for marker in cap.graph.markers[name]] == list(map(fingerprint, tensors))
    assert all(x.untyped_storage().resizable() for x in tensors)


def test_sparse_bool_and_float8_tensors():
    x = torch.eye(3)
    assert fingerprint(x.to_sparse()) == fingerprint(x)
    assert fingerprint(x.bool()).sum == fingerprint(x.to(torch.float8_e4m3fn)).sum == 3


@pytest.mark.parametrize("seed", range(4))
def test_blocks_tile_any_shape_with_small_tables(seed):
    sizes = random.Random(seed)
    for _ in range(100):
        shape = tuple(sizes.choice([1, 2, 3, 17, 257, 1000, 4097, 9001]) for _ in range(sizes.randint(1, 3)))
        if math.prod(shape) > 1 << 22:
            continue
        covered = numpy.zeros(shape, numpy.uint8)
        for offset, block in blocks(shape, 1 << 16):
            covered[window(offset, block)] += 1
            rows, columns = (math.prod(size for size, _, _ in side) for side in axes(block))
            assert rows * columns == math.prod(block) <= 1 << 16 and max(rows, columns) <= 4096
        assert (covered == 1).all()


@pytest.mark.parametrize("shape", [(4096, 14_336), (14_336, 4096), (16, 1024, 50_257), (10**7, 64), (10**9 + 7,)])
def test_a_large_tensor_needs_few_more_blocks_than_its_size_asks_for(shape):
    assert len(list(blocks(shape, 1 << 23))) <= 1.2 * math.prod(shape) / (1 << 23) + 1


def test_a_tensor_of_many_chunks_with_a_nan_in_one():
    x = torch.randn(900, 1000)
    clean = x.clone()
    x[400, 5], clean[400, 5] = math.nan, 0
    stats = fingerprint(x)
    assert (stats.nans, stats.min, stats.max) == (1, clean.min(), clean.max())
    assert stats.norm == pytest.approx(clean.double().norm().item()) and stats.distance(fingerprint(clean)) == 0


@pytest.mark.parametrize("bits", [-(2**31), 1023 - 2**31, 2**21 - 2**31, 2**31 - 2**21 - 1, 2**31 - 1])
def test_the_hash_at_the_ends_of_32_bits(bits):
    assert fingerprint(torch.tensor(bits, dtype=torch.int32)).hash == (bits + (bits >> 21)) % 2**64
