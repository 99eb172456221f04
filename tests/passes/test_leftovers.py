"""A `.grad` that the step did not compute cannot be selected."""

import pytest
import torch
from slices import record, replay, select
from torch import nn

import gradcapture
from gradcapture.cli import main
from gradcapture.errors import ConfigError
from gradcapture.passes.select.every_gradient import every_gradient


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.used = nn.Linear(3, 2, bias=False)
        self.idle = nn.Linear(3, 2, bias=False)

    def forward(self, x, both=False):
        return (self.used(x) + self.idle(x) if both else self.used(x)).square().sum()


def record_after_a_step_with_both(before=None, after=None):
    torch.manual_seed(0)
    model = Heads()
    x = torch.randn(4, 3)
    model(x, both=True).backward()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=True)

    def step():
        if before:
            before(optimizer)
        model(x).backward()
        if after:
            after(model)
        optimizer.step()

    return record(model, step), model


def zero(optimizer):
    optimizer.zero_grad(set_to_none=False)


def scale(model):
    for parameter in model.parameters():
        parameter.grad.div_(4)


def scale_together(model):
    torch._foreach_mul_([parameter.grad for parameter in model.parameters()], 0.25)


@pytest.mark.parametrize("before", [None, zero])
@pytest.mark.parametrize("after", [None, scale, scale_together])
def test_a_gradient_from_an_earlier_step_is_refused_by_name_and_left_out_of_a_glob(before, after):
    graph, model = record_after_a_step_with_both(before, after)
    assert "idle.weight" in graph.gradients
    for local in (False, True):
        with pytest.raises(ConfigError, match=r"matches 'idle\.weight', but no gradient .* an earlier step left"):
            gradcapture.select(graph, ["used.weight", "idle.*"], local=local)
    gradients = replay(select(graph, "*")).gradients
    assert list(gradients) == ["used.weight"] and torch.equal(gradients["used.weight"], model.used.weight.grad)
    assert every_gradient(graph).names == list(gradcapture.split(graph).weight_graph.gradients) == ["used.weight"]


@pytest.mark.parametrize(
    "by_hand",
    [
        lambda model: model.idle.weight.grad.copy_(model.used.weight.grad),
        lambda model: model.idle.weight.grad.add_(model.used.weight.grad).mul_(0.5),
        lambda model: setattr(model.idle.weight, "grad", model.used.weight.grad * 2),
    ],
)
def test_a_gradient_that_the_job_computes_outside_backward_can_be_selected(by_hand):
    graph, model = record_after_a_step_with_both(zero, by_hand)
    assert torch.equal(replay(select(graph, "idle.weight")).gradients["idle.weight"], model.idle.weight.grad)


def test_the_commands_refuse_the_step_that_did_not_compute_it(capsys):
    model = Heads()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with gradcapture.attach(model, optimizer, {"dir": "out", "steps": [0, 1], "tensors": True, "formats": []}):
        for both in (True, False):
            model(torch.ones(4, 3), both).backward()
            optimizer.step()
    for command in ("show", "replay"):
        assert main([command, "out", "--wrt", "idle.weight", "--step", "0"]) == 0
        assert main([command, "out", "--wrt", "idle.weight", "--step", "1"]) == 2
        assert "an earlier step left" in capsys.readouterr().err
    selection = gradcapture.select(gradcapture.load("out"), "idle.weight")
    assert [list(selection.graph(step=step).gradients) for step in (0, 1)] == [["idle.weight"], []]
