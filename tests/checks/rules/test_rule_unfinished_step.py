import pytest
from verdicts import (
    USE_LINE,
    Verdict,
    findings_of,
    forward,
    healthy_step,
    verdicts,
)


def stopping(error):
    def step(g):
        forward(g)
        g.stop(error)

    return step


def test_a_step_that_ends_is_silent():
    assert findings_of(healthy_step) == []


def test_an_op_raises():
    found = findings_of(stopping("RuntimeError: shapes differ."))
    assert verdicts(found) == [Verdict("unfinished-step", "error", [0], [], USE_LINE)]
    assert "raised at or after aten.mm in layer at train.py:10: RuntimeError: shapes differ." in found[0].message


@pytest.mark.parametrize("error", [None, "KeyboardInterrupt"])
def test_a_job_that_hung_or_was_stopped_is_a_warning(error):
    found = findings_of(stopping(error))
    assert verdicts(found) == [Verdict("unfinished-step", "warning", [0], [], USE_LINE)]


def test_a_rank_that_raises_is_why_the_other_hangs():
    def step(g):
        hidden = forward(g)
        if g.rank == 1:
            g.stop("ValueError: bad batch")
        else:
            g.all_reduce(hidden, line=30)
            g.stop()

    found = findings_of(step, ranks=2)
    assert verdicts(found) == [Verdict("unfinished-step", "error", [1], [], USE_LINE)]
    assert Verdict("unfinished-step", "warning", [0], [], 30) in verdicts(found[0].consequences)
