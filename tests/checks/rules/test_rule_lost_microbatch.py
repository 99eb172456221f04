import pytest
from graphs import build_run
from verdicts import (
    WEIGHT,
    Verdict,
    apply,
    findings_of,
    verdicts,
)

from gradcapture import check

JOIN_LINE = 40


def two_batches(join):
    """`join` takes the first gradient and the second, and returns the one that goes into the update."""

    def step(g):
        weight = g.parameter(WEIGHT)
        gradients = []
        for microbatch in (0, 1):
            g.microbatch = microbatch
            g.phase = "forward"
            loss = g.loss(g.op("aten.mm", g.tensor(), weight))
            gradients.append(g.backward(loss))
        apply(g, join(g, *gradients))

    return step


@pytest.mark.parametrize("op", ["aten.add_.Tensor", "aten._foreach_add_.List"])
def test_accumulation_is_silent(op):
    def add(g, first, second):
        g.in_place(op, first, second)
        return first

    assert findings_of(two_batches(add)) == []


def test_a_gradient_is_overwritten():
    def copy(g, first, second):
        g.overwrite("aten.copy_", first, second, line=JOIN_LINE)
        return first

    found = findings_of(two_batches(copy))
    assert verdicts(found) == [Verdict("lost-microbatch", "error", [0], [WEIGHT], JOIN_LINE)]
    assert "only micro-batch 1 of 0-1 reaches" in found[0].message
    assert "the gradient of 0 is overwritten by aten.copy_" in found[0].message


def test_a_gradient_is_dropped():
    run = build_run(two_batches(lambda g, first, second: second))
    (finding,) = check(run)
    assert (finding.rule, finding.severity, finding.parameters) == ("lost-microbatch", "error", [WEIGHT])
    assert "the gradient of 0 is dropped" in finding.message
    node = run.graph().node(finding.node)
    assert (node.phase, node.microbatch) == ("backward", 1)


def test_a_foreach_op_does_not_mix_its_tensors():
    def scale_both(g, first, second):
        both = (first, second)
        results = (g.tensor(external=False), g.tensor(external=False))
        g.node("aten._foreach_mul.Scalar", (list(both), 0.5), result=list(results), reads=both, writes=results)
        return results[1]

    assert [each.rule for each in findings_of(two_batches(scale_both))] == ["lost-microbatch"]


def test_a_gradient_that_is_only_measured_is_silent():
    def measure(g, first, second):
        norm = g.op("aten.linalg_vector_norm", first, shape=())
        g.node("aten._local_scalar_dense", (norm,), reads=(norm,), result=1.0)
        return second

    assert findings_of(two_batches(measure)) == []
