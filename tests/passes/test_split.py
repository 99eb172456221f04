import pytest
import torch
from slices import ops, record, replay
from torch import nn

import gradcapture
from gradcapture.errors import ConfigError
from gradcapture.execute.replay.all_ranks import replay_together
from gradcapture.passes.validate import validate


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.randn(4, 4))

    def forward(self, x):
        return x @ self.w @ self.w


def split_of(model, x):
    tangent = torch.randn_like(model(x))
    halves = gradcapture.split(record(model, lambda: model(x).backward(tangent)))
    validate(halves.input_graph)
    validate(halves.weight_graph)
    return halves


def run_both(halves, change=lambda tensor: tensor):
    """The second half gets what the first really handed over, and saved activations from the forward pass."""
    first, second = replay(halves.input_graph), halves.weight_graph
    whole = second.whole.of(second.whole, outputs=second.sources)
    given = replay(whole).outputs | {name: change(first.outputs[name]) for name in halves.handed}
    return first, replay_together([second], {0: given})[0]


def test_a_weight_that_is_used_twice_gets_both_terms():
    model, x = Twice(), torch.randn(3, 4, requires_grad=True)
    halves = split_of(model, x)
    assert (ops(halves.input_graph).count("mm"), ops(halves.weight_graph).count("mm")) == (2, 2)
    assert [snapshot.shape for snapshot in halves.handed.values()] == [(3, 4)]  # the gradient of x @ w
    assert halves.handed_bytes == 3 * 4 * 4
    first, second = run_both(halves)
    assert (list(first.gradients), list(second.gradients)) == (["x"], ["w"])
    assert torch.equal(first.gradients["x"], x.grad)
    assert torch.equal(second.gradients["w"], model.w.grad)
    assert not run_both(halves, torch.neg)[1].ok


def test_a_kernel_with_several_results_runs_in_both_halves_with_its_own_mask():
    model = nn.Sequential(nn.Conv2d(2, 3, 3), nn.GroupNorm(1, 3), nn.ReLU(inplace=True), nn.Conv2d(3, 2, 1))
    x = torch.randn(2, 2, 5, 5, requires_grad=True)
    halves = split_of(model, x)
    for half, mask in ((halves.input_graph, [True, False, False]), (halves.weight_graph, [False, True, True])):
        assert [node.args[-1] for node in half.nodes if "norm_backward" in node.op or "convolution" in node.op] == [
            mask
        ] * 3
    assert "threshold_backward" not in ops(halves.weight_graph)
    first, second = run_both(halves)
    assert torch.equal(first.gradients["input"], x.grad)
    assert all(torch.equal(second.gradients[name], parameter.grad) for name, parameter in model.named_parameters())


class Reuses(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        return x * 3 + w

    @staticmethod
    def backward(ctx, grad):
        buffer = grad * 2
        for_w = buffer.sum(0)
        for_w += buffer.mul_(3).sum(0)
        return buffer.add_(1), for_w


def test_a_tensor_that_is_later_overwritten_is_handed_over_as_it_was():
    class Model(nn.Linear):
        def forward(self, x):
            return Reuses.apply(x, self.bias)

    model = Model(4, 4)
    halves = split_of(model, torch.randn(3, 4, requires_grad=True))
    assert len(halves.handed) == 2
    assert torch.equal(run_both(halves)[1].gradients["bias"], model.bias.grad)


def test_without_input_gradients_all_the_work_is_for_the_weights():
    model = Twice()
    halves = split_of(model, torch.randn(3, 4))
    assert (halves.input_graph.nodes, halves.handed_bytes) == ([], 0)
    assert torch.equal(replay(halves.weight_graph).gradients["w"], model.w.grad)


def test_a_step_without_backward_is_refused():
    model = Twice()
    with pytest.raises(ConfigError, match="no gradients to split"):
        gradcapture.split(record(model, lambda: model(torch.randn(3, 4))))
