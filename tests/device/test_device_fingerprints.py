"""Fingerprints on a device: their values, and what they cost there."""

import pytest
import torch
from accelerator import DEVICE, on_device, on_standin
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import gradcapture
from gradcapture.torchapi.fingerprint.device import fingerprint


def same(first, second):
    exact = [(each.hash, each.min, each.max, each.nans, each.neginfs) for each in (first, second)]
    return exact[0] == exact[1] and first.distance(second) < 1e-9


@on_device
def test_they_are_the_cpus():
    tensors = [torch.randn(shape) for shape in [(), (0, 3), (7,), (7,), (3, 9001), (70, 9000), (5000, 2)]]
    tensors += [
        torch.randn(5, 6).to(dtype) for dtype in (torch.bfloat16, torch.float8_e4m3fn, torch.int8, torch.cfloat)
    ]
    tensors += [torch.tensor([1, torch.nan, -torch.inf]), torch.randn(4, 5).t()]
    with gradcapture.capture(strict=True) as cap:
        for tensor in tensors:
            gradcapture.log_tensor(tensor.to(DEVICE, copy=True), "x").zero_()
    assert cap.graph.complete
    assert all(same(marker.stats, fingerprint(x)) for marker, x in zip(cap.graph.markers["x"], tensors, strict=True))


def counts_of_a_step(layers):
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(layers))).to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    x = torch.ones(2, 4, device=DEVICE)

    def counts(stats):
        settings = {"dir": f"{stats}{layers}", "steps": [0], "stats": stats}
        with torch.standin.counting() as found, gradcapture.attach(model, optimizer, settings):
            for _ in range(2):
                model(x).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
        return found

    return counts("params") - counts("none")


@on_standin
def test_a_step_has_one_read_and_one_kernel_for_each_further_small_tensor():
    few, many = counts_of_a_step(2), counts_of_a_step(12)
    assert (many["reads"], many["syncs"], many["device_syncs"]) == (1, 1, 0)
    more_tensors = 10 * 2 * 3  # weight and bias: before, gradient, after
    assert many["kernels"] - few["kernels"] == more_tensors


@on_standin
def test_a_packed_dtype_is_a_gap_and_gets_no_kernel():
    packed = torch.zeros(4, dtype=torch.uint8, device=DEVICE).view(torch.float4_e2m1fn_x2)
    with torch.standin.counting() as counts, gradcapture.capture(strict=True) as cap:
        gradcapture.log_tensor(packed, "packed")
    assert counts["kernels"] == 0 and [gap.kind for gap in cap.graph.gaps] == ["unreadable_tensor"]


class Sealed(torch.Tensor):
    """A wrapper that does not say where its data is."""

    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device=inner.device)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        result = func(*(arg.inner if isinstance(arg, cls) else arg for arg in args), **(kwargs or {}))
        return cls(result) if func is torch.ops.aten.detach.default else result


@pytest.mark.parametrize("flattens", [True, False])
@on_device
def test_a_wrapper_subclass_as_a_parameter(flattens):
    model = nn.Linear(4, 4, device=DEVICE)
    weight = model.weight.detach()
    model.weight = nn.Parameter(TwoTensor(weight, weight.clone()) if flattens else Sealed(weight))
    with gradcapture.capture(model, stats="ops", strict=True) as cap:
        model(torch.ones(3, 4, device=DEVICE)).sum().backward()
    assert [gap.kind for gap in cap.graph.gaps] == ([] if flattens else ["unreadable_tensor"])
    assert not flattens or same(cap.graph.parameters["weight"].stats, fingerprint(weight.cpu()))


@on_device
def test_autograds_zero_tensors():
    x = torch.ones(3, device=DEVICE, requires_grad=True)
    with gradcapture.capture(tensors=True, strict=True) as cap:
        (slope,) = torch.autograd.grad(x.abs().square().sum(), x, create_graph=True)
        slope.sum().backward()
    assert cap.graph.complete and gradcapture.replay(cap.graph).ok
