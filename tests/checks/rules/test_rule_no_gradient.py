import pytest
from verdicts import (
    WEIGHT,
    Verdict,
    findings_of,
    forward,
    healthy_step,
    verdicts,
)

CUT_LINE = 20


def step_with(between, optimized=True):
    """`WEIGHT`, then `between`, then a head that is trained."""

    def step(g):
        hidden = between(g, forward(g))
        head = g.op("aten.mm", hidden, g.parameter("head.weight"))
        g.gradient("head.weight", g.backward(g.loss(head)))
        g.update("head.weight")
        if optimized:
            g.graph.parameters[WEIGHT].optimizers = ("SGD",)

    return step


def detach(g, value):
    return g.view("aten.detach", value, line=CUT_LINE)


def no_grad(g, value):
    return g.op("aten.relu", value, grad_enabled=False, line=CUT_LINE)


def argmax(g, value):
    return g.op("aten.argmax", value, dtype="int64", grad_enabled=False, line=CUT_LINE)


def item(g, value):
    g.node("aten._local_scalar_dense", (value,), reads=(value,), result=0.125, line=CUT_LINE)
    return g.op("aten.mul.Tensor", g.tensor(), 0.125)


def detach_then_no_grad(g, value):
    return g.op("aten.relu", detach(g, value), grad_enabled=False)


def test_a_trained_parameter_is_silent():
    assert findings_of(healthy_step) == []


@pytest.mark.parametrize(
    "cut, severity, words",
    [
        (detach, "error", "detach() or .data"),
        (no_grad, "error", "aten.relu, which runs with gradients off"),
        (item, "error", ".item(), which leaves a plain number"),
        (argmax, "warning", "whose result is not floating point"),
        (detach_then_no_grad, "error", "detach() or .data"),
    ],
)
def test_the_cut_is_named(cut, severity, words):
    found = findings_of(step_with(cut))
    assert verdicts(found) == [Verdict("no-gradient", severity, [0], [WEIGHT], CUT_LINE)]
    assert words in found[0].message


@pytest.mark.parametrize("cut", [detach, no_grad, argmax, item])
def test_a_teacher_that_no_optimizer_holds_is_silent(cut):
    assert findings_of(step_with(cut, optimized=False)) == []


@pytest.mark.parametrize("trainable", [True, False])
def test_an_unused_parameter_is_advice_unless_it_is_frozen(trainable):
    def step(g):
        g.parameter("spare.weight", trainable=trainable)
        healthy_step(g)

    expected = [Verdict("no-gradient", "advice", [0], ["spare.weight"], None)] if trainable else []
    assert verdicts(findings_of(step)) == expected


def test_a_parameter_that_is_trained_in_another_step_is_silent():
    def step(g):
        program = step_with(detach) if g.step == 0 else healthy_step
        program(g)

    assert findings_of(step, steps=(0, 1)) == []


def test_a_teacher_is_silent_in_a_step_that_does_not_call_it():
    def step(g):
        if g.step == 0:
            return step_with(no_grad, optimized=False)(g)
        g.parameter(WEIGHT)
        head = g.op("aten.mm", g.input("x"), g.parameter("head.weight"))
        g.gradient("head.weight", g.backward(g.loss(head)))
        g.update("head.weight")

    assert findings_of(step, steps=(0, 1)) == []


def test_a_moving_average_that_the_step_does_not_call_is_silent():
    def step(g):
        average = g.parameter("average.weight")
        healthy_step(g)
        g.in_place("aten.lerp_", average, g.graph.parameters[WEIGHT].value)

    assert findings_of(step) == []


@pytest.mark.parametrize("is_cut", [False, True])
@pytest.mark.parametrize("changes", [False, True])
def test_a_head_that_is_trained_between_the_captured_steps_is_only_a_note(is_cut, changes):
    def step(g):
        weight = g.parameter("other.weight", holds=2.0 + g.step * changes)
        g.graph.parameters["other.weight"].optimizers = ("SGD",)
        x = g.view("aten.detach", g.op("aten.mm", g.input("x"), weight)) if is_cut else g.input("x")
        g.gradient(WEIGHT, g.backward(g.loss(g.op("aten.mm", x, g.parameter(WEIGHT)))))
        g.update(WEIGHT)

    (found,) = findings_of(step, steps=(0, 2))
    assert found.severity == ("note" if changes else "error" if is_cut else "advice")
