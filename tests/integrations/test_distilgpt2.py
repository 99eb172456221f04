"""The main job on a real model: an unmodified script fine-tunes the pretrained distilgpt2 under DDP."""

import fnmatch
import json
import shutil
from pathlib import Path

import pytest
from launching import torchrun
from wandb_logs import offline_runs, wandb_env

import gradcapture

COMMAND = ["-m", "gradcapture", "run", "capture.dir=out", "capture.wrt=[*.attn.*]", "wandb.mode=offline", "train.py"]
RANKS_AND_STEPS = [(0, 0), (0, 2), (1, 0), (1, 2)]


def fine_tune(folder, *command):
    shutil.copy(Path(__file__).parents[1] / "scripts" / "finetune_gpt2.py", folder / "train.py")
    torchrun(*command, cwd=folder, env=wandb_env(folder), timeout=500)
    return folder


def results(folder):
    return [json.loads((folder / f"result{rank}.json").read_text()) for rank in (0, 1)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return fine_tune(tmp_path_factory.mktemp("captured"), *COMMAND)


@pytest.fixture(scope="module")
def run(folder):
    return gradcapture.load(folder / "out")


def test_losses_and_final_weights_are_bit_equal_to_an_uncaptured_run(folder, tmp_path):
    plain = results(fine_tune(tmp_path, "train.py"))
    assert results(folder) == plain
    first = plain[0]
    assert all(first["after"][name] != digest for name, digest in first["before"].items())
    assert first["losses"][0] < 8  # pretrained: random weights give ln(50257) = 10.8


@pytest.mark.parametrize(("rank", "step"), RANKS_AND_STEPS)
def test_the_all_reduce_is_in_backward_with_the_gradients_as_its_producers(folder, run, rank, step):
    graph = run.graph(rank, step)
    assert graph.complete, graph.gaps
    assert set(graph.gradients) == set(graph.local_gradients) == set(results(folder)[0]["after"])

    reduces = [node for node in graph.nodes if node.collective and node.collective.kind == "all_reduce"]
    assert {(node.phase, node.collective.ranks) for node in reduces} == {("backward", (0, 1))}
    assert sum(node.collective.bytes for node in reduces) == 4 * 81_912_576

    # DDP copies each gradient into a bucket, and reduces the bucket: the copies are the all-reduce's producers.
    feeding = {node: {made for copy in graph.producers(node) for made in graph.producers(copy)} for node in reduces}
    for name, local in graph.local_gradients.items():
        makers = set(graph.producers(local))
        assert makers and {node.phase for node in makers} == {"backward"}, name
        (carrier,) = [node for node in reduces if makers <= feeding[node]]
        assert carrier in graph.ancestors([graph.gradients[name]]), name


def test_ranks_agree_after_the_all_reduce_and_not_before(run):
    first, second = run.graphs(2)
    assert all(first.gradients[name].stats == second.gradients[name].stats for name in first.gradients)
    assert first.outputs["loss"].stats != second.outputs["loss"].stats


@pytest.mark.parametrize(("rank", "step"), RANKS_AND_STEPS)
def test_the_selected_graph_has_just_the_attention_gradients(run, rank, step):
    whole, selected = run.graph(rank, step), run.graph(rank, step, selected=True)
    assert set(selected.gradients) == set(fnmatch.filter(whole.gradients, "*.attn.*"))
    assert len(selected.gradients) == 6 * 4
    assert "optimizer" not in {node.phase for node in selected.nodes}
    assert any(node.collective for node in selected.nodes)
    embedding = "aten.embedding_dense_backward.default"
    assert embedding in {node.op for node in whole.nodes} - {node.op for node in selected.nodes}


def test_the_readable_files_and_the_artifact_hold_every_rank_and_step(folder):
    (offline,) = offline_runs(folder)
    files = offline.files()
    assert [(row["rank"], row["step"]) for row in offline.table()] == RANKS_AND_STEPS
    for rank, step in RANKS_AND_STEPS:
        for name, expected in [("forward", "transformer.h.0.attn"), ("backward", "all_reduce"), ("optimizer", "sqrt")]:
            path = f"rank{rank}/step{step}/{name}.py"
            assert files[path] == (folder / "out" / path).read_bytes()
            assert expected in files[path].decode()
        assert {f"rank{rank}/step{step}/{name}.gcap" for name in ("graph", "selected")} <= set(files)
