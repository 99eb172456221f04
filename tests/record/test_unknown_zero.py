"""Where no adapter says what a sharded optimizer read, the graph says so, and nothing is called a fault."""

import pytest
import torch
import torch.distributed as dist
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


def test_a_logged_loss_is_not_taken_for_a_copy_of_the_gradients():
    model = torch.nn.Sequential(torch.nn.Linear(8, 4), torch.nn.Linear(4, 1))
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        with gradcapture.capture(model, formats=[], strict=True) as capture:
            loss = model(torch.ones(2, 8)).sum()
            loss.backward()
            dist.all_reduce(torch.tensor([loss.item(), 2.0] * 4))
            with torch.no_grad():
                for parameter in model.parameters():
                    parameter -= 0.1 * parameter.grad
            dist.all_reduce(torch.ones(30))
    finally:
        dist.destroy_process_group()
    assert capture.graph.gaps == []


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
