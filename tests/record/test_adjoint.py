"""A Function that calls the model several times, and whose backward calls it on new values, as an ODE solver's does."""

import pytest
import torch
from slices import replay
from torch import nn

import gradcapture

TIMES = 3


class Solve(torch.autograd.Function):
    @staticmethod
    def forward(ctx, model, start, *parameters):
        path = torch.empty(TIMES + 1, *start.shape)
        path[0] = state = start
        for time in range(TIMES):
            path[time + 1] = state = state + model(state)
        ctx.model = model
        ctx.end = state
        return path

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            slope = ctx.model(ctx.end - gradient.sum(0))
        return None, None, *torch.autograd.grad(slope, list(ctx.model.parameters()), gradient[-1])


@pytest.fixture
def run():
    model = nn.Sequential(nn.Linear(2, 2), nn.Tanh())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.use_deterministic_algorithms(True)  # so that `empty` holds NaN, unlike in the replay
    try:
        with gradcapture.capture(model, dir="out", tensors=True, formats=[], strict=True):
            Solve.apply(model, torch.ones(3, 2), *model.parameters()).square().sum().backward()
            optimizer.step()
    finally:
        torch.use_deterministic_algorithms(False)
    return gradcapture.load("out")


def test_its_calls_are_one_microbatch_and_no_fault(run):
    assert {node.microbatch for node in run.graph().nodes} == {0}
    assert gradcapture.check(run) == []


def test_it_replays_though_its_buffer_was_not_yet_filled(run):
    replay(run.graph())
