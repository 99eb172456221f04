"""The one sweep for all parameters must give what `select` and `cost` give for each."""

import random

import pytest
from matrix_runs import CASES

import gradcapture
from gradcapture.analysis.cost import cost
from gradcapture.analysis.masks import classes, intersection, members, union, without
from gradcapture.passes.select.every_gradient import GradientCost, every_gradient
from gradcapture.passes.select.leftovers import leftover_gradients


@pytest.mark.parametrize("case", CASES)
def test_it_agrees_with_select(matrix, case):
    run, chance = matrix[case].run, random.Random(case)
    for graph in dict.fromkeys([run.graph(), run.graph(run.ranks[-1], run.steps[-1])]):
        found = every_gradient(graph)
        assert sorted(found.names) == sorted(graph.gradients.keys() - leftover_gradients(graph))
        for index in chance.sample(range(len(found.names)), min(2, len(found.names))):
            selection = gradcapture.select(graph, f"param:{found.names[index]}")
            assert {id for id, mask in found.masks.items() if index in members(mask)} == {n.id for n in selection.nodes}
            expected = cost(selection)
            assert found.prices[index] == GradientCost(*(getattr(expected, field) for field in GradientCost._fields))


def mask_of(numbers):
    return tuple(edge for edge in range(11) if (edge in numbers) != (edge - 1 in numbers))


def some_numbers(chance):
    return set(chance.sample(range(10), chance.randrange(11)))


def test_classes_group_the_members_that_are_in_the_same_masks():
    chance = random.Random(0)
    for _ in range(200):
        sets = [some_numbers(chance) for _ in range(chance.randrange(5))]
        expected = {}
        for number in range(10):
            expected.setdefault(frozenset(mask_of(each) for each in sets if number in each), set()).add(number)
        found = {mask: frozenset(inside) for mask, inside in classes(map(mask_of, sets)).items()}
        assert found == {mask_of(numbers): inside for inside, numbers in expected.items() if inside}


def test_masks_behave_as_sets():
    chance = random.Random(0)
    assert mask_of({0, 2, 3}) == (0, 1, 2, 4)
    for _ in range(500):
        a, b = some_numbers(chance), some_numbers(chance)
        assert list(members(mask_of(a))) == sorted(a)
        for operation, expected in ((union, a | b), (intersection, a & b), (without, a - b)):
            assert operation(mask_of(a), mask_of(b)) == mask_of(expected)
