import pytest
from verdicts import (
    USE_LINE,
    WEIGHT,
    Verdict,
    findings_of,
    forward,
    verdicts,
)


def two_layers(updated, separate_model=False):
    def step(g):
        hidden = forward(g)
        if separate_model:
            g.graph.outputs["layer.output"] = g.snapshot("layer.output", hidden)
        loss = g.loss(g.op("aten.mm", hidden, g.parameter("head.weight")))
        for name in (WEIGHT, "head.weight"):
            g.gradient(name, g.backward(loss))
        for name in updated:
            g.update(name)

    return step


def test_a_step_that_updates_all_is_silent():
    assert findings_of(two_layers([WEIGHT, "head.weight"])) == []


def test_a_parameter_is_left_out_of_the_optimizer():
    found = findings_of(two_layers(["head.weight"]))
    assert verdicts(found) == [Verdict("not-optimized", "error", [0], [WEIGHT], USE_LINE)]
    assert "no optimizer that stepped (SGD) holds it" in found[0].message


def test_one_step_with_no_update_at_all_is_silent():
    assert findings_of(two_layers([])) == []


@pytest.mark.parametrize("steps, severity", [((0,), "warning"), ((0, 1), "error")])
def test_a_separate_model_may_have_its_update_in_another_step(steps, severity):
    found = findings_of(two_layers(["head.weight"], separate_model=True), steps=steps)
    assert verdicts(found) == [Verdict("not-optimized", severity, [0], [WEIGHT], USE_LINE)]


def test_an_update_in_another_step_is_silent():
    def step(g):
        updated = [WEIGHT] if g.step == 0 else ["head.weight"]
        two_layers(updated)(g)

    assert findings_of(step, steps=(0, 1)) == []
