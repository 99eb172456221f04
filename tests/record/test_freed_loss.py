"""A pipeline frees its loss down to a stand-in that nothing wrote, scales that, and starts backward from it."""

import pytest
import torch
from slices import record, replay

import gradcapture


def train(model, batch):
    loss = model(batch).square().mean()
    loss.data = torch.empty(1)
    scaled = (torch.full((1,), 8.0) * loss) / 2
    engine = torch.autograd.Variable._execution_engine
    engine.run_backward((scaled,), (torch.ones(1),), False, False, (), allow_unreachable=True, accumulate_grad=True)


@pytest.fixture(autouse=True)
def _empty_holds_nan():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("stats", ["params", "ops"])
def test_the_stand_in_is_no_loss_gap_or_finding(stats):
    model = torch.nn.Linear(4, 4)
    with gradcapture.capture(model, dir="out", formats=[], strict=True, stats=stats) as capture:
        train(model, torch.ones(2, 4))
    assert capture.graph.complete and "loss" not in capture.graph.outputs
    assert gradcapture.check(gradcapture.load("out")) == []


def test_the_step_replays():
    model = torch.nn.Linear(4, 4)
    replay(record(model, lambda: train(model, torch.ones(2, 4))))


def test_a_real_nan_is_still_found():
    model = torch.nn.Linear(4, 4)
    with gradcapture.capture(model, dir="out", formats=[], strict=True):
        train(model, torch.full((2, 4), torch.nan))
    (finding,) = gradcapture.check(gradcapture.load("out"))
    assert (finding.rule, finding.severity) == ("non-finite", "error") and "input" in finding.message
