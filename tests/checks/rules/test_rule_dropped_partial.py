from verdicts import (
    UPDATE_LINE,
    USE_LINE,
    WEIGHT,
    Verdict,
    apply,
    findings_of,
    forward,
    verdicts,
)


def dtensor_gradient(g, placement):
    loss = g.loss(forward(g, sharding=g.placed("Replicate")))
    return g.backward(loss, holds=1.0 + g.rank, sharding=g.placed(placement))


def test_a_pending_sum_that_is_reduced_before_the_update_is_silent():
    def step(g):
        gradient = dtensor_gradient(g, "Partial(sum)")
        g.gradient(WEIGHT, gradient)
        g.all_reduce(gradient, holds=3.0, phase="optimizer")
        g.update(WEIGHT)

    assert findings_of(step, ranks=2) == []


def test_a_pending_sum_goes_into_the_update():
    found = findings_of(lambda g: apply(g, dtensor_gradient(g, "Partial(sum)")), ranks=2)
    assert verdicts(found) == [Verdict("dropped-partial", "error", [0, 1], [WEIGHT], UPDATE_LINE)]
    assert "is a pending sum (Partial)" in found[0].message


def test_a_gradient_marked_replicate_differs():
    found = findings_of(lambda g: apply(g, dtensor_gradient(g, "Replicate")), ranks=2)
    assert verdicts(found) == [Verdict("dropped-partial", "error", [0, 1], [WEIGHT], USE_LINE)]
    assert "is marked Replicate but differs by rank" in found[0].message
