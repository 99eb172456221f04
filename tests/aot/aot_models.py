"""Models that the tests of `trace` and of the compile backend share, and ways to check a graph against eager."""

import contextlib
import copy
import inspect

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import gradcapture
from gradcapture.passes.validate import validate

HAS_ANNOTATE = hasattr(torch.fx.traceback, "annotate")
needs_annotate = pytest.mark.skipif(not HAS_ANNOTATE, reason="this torch has no torch.fx.traceback.annotate")
annotate = torch.fx.traceback.annotate if HAS_ANNOTATE else contextlib.nullcontext


class Lin(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w, b):
        w = gradcapture.log_tensor(w, "weight")
        ctx.save_for_backward(x, w)
        return x @ w.t() + b

    @staticmethod
    def backward(ctx, grad):
        x, w = ctx.saved_tensors
        return grad @ w, grad.t() @ x, grad.sum(0) + 5


class WithLin(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.randn(4, 4)), nn.Parameter(torch.randn(4))
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        hidden = gradcapture.log_tensor(self.linear(x), "hidden")
        return (Lin.apply(hidden, self.weight, self.bias) + hidden).mean()


class ConvNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(1, 3, 3, padding=1), nn.BatchNorm2d(3)

    def forward(self, x):
        return self.norm(self.conv(x)).relu()


class Stages(nn.Module):
    """Each stage has ops that no other part has, so that the op alone says which annotation is right."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(3, 3)

    def forward(self, x):
        with annotate({"pp_stage": 0}):
            y = self.first(x)
        y = y.tanh()
        with annotate({"pp_stage": 1}), annotate({"fsdp_bucket": "a"}):
            y = y.sigmoid()
        return y.sum()


def check_stages(graph):
    first, second = {"pp_stage": 0}, {"pp_stage": 1, "fsdp_bucket": "a"}
    expected = {"t": first, "addmm": first, "mm": first, "view": first, "sigmoid": second, "sigmoid_backward": second}
    found = set()
    for node in graph.nodes:
        name = node.op.split(".")[1]
        if name != "detach":
            assert node.annotations == (first if node.op == "aten.sum.dim_IntList" else expected.get(name, {})), node
            found.add((name, node.phase))
    assert {("addmm", "forward"), ("mm", "backward"), ("tanh_backward", "backward")} <= found
    assert ("sigmoid_backward", "backward") in found


def ops(graph, phase=None):
    return [node.op.split(".")[1] for node in graph.nodes if phase in (None, node.phase)]


def mean_backward():
    """The two ops, in the order in which this torch runs them."""
    loss = torch.ones(2, requires_grad=True).mean()
    graph = make_fx(lambda grad: loss.grad_fn(grad))(torch.ones(())).graph
    found = [node.target.__name__.partition(".")[0] for node in graph.nodes if node.op == "call_function"]
    assert sorted(found) == ["div", "expand"]
    return found


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(index for index, line in enumerate(lines) if text in line)


def check_lin(graph):
    """The graph shows the marker, and the `+ 5` as an op of Lin's backward, with its line."""
    validate(graph)
    (marker,) = graph.markers["weight"]
    assert (marker.value, marker.function) == (graph.parameters["weight"].value, "Lin")
    (five,) = (node for node in graph.nodes if node.op == "aten.add.Tensor" and node.args[1] == 5)
    assert (five.function, five.phase, five.result) == ("Lin", "backward", graph.gradients["bias"].value)
    assert (five.source.file, five.source.line) == (__file__, line_of(Lin.backward, "+ 5"))
    assert graph.node(five.forward).function == "Lin"
    assert [node.op.split(".")[1] for node in graph.nodes if node.function and node.phase == "forward"] == [
        "t",
        "mm",
        "add",
    ]
    (call,) = graph.calls
    assert set(call.saved) == {graph.markers["hidden"][0].value, marker.value}
    assert graph.markers["weight.grad"][0].value is graph.gradients["weight"].value
    assert {node.module for node in graph.nodes if node.op == "aten.addmm.default"} == {"linear"}
    assert not any(node.recompute for node in graph.nodes)


def eager(model, inputs, call, outputs_of=lambda result: {"output": result}):
    """Run a copy of the model, and backward from random tangents. Returns what a joint graph takes and gives."""
    model = copy.deepcopy(model)
    taken = {name: tensor.detach().clone() for name, tensor in (model.state_dict() | inputs).items()}
    leaves = {name: tensor.detach().clone().requires_grad_(tensor.requires_grad) for name, tensor in inputs.items()}
    outputs = outputs_of(call(model, **leaves))
    tangents = {name: torch.randn_like(output) for name, output in outputs.items() if output.requires_grad}
    torch.autograd.backward([outputs[name] for name in tangents], list(tangents.values()))
    gradients = {f"{n}.grad": t.grad for n, t in (*model.named_parameters(), *leaves.items()) if t.grad is not None}
    taken |= {f"{name}.tangent": tangent for name, tangent in tangents.items()}
    return taken, outputs | gradients, dict(model.named_buffers())


def check_against_eager(graph, model, inputs, call=lambda model, x: model(x), exact=True, **options):
    """The graph alone, run through `to_fx`, gives eager's outputs, gradients and buffers."""
    validate(graph)
    taken, expected, buffers = eager(model, inputs, call, **options)
    tolerance = {"rtol": 0, "atol": 0} if exact else {}
    torch.testing.assert_close(gradcapture.to_fx(graph)(**taken), expected, **tolerance)
    torch.testing.assert_close({name: taken[name] for name in buffers}, buffers, **tolerance)
