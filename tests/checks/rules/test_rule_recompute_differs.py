import pytest
import torch
from graphs import build_run

import gradcapture

LINE = 7


def checkpointed(first, again, stats="params"):
    """`first` and `again` take the builder, the block's input and the fields of their node, and return its result."""

    def step(g):
        x = g.input("x")
        first(g, x, line=LINE)
        g.phase = "backward"
        g.op("aten.mm", again(g, x, line=LINE, recompute=True, grad_enabled=True), forward=0)

    return gradcapture.check(build_run(step, stats=stats))


def op(name, *args, **own):
    return lambda g, x, **fields: g.op(name, x, *args, **own, **fields)


def only_message(findings, severity="error"):
    (found,) = findings
    assert (found.rule, found.severity) == ("recompute-differs", severity)
    return found.message


def test_the_same_op_again_is_silent():
    assert checkpointed(op("aten.cummax", 0), op("aten.cummax", 0)) == []


@pytest.mark.parametrize("name", ["cummax", "cummin", "polygamma", "index_fill", "copysign"])
def test_other_numbers_are_found_in_an_op_whose_name_only_contains_that_of_a_kernel(name):
    found = checkpointed(op(f"aten.{name}", 0), op(f"aten.{name}", 1))
    assert "is given 1, where the forward pass had 0" in only_message(found)


@pytest.mark.parametrize("name", ["lgamma", "cummax", "relu"])
def test_an_op_that_the_line_did_not_run_before_is_found(name):
    assert "did not run in the forward pass" in only_message(checkpointed(op("aten.tanh"), op(f"aten.{name}")))


@pytest.mark.parametrize("name", ["mm", "bmm", "clone", "_to_copy", "_safe_softmax", "mkldnn_rnn_layer"])
def test_ops_and_flags_that_torch_picks_are_silent(name):
    assert checkpointed(op("aten.tanh"), op(f"aten.{name}")) == []
    assert checkpointed(op(f"aten.{name}", False), op(f"aten.{name}", True)) == []


@pytest.mark.parametrize(
    ("name", "args"),
    [("cauchy_", ()), ("binomial", ()), ("bernoulli", ()), ("rrelu_with_noise", (None, 0.1, 0.3, True))],
)
def test_a_random_op_must_start_from_the_same_state(name, args):
    def draw(rng):
        return op(f"aten.{name}", *args, rng=rng)

    assert checkpointed(draw("=01"), draw("=01")) == []
    assert "starts from another random state" in only_message(checkpointed(draw("=01"), draw("=02")))
    assert "is not known" in only_message(checkpointed(draw(None), draw(None)), "note")


def test_rrelu_draws_nothing_outside_training():
    evaluating = op("aten.rrelu_with_noise", None, 0.1, 0.3, False)
    assert checkpointed(evaluating, evaluating) == []


def test_other_values_show_with_a_fingerprint_for_each_op():
    found = checkpointed(op("aten.relu", holds=1.0), op("aten.relu", holds=2.0), stats="ops")
    assert "gives other values" in only_message(found)


def test_another_shape_is_found():
    found = checkpointed(op("aten.relu"), op("aten.relu", shape=(2, 4)))
    assert "where the forward pass had" in only_message(found)


@pytest.mark.parametrize(("made_by", "findings"), [("aten.clone", 1), ("aten.cumsum", 0)])
def test_a_call_on_what_backward_computed_repeats_nothing_but_one_on_a_copy_does(made_by, findings):
    def again(g, x, **fields):
        return g.op("aten.lgamma", g.op(made_by, x, forward=0), **fields)

    assert len(checkpointed(op("aten.tanh"), again)) == findings


class SineByAutograd(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        with torch.enable_grad():
            x = ctx.saved_tensors[0].detach().requires_grad_()
            return torch.autograd.grad(x.sin(), x, grad)


def through_own_formula(model):
    SineByAutograd.apply(model(torch.ones(2, 4))).sum().backward()


def through_cached_gradient(model):
    def embed():
        return model(torch.ones(2, 4))

    def replay(grad):
        with torch.enable_grad():
            torch.dot(embed().flatten(), cached.grad.flatten()).backward()

    with torch.no_grad():
        cached = embed()
    cached.requires_grad_().square().sum().backward()
    loss = torch.zeros((), requires_grad=True)
    loss.register_hook(replay)
    loss.backward()


@pytest.mark.parametrize("train", [through_own_formula, through_cached_gradient])
def test_a_backward_pass_inside_another_may_have_ops_of_its_own(train, tmp_path):
    model = torch.nn.Linear(4, 4)
    with gradcapture.capture(model, dir=tmp_path / "out", formats=[]):
        train(model)
    assert gradcapture.check(tmp_path / "out") == []
