"""The collectives around the model and the update are in the step, on all ranks alike."""

import iterations_job
import pytest
from launching import torchrun

import gradcapture


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("iterations")
    torchrun(iterations_job.__file__, cwd=folder)
    return folder


def kinds(graph):
    return [node.collective.kind for node in graph.nodes if node.collective]


@pytest.mark.parametrize("step", [0, 2])
def test_an_explicit_unshard_is_recorded_and_no_op_is_blamed_for_its_weights(folder, step):
    run = gradcapture.load(folder / "prefetches")
    graph = run.graph(1, step)
    assert graph.complete and kinds(graph) == ["all_gather", "reduce_scatter"]
    lookup = next(node for node in graph.nodes if node.op == "aten.embedding.default")
    assert any(node.collective for node in graph.ancestors([lookup]))
    first = gradcapture.check(run)[0]
    assert first.rule == "non-finite" and "0.weight" in first.message and "before" in first.message


def test_one_ranks_evaluation_leaves_the_collectives_around_it_paired(folder):
    run = gradcapture.load(folder / "logs")
    each_step = ["broadcast", "barrier", "all_reduce", "barrier"]
    for rank in (0, 1):
        assert kinds(run.graph(rank, 0)) == [*each_step, "all_reduce"] and kinds(run.graph(rank, 2)) == each_step
        assert gradcapture.replay(run.graph(rank, 2)).ok
    assert not any(match.missing for step in run.steps for match in run.collectives(step))
    assert [finding for finding in gradcapture.check(run) if finding.severity != "note"] == []


def test_occasional_logging_and_one_ranks_data_are_no_difference(folder):
    run = gradcapture.load(folder / "logs")
    assert gradcapture.diff(run.graph(0, 0), run.graph(0, 2)) == []
    assert gradcapture.diff(run.graph(0, 2), run.graph(1, 2)) == []


def test_a_logging_collective_that_never_ends_is_on_disk(folder):
    run = gradcapture.load(folder / "dies")
    assert kinds(run.graph(0, 1)) == ["all_reduce"] and not run.graph(0, 1).ended and run.graph(1, 1).complete
