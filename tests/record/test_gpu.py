"""The support matrix on a GPU: NCCL with one rank, and gloo with two ranks that share the card."""

import warnings

import pytest
import torch
from launching import cli
from matrix_runs import RANKS, Matrix
from torch import nn

import gradcapture

pytestmark = pytest.mark.cuda

ALONE = ["checkpoint_reentrant", "checkpoint_non_reentrant", "autocast", "grad_scaler", "grad_scaler_fused", "foreach"]
ALONE += ["fused", "double_backward", "compiled", "flex"]
NCCL = ["ddp", "ddp_bucket_views", "ddp_fp16_hook"]
GLOO = ["ddp", "fsdp2", "tp"]


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    def matrix(only, ranks=RANKS, **env):
        return Matrix(tmp_path_factory.mktemp("gpu"), ranks, {"DEVICE": "cuda", **env}, only)

    one_rank = {**RANKS, "parallel_cases": 1}
    return {"alone": matrix(ALONE), "nccl": matrix(NCCL, one_rank, BACKEND="nccl"), "gloo": matrix(GLOO)}


@pytest.mark.parametrize(
    ("group", "name"),
    [(group, name) for group, names in (("alone", ALONE), ("nccl", NCCL), ("gloo", GLOO)) for name in names],
)
def test_training_is_unchanged_and_the_graph_replays(jobs, group, name):
    job = jobs[group][name]
    assert all(result["captured"] == result["plain"] for result in job.results)
    for graph in job.graphs():
        assert graph.complete and gradcapture.replay(graph).ok
        assert any(node.phase == "backward" and node.module and node.forward is not None for node in graph.nodes)
        assert group == "alone" or any(node.collective and node.collective.backend == group for node in graph.nodes)


def test_a_cuda_capture_replays_where_there_is_no_gpu(jobs, tmp_path):
    done = cli("replay", jobs["alone"]["foreach"].run.path, cwd=tmp_path, env={"CUDA_VISIBLE_DEVICES": ""})
    assert "within 0.01" in done.stdout


def test_fingerprints_are_the_cpus_and_cost_no_sync_inside_the_step():
    model, x = nn.Linear(300, 300).cuda(), torch.randn(8, 300, device="cuda")
    with gradcapture.capture(model, stats="ops", strict=True) as on_gpu, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
        try:
            model(x).sum().backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    with gradcapture.capture(model.cpu()) as on_cpu:
        pass
    first, second = (cap.graph.parameters["weight"].stats for cap in (on_gpu, on_cpu))
    assert first.hash == second.hash and first.distance(second) < 1e-9


def test_side_streams_are_told_apart():
    x, side = torch.ones(4, device="cuda"), torch.cuda.Stream()
    with gradcapture.capture(stats="ops", strict=True) as cap:
        y = x + 1
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            y * 2
    first, second = cap.graph.nodes
    assert first.stream != second.stream and second.stats[0].sum == 16


def test_a_cuda_graph_replay_is_a_gap():
    x, graph = torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
    with gradcapture.capture(stats="ops", strict=True) as cap:
        with torch.cuda.graph(graph):
            x.add_(1)
        graph.replay()
    assert x.tolist() == [2] * 4 and [gap.kind for gap in cap.graph.gaps] == ["cuda_graph"]
