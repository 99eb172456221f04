import pytest
from verdicts import (
    WEIGHT,
    Verdict,
    apply,
    findings_of,
    healthy_step,
    local_gradient,
    verdicts,
)

from gradcapture.ir import Role

LAUNCH_LINE = 30


def scaling(before_wait, observed=True):
    def step(g):
        gradient = local_gradient(g)
        launch = g.launch("all_reduce", gradient, gradient, holds=3.0, line=LAUNCH_LINE)
        if not before_wait:
            g.wait(launch, observed=observed)
        g.in_place("aten.div_.Tensor", gradient, 2)
        if before_wait:
            g.wait(launch, observed=observed)
        apply(g, gradient)

    return step


def test_a_use_after_the_wait_is_silent():
    assert findings_of(scaling(before_wait=False), ranks=2) == []


def test_a_use_before_the_wait():
    found = findings_of(scaling(before_wait=True), ranks=2)
    assert verdicts(found) == [Verdict("missing-wait", "error", [0, 1], [WEIGHT], LAUNCH_LINE)]
    assert "before the wait" in found[0].message


def test_an_inferred_wait_may_have_come_earlier():
    assert findings_of(scaling(before_wait=True, observed=False), ranks=2) == []


def never_waiting(barrier):
    def step(g):
        gradient = local_gradient(g)
        g.launch("all_reduce", gradient, gradient, holds=3.0, line=LAUNCH_LINE)
        if barrier:
            g.collective("barrier")
        apply(g, gradient)

    return step


def test_a_use_with_no_wait_at_all():
    found = findings_of(never_waiting(barrier=False), ranks=2)
    assert verdicts(found) == [Verdict("missing-wait", "error", [0, 1], [WEIGHT], LAUNCH_LINE)]
    assert "nothing ever waits for it" in found[0].message


def test_a_barrier_counts_as_the_wait():
    assert findings_of(never_waiting(barrier=True), ranks=2) == []


@pytest.mark.parametrize("by_ddp", [True, False])
def test_ddp_need_not_wait_for_its_count_of_the_ranks(by_ddp):
    def step(g):
        count = g.tensor((1,))
        g.launch("all_reduce", count, count, role=Role("ddp", "model_call") if by_ddp else None)
        healthy_step(g)

    assert [each.severity for each in findings_of(step, ranks=2)] == ([] if by_ddp else ["note"])
