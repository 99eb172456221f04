"""Independent ops may run in any order, as the weight gradients of a zero-bubble schedule do."""

import random

from graphs import build_graph

from gradcapture.checks.diff import align, diff
from gradcapture.ir import Source

SHAPES = [(8,), (16,), (8,), (16,), (8,), (16,)]


def negations_in_order(order):
    def program(g):
        made = [g.op(f"made.number{index}", shape=shape) for index, shape in enumerate(SHAPES)]
        for index in order:
            g.op("aten.neg", made[index], shape=SHAPES[index], source=Source("train.py", 9))

    return build_graph(program)


def test_like_ops_in_another_order_are_paired_by_what_they_read():
    reference = negations_in_order(range(len(SHAPES)))
    rng = random.Random(0)
    for _ in range(100):
        order = rng.sample(range(len(SHAPES)), len(SHAPES))
        alignment = align(reference, negations_in_order(order))
        assert alignment.unpaired() == ([], []), order
        for node, counterpart in alignment.in_run.items():
            assert [value.id for value in node.reads] == [value.id for value in counterpart.reads], order


def reduction_with_wait(moment):
    def program(g):
        gradient = g.op("aten.neg", g.input("x"), line=2)
        g.phase = "backward"
        launch = g.launch("all_reduce", gradient, gradient, line=3)
        if moment == "early":
            g.wait(launch, line=4)
        g.phase = "other"
        if moment == "at first use":
            g.wait(launch, observed=False, line=5)
        g.op("aten.abs", gradient, line=5)
        if moment == "too late":
            g.wait(launch, line=6)

    return build_graph(program)


def test_a_wait_may_move_as_far_as_the_first_use():
    reference = reduction_with_wait("early")
    assert diff(reference, reduction_with_wait("at first use")) == []
    for moment in ("too late", "never"):
        assert [each.kind for each in diff(reference, reduction_with_wait(moment))] == ["structure"]
