"""What differs between torch's releases. `scripts/test.sh --torch VERSION` runs the suite on another one."""

import contextlib

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from launching import JOBS, torchrun

import gradcapture
from gradcapture.passes.validate import validate
from gradcapture.torchapi.compiler.guards import GUARDS_IGNORE_MODES


def needs(module, name):
    return pytest.mark.skipif(not hasattr(module, name), reason=f"this torch has no {module.__name__}.{name}")


@pytest.fixture(scope="module")
def forms(tmp_path_factory):
    folder = tmp_path_factory.mktemp("forms")
    torchrun(JOBS / "collective_forms.py", cwd=folder)
    return folder


def proved(folder):
    """The collectives before the gradient's, once they have matched across ranks and been computed by replay."""
    run = gradcapture.load(folder)
    assert all(graph.complete for graph in run.graphs(0)) and list(gradcapture.check(run)) == []
    for source in (run, gradcapture.select(run, "weight")):
        replays = gradcapture.replay(source)
        assert replays.ok and not any(node.collective for each in replays for node in each.not_recomputed)
    return [node.collective for node in run.graph(0, 0).nodes if node.collective][:-1]


def test_a_reduce_op_is_named_however_it_is_given(forms):
    names = [each.reduce_op for each in proved(forms / "reduce_ops")]
    assert names == ["max", "min", "product", "sum", "min", "max", "min", "max"]


def test_objects_of_unequal_sizes_replay_with_their_padding(forms):
    run = gradcapture.load(forms / "objects")
    assert all(graph.complete and gradcapture.replay(graph).ok for graph in run.graphs(0))
    assert gradcapture.replay(run).ok and list(gradcapture.check(run)) == []


@needs(funcol, "wait_tensors")
def test_one_wait_for_several_tensors(forms):
    assert [each.kind for each in proved(forms / "wait_tensors")] == ["all_reduce"]
    for folder in ("wait_tensors", "traced"):
        graph = gradcapture.load(forms / folder).graph()
        validate(graph)
        launch, wait = [node for node in graph.nodes if node.collective or node.wait][:2]
        assert wait.wait.collective == launch.id and wait.writes == launch.writes and len(wait.writes) == 2


@needs(funcol, "gather")
def test_functional_collectives_with_a_root(forms):
    found = [(each.kind, each.peer, each.reduce_op) for each in proved(forms / "gather")]
    assert found == [("reduce", 1, "max"), ("gather", 0, None), ("scatter", 0, None)]


def on_fake_backend(rank, call):
    """The one collective that this rank of two records."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=2)
    try:
        with gradcapture.capture(dir="out", strict=True, formats=[]) as capture:
            call()
    finally:
        dist.destroy_process_group()
    assert capture.graph.complete
    (node,) = (node for node in capture.graph.nodes if node.collective)
    return node


def test_a_job_may_set_up_the_fake_backend_itself():
    assert on_fake_backend(1, lambda: dist.all_reduce(torch.ones(4))).collective.ranks == (0, 1)


@needs(dist, "gather_single")
@pytest.mark.parametrize("rank", [0, 1])
def test_a_gather_into_one_tensor_writes_only_on_its_root(rank):
    def gather():  # No backend on the CPU has it, but a collective is recorded before it is entered.
        with contextlib.suppress(RuntimeError):
            dist.gather_single(torch.ones(4), torch.zeros(8) if rank else None, dst=1)

    node = on_fake_backend(rank, gather)
    assert (node.collective.kind, node.collective.peer, node.collective.bytes) == ("gather", 1, 16)
    assert [value.shape for value in node.writes] == [(8,)] * rank


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        assert not torch.is_grad_enabled()
        ctx.save_for_backward(gradcapture.log_tensor(scale, "scale"))
        ctx.x = x
        return gradcapture.log_tensor(Negate.apply(negate(x * scale)), "scaled")

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0], (grad * ctx.x).sum()


class Negate(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return -x

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, grad):
        return -grad


scale, negate = Scale.apply, Negate.apply


def described(graph):
    nodes = [(node.op, node.phase, node.function, node.forward, node.autograd) for node in graph.nodes]
    calls = [
        (call.name, call.parent and call.parent.name, len(call.saved), list(call.attributes)) for call in graph.calls
    ]
    return (
        nodes,
        calls,
        {name: graph.producers(each[0]) and graph.producers(each[0])[0].op for name, each in graph.markers.items()},
    )


@pytest.mark.parametrize("source", ["recorded", "traced"])
def test_a_function_is_followed_through_an_alias_taken_before_the_capture(source):
    def graph_of(function):
        args = torch.ones(3, requires_grad=True), torch.tensor(2.0, requires_grad=True)
        if source == "traced":
            return gradcapture.trace(function, args)
        with gradcapture.capture(strict=True, formats=[]) as capture:
            function(*args).backward()
        assert args[0].grad.tolist() == [-2] * 3 and args[1].grad == -3
        return capture.graph

    owners = Scale, Negate, torch.autograd.Function, torch.autograd.function.BackwardCFunction
    before = [dict(vars(owner)) for owner in owners]
    aliased = graph_of(lambda x, s: negate(scale(x + 1, s) - s).sum())
    assert described(aliased) == described(graph_of(lambda x, s: Negate.apply(Scale.apply(x + 1, s) - s).sum()))
    assert [call.name for call in aliased.calls] == ["Scale", "Negate", "Negate", "Negate"]
    assert {node.function for node in aliased.nodes if node.phase == "backward"} == {"Scale", "Negate", None}
    assert set(aliased.markers) == {"scale", "scale.grad", "scaled", "scaled.grad"}
    assert [dict(vars(owner)) for owner in owners] == before


@pytest.mark.parametrize("function", [lambda x: Negate.apply(x).sum(), lambda x: negate(x).sum()], ids=["own", "alias"])
def test_a_capture_does_not_change_how_a_function_is_compiled(function):
    def graphs(*captured):
        found, x = [], torch.ones(2, requires_grad=True)
        torch.compiler.reset()
        run = torch.compile(function, backend=lambda graph, _: found.append(graph.code) or graph, fullgraph=True)
        for each in captured:
            with gradcapture.capture(strict=True, formats=[]) if each else contextlib.nullcontext():
                (run(x) + run(x)).backward()
        assert x.grad.tolist() == [-6, -6]
        return found

    (plain,) = graphs(False, False, False)
    # Where guards compare a mode's dispatch keys, captured steps share a compilation of their own.
    assert graphs(True, False, True) == graphs(False, True, False) == [plain] * (1 if GUARDS_IGNORE_MODES else 2)
