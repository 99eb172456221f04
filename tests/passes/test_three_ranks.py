"""Uneven shards, hand-written synchronisation and every kind of collective, from jobs with three ranks."""

import dataclasses
from pathlib import Path

import pytest
import torch
from launching import torchrun
from safetensors.torch import load_file
from slices import collectives, ops, replay, select, with_saved_bytes_changed

import gradcapture
from gradcapture.errors import GradcaptureWarning
from gradcapture.execute.replay.all_ranks import replay_together
from gradcapture.ir import Run
from gradcapture.passes.validate import InvalidGraph, validate

HERE = Path(__file__).parent
MICROBATCHES = {"ddp_views": 2, "fsdp2_mixed": 2, "main_grad": 2}
TOLERANCES = {"ddp_fp16": 1e-2, "fsdp2_mixed": 5e-2}
PLANS = ["ddp", "ddp_views", "ddp_fp16", "fsdp2", "fsdp2_mixed", "fsdp1", "flattened", "hooked", "main_grad"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sync")
    torchrun(HERE / "sync_job.py", folder, nproc=3, cwd=folder)
    return folder


def alone(folder, plan, rank):
    """The gradients of a plain model on this rank's batches."""
    return load_file(folder / f"alone-{MICROBATCHES.get(plan, 1)}-{rank}.safetensors")


@pytest.mark.parametrize("plan", PLANS)
def test_each_slice_gives_the_mean_of_what_the_ranks_compute_alone(folder, plan):
    run = gradcapture.load(folder / plan)
    own = [alone(folder, plan, rank) for rank in run.ranks]
    for name in own[0]:
        results = replay(select(run, name))
        assert {result.tolerance for result in results} == {TOLERANCES.get(plan, 1e-4)}
        found = [result.gradients[name].flatten() for result in results if name in result.gradients]
        mean = sum(gradients[name] for gradients in own).flatten() / 3
        for whole in [torch.cat(found)] if "fsdp" in plan else found:
            assert (whole - mean).norm() <= TOLERANCES.get(plan, 1e-6) * mean.norm(), name


@pytest.mark.parametrize("plan", PLANS)
def test_other_gradients_are_neither_computed_nor_sent(folder, plan):
    run = gradcapture.load(folder / plan)
    for graph in select(run, "4.weight").graphs(0):
        assert ops(graph, "backward").count("mm") == MICROBATCHES.get(plan, 1)
        assert "sum" not in ops(graph)
        sizes = {size for kind, size in collectives(graph) if kind != "all_gather"}
        # Ten numbers; FSDP2 pads two rows to three, and under FSDP1 each rank is sent the same part of its shard.
        assert sizes == {{"ddp_fp16": 20, "fsdp2": 60, "fsdp2_mixed": 60, "fsdp1": 120}.get(plan, 40)}


@pytest.mark.parametrize("plan", ["ddp", "fsdp2", "flattened"])
def test_parameters_that_lie_apart_in_a_buffer_share_one_collective(folder, plan):
    small = select(gradcapture.load(folder / plan), ["0.bias", "4.bias"])
    (node,) = [node for node in small.graph().nodes if node.collective and node.collective.kind != "all_gather"]
    assert (node.collective.coalesced, len(node.reads)) == (True, 2)
    replay(small)
    replay(small.graph(1))
    replay(select(small, "4.bias").graph(1))


@pytest.mark.parametrize("plan", ["ddp", "ddp_fp16", "fsdp2", "fsdp1", "flattened", "hooked", "main_grad"])
def test_the_local_gradient_is_what_the_rank_computes_alone(folder, plan):
    run = gradcapture.load(folder / plan)
    for name in ("0.weight", "2.bias"):
        small = select(run, name, local=True)
        for graph, result in zip(small.graphs(0), replay(small), strict=True):
            assert {kind for kind, _ in collectives(graph)} <= {"all_gather"}
            expected = alone(folder, plan, graph.rank)[name]
            assert torch.equal(result.gradients[name].view_as(expected), expected)


@pytest.mark.parametrize("plan", PLANS)
def test_ranks_that_select_by_themselves_make_the_same_collectives(folder, plan):
    graphs = gradcapture.load(folder / plan).graphs(0)
    for name in ("2.weight", "4.bias"):  # under FSDP2 the last rank has a short shard of one and none of the other
        own = [select(graph, name) for graph in graphs]
        validate(*own)
        for graph in own:
            replay(graph)
            assert ops(graph, "backward").count("mm") <= 2 * MICROBATCHES.get(plan, 1)
        assert all(result.ok for result in replay_together(own))


@pytest.mark.parametrize("plan", PLANS)
def test_every_rank_feeds_the_gradient(folder, plan):
    run = with_saved_bytes_changed(gradcapture.load(folder / plan), 1, lambda graph: graph.parameters["2.weight"])
    with pytest.warns(GradcaptureWarning):
        results = gradcapture.replay(select(run, "0.weight"))
    assert any("the gradient of 0.weight differs" in message for message in results.of(0).mismatches)


def test_a_collective_with_a_rank_that_was_not_captured_is_read_back_and_listed(folder):
    run = gradcapture.load(folder / "ddp")
    two = Run({rank: run.info[rank] for rank in (0, 2)}, lambda rank, step, _: run.graph(rank, step))
    for result in replay(select(two, "2.weight")):
        assert [node.collective.kind for node in result.not_recomputed] == ["all_reduce"]


def test_a_slice_that_lacks_a_collective_on_one_rank_is_caught(folder):
    graphs = select(gradcapture.load(folder / "ddp"), "2.weight").graphs(0)
    graphs[2] = dataclasses.replace(graphs[2], nodes=[n for n in graphs[2].nodes if not (n.collective or n.wait)])
    with pytest.raises(InvalidGraph, match="has no partner on rank 2"):
        validate(*graphs)
    assert "rank 2 never got to this collective" in replay_together(graphs)[0].verdict()


def test_every_kind_of_collective_is_computed_as_the_backend_computed_it(tmp_path):
    torchrun(HERE / "collectives_job.py", "out", nproc=3, cwd=tmp_path)
    graphs = gradcapture.load("out").graphs(0)
    assert {node.collective.kind for graph in graphs for node in graph.nodes if node.collective} == {
        *("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "reduce", "gather", "scatter"),
        *("barrier", "send", "recv"),
    }
    validate(*graphs)
    for index, graph in enumerate(graphs):
        delivered = {key for node in graph.nodes if node.wait for key in node.saved if key}
        blanked = {key: bytes(len(data)) if key in delivered else data for key, data in graph.saved.items()}
        results = {name: found[-1] for name, found in graph.markers.items()}
        graphs[index] = dataclasses.replace(graph, saved=blanked, outputs=results)
    for graph, result in zip(graphs, replay_together(graphs), strict=True):
        assert result.ok, result.mismatches
        assert result.not_recomputed == []
        assert len(result.outputs) == len(graph.markers) >= 27
        assert all(graph.markers[name][-1].stats for name in result.outputs)
