"""Independent ops may run in any order, as the weight gradients of a zero-bubble schedule do."""

import random

from graphs import build_graph

from gradcapture.checks.diff import align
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
