"""Kernels whose results depend on more than their arguments' values. The truth is eager autograd."""

import pytest
import torch
from slices import record, replay, select
from torch import nn
from torch.nn import functional as F

import gradcapture
from gradcapture.execute.fx.export_script import render_script
from gradcapture.render.excerpt import Excerpt


class Call(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def gradient(model, x):
    return torch.autograd.grad(model(x).square().sum(), x)[0]


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_selecting_the_gradient_of_a_grid_keeps_its_bits(mode):
    torch.manual_seed(0)
    image, grid = torch.randn(2, 3, 9, 9, requires_grad=True), torch.randn(2, 7, 7, 2, requires_grad=True)
    graph = record(
        {"image": image, "grid": grid},
        lambda: F.grid_sample(image, grid, mode, align_corners=False).square().sum().backward(),
    )
    assert torch.equal(replay(select(graph, "grid")).gradients["grid"], grid.grad)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("reduce", ["amax", "amin", "mean"])
def test_a_sparse_product_remembers_where_its_extremes_were(reduce):
    torch.manual_seed(0)
    sparse = torch.randn(4, 4).relu().to_sparse_csr()
    model = Call(lambda x: torch.sparse.mm(sparse, x * 2, reduce))
    x, other = torch.randn(4, 3, requires_grad=True), torch.randn(4, 3, requires_grad=True)
    graph = record(model, lambda: model(x).square().sum().backward())
    for part in (graph, select(graph, "x")):
        assert torch.equal(replay(part).gradients["x"], x.grad)
    for form in (graph, gradcapture.functionalize(graph)):
        with torch.no_grad():
            results = gradcapture.to_fx(form)(other.detach(), sparse)
        assert torch.equal(results["x.grad"], gradient(model, other))
        assert not any(result.requires_grad for result in results.values())


def _ctc_loss(function):
    targets = torch.tensor([[1, 2, 3], [3, 1, 2]])
    return lambda x: function(x.log_softmax(2), targets, [6, 5], [3, 2])


def _smoothed_cross_entropy(x):
    return F.cross_entropy(x[:, 0], torch.tensor([1, 3, -100, 0, 1, 2]), torch.arange(1.0, 5), label_smoothing=0.1)


@pytest.mark.parametrize("function", [_ctc_loss(F.ctc_loss), _ctc_loss(torch.ctc_loss), _smoothed_cross_entropy])
def test_losses_that_count_their_targets_run_without_saved_tensors(function):
    model = Call(function)
    x, other = torch.randn(6, 2, 4, requires_grad=True), torch.randn(6, 2, 4, requires_grad=True)
    with gradcapture.capture(model, formats=[], strict=True) as capture:
        model(x).square().sum().backward()
    assert capture.graph.complete
    outside = [] if function is _smoothed_cross_entropy else [torch.tensor([[1, 2, 3], [3, 1, 2]])]
    for form in (capture.graph, gradcapture.functionalize(capture.graph)):
        assert torch.equal(gradcapture.to_fx(form)(other, *outside)["x.grad"], gradient(model, other))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_an_lstm_that_ran_without_gradients_keeps_its_kernel(mode):
    torch.manual_seed(0)
    model, x = nn.LSTM(16, 32), torch.randn(9, 5, 16)
    with gradcapture.capture(model, dir="out", formats=[], strict=True) as capture, mode():
        expected = model(x)[0]
    script = {"__name__": "script"}
    exec(render_script(Excerpt(capture.graph, "joint", None)), script)
    for step in (gradcapture.to_fx(capture.graph), script["step"]):
        results = step(x, *model.state_dict().values())
        assert torch.equal(results["output.0"], expected)
