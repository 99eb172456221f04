"""What a `capture` block records, checked against eager autograd."""

import inspect
import warnings

import pytest
import torch
from torch import nn

import gradcapture
from gradcapture import log_tensor
from gradcapture.torchapi.fingerprint.device import fingerprint


class Lin(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w, b):
        log_tensor(w, "weight")
        ctx.save_for_backward(x, w)
        return log_tensor(x @ w.t(), "product") + b

    @staticmethod
    def backward(ctx, grad):
        x, w = ctx.saved_tensors
        log_tensor(grad, "incoming")
        return grad @ w, grad.t() @ x, grad.sum(0) + 5


lin = Lin.apply  # taken before any capture, as many libraries do


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.w, self.b = nn.Parameter(torch.randn(3, 4)), nn.Parameter(torch.zeros(3))

    def forward(self, x):
        hidden = log_tensor(self.linear(x).tanh(), "hidden")
        return lin(hidden, self.w, self.b) + self.w.sum()


def capture(model=None, **settings):
    return gradcapture.capture(model, **{"strict": True, "formats": [], **settings})


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(number for number, line in enumerate(lines) if text in line)


def same(snapshot, tensor):
    return snapshot.shape == tensor.shape and snapshot.stats.hash == fingerprint(tensor).hash


@pytest.fixture(scope="module")
def step(tmp_path_factory):
    torch.manual_seed(0)
    model, x = Model(), torch.randn(2, 4, requires_grad=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    before = {name: param.detach().clone() for name, param in model.named_parameters()}
    with capture(model, dir=tmp_path_factory.mktemp("lin"), formats=["code"]) as cap:
        model(x).sum().backward()
        optimizer.step()
    return cap, model, x, before


def test_the_unusual_backward_shows_as_an_op_of_the_function_with_its_line(step):
    cap = step[0]
    (node,) = (node for node in cap.graph.nodes if node.op == "aten.add.Tensor" and node.args[1] == 5)
    assert (node.function, node.phase) == ("Lin", "backward")
    assert (node.source.file, node.source.line) == (__file__, line_of(Lin.backward, "+ 5"))
    assert cap.graph.node(node.forward).function == "Lin"
    folder = cap.dir / "rank0" / "step0"
    assert '"weight"' in (folder / "forward.py").read_text()
    assert "grad.sum(0) + 5" in (folder / "backward.py").read_text()


def test_only_the_functions_own_ops_carry_its_name(step):
    inside = [node.op.split(".")[1] for node in step[0].graph.nodes if node.function == "Lin"]
    assert inside == ["t", "mm", "add", "mm", "t", "mm", "sum", "add"]


def test_what_the_function_saved_is_known(step):
    graph = step[0].graph
    (call,) = graph.calls
    assert call.saved == (graph.markers["hidden"][0].value, graph.parameters["w"].value)
    assert [value.shape for value in call.grad_inputs] == [(2, 4), (3, 4), (3,)]


def test_a_built_in_backward_op_has_its_forward_ops_module_and_line(step):
    graph = step[0].graph
    (node,) = (node for node in graph.nodes if node.op == "aten.tanh_backward.default")
    assert graph.node(node.forward).op == "aten.tanh.default"
    assert node.source.line == line_of(Model.forward, "tanh")
    (matmul,) = (node for node in graph.nodes if node.op == "aten.addmm.default")
    assert {node.module for node in graph.nodes if node.forward == matmul.id} == {"linear"}


def test_named_tensors_are_those_of_eager(step):
    cap, model, x, before = step
    graph = cap.graph
    for name, param in model.named_parameters():
        assert same(graph.parameters[name], before[name]) and same(graph.parameters[name].after, param)
        assert same(graph.gradients[name], param.grad)
    assert same(graph.inputs["x"], x) and same(graph.input_gradients["x"], x.grad)
    assert set(graph.outputs) == {"output", "loss"} and "w.momentum_buffer" in graph.optimizer_state
    assert graph.complete


def test_a_marker_on_a_functions_input_gets_what_that_backward_returned(step):
    cap, model = step[:2]
    markers = cap.graph.markers
    assert set(markers) == {"hidden", "hidden.grad", "weight", "weight.grad", "product", "incoming"}
    assert markers["weight.grad"][0].stats.sum == pytest.approx((model.w.grad - 6).sum().item(), abs=1e-4)
    assert (markers["incoming"][0].phase, markers["incoming"][0].function) == ("backward", "Lin")


def test_log_tensor_returns_the_same_tensor_and_adds_no_op():
    x = torch.ones(3, requires_grad=True)
    assert log_tensor(x, "off") is x and not x._backward_hooks
    with capture() as cap:
        assert log_tensor(x, "on") is x
        assert log_tensor(None, "nothing") is None
    assert cap.graph.nodes == [] and list(cap.graph.markers) == ["on"] and not x._backward_hooks


def test_a_name_used_again_keeps_every_occurrence_with_its_total_gradient():
    layers, kept = nn.ModuleList(nn.Linear(2, 2) for _ in range(2)), []
    with capture(layers) as cap:
        for _ in range(2):
            x = torch.randn(1, 2)
            for layer in layers:
                log_tensor(layer.bias, "bias")
                x = log_tensor(layer(x), "out")
                x.retain_grad()
                kept.append(x)
            (x.sum() + kept[-2].pow(2).sum()).backward()
    markers = cap.graph.markers
    assert all(same(marker, x) for marker, x in zip(markers["out"], kept, strict=True))
    assert all(same(marker, x.grad) for marker, x in zip(markers["out.grad"], kept, strict=True))
    assert [marker.microbatch for marker in markers["out"]] == [0, 0, 1, 1]
    assert [marker.occurrence for marker in markers["bias.grad"]] == [0, 1, 2, 3]


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(x, factor):
        return log_tensor(x * factor, "scaled")

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(output)
        ctx.factor = inputs[1]

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.factor, None


class Outer(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mask = x > 0
        return Scale.apply(x.exp(), 2.0).neg()

    @staticmethod
    def backward(ctx, grad):
        return Scale.apply(grad, 3.0).abs()


def test_nested_and_setup_context_functions():
    x = torch.randn(3, requires_grad=True)
    with capture() as cap:
        Scale.apply(Outer.apply(x), 7.0).sum().backward()
    graph = cap.graph
    seen = [
        (n.op.split(".")[1], n.phase, n.function, n.call.parent and n.call.parent.name) for n in graph.nodes if n.call
    ]
    assert [each for each in seen if each[0] != "detach"] == [
        ("gt", "forward", "Outer", None),
        ("exp", "forward", "Outer", None),
        ("mul", "forward", "Scale", "Outer"),
        ("neg", "forward", "Outer", None),
        ("mul", "forward", "Scale", None),
        ("mul", "backward", "Scale", None),
        ("mul", "backward", "Scale", "Outer"),
        ("abs", "backward", "Outer", None),
    ]
    outer, _, last, _ = graph.calls
    assert list(outer.attributes) == ["mask"] and last.saved == last.outputs
    assert not any(node.recompute for node in graph.nodes)
    assert [marker.occurrence for marker in graph.markers["scaled.grad"]] == [1]  # the one that was a real output
    assert same(graph.gradients["x"], x.grad)


def test_dataflow_follows_bytes_through_views_and_writes():
    with capture() as cap:
        table = torch.zeros(4, 4)
        table[:, 0].add_(1)
        table[:, 1].sub_(1)
        table.data[0].fill_(2)
        table[1:, 0].sum()
        table[0].max()
    graph = cap.graph
    by_name = {node.op.split(".")[1]: node for node in graph.nodes}

    def writers(name):
        return [node.op.split(".")[1] for node in graph.producers(by_name[name]) if node.writes]

    assert (writers("sum"), writers("max"), writers("sub_")) == (["add_"], ["fill_"], ["zeros"])


def test_a_reused_address_is_a_new_storage():
    with capture() as cap:
        for _ in range(20):
            torch.ones(64).sum()
    made = [node.result.storage for node in cap.graph.nodes if node.op == "aten.ones.default"]
    assert len(set(made)) == 20 and all(storage.freed is not None for storage in made[:-1])


def test_batch_norm_writes_its_buffers_only_in_training():
    model = nn.BatchNorm1d(2)
    with capture(model) as cap:
        model(torch.randn(4, 2))
        model.eval()(torch.randn(4, 2))
    running = cap.graph.buffers["running_mean"]
    assert [running.value in node.writes for node in cap.graph.nodes if "batch_norm" in node.op] == [True, False]
    assert same(running.after, model.running_mean)


def test_numbers_that_compare_equal_stay_apart():
    x = torch.ones(1)
    with capture() as cap:
        for number in (1, 1.0, True, 0.0, -0.0, 1j):
            x * number
    assert [repr(node.args[1]) for node in cap.graph.nodes] == ["1", "1.0", "True", "0.0", "-0.0", "1j"]


@pytest.mark.parametrize(
    ("stats", "named", "ops"), [("none", False, False), ("params", True, False), ("ops", True, True)]
)
def test_stats_levels(stats, named, ops):
    model = Model()
    with capture(model, stats=stats) as cap:
        model(torch.ones(2, 4)).sum().backward()
    graph = cap.graph
    snapshots = graph.parameters["w"], graph.parameters["w"].after, graph.gradients["w"], graph.markers["hidden"][0]
    assert {each.stats is not None for each in snapshots} == {named}
    assert {bool(node.stats) for node in graph.nodes if node.writes} == {ops}


def test_without_source_text_no_code_is_written():
    model = Model()
    with capture(model, source_text=False, formats=["code", "json"]) as cap:
        model(torch.randn(2, 4)).sum().backward()
    assert {(node.source.file, node.source.text) for node in cap.graph.nodes} == {(__file__, None)}
    assert not any(b"grad.sum(0)" in path.read_bytes() for path in cap.dir.rglob("*.*") if path.is_file())


def test_each_slice_of_labels_from_outside_is_named_once():
    model, labels = nn.Linear(2, 2), torch.arange(8.0).chunk(4)
    with capture(model) as cap:
        sum((model(torch.ones(2)) - label).sum() + label[0] for label in labels).backward()
    assert all(same(*pair) for pair in zip(cap.graph.externals.values(), labels, strict=True))


def test_named_models_take_their_prefixes():
    models = {"gen": nn.Linear(2, 2), "critic": nn.Sequential(nn.Linear(2, 1))}
    with capture(models) as cap:
        models["critic"](models["gen"](torch.ones(2))).backward()
    assert set(cap.graph.gradients) == {"gen.weight", "gen.bias", "critic.0.weight", "critic.0.bias"}
    assert {node.module for node in cap.graph.nodes} == {"gen", "critic.0", ""}


def test_a_model_is_found_when_only_its_parts_are_called():
    model = nn.Sequential(nn.Linear(2, 2), nn.LazyLinear(1))
    with capture() as cap:
        model.forward(torch.ones(2)).backward()
    assert set(cap.graph.gradients) == {"0.weight", "0.bias", "1.weight", "1.bias"}


@pytest.mark.parametrize("clip", ["norm", "value", "by_hand", "replaced"])
def test_the_gradient_is_taken_after_scaling_and_before_clipping(clip):
    model = nn.Linear(3, 3, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with capture(model) as cap:
        loss = model(torch.randn(2, 3) * 100).sum()
        loss.backward()
        assert (loss / 4).item()  # logging must not make what follows look like a forward pass
        model.weight.grad = model.weight.grad / 4
        expected = model.weight.grad.clone()
        if clip == "norm":
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        elif clip == "value":
            nn.utils.clip_grad_value_(model.parameters(), 0.1)
        elif clip == "by_hand":
            model.weight.grad.mul_(0.1 / (model.weight.grad.double() ** 2).sum().sqrt().item())
        else:
            model.weight.grad = model.weight.grad * (0.1 / model.weight.grad.norm())
        optimizer.step()
    assert same(cap.graph.gradients["weight"], expected) and not torch.equal(model.weight.grad, expected)


def test_capture_wrt_writes_the_graph_of_just_those_gradients():
    model = Model()
    with capture(model, wrt=["b"], tensors=True, formats=["code"]) as cap:
        model(torch.randn(2, 4)).sum().backward()
    selected = gradcapture.load(cap.dir).graph(selected=True)
    assert list(selected.gradients) == ["b"] and not any("mm" in node.op for node in selected.nodes if node.forward)
    assert torch.equal(gradcapture.replay(selected).gradients["b"], model.b.grad)
    assert (cap.dir / "rank0/step0/selected.py").exists()


@pytest.mark.slow  # Inductor runs the C++ compiler
def test_a_model_compiled_before_the_block_still_shows_its_inner_graph(monkeypatch):
    monkeypatch.setattr("gradcapture.marker.compiled_unseen", False)
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    compiled, x = torch.compile(model), torch.randn(2, 4)
    compiled(x).sum().backward()
    expected, model[0].weight.grad = model[0].weight.grad, None
    with warnings.catch_warnings(action="error"), capture(model, tensors=True) as cap:
        compiled(x).sum().backward()
    assert torch.equal(model[0].weight.grad, expected) and cap.graph.complete
    assert any(node.region and node.op == "aten.tanh.default" for node in cap.graph.nodes)
    assert gradcapture.replay(cap.graph).ok


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": "net"}, "expected an nn.Module"),
        ({"stat": "ops"}, "stats"),
        ({"steps": [3]}, "attach"),
        ({"ranks": [1]}, "last is 0"),
    ],
)
def test_bad_arguments_are_refused_before_the_block_runs(arguments, message):
    with pytest.raises(gradcapture.GradcaptureError, match=message), gradcapture.capture(**arguments):
        pytest.fail("the block ran")
