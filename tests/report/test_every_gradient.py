"""The one sweep for all parameters must give what `select` and `cost` give for each."""

import random

import pytest
from matrix_runs import CASES

import gradcapture
from gradcapture.passes.cost import cost
from gradcapture.passes.every_gradient import Price, every_gradient
from gradcapture.passes.masks import classes, edges


@pytest.mark.parametrize("case", CASES)
def test_it_agrees_with_select(matrix, case):
    run, chance = matrix[case].run, random.Random(case)
    for graph in dict.fromkeys([run.graph(), run.graph(run.ranks[-1], run.steps[-1])]):
        found = every_gradient(graph)
        assert sorted(found.names) == sorted(graph.gradients)
        for index in chance.sample(range(len(found.names)), min(2, len(found.names))):
            selection = gradcapture.select(graph, f"param:{found.names[index]}")
            assert {id for id, mask in found.masks.items() if mask >> index & 1} == {n.id for n in selection.nodes}
            expected = cost(selection)
            assert found.prices[index] == Price(*(getattr(expected, field) for field in Price._fields))


def test_classes_group_the_bits_that_are_in_the_same_masks():
    chance = random.Random(0)
    for _ in range(200):
        masks = [chance.getrandbits(10) for _ in range(chance.randrange(5))]
        expected = {}
        for bit in (1 << index for index in range(10)):
            key = tuple(bool(mask & bit) for mask in masks)
            expected[key] = expected.get(key, 0) | bit
        assert sorted(classes(masks)) == sorted(mask for key, mask in expected.items() if any(key))


def test_edges_are_where_runs_of_bits_start_and_stop():
    assert [edges(mask) for mask in (0, 0b1101, 0b1110 << 70)] == [[], [0, 1, 2, 4], [71, 74]]
