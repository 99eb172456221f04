"""Scripts that start their own workers are captured, or told how to launch."""

from pathlib import Path

import pytest
from launching import cli, python

import gradcapture

SCRIPT = Path(__file__).parents[1] / "scripts" / "own_workers.py"


@pytest.mark.parametrize("way", ["spawn", "again", "attach"])
def test_the_workers_are_the_ranks_of_one_run(tmp_path, way):
    settings = ["capture.dir=out"] * (way == "again")
    result = python(SCRIPT, way, cwd=tmp_path) if way == "attach" else cli("run", *settings, SCRIPT, way, cwd=tmp_path)
    (folder,) = [*tmp_path.glob("out"), *tmp_path.glob("gradcapture-runs/*")]
    run = gradcapture.load(folder)
    assert (run.ranks, run.world_size, run.steps) == ([0, 1], 2, [0, 2])
    assert [info.outcome for info in run.info.values()] == ["finished"] * 2
    for step in run.steps:
        assert all(graph.complete and set(graph.gradients) == {"weight", "bias"} for graph in run.graphs(step))
        assert [sorted(match.nodes) for match in run.collectives(step) if match.nodes[0].phase == "backward"] == [
            [0, 1]
        ] * 2
    assert "nothing was captured" not in result.stderr
    assert result.stderr.count("the capture is in") == (way != "attach")


@pytest.mark.parametrize("way", ["ungrouped", "process"])
def test_workers_that_cannot_be_followed_are_not_passed_over_in_silence(tmp_path, way):
    result = cli("run", "capture.dir=out", SCRIPT, way, cwd=tmp_path)
    assert "nothing was captured" in result.stderr and "torchrun --nproc-per-node N" in result.stderr
    assert not list(tmp_path.glob("out/rank*/step*"))
