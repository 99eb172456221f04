"""Promise 3: a capture outlives its job."""

import os
import random
import signal
import time

import pytest
import torch
from launching import JOBS, start, torchrun, torchrun_args
from torch import nn

import gradcapture

RUN = "-m", "gradcapture", "run", "capture.dir=out"


def wait_until(condition, seconds=200):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def is_waiting():
    try:
        run = gradcapture.load("out")
        return bool(run.graph(0, 2).nodes[-1].wait and run.graph(1, 2).nodes)
    except (gradcapture.GradcaptureError, IndexError):
        return False


def check_rank_0_stopped_in_the_collective():
    run = gradcapture.load("out")
    stuck, absent = run.graphs(2)
    assert run.graph(0, 0).complete and not stuck.complete and not absent.complete
    launch, wait = stuck.nodes[-2:]
    assert launch.collective.kind == "all_reduce" and launch.source.text.startswith("dist.all_reduce")
    assert wait.wait.collective == launch.id and not wait.finished
    assert any(node.op == "aten.addmm.default" for node in absent.nodes)
    assert [match.missing for match in run.collectives(2)] == [[1]]


def test_a_hung_job_can_be_read_while_it_hangs_and_after_sigkill(tmp_path):
    job = start(*torchrun_args(2), *RUN, JOBS / "dying.py", "hang", cwd=tmp_path)
    try:
        wait_until(is_waiting)
        check_rank_0_stopped_in_the_collective()
        for rank in (0, 1):
            os.kill(int((tmp_path / f"pid{rank}").read_text()), signal.SIGKILL)
    finally:
        job.terminate()
        job.communicate(timeout=100)
    check_rank_0_stopped_in_the_collective()
    assert [(info.outcome, info.last_step) for info in gradcapture.load("out").info.values()] == [("running", 2)] * 2
    assert "all_reduce" in (tmp_path / "out/rank0/step2/forward.py").read_text()


def test_a_rank_that_is_not_chosen_writes_nothing_and_its_death_spares_the_others_file(tmp_path):
    done = torchrun(*RUN, "capture.ranks=[0]", JOBS / "dying.py", "kill", cwd=tmp_path, check=False, fresh=True)
    run = gradcapture.load("out")
    assert done.returncode != 0 and run.ranks == [0] and run.missing_ranks == []
    assert not run.graph(0, 2).complete and any(node.collective for node in run.graph(0, 2).nodes)


class Fails(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad @ torch.ones(9, 9)


@pytest.mark.parametrize(("phase", "rows"), [("forward", 3), ("backward", 2)])
def test_an_exception_leaves_the_ops_up_to_the_one_that_raised(phase, rows):
    model = nn.Linear(2, 2)
    with pytest.raises(RuntimeError, match="cannot be multiplied"), gradcapture.capture(model, strict=True) as cap:
        Fails.apply(model(torch.ones(1, rows))).sum().backward()
    last = cap.graph.nodes[-1]
    assert "mm" in last.op and last.phase == phase and not last.finished
    assert "RuntimeError" in cap.graph.gaps[0].message and gradcapture.load(cap.dir).info[0].outcome == "failed"


ENDLESS = """
import signal, torch
signal.signal(signal.SIGINT, signal.default_int_handler)
model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(30)))
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
for _ in range(100_000):
    model(torch.ones(2, 4)).sum().backward()
    optimizer.step()
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
"""


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_a_signal_at_any_moment_ends_the_job_its_own_way_and_every_step_opens(tmp_path, number):
    (tmp_path / "train.py").write_text(ENDLESS)
    job = start(*RUN, "capture.steps=all", "capture.formats=[]", "train.py", cwd=tmp_path)
    try:
        wait_until((tmp_path / "out/rank0/step2").exists)
        time.sleep(random.Random(number).random() / 5)
    finally:
        job.send_signal(number)
        stderr = job.communicate(timeout=100)[1]
    assert job.returncode == -number and stderr.count("Traceback") == (number == signal.SIGINT)
    run = gradcapture.load("out")
    *whole, last = (run.graph(0, step) for step in run.steps)
    assert run.info[0].outcome != "finished" and all(graph.complete for graph in whole)
    updates = [sum(node.phase == "optimizer" for node in graph.nodes) for graph in (*whole, last)]
    assert set(updates[:-1]) == {60} and (updates[-1] == 60 or not last.complete)


def test_of_two_jobs_given_one_folder_one_is_refused(tmp_path):
    (tmp_path / "train.py").write_text(ENDLESS.replace("100_000", "3"))
    jobs = [start(*RUN, "capture.formats=[]", "train.py", cwd=tmp_path) for _ in range(2)]
    said = [job.communicate(timeout=200)[1] for job in jobs]
    assert sorted(job.returncode for job in jobs) == [0, 2] and "already holds another run" in "".join(said)
    assert all(graph.complete for step in (0, 2) for graph in gradcapture.load("out").graphs(step))
