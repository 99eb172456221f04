"""Two torchrun agents on loopback: the example of docs/nodes.md, and the Slurm script against stand-ins."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch.distributed as dist
from doc_examples import REPOSITORY, run_page, shell
from wandb_logs import offline_runs

import gradcapture
from gradcapture.cli import main
from gradcapture.torchapi import identity

SRUN = """#!/usr/bin/env bash
while [[ $1 == --* ]]; do echo "$1" >>srun_options; shift; done
export SLURM_STEP_NUM_TASKS=2
SLURM_NODEID=1 SLURM_PROCID=1 "$@" &
SLURM_NODEID=0 SLURM_PROCID=0 "$@" && wait $!
"""
SCONTROL = """#!/usr/bin/env bash
[[ $* == "show hostnames node[0-1]" ]] && printf '127.0.0.1\\n127.0.0.2\\n'
"""


@pytest.fixture(scope="module")
def apart(tmp_path_factory):
    return run_page("nodes", tmp_path_factory)[0]


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    """Two nodes with one folder, and a job that torchrun restarts once."""
    folder = tmp_path_factory.mktemp("slurm")
    for name, text in {"srun": SRUN, "scontrol": SCONTROL}.items():
        (folder / name).write_text(text)
        (folder / name).chmod(0o755)
    shutil.copy(REPOSITORY / "launch" / "slurm.sbatch", folder / "spooled")
    shutil.copy(REPOSITORY / "tests" / "scripts" / "restarting.py", folder)
    env = {"SLURM_JOB_NODELIST": "node[0-1]", "SLURM_JOB_NUM_NODES": "2", "SLURM_JOB_ID": "7", "PYTHON": sys.executable}
    env |= {"NPROC": "1", "MAX_RESTARTS": "1", "PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"}
    env |= {"SLURM_CPUS_PER_TASK": "12"}
    shell("./spooled capture.dir=out wandb.mode=offline restarting.py --n 'a $b'", folder, env)
    return folder


def test_the_nodes_folders_copied_together_are_one_run(apart):
    for node in ("node0", "node1"):
        shutil.copytree(apart / node, f"nested/{node}")
    for run in (gradcapture.load(apart / "whole"), gradcapture.load("nested")):
        assert (run.ranks, run.steps, run.missing_ranks) == ([0, 1], [0, 2], [])
        assert [sorted(match.nodes) for match in run.collectives(2)] == [[0, 1]]


def test_missing_ranks_are_named(apart, capsys):
    assert gradcapture.load(apart / "node1").missing_ranks == [0]
    assert main(["info", str(apart / "node0")]) == 0
    assert "MISSING: 1" in capsys.readouterr().out


def test_folders_that_do_not_belong_together_are_refused(apart, slurm):
    for index, (first, second, message) in enumerate(
        [
            (apart / "node0/rank0", slurm / "out/rank1", "different runs"),
            (slurm / "out/attempt1/rank0", slurm / "out/rank1", "different attempts"),
            (apart / "node0/rank0", apart / "node0/rank0", "both hold rank 0"),
        ]
    ):
        for layout in ("{}/flat/rank{}", "{0}/nested/node{1}/rank{1}"):
            for rank, source in enumerate((first, second)):
                shutil.copytree(source, layout.format(index, rank))
            with pytest.raises(gradcapture.GradcaptureError, match=message):
                gradcapture.load(Path(*Path(layout.format(index, 0)).parts[:2]))


def test_nodes_that_share_no_folder_each_publish_their_part(apart):
    runs = sorted(offline_runs(apart), key=lambda run: run.captures[0].name)
    run_id = gradcapture.load(apart / "whole").info[0].run_id
    assert [run.captures[0].name for run in runs] == [f"capture-{run_id}", f"capture-{run_id}-from-rank1"]
    assert [{row["rank"] for row in run.table()} for run in runs] == [{0}, {1}]
    assert {run.run.run_group for run in runs} == {run_id}


def test_nodes_that_share_a_folder_publish_once_for_each_attempt(slurm):
    assert [{row["rank"] for row in run.table()} for run in offline_runs(slurm)] == [{0, 1}] * 2


def test_the_slurm_script_passes_arguments_as_they_are(slurm):
    assert [json.loads((slurm / f"arguments{rank}").read_text()) for rank in (0, 1)] == [["--n", "a $b"]] * 2


def test_the_slurm_script_asks_for_cpus_and_gives_them_to_its_tasks(slurm):
    directives = (slurm / "spooled").read_text().partition("\nset -e")[0]
    assert "\n#SBATCH --cpus-per-task=" in directives
    assert "--cpus-per-task=12" in (slurm / "srun_options").read_text().split()


def test_a_restart_keeps_the_earlier_attempt(slurm):
    first, second = gradcapture.load(slurm / "out"), gradcapture.load(slurm / "out" / "attempt1")
    assert (first.ranks, first.steps, first.info[1].error) == ([0, 1], [0], "RuntimeError: the first attempt")
    assert (second.ranks, second.steps) == ([0, 1], [0, 2])
    assert {(info.run_id, info.outcome) for info in second.info.values()} == {(first.info[0].run_id, "finished")}
    assert "attempt1" in first.info[0].notes[-1]


def test_ranks_agree_on_the_attempt_when_their_agents_count_differently(monkeypatch):
    store = dist.TCPStore("127.0.0.1", 0, is_master=True)

    def attempt(rank, world_size, restarts):
        names = "RANK", "WORLD_SIZE", "TORCHELASTIC_RESTART_COUNT", "MASTER_ADDR", "MASTER_PORT"
        for name, value in zip(names, (rank, world_size, restarts, "127.0.0.1", store.port), strict=True):
            monkeypatch.setenv(name, str(value))
        monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", "True")
        try:
            return identity.attempt()
        finally:
            identity._agreed_attempt.cache_clear()  # the next call is another process

    assert [attempt(0, 2, 0), attempt(1, 2, 0)] == [0, 0]
    assert [attempt(0, 2, 0), attempt(1, 2, 1)] == [1, 1]  # only the second node's worker failed
    assert [attempt(2, 3, 0), attempt(0, 3, 0), attempt(1, 3, 1)] == [2, 2, 2]  # a third node joined


def test_the_torchrun_launcher_on_one_node(tmp_path):
    launcher = REPOSITORY / "launch" / "torchrun.sh"
    shell(f"'{launcher}' capture.dir=out capture=find_hang -m gradcapture.demo --steps 4", tmp_path)
    run = gradcapture.load("out")
    assert (run.ranks, run.steps) == ([0, 1], [2, 3])
