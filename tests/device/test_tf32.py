"""`diff` allows for TF32 wherever the job's flags let a GPU use it."""

import pytest
import torch
from torch import nn

import gradcapture
from gradcapture.checks.diff.values.tolerance import Tolerance


@pytest.fixture
def backends():
    """The old and the new flags cannot be mixed, so both are put back through the new."""
    owners = torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.cudnn.rnn
    before = [owner.fp32_precision for owner in owners]
    yield torch.backends
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.allow_tf32 = True
    for owner, precision in zip(owners, before, strict=True):
        owner.fp32_precision = precision


def format_of(model, device):
    """The graph is the CPU's, with its tensors said to be on `device`."""
    with gradcapture.capture(model, formats=[]) as cap:
        model(torch.ones(1, 2, 2)).sum().backward()
    for node in cap.graph.nodes:
        for value in node.writes:
            value.storage.device = device
    return Tolerance.of([cap.graph]).dtype


@pytest.mark.parametrize(("flag", "value"), [("allow_tf32", True), ("fp32_precision", "tf32")])
def test_matrix_products(backends, flag, value):
    assert format_of(nn.Linear(2, 2), "cuda:0") == "float32"
    setattr(backends.cuda.matmul, flag, value)
    assert format_of(nn.Linear(2, 2), "cuda:0") == "tf32"
    assert format_of(nn.Linear(2, 2), "cpu") == "float32"


def test_convolutions(backends):
    assert format_of(nn.Conv1d(2, 2, 1), "cuda:0") == "tf32"
    backends.cudnn.allow_tf32 = False
    assert format_of(nn.Conv1d(2, 2, 1), "cuda:0") == "float32"


def test_replay_on_the_cpu_still_asks_for_the_same_bits(backends):
    model = nn.Linear(2, 2)
    backends.cuda.matmul.allow_tf32 = True
    with gradcapture.capture(model, tensors=True) as cap:
        model(torch.ones(2)).sum().backward()
    backends.cuda.matmul.allow_tf32 = False
    assert gradcapture.replay(cap.graph).tolerance == 0
