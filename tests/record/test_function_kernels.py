"""Custom Functions whose kernels go round the dispatcher, as those of apex, Transformer Engine and flash-attn do."""

import math

import numpy
import pytest
import torch
from slices import record, replay, select
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradcapture
from gradcapture.record.tape.measurements import Measurements

unseen = torch._C._DisableTorchDispatch
WORKSPACE = torch.zeros(3, 8)


def into_empty(like, compute):
    result = torch.empty_like(like)
    with unseen():
        result.copy_(compute())
    return result


def into_zeros(like, compute):
    result = torch.zeros_like(like)
    with unseen():
        result.add_(compute())
    return result


def into_zeros_then_cast(like, compute):
    result = torch.zeros_like(like, dtype=torch.float64)
    with unseen():
        result.add_(compute())
    return result.float()


def into_empty_then_cast(like, compute):
    return into_empty(like.double(), compute).float()


def into_empty_then_op(like, compute):
    return into_empty(like, lambda: compute() / 2) * 2


def into_empty_then_op_in_place(like, compute):
    return into_empty(like, lambda: compute() / 2).mul_(2)


def into_flat_empty(like, compute):
    return into_empty(like.flatten(), lambda: compute().flatten()).view(like.shape)


def into_own_memory(like, compute):
    with unseen():
        return compute()


def into_numpy(like, compute):
    with unseen():
        array = compute().tolist()
    return torch.from_numpy(torch.tensor(array).numpy().copy())


def through_a_pointer(like, compute):
    result = like.clone()
    array = result.numpy()
    with unseen():
        array[:] = compute().tolist()
    return result


def into_a_copy(like, compute):
    result = like.clone()
    with unseen():
        result.copy_(compute())
    return result


def masked_in_place(like, compute):
    return into_empty(like, compute).masked_fill_(like > 0.5, 0)


def masked_by_where(like, compute):
    return torch.where(like > 0.5, 0, into_empty(like, compute))


def masked_by_index(like, compute):
    result = into_empty(like, compute)
    result[torch.tensor([0])] = 0
    return result


def padding_zeroed_afterwards(like, compute):
    result = into_empty(like, compute)
    result[-1:].zero_()
    return result


def padding_zeroed_first_then_op(like, compute):
    result = torch.empty_like(like)
    result[:1] = 0
    with unseen():
        result[1:] = compute()[1:]
    return result * 2


def numpy_then_cast(like, compute):
    return torch.from_numpy(computed_in_numpy(like, compute)).to(like)


def numpy_then_copy(like, compute):
    return torch.tensor(computed_in_numpy(like, compute), dtype=like.dtype)


def computed_in_numpy(like, compute):
    zeros = like.detach().numpy() * 0
    with unseen():
        return zeros + compute().tolist()


def with_ops(like, compute):
    return compute()


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, run):
        ctx.save_for_backward(x, weight)
        ctx.run = run
        return run(x, lambda: x * weight)

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return ctx.run(x, lambda: grad * weight), ctx.run(weight, lambda: (grad * x).sum(0)), None


class Model(nn.Module):
    def __init__(self, middle):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Linear(4, 8)
        self.weight = nn.Parameter(torch.randn(8))
        self.last = nn.Linear(8, 1)
        self.middle = middle

    def forward(self, x):
        return self.last(self.middle(self.first(x).tanh(), self.weight))


def scaled_by(run):
    return Model(lambda x, weight: Scale.apply(x, weight, run))


def step_of(model, microbatches=1):
    def step():
        for _ in range(microbatches):
            model(torch.randn(3, 4)).square().sum().backward()

    return step


def without_tensors(model, step, **settings):
    with gradcapture.capture(model, strict=True, formats=[], **settings) as cap:
        step()
    return cap.graph


def kernels(graph):
    return [node for node in graph.nodes if node.opaque]


def assert_selections_hold(graph, model):
    """Each gradient needs the first layer's forward, and replays as autograd computed it."""
    for name, parameter in model.named_parameters():
        part = select(graph, name)
        assert "first" in {node.module for node in part.nodes if node.phase == "forward"}
        if graph.replayable:
            assert torch.equal(replay(part).gradients[name], getattr(parameter, "main_grad", parameter.grad))
    assert ("last", "backward") in {(node.module, node.phase) for node in select(graph, "first.weight").nodes}


SEEN_WITHOUT_TENSORS = [
    *(into_empty, into_zeros, into_zeros_then_cast, into_empty_then_cast, into_empty_then_op),
    *(into_empty_then_op_in_place, into_flat_empty, into_own_memory, into_numpy, through_a_pointer),
    *(masked_in_place, masked_by_where, masked_by_index, padding_zeroed_afterwards, padding_zeroed_first_then_op),
    *(numpy_then_cast, numpy_then_copy),
]


@pytest.mark.parametrize("run", [*SEEN_WITHOUT_TENSORS, into_a_copy])
def test_a_kernel_is_a_node_from_its_functions_inputs_to_its_outputs(run):
    model = scaled_by(run)
    graph = record(model, step_of(model))
    assert graph.gaps == []
    assert {(node.op, node.phase, node.function) for node in kernels(graph)} == {
        ("function.Scale", "forward", "Scale"),
        ("function.ScaleBackward", "backward", "Scale"),
    }
    assert replay(graph).not_recomputed == kernels(graph)
    assert_selections_hold(graph, model)


@pytest.mark.parametrize("run", SEEN_WITHOUT_TENSORS)
def test_most_kernels_show_without_saved_tensors(run):
    model = scaled_by(run)
    graph = without_tensors(model, step_of(model))
    assert graph.gaps == []
    assert_selections_hold(graph, model)


def test_one_node_in_each_direction_which_every_reader_takes(tmp_path):
    model = scaled_by(into_empty)
    with gradcapture.capture(model, dir=str(tmp_path / "out"), tensors=True, strict=True) as cap:
        step_of(model)()
    forward, backward = kernels(cap.graph)
    (call,) = cap.graph.calls
    assert (forward.reads, forward.writes) == (call.inputs[:2], call.outputs)
    assert backward.writes == call.grad_inputs[:2] and backward.forward == forward.id
    assert {value.storage for value in backward.reads} == {value.storage for value in (*call.grad_outputs, *call.saved)}
    assert list(gradcapture.check(gradcapture.load(cap.dir))) == []
    assert replay(gradcapture.functionalize(cap.graph)) and gradcapture.to_fx(cap.graph)


class Norm(torch.autograd.Function):
    """Its kernel takes a temporary tensor, and leaves a by-product with which ops compute in backward."""

    @staticmethod
    def forward(ctx, x, weight):
        result = torch.empty_like(x)
        inverse = x.new_empty(len(x), 1)
        squares = x.square()
        with unseen():
            inverse.copy_(squares.sum(1, keepdim=True).rsqrt())
            result.copy_(x * inverse * weight)
        del squares
        ctx.save_for_backward(x, weight, inverse)
        return result

    @staticmethod
    def backward(ctx, grad):
        x, weight, inverse = ctx.saved_tensors
        return grad * weight * inverse, (grad * x * inverse).sum(0)


def test_a_kernel_reads_temporaries_and_writes_what_is_saved():
    model = Model(Norm.apply)
    graph = record(model, step_of(model))
    (node,) = kernels(graph)
    assert graph.gaps == [] and [value.shape for value in node.writes] == [(3, 8), (3, 1)]
    assert "aten.pow.Tensor_Scalar" in {producer.op for producer in graph.producers(node)}
    assert_selections_hold(graph, model)


def test_a_kernel_reads_what_checkpointing_recomputed():
    model = Model(lambda x, weight: checkpoint(lambda: Scale.apply(x.sin(), weight, into_empty), use_reentrant=False))
    graph = record(model, step_of(model))
    _, recomputed = (node for node in graph.nodes if node.op == "aten.sin.default")
    assert [node for node in graph.producers(kernels(graph)[-1]) if node.op == recomputed.op] == [recomputed]
    assert_selections_hold(graph, model)


def test_a_recomputation_that_stops_in_a_function_keeps_its_kernel():
    model = Model(lambda x, weight: checkpoint(Norm.apply, x, weight, use_reentrant=False))
    graph = record(model, step_of(model))
    assert [node.op for node in kernels(graph)] == ["function.Norm"] * 2 and graph.gaps == []
    assert_selections_hold(graph, model)


class Doubles(torch.autograd.Function):
    """Forward fills a buffer that outlives the step, and backward works in place, as Megatron's softmax does."""

    @staticmethod
    def forward(ctx, x):
        with unseen():
            WORKSPACE.data.copy_(2 * x)
        return WORKSPACE.detach()

    @staticmethod
    def backward(ctx, grad):
        with unseen():
            grad.mul_(2)
        return grad


def test_kernels_that_reuse_memory():
    model = Model(lambda x, weight: Doubles.apply(x).clone() * weight)
    graph = record(model, step_of(model, microbatches=2))
    assert [node.op for node in kernels(graph)] == ["function.Doubles", "function.DoublesBackward"] * 2
    assert graph.gaps == []
    assert_selections_hold(graph, model)


class Ordinary(torch.autograd.Function):
    """It returns, in turn: an input, a tensor that it kept, zeros, a literal, and `empty` memory that ops filled."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.kept = {"gradients": [x.cos()]}
        filled = torch.empty_like(x)
        filled[:1] = x[:1]
        torch.mul(x[1:], 2, out=filled[1:])
        return x, filled, torch.zeros_like(x) + x, torch.tensor(0.5), torch.empty(0)

    @staticmethod
    def backward(ctx, *grads):
        return ctx.kept["gradients"][0], torch.zeros(8)


def interleaved(like, compute):
    result = torch.empty_like(like)
    result[..., ::2] = compute()[..., ::2]
    result[..., 1::2] = result[..., ::2] * 2
    return result


def begun_then_scattered(like, compute):
    result = torch.empty_like(like)
    result[0] = 0
    result[torch.arange(1, len(like))] = compute()[1:]
    return result


def with_spare_room(like, compute):
    result = like.new_empty(2 * len(like), *like.shape[1:])[: len(like)]
    return result.copy_(compute() * torch.from_numpy(numpy.ones(8, "f")))


OF_OPS = [with_ops, interleaved, begun_then_scattered, with_spare_room]


@pytest.mark.parametrize("settings", [{"tensors": True}, {}, {"stats": "none"}])
@pytest.mark.parametrize(
    "middle",
    [lambda *args: sum(Ordinary.apply(*args)[:4]), *(lambda *args, run=run: Scale.apply(*args, run) for run in OF_OPS)],
)
def test_a_function_of_ops_has_no_such_node(middle, settings):
    model = Model(middle)
    graph = without_tensors(model, step_of(model, microbatches=2), **settings)
    assert kernels(graph) == [] and graph.gaps == []


STAND_INS = {
    "none": lambda weight: None,
    "zeros": torch.zeros_like,
    "garbage": lambda weight: into_empty(weight, lambda: torch.full_like(weight, math.nan)),
}


class Accumulating(torch.autograd.Function):
    """Megatron's `gradient_accumulation_fusion`. `add` says how the weight's gradient gets into `main_grad`."""

    @staticmethod
    def forward(ctx, x, weight, add, stand_in):
        ctx.save_for_backward(x, weight)
        ctx.add = add
        ctx.stand_in = stand_in
        return x * weight

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        if ctx.add == "kernel":
            with unseen():
                weight.main_grad.add_((grad * x).sum(0))
        elif ctx.add == "op":
            weight.main_grad.add_((grad * x).sum(0))
        return grad * weight, STAND_INS[ctx.stand_in](weight), None, None


def accumulating(add, stand_in="zeros"):
    model = Model(lambda x, weight: Accumulating.apply(x, weight, add, stand_in))
    bucket = torch.ones(16)
    model.weight.main_grad = bucket[8:]
    passes = step_of(model, microbatches=2)

    def step():
        bucket.zero_()
        passes()
        bucket.div_(2)  # as a reduction would, so that the gradient's own fingerprint shows nothing

    return model, step


@pytest.mark.parametrize("tensors", [False, True])
@pytest.mark.parametrize("stand_in", STAND_INS)
def test_a_kernel_that_adds_into_main_grad_is_a_node_and_a_gap(stand_in, tensors, tmp_path):
    model, step = accumulating("kernel", stand_in)
    graph = without_tensors(model, step, tensors=tensors, dir=str(tmp_path / "out"))
    main_grad = graph.gradients["weight"].value
    assert [main_grad in node.writes and main_grad in node.reads for node in kernels(graph)] == [True, True]
    assert [(gap.kind, gap.node) for gap in graph.gaps] == [("unseen_write", kernels(graph)[0].id)]
    assert {finding.severity for finding in gradcapture.check(gradcapture.load(tmp_path / "out"))} == {"note"}
    if tensors:
        assert torch.equal(replay(graph).gradients["weight"], model.weight.main_grad)
    assert {"first", "last"} <= {node.module for node in select(graph, "weight").nodes}


@pytest.mark.parametrize("add", ["op", "never"])
def test_main_grad_that_no_kernel_changed_has_no_node(add):
    graph = record(*accumulating(add))
    assert kernels(graph) == [] and graph.gaps == []


class TestWhereFingerprintsComeLate:
    """On a device they are known only when the step ends."""

    @pytest.fixture(autouse=True)
    def _late(self, monkeypatch):
        monkeypatch.setattr(Measurements, "differ", lambda *args, **kwargs: None)

    def test_zeros_that_a_kernel_filled_are_a_gap(self):
        model = scaled_by(into_zeros)
        graph = without_tensors(model, step_of(model))
        assert kernels(graph) == [] and [gap.kind for gap in graph.gaps] == ["unseen_write"] * 2

    def test_true_zeros_are_none(self):
        model = Model(lambda *args: sum(Ordinary.apply(*args)[:4]))
        assert without_tensors(model, step_of(model)).gaps == []

    @pytest.mark.parametrize(("add", "nodes", "gaps"), [("kernel", 2, 1), ("never", 2, 0), ("op", 0, 0)])
    def test_a_stand_in_gradient_is_taken_to_mean_a_kernel(self, add, nodes, gaps):
        graph = without_tensors(*accumulating(add))
        assert (len(kernels(graph)), len(graph.gaps)) == (nodes, gaps)
