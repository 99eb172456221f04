"""Where no adapter says what a sharded optimizer read, the graph says so, and nothing is called a fault."""

import pytest
import torch
import unknown_zero_job as job
from launching import torchrun

import gradcapture

GAPS = {
    "ReducesACopy": ["a copy of them was reduced over ranks, and not written back"],
    "ReducesInPlace": [],
    "HookTakesGradients": ["the job moved the gradients of 4 parameters"],
    "ScattersMainGrad": ["they were scattered over ranks"],
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unknown_zero")
    torchrun(job.__file__, folder, cwd=folder)
    return folder


def one_process(folder, learning_rate):
    model = job.FlatJob(rank=0, world=1).model
    optimizer = torch.optim.SGD(model.parameters(), lr=learning_rate)
    hook = job.attach(model, folder)
    for batch in job.batches():
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    hook.close()
    return gradcapture.load(folder)


@pytest.mark.parametrize("case", job.JOBS)
def test_there_is_a_gap_unless_the_named_gradients_are_final(folder, case):
    run = gradcapture.load(folder / case)
    for graph in (*run.graphs(0), *run.graphs(1)):
        assert [gap.kind for gap in graph.gaps] == ["unknown_gradient"] * len(GAPS[case])
        assert all(words in gap.message for gap, words in zip(graph.gaps, GAPS[case], strict=True))


@pytest.mark.parametrize("case", job.JOBS)
def test_check_and_diff_raise_no_alarm(folder, tmp_path, case):
    run = gradcapture.load(folder / case)
    assert [str(finding) for finding in gradcapture.check(run) if finding.severity != "note"] == []
    differences = gradcapture.diff(one_process(tmp_path / "one", learning_rate=0.1), run)
    assert [difference.message for difference in differences] == []


def test_diff_still_finds_a_wrong_update(folder, tmp_path):
    run = gradcapture.load(folder / "ScattersMainGrad")
    (difference,) = gradcapture.diff(one_process(tmp_path / "one", learning_rate=0.2), run)
    assert difference.kind == "update"
