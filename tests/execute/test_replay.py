"""Replay recomputes, and so can fail."""

import dataclasses
import json
import random
import shutil
import subprocess
import sys

import pytest
import torch
from launching import cli
from msgspec import structs
from safetensors.numpy import load_file, save_file
from torch import nn

import gradcapture
from gradcapture import GradcaptureError, GradcaptureWarning
from gradcapture.execute.fx.export_script import render_script
from gradcapture.ir import Constant
from gradcapture.render.excerpt import Excerpt


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.ReLU(inplace=True), nn.LayerNorm(8), nn.Linear(8, 2))
    optimizer, x = torch.optim.Adam(model.parameters()), torch.randn(3, 4)
    with gradcapture.capture(model, dir=tmp_path_factory.mktemp("replay"), tensors=True, strict=True) as cap:
        loss = model(x).pow(2).sum()
        loss.backward()
        optimizer.step()
    return cap.dir, model, loss


def fresh(recorded):
    return gradcapture.load(recorded[0]).graph()


def failing(graph):
    with pytest.warns(GradcaptureWarning, match="does not match"):
        result = gradcapture.replay(graph)
    assert not result.ok
    return result


def test_it_gives_eagers_loss_gradients_and_weights_and_leaves_the_random_state_alone(recorded):
    _, model, loss = recorded
    state = torch.get_rng_state()
    result = gradcapture.replay(fresh(recorded))
    assert result.ok and result.tolerance == 0 and torch.equal(result.outputs["loss"], loss)
    for name, param in model.named_parameters():
        assert torch.equal(result.gradients[name], param.grad) and torch.equal(result.parameters[name], param)
    assert torch.equal(torch.get_rng_state(), state)


def test_it_fails_when_any_op_that_matters_is_removed(recorded):
    graph = fresh(recorded)
    needed = [node for node in graph.ancestors(graph.gradients.values()) if node.writes]
    needed += [node for node in graph.nodes if node.op == "aten.addcdiv_.default"]
    assert len(needed) > 25
    for removed in needed:
        failing(dataclasses.replace(graph, nodes=[node for node in graph.nodes if node is not removed]))


def test_it_names_the_first_node_that_differs(recorded):
    graph = fresh(recorded)
    (node,) = (node for node in graph.nodes if node.op == "aten.mul.Scalar")
    node.args = (node.args[0], 2.001)
    assert failing(graph).first_node is node


def test_a_changed_input_fails_the_command_at_the_first_op_that_reads_it(recorded, tmp_path):
    folder = shutil.copytree(recorded[0], tmp_path / "copy")
    assert "bit for bit" in cli("replay", folder, cwd=tmp_path).stdout
    ((_, key),) = fresh(recorded).inputs["input"].value.storage.saved
    path = folder / "rank0/step0/tensors/0.safetensors"
    tensors = {name: array.copy() for name, array in load_file(path).items()}
    tensors[key][2] ^= 1
    save_file(tensors, path)
    done = cli("replay", folder, "--json", cwd=tmp_path, check=False)
    (report,) = json.loads(done.stdout)["replays"]
    assert done.returncode == 1 and "input input differs" in report["mismatches"][0]
    assert (report["first_node"]["op"], report["first_node"]["module"]) == ("aten.addmm.default", "0")


def test_a_capture_from_a_device_that_is_not_here_replays_on_the_cpu_within_a_tolerance():
    """The capture is relabelled; tests/record/test_gpu.py has a real one."""
    model = nn.Linear(4, 2)
    with gradcapture.capture(model, tensors=True) as cap:
        (model(torch.ones(3, 4)) * torch.arange(2, device="cpu")).sum().backward()
    graph = cap.graph
    for node in graph.nodes:
        node.kwargs = {
            key: Constant("device", "cuda:99") if key == "device" else arg for key, arg in node.kwargs.items()
        }
        for value in (*node.inputs, *node.outputs):
            value.storage.device = "cuda:99"
    result = gradcapture.replay(graph)
    assert result.ok and result.tolerance == 1e-2 and torch.equal(result.gradients["weight"], model.weight.grad)


def test_the_recorded_thread_count_is_used_and_the_callers_restored():
    model, x = nn.LayerNorm(64), torch.randn(4096, 64)
    torch.set_num_threads(2)
    try:
        with gradcapture.capture(model, tensors=True) as cap:
            model(x).pow(3).sum().backward()
    finally:
        torch.set_num_threads(1)
    assert gradcapture.replay(cap.graph).ok and torch.get_num_threads() == 1
    failing(dataclasses.replace(cap.graph, threads=1))


def test_only_the_used_slice_of_a_data_set_is_saved():
    data, model = torch.randn(100_000, 16), nn.Linear(16, 1)
    with gradcapture.capture(model, tensors=True) as cap:
        model(data[500:504]).sum().backward()
    assert sum(map(len, cap.graph.saved.values())) < 1000 and gradcapture.replay(cap.graph).ok


def test_the_size_limit_stops_saving_with_a_message_and_keeps_the_graph():
    model = nn.Linear(100, 100)
    with (
        pytest.warns(GradcaptureWarning, match="max_tensor_gb"),
        gradcapture.capture(model, tensors=True, max_tensor_gb=5e-5) as cap,
    ):
        model(torch.ones(100)).sum().backward()
    assert cap.graph.complete and not list(cap.dir.rglob("*.safetensors"))
    with pytest.raises(GradcaptureError, match=r"capture\.tensors=true"):
        gradcapture.replay(cap.graph)


@pytest.mark.parametrize(
    "op",
    ["aten.from_file.default", "aten.save.default", "aten._print.default", "aten.__class__.mro", "os.system.default"],
)
def test_only_tensor_operators_are_run(recorded, op, tmp_path):
    graph = fresh(recorded)
    graph.nodes[0] = structs.replace(graph.nodes[0], op=op, args=(str(tmp_path / "made"), True, 4), kwargs={})
    with pytest.raises(GradcaptureError, match="operator"):
        gradcapture.replay(graph)
    assert not (tmp_path / "made").exists()


class Odd(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x.sin())
        return x.flip(0) * 2

    @staticmethod
    def backward(ctx, grad):
        return grad.flip(0) + ctx.saved_tensors[0]


class InPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.add_(1)

    @staticmethod
    def backward(ctx, grad):
        return grad * 3


VIEWS = [
    lambda x, r: x.t(),
    lambda x, r: x[r.randrange(len(x)) :],
    lambda x, r: x[:, :: r.choice([1, 2])],
    lambda x, r: x.diagonal()[None],
    lambda x, r: x.unfold(1, 1, 2)[..., 0],
    lambda x, r: x.reshape(1, -1),
]
WRITES = [
    lambda x, y: x.add_(y.mean()),
    lambda x, y: x.mul_(1.5),
    lambda x, y: x.copy_(y.sum()),
    lambda x, y: x[0].zero_(),
    lambda x, y: x.masked_fill_(x > 1, 0.25),
    lambda x, y: InPlace.apply(x),
    lambda x, y: x.data.sub_(0.5),
    lambda x, y: x.detach().uniform_(),
    lambda x, y: x.view(torch.int32).bitwise_and_(-256),
]
NEW = [
    lambda x: Odd.apply(x),
    lambda x: x.clone().t_(),
    lambda x: x.clone().cos() + 1,
    lambda x: x + x[:1].expand_as(x),
]


def random_program(seed, a, b):
    r = random.Random(seed)
    torch.manual_seed(seed)
    pool = [a * 1, b + 1]
    for _ in range(25):
        x, kind = r.choice(pool), r.random()
        if kind < 0.4:
            pool.append(r.choice(VIEWS)(x, r))
        elif kind < 0.75:
            r.choice(WRITES)(x, r.choice(pool))
        else:
            pool.append(r.choice(NEW)(x))
    loss = sum(x.pow(2).mean() for x in pool)
    loss.backward()
    return loss


@pytest.mark.parametrize("seed", range(40))
def test_random_programs_of_views_writes_and_functions_replay_to_eager(seed):
    start = torch.randn(2, 4, 5, generator=torch.Generator().manual_seed(seed))
    eager, captured = (
        {name: x.clone().requires_grad_() for name, x in zip("ab", start, strict=True)} for _ in range(2)
    )
    loss = random_program(seed, **eager)
    with gradcapture.capture(captured, tensors=True, strict=True, formats=[]) as cap:
        random_program(seed, **captured)
    result = gradcapture.replay(cap.graph)
    assert result.ok and cap.graph.complete and not result.not_recomputed
    assert torch.equal(result.outputs["loss"], loss)
    assert all(torch.equal(result.gradients[name], x.grad) for name, x in eager.items())


def test_replay_sets_the_recorded_backend_flags_although_they_are_frozen(monkeypatch):
    model = nn.Linear(4, 2)
    with torch.backends.mkldnn.flags(enabled=False), gradcapture.capture(model, tensors=True, formats=[]) as cap:
        model(torch.ones(3, 4)).sum().backward()
    monkeypatch.setitem(torch.backends.disable_global_flags.__globals__, "__allow_nonbracketed_mutation_flag", False)
    assert torch.backends.flags_frozen()
    result = gradcapture.replay(cap.graph)
    assert result.ok and result.tolerance == 0 and torch.backends.mkldnn.enabled


@pytest.mark.slow  # Inductor runs the C++ compiler
def test_the_operators_that_inductor_adds_replay_and_export_in_a_process_that_compiled_nothing():
    model = nn.Sequential(nn.Linear(4, 4), nn.MaxPool2d(2), nn.Softmax(-1))
    with gradcapture.capture(model, dir="out", tensors=True, formats=[]) as cap:
        torch.compile(model)(torch.randn(2, 4, 4)).square().sum().backward()
    assert any(node.op.startswith("prims._low_memory_max_pool") for node in cap.graph.nodes)
    replay = "import gradcapture; assert gradcapture.replay(gradcapture.load('out').graph()).ok"
    for program in (replay, render_script(Excerpt(cap.graph))):
        subprocess.run([sys.executable, "-c", program], check=True, timeout=300)
