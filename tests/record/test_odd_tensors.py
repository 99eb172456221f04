"""Tensors that are more, or less, than a window on memory: wrapper subclasses, zero tensors and nested tensors."""

import pytest
import torch
from slices import record, replay, select
from torch import nn
from torch.autograd import forward_ad
from torch.utils._pytree import tree_map_only

import gradcapture
from gradcapture.record.tape import measurements
from gradcapture.torchapi.fingerprint.device import fingerprint

aten = torch.ops.aten
pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")


class Sealed(torch.Tensor):
    """A weight kept as `data / scale`, which does not say what it holds."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, scale, stored):
        return torch.Tensor._make_wrapper_subclass(cls, stored.shape, dtype=torch.float32)

    def __init__(self, scale, stored):
        self.scale = scale
        self.stored = stored

    @classmethod
    def of(cls, weight, dtype):
        scale = weight.abs().amax() / 127
        return cls(scale, (weight / scale).to(dtype))

    def plain(self):
        return self.stored.float() * self.scale

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func is aten.detach.default:
            return cls(args[0].scale, args[0].stored)
        if func is aten.add_.Tensor:
            args[0].stored.copy_(args[0].plain().add(args[1], **kwargs or {}) / args[0].scale)
            return args[0]
        return func(*tree_map_only(cls, cls.plain, args), **kwargs or {})


class Quantized(Sealed):
    def __tensor_flatten__(self):
        return ["scale", "stored"], None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return Quantized(inner["scale"], inner["stored"])


def with_wrapped_weight(kind, dtype=torch.int8, trainable=False):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2))
    model[2].weight = nn.Parameter(kind.of(model[2].weight.detach(), dtype), requires_grad=trainable)
    return model


def train(model, folder):
    optimizer = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], lr=0.1, foreach=False)
    settings = {"dir": str(folder / "out"), "tensors": True, "strict": True, "formats": [], "steps": [1]}
    with gradcapture.attach(model, optimizer, settings):
        for _ in range(2):
            optimizer.zero_grad()
            model(torch.randn(3, 4)).square().sum().backward()
            optimizer.step()
    return gradcapture.load(folder / "out")


def faults(run):
    return [finding for finding in gradcapture.check(run) if finding.severity != "note"]


@pytest.mark.parametrize("trainable", [False, True])
@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_a_wrapper_subclass_goes_by_its_data_and_its_scale_is_a_buffer(dtype, trainable, tmp_path):
    model = with_wrapped_weight(Quantized, dtype, trainable)
    run = train(model, tmp_path)
    graph = run.graph()
    assert graph.gaps == [] and faults(run) == []
    assert graph.parameters["2.weight"].after.stats.hash == fingerprint(model[2].weight.stored).hash
    assert graph.buffers["2.weight.scale"].stats.sum == model[2].weight.scale.item()
    assert torch.equal(replay(graph).parameters["2.weight"].float(), model[2].weight.stored.float())
    assert torch.equal(replay(select(graph, "0.weight")).gradients["0.weight"], model[0].weight.grad)
    assert ("2.weight" in graph.gradients) == trainable


@pytest.mark.parametrize("trainable", [False, True])
def test_a_wrapper_that_hides_its_data_costs_its_fingerprint_and_a_gap(trainable, tmp_path):
    model = with_wrapped_weight(Sealed, trainable=trainable)
    run = train(model, tmp_path)
    graph = run.graph()
    (gap,) = graph.gaps
    assert gap.kind == "unreadable_tensor" and "Sealed" in gap.message
    assert [name for name, state in graph.parameters.items() if state.stats is None] == ["2.weight"]
    assert torch.equal(replay(graph).gradients["0.weight"], model[0].weight.grad)
    assert faults(run) == []


@pytest.mark.filterwarnings("ignore:.*quantize_per_tensor")
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8),
        lambda: torch.ones(2).to_mkldnn(),
        lambda: torch.ones(2, dtype=torch.uint8).view(torch.float4_e2m1fn_x2),
    ],
    ids=["quantized", "onednn", "packed"],
)
def test_a_buffer_that_cannot_be_measured_costs_its_fingerprint_and_a_gap(make):
    model = nn.Linear(2, 2)
    model.register_buffer("odd", make())
    graph = record(model, lambda: model(torch.ones(2)).sum().backward())
    assert {gap.kind for gap in graph.gaps} == {"unreadable_tensor"}
    assert graph.buffers["odd"].stats is None and graph.gradients["bias"].stats.sum == 2


def test_no_memory_for_a_fingerprint_costs_that_one_and_a_gap(monkeypatch):
    def out_of_memory(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(measurements, "fingerprint", out_of_memory)
    model = nn.Linear(2, 2)
    model.register_buffer("phases", torch.ones(2, dtype=torch.complex64))  # numpy measures the others
    graph = record(model, lambda: model(torch.ones(2)).sum().backward())
    assert [gap.message for gap in graph.gaps] == ["a complex64 tensor could not be measured (OutOfMemoryError)"]
    assert graph.buffers["phases"].stats is None and replay(graph)


def jvp(model, x):
    return torch.func.jvp(model, (x,), (torch.ones_like(x),))[1]


def dual(model, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x, torch.ones_like(x)))).tangent


def hessian(model, x):
    return torch.func.hessian(lambda row: model(row).sum())(x[0])


def penalty(model, x):
    return torch.autograd.grad(model(x).abs().sum(), x, create_graph=True)[0].square()


def sign(model, x):
    return model(x) + gradcapture.log_tensor(x * 2, "signed").sgn()


@pytest.mark.parametrize("function", [jvp, dual, hessian, penalty, sign])
def test_zero_tensors_are_recorded_and_replay(function):
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    x = torch.randn(3, 4, requires_grad=True)
    graph = record(model, lambda: function(model, x).sum().backward())
    assert graph.gaps == [] and "aten._efficientzerotensor.default" in {node.op for node in graph.nodes}
    for each in (graph, select(graph, "0.weight")):
        assert torch.equal(replay(each).gradients["0.weight"], model[0].weight.grad)


@pytest.mark.parametrize("made_in_step", [False, True])
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
def test_nested_tensors_replay(layout, made_in_step):
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(inplace=layout is torch.strided), nn.Linear(8, 4))
    rows = [torch.randn(2, 8), torch.randn(4, 8)]
    given = torch.nested.nested_tensor(rows, layout=layout)

    def step():
        x = torch.nested.as_nested_tensor(rows, layout=layout) if made_in_step else given
        model(x).to_padded_tensor(0.0).square().sum().backward()

    graph = record(model, step)
    assert graph.gaps == [] and graph.inputs["input"].stats.sum == pytest.approx(torch.cat(rows).double().sum().item())
    for each in (graph, select(graph, "0.weight")):
        assert torch.equal(replay(each).gradients["0.weight"], model[0].weight.grad)


def test_a_teacher_that_packs_its_batch_into_a_nested_tensor_replays():
    teacher = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1).eval()
    student = nn.Linear(8, 8)
    x = torch.randn(2, 3, 8)
    padding = torch.tensor([[False, False, True], [False, False, False]])

    def step():
        with torch.no_grad():
            target = teacher(x, src_key_padding_mask=padding)
        (student(x) - target).square().sum().backward()

    graph = record(student, step)
    assert any(value.layout == "nested" for node in graph.nodes for value in node.outputs)
    assert graph.gaps == [] and replay(graph)
