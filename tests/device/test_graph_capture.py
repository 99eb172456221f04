"""Nothing of ours runs, or syncs, while a stream captures a graph."""

import contextlib

import pytest
import torch
from accelerator import DEVICE, on_device, on_standin
from torch import nn

import gradcapture


def new_graph():
    return getattr(torch.get_device_module(DEVICE), f"{DEVICE.upper()}Graph")()


@contextlib.contextmanager
def capturing(graph):
    module = torch.get_device_module(DEVICE)
    module.synchronize()
    with module.stream(module.Stream()):
        graph.capture_begin()
        yield
        graph.capture_end()


def work_in_capture(warm_ups, settings=None, marks=False):
    """What the device is given while a training step is captured into a graph."""
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Linear(4, 1)).to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    x = torch.ones(2, 4, device=DEVICE)
    graph = new_graph()

    def step():
        optimizer.zero_grad()
        gradcapture.log_tensor(model(x), "y").sum().backward()
        optimizer.step()
        if marks:
            hook.step()

    with gradcapture.attach(model, optimizer, settings) if settings else contextlib.nullcontext() as hook:
        for _ in range(warm_ups):
            step()
        with capturing(graph), torch.standin.counting() as counts:
            step()
        graph.replay()
    return counts


@on_standin
def test_a_step_under_capture_gets_only_the_jobs_own_kernels():
    cases = [(0, [0], False), (2, [0, 2], False), (3, [0, 2], False), (2, "all", False), (2, "all", True)]
    for number, (warm_ups, steps, marks) in enumerate(cases):
        settings = {"dir": f"out{number}", "steps": steps, "formats": [], "strict": True, "keep": 5, "tensors": True}
        assert work_in_capture(warm_ups, settings, marks) == work_in_capture(warm_ups)
        run = gradcapture.load(f"out{number}")
        assert list(run.steps) == [step for step in range(warm_ups) if steps == "all" or step in steps]
        assert all({gap.kind for gap in run.graph(0, step).gaps} <= {"cuda_graph"} for step in run.steps)
    assert any("captured a CUDA graph" in note for note in gradcapture.load("out1").info[0].notes)


@pytest.mark.parametrize("block_is_inside", [False, True])
@on_device
def test_a_block_has_a_gap(block_is_inside):
    model, x, graph = nn.LayerNorm(4, device=DEVICE), torch.ones(4, device=DEVICE), new_graph()
    cap = gradcapture.capture(model, stats="ops", strict=True)
    outer, inner = (capturing(graph), cap) if block_is_inside else (cap, capturing(graph))
    with outer:
        with inner:
            gradcapture.log_tensor(x.add_(1), "x")
        if not block_is_inside:
            graph.replay()
    assert [gap.kind for gap in cap.graph.gaps] == ["cuda_graph"]
    assert not cap.graph.nodes and not cap.graph.markers
