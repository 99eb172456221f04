"""Who gets a capture's folder: runs that start together, restarts, requeues, and folders from before."""

import os
import shutil
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from launching import cli

import gradcapture
from gradcapture.errors import ConfigError
from gradcapture.ir import RankInfo
from gradcapture.store import claim
from gradcapture.store.folder import RankFolder
from gradcapture.torchapi import identity

OUT = Path("out")


def start(run_id, rank=0, restarts=0, job="7", requeues=0):
    """Where the rank's attempt goes, or "refused"."""
    info = RankInfo(run_id=run_id, rank=rank, world_size=1024, attempt=restarts, slurm_job=job, requeues=requeues)
    try:
        folder = RankFolder(OUT, info)
    except ConfigError as error:
        assert "already holds another run" in str(error)
        return "refused"
    folder.close()
    return str(folder.root)


def test_restarts_and_requeues_each_get_the_next_folder():
    history = [("a", 0, 0), ("a", 1, 0), ("b", 0, 1), ("b", 1, 1), ("c", 0, 3), ("d", 0, 4)]
    for number, (run_id, restarts, requeues) in enumerate(history):
        folders = {start(run_id, rank, restarts, requeues=requeues) for rank in (1, 0)}
        assert folders == {f"out/attempt{number}" if number else "out"}
    assert gradcapture.load(OUT).info[0].notes[-1].endswith("attempt1, attempt2, attempt3, attempt4, attempt5")
    assert gradcapture.load("out/attempt3").ranks == [0, 1]


def test_only_a_later_start_of_the_same_slurm_job_is_let_in():
    assert start("a", requeues=1) == "out"  # it was requeued before it had captured anything
    assert start("b", job="8", requeues=2) == start("b", job="", requeues=2) == start("b", requeues=1) == "refused"
    assert start("b", requeues=2) == "out/attempt1"
    assert start("c", requeues=2) == "refused"


def test_nodes_that_are_slurm_jobs_of_their_own_share_an_attempt():
    assert start("a", 0) == start("a", 1, job="8") == "out"
    assert start("a", 0, restarts=1) == start("a", 1, restarts=1, job="8", requeues=1) == "out/attempt1"


def test_a_node_that_joins_late_names_the_attempt_as_the_others_do():
    assert start("a", restarts=2) == "out/attempt2"


@pytest.mark.parametrize("requeues", [0, 1])
def test_of_runs_that_start_together_one_gets_the_folder_with_all_its_ranks(requeues):
    if requeues:
        start("earlier")
    ranks = [(run_id, rank) for rank in range(8) for run_id in "abc"]
    barrier = threading.Barrier(len(ranks))

    def start_with_the_others(run_and_rank):
        barrier.wait()
        return start(*run_and_rank, requeues=requeues)

    with ThreadPoolExecutor(len(ranks)) as pool:
        folders = list(pool.map(start_with_the_others, ranks))
    (folder,) = set(folders) - {"refused"}
    assert gradcapture.load(folder).ranks == list(range(8)) and folders.count("refused") == 16


def test_a_rank_waits_for_a_claim_that_is_being_written_but_not_for_ever(monkeypatch):
    OUT.mkdir()
    (OUT / ".claim").write_text('{"run_')
    monkeypatch.setattr(claim.time, "sleep", lambda seconds: (OUT / ".claim").write_text('{"run_id": "a"}'))
    assert start("a") == "out"

    shutil.rmtree(OUT / "rank0")
    (OUT / ".claim").write_text("")
    monkeypatch.setattr(claim, "_WAIT_FOR_CONTENTS", -1)
    with pytest.raises(ConfigError, match=r"\.claim file was never completed"):
        RankFolder(OUT, RankInfo(run_id="a", rank=0, world_size=1))


def test_a_rank_does_not_look_at_the_other_ranks_folders(monkeypatch):
    for rank in range(20):
        start("a", rank)
    seen = []

    def noting(original):
        def call(path, *args, **kwargs):
            seen.append(str(path))
            return original(path, *args, **kwargs)

        return call

    with monkeypatch.context() as patch:
        for name in ("stat", "scandir", "listdir"):
            patch.setattr(os, name, noting(getattr(os, name)))
        assert start("a", 20) == "out"
    assert [path for path in seen if "rank" in path and "rank20" not in path] == []


def test_a_released_capture_is_refused_and_left_as_it_is():
    shutil.copytree(Path(__file__).parents[1] / "fixtures" / "format1", OUT)
    before = sorted(OUT.rglob("*"))
    assert start("b", rank=5) == start("b", requeues=1) == "refused"
    assert sorted(OUT.rglob("*")) == before and gradcapture.load(OUT).ranks == [0, 1]


@pytest.mark.parametrize("tasks", [1, 2])
def test_a_requeued_job_captures_into_another_attempt(monkeypatch, tasks):
    for name, value in {"SLURM_JOB_ID": 7, "SLURM_PROCID": 0, "SLURM_STEP_NUM_TASKS": tasks}.items():
        monkeypatch.setenv(name, str(value))
    model = torch.nn.Linear(2, 1)
    for count, folder in enumerate(["out", "out/attempt1"]):
        monkeypatch.setenv("SLURM_RESTART_COUNT", str(count))
        monkeypatch.setattr(identity, "_captures", Counter())  # as in a new process
        with gradcapture.attach(model, config={"dir": "out", "steps": 0, "formats": []}) as hook:
            model(torch.ones(count + 1, 2)).sum().backward()
        run = gradcapture.load(folder)
        assert (hook.dir, run.info[0].requeues) == (Path(folder).absolute(), count)
        assert [given.shape for given in run.graph().inputs.values()] == [(count + 1, 2)]


def test_launch_in_a_requeued_job_reports_on_the_new_attempt(tmp_path):
    start("a")
    command = "launch", "capture.dir=out", "nproc=1", "wandb=disabled", "capture.formats=[]"
    assert cli(*command, cwd=tmp_path, env={"SLURM_JOB_ID": "8", "SLURM_RESTART_COUNT": "1"}, check=False).returncode
    done = cli(*command, cwd=tmp_path, env={"SLURM_JOB_ID": "7", "SLURM_RESTART_COUNT": "1"})
    assert "info out/attempt1" in done.stdout and gradcapture.load("out/attempt1").steps == [0, 2]
