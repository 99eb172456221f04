"""Promise 2: a graph is complete, or says where it is not."""

import ctypes
import textwrap
import threading

import numpy
import pytest
import torch
from launching import cli, python
from torch import nn

import gradcapture


def capture(model=None):
    return gradcapture.capture(model, tensors=True, strict=True, formats=[])


def through_numpy(x):
    y = x + 1
    y.numpy()[0] = 7
    return y


def through_a_pointer(x):
    y = x + 1
    ctypes.c_float.from_address(y.data_ptr()).value = 7
    return y


def like_an_extension(x):
    y = torch.empty_like(x)
    with torch._C._DisableTorchDispatch():
        y.fill_(7)
    return y.double()


@pytest.mark.parametrize("write", [through_numpy, through_a_pointer, like_an_extension])
def test_an_unseen_write_is_a_gap_and_replay_feeds_it_back(write, tmp_path):
    w = torch.ones(3, requires_grad=True)
    with capture({"w": w}) as cap:
        (write(torch.zeros(3)) * w).sum().backward()
    (gap,) = cap.graph.gaps
    assert gap.kind == "unseen_write" and not cap.graph.complete
    result = gradcapture.replay(cap.graph)
    assert result.ok and result.gradients["w"][0] == 7 and result.not_recomputed == [cap.graph.node(gap.node)]


def test_every_command_shows_a_gap(tmp_path):
    with capture() as cap:
        through_numpy(torch.zeros(3)).sum()
    for command in ("info", "show", "replay"):
        assert "other than a torch op" in cli(command, cap.dir, cwd=tmp_path).stdout


def test_ordinary_uses_of_numpy_and_empty_are_no_gaps():
    with capture() as cap:
        x = torch.ones(2, 2, 2)
        x.numpy().sum()
        x.add_(1).numpy()
        torch.baddbmm(torch.empty(2, 2, 2), x, x, beta=0).sum()
        torch.empty(2).index_put_((torch.tensor([0, 1]),), torch.ones(2)).sum()
        torch.empty(2).scatter(0, torch.tensor([0, 1]), 1.0).sum()
        torch.empty(2).double().fill_(1).sum()
    assert cap.graph.gaps == []


def test_a_weight_that_changes_without_an_op_is_a_gap():
    model = nn.Linear(2, 2)
    with gradcapture.capture(model) as cap:
        model(torch.ones(2)).sum().backward()
        with torch._C._DisableTorchDispatch():
            model.bias.data.add_(1)
    assert [gap.message for gap in cap.graph.gaps] == ["parameter bias changed, and no op in this graph changed it"]


@pytest.mark.parametrize("tensors", [False, True])
@pytest.mark.parametrize("refilled", [None, "input", "labels"])
def test_a_batch_from_numpy_that_is_filled_again_is_a_gap_and_replays(refilled, tensors):
    arrays = {"input": numpy.ones((3, 4), "f"), "labels": numpy.ones((3, 2), "f")}
    x, labels = map(torch.from_numpy, arrays.values())
    model = nn.Linear(4, 2)
    with gradcapture.capture(model, tensors=tensors, strict=True, formats=[]) as cap:
        for _ in range(2):
            (model(x) - labels).square().sum().backward()
            if refilled:
                arrays[refilled] += 1
    assert [gap.kind for gap in cap.graph.gaps] == ["unseen_write"] * bool(refilled)
    if tensors:
        result = gradcapture.replay(cap.graph)
        assert result.ok and torch.equal(result.gradients["weight"], model.weight.grad)


@pytest.mark.filterwarnings("ignore:index_reduce")
def test_ops_that_do_without_the_contents_of_an_empty_tensor_leave_no_gap():
    index = torch.arange(3)
    with gradcapture.capture(tensors=True, strict=True, formats=[]) as cap:
        torch.empty(3).bernoulli(0.5)
        torch.empty(3).put(index, torch.ones(3))
        torch.empty(3).index_reduce(0, index, torch.ones(3), "amax", include_self=False)
    assert cap.graph.gaps == [] and gradcapture.replay(cap.graph).ok


@pytest.mark.parametrize("filled", [False, True])
def test_empty_memory_that_is_joined_to_a_tensor_is_padding_unless_it_has_changed(filled):
    with gradcapture.capture(tensors=True, strict=True, formats=[]) as cap:
        blank = torch.empty(64)
        if filled:
            with torch._C._DisableTorchDispatch():
                blank.view(torch.int32).add_(1)
        gradcapture.log_tensor(torch.cat([torch.ones(2), blank]), "joined")
    assert [gap.kind for gap in cap.graph.gaps] == ["unseen_write"] * filled
    replayed = gradcapture.replay(cap.graph).markers["joined"][0]
    assert torch.equal(replayed[2:].view(torch.int32), blank.view(torch.int32))


def test_a_gradient_that_no_op_wrote_is_a_gap_at_the_backward_kernel_that_reads_it():
    def filled_by_a_kernel(gradient):
        result = torch.empty_like(gradient)
        with torch._C._DisableTorchDispatch():
            result.copy_(gradient)
        return result

    model = nn.Linear(4, 2)
    with gradcapture.capture(model, tensors=True, strict=True, formats=[]) as cap:
        hidden = model(torch.ones(3, 4)).tanh()
        hidden.register_hook(filled_by_a_kernel)
        hidden.square().sum().backward()
    assert [gap.kind for gap in cap.graph.gaps] == ["unseen_write"] and gradcapture.replay(cap.graph).ok


def doubled(tensor):
    with torch._C._DisableTorchDispatch():
        tensor.data.mul_(2)


@pytest.mark.parametrize(
    ("changed", "stats", "named"),
    [
        (None, "ops", None),
        ("input", "params", "input input@1"),
        ("buffer", "params", "buffer level"),
        ("marker", "params", "marker hidden"),
        ("gradient", "ops", "the gradient of weight"),
        ("updated weight", "ops", "parameter weight"),
    ],
)
def test_a_fingerprint_that_contradicts_the_dataflow_is_a_gap(changed, stats, named):
    model = nn.Linear(4, 2, bias=False)
    model.register_buffer("level", torch.ones(2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    x = torch.randn(3, 4)

    def maybe_change(kind, tensor):
        if kind == changed:
            doubled(tensor)

    with gradcapture.capture(model, stats=stats, strict=True, formats=[]) as cap:
        model(x).sum().backward()
        maybe_change("input", x)
        hidden = gradcapture.log_tensor(model(x), "hidden")
        maybe_change("marker", hidden)
        maybe_change("buffer", model.level)
        model.weight.register_post_accumulate_grad_hook(lambda weight: maybe_change("gradient", weight.grad))
        gradcapture.log_tensor(hidden, "hidden").sum().backward()
        optimizer.step()
        maybe_change("updated weight", model.weight)
    expected = [f"{named} changed, and no op in this graph changed it"] if named else []
    assert [gap.message for gap in cap.graph.gaps] == expected


def test_a_model_called_on_another_thread_is_a_gap():
    model = nn.Linear(2, 2)
    with capture(model) as cap:
        thread = threading.Thread(target=model, args=(torch.ones(2),))
        thread.start()
        thread.join()
    assert [gap.kind for gap in cap.graph.gaps] == ["other_thread"]


KERNEL = """
    import gc, torch, triton, triton.language as tl, gradcapture

    if torch.__version__ < "2.10":  # The interpreter leaves storages in cyclic garbage: see docs/support.md.
        gc.disable()

    @triton.jit
    def double(source, target, N: tl.constexpr):
        offsets = tl.arange(0, N)
        pointers = target + offsets
        tl.store(pointers, tl.load(source + offsets) * 2)

    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            y = torch.empty_like(x)
            double[(1,)](x, y, N=4)
            return y

        @staticmethod
        def backward(ctx, grad):
            return grad * 2

    w = torch.arange(4.0, device=DEVICE).requires_grad_()
    with gradcapture.capture(dir="out", tensors=True, strict=True):
        Double.apply(w).pow(2).sum().backward()
"""


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_triton_launch_is_a_node_with_its_tensors(tmp_path, device):
    pytest.importorskip("triton")
    (tmp_path / "kernel.py").write_text(textwrap.dedent(KERNEL).replace("DEVICE", repr(device)))
    python("kernel.py", cwd=tmp_path, env={"TRITON_INTERPRET": "1"} if device == "cpu" else None)
    graph = gradcapture.load("out").graph()
    (node,) = (node for node in graph.nodes if node.opaque)
    assert (node.op, node.function, node.args[2], graph.gaps) == ("triton.double", "Double", 4, [])
    assert node.args[0] is graph.parameters["w"].value and node.writes == (node.args[1],)
    result = gradcapture.replay(graph)
    assert result.ok and result.not_recomputed == [node] and result.gradients["w"].tolist() == [0, 8, 16, 24]
