"""Tracers and exporters run the model, in or beside a captured step. They must not notice us, nor we them."""

import io
import re

import pytest
import torch
from torch import fx, nn
from torch.fx.experimental.proxy_tensor import make_fx

import gradcapture

X = torch.ones(3, 4)
trace_module = getattr(torch.jit, "trace_module", None)
needs_torchscript = pytest.mark.skipif(trace_module is None, reason="this torch has no TorchScript")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(4, 4), nn.Linear(4, 2)

    def forward(self, x):
        return self.last(gradcapture.log_tensor(self.first(x).relu() * 2, "hidden"))


def code(module):
    """Without comments, and the numbers by which TorchScript tells classes of one name apart."""
    return re.sub(r"___torch_mangle_\d+\.| *#.*", "", str(module.inlined_graph))


def exported(model, strict):
    return torch.export.export(model, (X,), strict=strict).graph_module.code


def onnx_bytes(model, dynamo):
    onnx = pytest.importorskip("onnx")
    if dynamo:
        pytest.importorskip("onnxscript")
        torch.onnx.export(model, (X,), dynamo=True, verbose=False, optimize=False).save("model.onnx")
    else:
        torch.onnx.export(model, (X,), "model.onnx", dynamo=False)
    graph = onnx.load("model.onnx").graph
    return [(node.op_type, *node.input) for node in graph.node], [each.raw_data for each in graph.initializer]


def tensorboard_graph(model):
    pytest.importorskip("tensorboard")
    from torch.utils.tensorboard import SummaryWriter

    nodes = []
    with SummaryWriter("events") as writer:
        writer.file_writer.add_graph = lambda profile: nodes.extend(profile[0].node)
        writer.add_graph(model, X)
    return [node.op for node in nodes]


def whole_step(model, mode):
    def step(x):
        return torch.autograd.grad(model(x).sum(), model.first.weight)

    return make_fx(step, tracing_mode=mode, _allow_non_fake_inputs=True)(X).code


TRACERS = {
    "jit.trace": lambda model: code(torch.jit.trace(model, X)),
    "jit.trace by keyword": lambda model: code(torch.jit.trace(model, example_kwarg_inputs={"x": X})),
    "jit.trace of a function": lambda model: code(torch.jit.trace(lambda x: x.sin() * 2, X)),
    "trace_module imported earlier": lambda model: code(trace_module(model, {"forward": X})),
    "jit.script": lambda model: code(torch.jit.script(model)),
    "symbolic_trace": lambda model: fx.symbolic_trace(model).code,
    "make_fx": lambda model: whole_step(model, "real"),
    "make_fx on fakes": lambda model: whole_step(model, "fake"),
    "export": lambda model: exported(model, strict=False),
    "strict export": lambda model: exported(model, strict=True),
    "Dynamo's export": lambda model: torch._dynamo.export(model)(X).graph_module.code,
    "onnx by TorchScript": lambda model: onnx_bytes(model, dynamo=False),
    "onnx": lambda model: onnx_bytes(model, dynamo=True),
    "add_graph": tensorboard_graph,
}
SLOW = {"export", "strict export", "Dynamo's export", "onnx"}
BY_TORCHSCRIPT = {name for name in TRACERS if "jit" in name or "trace_module" in name} | {
    "onnx by TorchScript",
    "add_graph",
}


def marks(name):
    return [pytest.mark.slow] * (name in SLOW) + [needs_torchscript] * (name in BY_TORCHSCRIPT)


def train(tracer, folder=None):
    """Traces before the loop, inside a captured step, between steps, and where step 2 would begin."""
    torch.manual_seed(0)
    model = Model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    config = {"dir": folder, "steps": [0, 2], "tensors": True, "formats": [], "strict": True}
    hook = folder and gradcapture.attach(model, optimizer, config)
    try:
        artefacts = [tracer(model)]
        for index in range(2):
            loss = model(X).square().sum()
            if index == 0:
                artefacts.append(tracer(model))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        artefacts.append(tracer(model))
    finally:
        if hook:
            hook.close()
    return artefacts, [param.tolist() for param in model.parameters()]


def described(folder):
    run = gradcapture.load(folder)
    graph = run.graph(0, 0)
    markers = {name: len(occurrences) for name, occurrences in graph.markers.items()}
    return run.steps, graph.gaps, [node.op for node in graph.nodes], markers, list(graph.inputs), list(graph.externals)


@pytest.mark.parametrize("name", [pytest.param(n, marks=marks(n)) for n in TRACERS])
def test_a_tracer_makes_the_same_artefact_and_leaves_no_mark_on_the_capture(name, recwarn):
    tracer = TRACERS[name]
    plain = train(tracer)
    assert train(tracer, "traced") == plain
    assert not [each for each in recwarn if each.category is gradcapture.GradcaptureWarning]
    train(lambda model: None, "untraced")
    assert described("traced") == described("untraced")
    assert gradcapture.replay(gradcapture.load("traced").graph(0, 0)).ok


def test_a_tracer_that_raises_gives_the_step_back():
    model = Model()
    with gradcapture.capture(model, tensors=True, strict=True, formats=[]) as cap:
        loss = model(X).sum()
        with pytest.raises(fx.proxy.TraceError):
            fx.symbolic_trace(lambda x: x if x.sum() > 0 else -x)
        loss.backward()
    assert len(cap.graph.gradients) == 4 and gradcapture.replay(cap.graph).ok


def saved_and_loaded(module):
    file = io.BytesIO()
    torch.jit.save(torch.jit.script(module), file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


@needs_torchscript
@pytest.mark.parametrize(
    "convert",
    [lambda m: torch.jit.script(m), lambda m: torch.jit.trace(m, X), saved_and_loaded],
    ids=["script", "trace", "load"],
)
@pytest.mark.parametrize("whole", [False, True], ids=["submodule", "whole"])
def test_a_torchscript_module_is_captured_with_its_names(convert, whole):
    def run(config):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Sequential(nn.GELU(), nn.Linear(4, 4)))
        names = [name for name, _ in model.named_parameters()]
        if whole:
            model = convert(model)
        else:
            model[1], model[2] = convert(model[1]), convert(model[2])
        optimizer = torch.optim.Adam(model.parameters())
        hook = config and gradcapture.attach(model, optimizer, config)
        for _ in range(5):  # TorchScript profiles its first calls, and then runs another graph
            optimizer.zero_grad()
            model(torch.randn(3, 4)).square().sum().backward()
            optimizer.step()
        if hook:
            hook.close()
        return names, [each.tolist() for each in model.state_dict().values()]

    names, weights = run({"dir": "out", "steps": [0, 1, 3], "tensors": True, "formats": [], "strict": True})
    assert weights == run(None)[1]
    captured = gradcapture.load("out")
    for step in (0, 1, 3):
        graph = captured.graph(0, step)
        assert graph.complete and sorted(graph.gradients) == sorted(names) and "1.running_mean" in graph.buffers
        assert gradcapture.replay(graph).ok
    assert gradcapture.check(captured) == []


@needs_torchscript
def test_a_tracer_that_changes_a_buffer_inside_the_step_leaves_a_gap():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    with gradcapture.capture(model, strict=True, formats=[]) as cap:
        loss = model(torch.randn(3, 4)).sum()
        loss.backward()
        torch.jit.trace(model, X, check_trace=False)
    assert [gap.kind for gap in cap.graph.gaps] == ["unseen_write"]
