import pytest
from verdicts import (
    WEIGHT,
    Verdict,
    apply,
    findings_of,
    synced_gradient,
    verdicts,
)

from gradcapture.ir import Role

IN_DDP = {"role": Role("ddp", "model_call"), "scope": "any label"}
CALL_LINE = 7
BYPASSED = [Verdict("ddp-bypassed", "error", [0, 1], [WEIGHT], CALL_LINE)]


def gradient_of_call(g, **fields):
    weight = g.parameter(WEIGHT, ddp=True)
    result = g.op("aten.mm", g.input("x", line=CALL_LINE), weight, **fields)
    g.graph.outputs["output"] = g.snapshot("output", result)
    return g.backward(g.loss(result), holds=1.0 + g.rank)


def test_a_synced_step_is_silent():
    assert findings_of(lambda g: apply(g, synced_gradient(g, ddp=True)), ranks=2) == []


def test_calling_the_inner_module():
    found = findings_of(lambda g: apply(g, gradient_of_call(g)), ranks=2)
    assert verdicts(found) == BYPASSED
    assert "calls the module inside the DDP wrapper" in found[0].message


@pytest.mark.parametrize("fields", [IN_DDP, {"role": IN_DDP["role"]}, {"scope": "a label further in"}])
def test_a_call_through_the_wrapper_had_the_sync_off(fields):
    found = findings_of(lambda g: apply(g, gradient_of_call(g, **fields)), ranks=2)
    assert verdicts(found) == BYPASSED
    assert "ran with the sync off" in found[0].message


def test_an_unused_parameter_holds_up_the_sync():
    def step(g):
        g.parameter("spare.weight", ddp=True)
        apply(g, gradient_of_call(g, **IN_DDP))

    found = findings_of(step, ranks=2)
    assert verdicts(found)[:1] == BYPASSED
    assert "DDP still waits for the gradient of spare.weight" in found[0].message


def test_it_needs_no_fingerprints():
    found = findings_of(lambda g: apply(g, gradient_of_call(g)), ranks=2, stats="none")
    assert [each for each in verdicts(found) if each.severity != "note"] == BYPASSED


def test_a_step_without_an_update_may_be_under_no_sync():
    found = findings_of(lambda g: g.gradient(WEIGHT, gradient_of_call(g, **IN_DDP)), ranks=2)
    assert verdicts(found) == [Verdict("ddp-bypassed", "note", [0, 1], [WEIGHT], None)]
