"""Slices of every job in the support matrix."""

import pytest
from matrix_runs import CASES
from slices import replay

import gradcapture
from gradcapture.execute.replay.all_ranks import replay_together
from gradcapture.passes.validate import validate


@pytest.mark.parametrize("case", CASES)
def test_a_slice_and_the_halves_of_backward_replay(matrix, case):
    run = matrix[case].run
    step = run.steps[-1]
    graphs = run.graphs(step)
    name = next(name for graph in graphs for name in graph.gradients)
    for options in ({}, {"backward_only": True}, {"local": True}):
        small = gradcapture.select(run, f"param:{name}", **options).graphs(step)
        validate(*small)
        assert any(node.phase == "backward" and node.writes and not node.wait for g in small for node in g.nodes)
        results = replay_together(small)
        assert all(result.ok for result in results), [result.verdict() for result in results]
        assert any(name in result.gradients for result in results)
    halves = gradcapture.split(graphs[-1])
    for half in (halves.input_graph, halves.weight_graph):
        validate(half)
        replay(half)


def test_the_root_of_a_broadcast_alone_keeps_what_it_sent_and_uses_afterwards(matrix):
    run = matrix["ddp_codebook"].run
    small = gradcapture.select(run.graph(0, run.steps[-1]), "linear.weight")
    assert "codes" in small.buffers
    replay(small)
