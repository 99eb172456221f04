"""Slices across the ranks of real torchrun jobs: the demo's parallel plans, captured by `gradcapture run`."""

import functools
import json

import pytest
import torch
from launching import cli, torchrun
from slices import collectives, ops, replay, select, with_saved_bytes_changed

import gradcapture
from gradcapture.errors import GradcaptureWarning
from gradcapture.passes.validate import validate

CHOSEN = "blocks.0.mlp.down.weight"


@pytest.fixture(scope="module")
def captured(tmp_path_factory):
    @functools.cache
    def capture(plan):
        folder = tmp_path_factory.mktemp(plan)
        settings = ["capture.dir=out", "capture.steps=[2]", "capture.tensors=true", "capture.formats=[]"]
        settings += ["capture.strict=true", f"capture.wrt=[{CHOSEN}]"]
        demo = ["-m", "gradcapture.demo", "--parallel", plan, "--steps", 3]
        torchrun("-m", "gradcapture", "run", *settings, *demo, cwd=folder)
        return gradcapture.load(folder / "out")

    return capture


def recorded_gradient(graph, name):
    gradient = graph.gradients[name]
    return torch.frombuffer(bytearray(graph.saved[gradient.saved]), dtype=torch.float32).view(gradient.shape)


@pytest.mark.parametrize("plan", ["ddp", "fsdp", "tp", "pp", "moe"])
def test_each_parameters_slice_replays_to_the_recorded_gradient(captured, plan):
    run = captured(plan)
    graphs = run.graphs(2)
    assert [result.tolerance for result in replay(run)] == [0, 0]
    names = {name: None for graph in graphs for name in graph.gradients}
    assert len(names) > 20
    for name in names:
        results = replay(select(run, f"param:{name}"))
        for graph in graphs:
            result = results.of(graph.rank)
            assert not result.not_recomputed
            assert (name in result.gradients) == (name in graph.gradients)
            if name in graph.gradients:
                assert torch.equal(result.gradients[name], recorded_gradient(graph, name)), name


@pytest.mark.parametrize("plan", ["ddp", "fsdp", "tp", "pp"])
def test_a_change_on_the_other_rank_fails_the_joint_replay(captured, plan):
    run = with_saved_bytes_changed(captured(plan), 1, lambda graph: graph.parameters["blocks.1.mlp.up.weight"])
    assert replay(select(run.graph(0), CHOSEN))  # Alone, rank 0 is fed what it received in the job.
    with pytest.warns(GradcaptureWarning, match="does not match"):
        results = gradcapture.replay(select(run, CHOSEN))
    assert not results.ok
    assert any(f"the gradient of {CHOSEN} differs" in message for message in results.of(0).mismatches)


@pytest.mark.parametrize("plan", ["ddp", "fsdp", "tp", "pp"])
def test_the_backward_part_alone_replays_across_ranks(captured, plan):
    run = captured(plan)
    small = select(run, CHOSEN, backward_only=True)
    assert all(ops(graph, "forward") == [] for graph in small.graphs(2))
    assert torch.equal(replay(small).of(0).gradients[CHOSEN], recorded_gradient(run.graph(0), CHOSEN))


@pytest.mark.parametrize(("plan", "kind"), [("ddp", "all_reduce"), ("fsdp", "reduce_scatter")])
def test_a_slice_leaves_out_the_rest_of_its_bucket_or_group(captured, plan, kind):
    run = captured(plan)
    whole = run.graph(0)
    name = "blocks.1.mlp.down.weight"
    nbytes = whole.gradients[name].value.nbytes * (2 if plan == "fsdp" else 1)
    assert max(size for found, size in collectives(whole) if found == kind) > 2 * nbytes
    for graph in select(run, name).graphs(2):
        assert [entry for entry in collectives(graph) if entry[0] != "all_gather"] == [(kind, nbytes)]
        assert ops(graph, "backward").count("mm") == 2  # through the head, and then this gradient
    saving = gradcapture.cost(whole) - gradcapture.cost(graph)
    assert saving.communication_bytes > nbytes


def test_a_pipeline_slice_follows_the_sends_that_feed_it(captured):
    run = captured("pp")
    early, late = select(run, CHOSEN), select(run, "head.weight")
    kinds = [[sorted(kind for kind, _ in collectives(graph)) for graph in cut.graphs(2)] for cut in (early, late)]
    assert kinds == [[["recv", "recv", "send", "send"]] * 2, [["send", "send"], ["recv", "recv"]]]
    assert ops(late.graph(0), "backward") == []
    assert not early.graph(1).gradients


def test_a_pipeline_stage_splits_into_halves_that_replay(captured):
    graph = captured("pp").graph(1)
    halves = gradcapture.split(graph)
    assert len(replay(halves.input_graph).outputs) == len(halves.handed) > 0
    assert len(halves.input_graph.input_gradients) == 2  # one for each micro-batch
    gradients = replay(halves.weight_graph).gradients
    assert all(torch.equal(gradients[name], recorded_gradient(graph, name)) for name in graph.gradients)


@pytest.mark.parametrize("plan", ["ddp", "fsdp", "tp"])
def test_the_graphs_that_ranks_select_without_communication_fit_together(captured, plan):
    run = captured(plan)
    written = [run.graph(rank, selected=True) for rank in run.ranks]
    validate(*written)
    assert [collectives(graph) for graph in written] == [collectives(graph) for graph in select(run, CHOSEN).graphs(2)]
    for graph in written:
        assert torch.equal(replay(graph).gradients[CHOSEN], recorded_gradient(run.graph(graph.rank), CHOSEN))


@pytest.mark.parametrize(("rank", "name"), [(0, CHOSEN), (1, "head.weight")])
def test_a_stage_alone_finds_its_own_part_of_the_slice(captured, rank, name):
    run = captured("pp")
    alone, together = select(run.graph(rank), name), select(run, name).graph(rank)
    assert [node.id for node in alone.nodes] == [node.id for node in together.nodes]


def test_a_stage_without_the_parameter_says_so(captured):
    notes = [" ".join(info.notes) for info in captured("pp").info.values()]
    assert CHOSEN not in notes[0]
    assert f"'{CHOSEN}' matches no parameter, marker or input on rank 1; the nearest names are 'blocks.1." in notes[1]


def test_the_command_proves_a_slice(captured, tmp_path):
    folder = captured("pp").path
    report = json.loads(cli("replay", folder, "--wrt", "blocks.0.attn.*", "--json", cwd=tmp_path).stdout)
    assert report["ok"]
    assert [(each["rank"], each["not_recomputed"]) for each in report["replays"]] == [(0, []), (1, [])]
    assert all(each["compared"] > 0 for each in report["replays"])
    refused = cli("replay", folder, "--wrt", "haed.weight", cwd=tmp_path, check=False)
    assert refused.returncode == 2
    assert "'head.weight'" in refused.stderr
