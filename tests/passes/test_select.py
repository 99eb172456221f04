import dataclasses
import pickle

import pytest
import torch
from launching import python
from slices import dead_nodes, ops, record, replay, select
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradcapture
from gradcapture import log_tensor
from gradcapture.errors import ConfigError
from gradcapture.passes.validate import InvalidGraph, validate
from gradcapture.store.reader import read_graph
from gradcapture.store.save import save_graph


class Affine(nn.Linear):
    def forward(self, x):
        return super().forward(x)


@pytest.fixture
def linear():
    torch.manual_seed(0)
    model, x, tangent = Affine(4, 3), torch.randn(5, 4, requires_grad=True), torch.randn(5, 3)
    truth = torch.autograd.grad(model(x), [model.weight, model.bias, x], tangent)
    return record(model, lambda: model(x).backward(tangent)), dict(zip(["weight", "bias", "x"], truth, strict=True))


@pytest.mark.parametrize("backward_only", [False, True])
@pytest.mark.parametrize(("name", "products", "sums"), [("weight", 1, 0), ("bias", 0, 1), ("x", 1, 0)])
def test_one_gradient_of_a_linear_layer_is_computed_alone(linear, name, products, sums, backward_only):
    graph, truth = linear
    assert (ops(graph, "backward").count("mm"), ops(graph, "backward").count("sum")) == (2, 1)
    small = select(graph, [name], backward_only=backward_only)
    assert (ops(small, "backward").count("mm"), ops(small, "backward").count("sum")) == (products, sums)
    assert "addmm" not in ops(small)
    gradients = replay(small).gradients
    assert list(gradients) == [name]
    assert torch.equal(gradients[name], truth[name])


def test_tables_hold_only_what_is_used(linear):
    graph, _ = linear
    used = {name: select(graph, name) for name in ("weight", "bias", "x")}
    assert {name: (list(small.parameters), list(small.inputs)) for name, small in used.items()} == {
        "weight": ([], ["x"]),
        "bias": ([], []),
        "x": (["weight"], []),
    }
    assert used["x"].selection == ("x",)


def test_the_loss_is_not_computed_just_for_its_shape():
    model, x = Affine(4, 3), torch.randn(5, 4)
    small = select(record(model, lambda: model(x).sum().backward()), "weight")
    assert ops(small, "forward") == []
    assert torch.equal(replay(small).gradients["weight"], model.weight.grad)


def test_the_input_graph_is_left_as_it_was(linear):
    graph, _ = linear

    def contents():
        return pickle.dumps(
            [getattr(graph, field.name) for field in dataclasses.fields(graph) if field.name != "saved"]
        )

    before = contents()
    select(graph, ["bias", "x"], backward_only=True)
    gradcapture.split(graph)
    assert contents() == before


class Named(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False)
        self.head.weight = self.embed.weight
        self.gain, self.idle = nn.Parameter(torch.randn(4)), nn.Parameter(torch.randn(4))

    def forward(self, gain):
        self.hidden = log_tensor(self.embed(gain).tanh(), "gain")
        self.hidden.retain_grad()
        return self.head(self.hidden * self.gain)


@pytest.fixture
def named():
    model, x = Named(), torch.randn(2, 4, requires_grad=True)
    return record(model, lambda: model(x).square().sum().backward()), model, x


def test_a_bare_name_is_a_parameter_and_a_prefix_chooses_another_kind(named):
    graph, model, x = named
    for pattern, key, truth in [
        ("gain", "gain", model.gain.grad),
        ("param:g*", "gain", model.gain.grad),
        ("input:gain", "gain", x.grad),
        ("marker:gain", "gain.grad", model.hidden.grad),
        ("head.weight", "embed.weight", model.embed.weight.grad),
    ]:
        gradients = replay(select(graph, pattern)).gradients
        assert set(gradients) - {"gain.grad"} == {key} - {"gain.grad"}
        assert torch.equal(gradients[key], truth), pattern


@pytest.mark.parametrize(
    ("wrt", "message"),
    [
        (["gain", "haed.weight"], r"'haed.weight' matches no parameter, marker or input.*names are 'head.weight'"),
        ("marker:embed.weight", r"matches no marker.*names are 'embed.weight'"),
        ("idle", "matches 'idle', but no gradient was computed"),
        ([], "one or more names"),
        ([3], "one or more names"),
        (None, "one or more names"),
    ],
)
def test_a_pattern_without_a_gradient_is_explained(named, wrt, message):
    with pytest.raises(ConfigError, match=message):
        gradcapture.select(named[0], wrt)


LAYERS = {
    "convolution_backward": lambda: nn.Conv2d(4, 4, 3, groups=2),
    "native_layer_norm_backward": lambda: nn.LayerNorm(6),
    "native_batch_norm_backward": lambda: nn.BatchNorm2d(4),
    "native_group_norm_backward": lambda: nn.GroupNorm(2, 4),
}


@pytest.mark.parametrize("backward_only", [False, True])
@pytest.mark.parametrize("kernel", LAYERS)
def test_output_masks_are_narrowed(kernel, backward_only):
    torch.manual_seed(0)
    layer, x = LAYERS[kernel](), torch.randn(3, 4, 6, 6, requires_grad=True)
    nn.init.normal_(layer.weight)
    model = nn.Sequential(nn.Tanh(), layer)
    tangent = torch.randn_like(model(x))
    graph = record(model, lambda: model(x).backward(tangent))
    for index, (name, leaf) in enumerate({"input": x, "1.weight": layer.weight, "1.bias": layer.bias}.items()):
        small = select(graph, name, backward_only=backward_only)
        (node,) = [node for node in small.nodes if kernel in node.op]
        assert node.args[-1] == [position == index for position in range(3)]
        assert len(node.outputs) == 1
        assert not small.buffers
        assert torch.equal(replay(small).gradients[name], leaf.grad), name
    assert ops(small, "forward") == []
    assert gradcapture.cost(small).saved_activation_bytes == 0


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias):
        ctx.save_for_backward(x, weight)
        return x @ weight + bias

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ weight.T, log_tensor(x.T @ grad, "update"), grad.sum(0) + 5


class Custom(Affine):
    def forward(self, x):
        return Scale.apply(x, self.weight, self.bias)


def test_it_cuts_inside_a_custom_function():
    model, x = Custom(4, 4), torch.randn(2, 4, requires_grad=True)
    graph = record(model, lambda: model(x).sin().sum().backward())
    small = select(graph, "bias")
    inside = [node.op for node in small.nodes if node.function == "Scale" and node.phase == "backward"]
    assert inside == ["aten.sum.dim_IntList", "aten.add.Tensor"]
    assert [value is not None for value in small.calls[0].grad_inputs] == [False, False, True]
    assert torch.equal(replay(small).gradients["bias"], model.bias.grad)
    marked = select(graph, "update")
    assert marked.nodes[-1].op == "aten.mm.default"
    assert marked.nodes[-1].outputs == [marked.markers["update"][0].value]


def test_it_cuts_inside_a_compiled_region():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)), torch.randn(3, 4)
    compiled = torch.compile(model, backend="aot_eager")
    graph = record(compiled, lambda: compiled(x).square().sum().backward())
    small = select(graph, "2.weight")
    assert ops(graph, "backward").count("mm") == 3
    assert ops(small, "backward").count("mm") == 1
    torch.testing.assert_close(replay(small).gradients["2.weight"], model[2].weight.grad)


def test_unscaling_is_narrowed_to_the_chosen_gradient():
    model, x = Affine(4, 3), torch.randn(5, 4)
    optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0.0), torch.amp.GradScaler("cpu")

    def step():
        scaler.scale(model(x).square().sum()).backward()
        torch._foreach_mul_([model.weight.grad, model.bias.grad], [2.0, 3.0])
        scaler.step(optimizer)

    small = select(record(model, step), "bias")
    lists = [node.args[:2] for node in small.nodes if "foreach" in node.op]
    assert [len(tensors) for tensors, _ in lists] == [1, 1]
    assert lists[0][1] == [3.0]
    assert "mm" not in ops(small)
    assert torch.equal(replay(small).gradients["bias"], model.bias.grad)


def test_backward_alone_takes_a_buffer_anew_each_time_that_forward_fills_it():
    torch.manual_seed(0)
    model, buffer = Affine(4, 3), torch.empty(5, 4)

    def step():
        for batch in torch.randn(3, 5, 4):
            model(buffer.copy_(batch).relu_()).square().sum().backward()

    small = select(record(model, step), "weight", backward_only=True)
    assert ops(small, "forward") == []
    assert torch.equal(replay(small).gradients["weight"], model.weight.grad)


def test_dropout_draws_the_same_numbers_when_other_draws_are_left_out():
    model = nn.ModuleDict({name: nn.Sequential(nn.Linear(4, 9), nn.Dropout()) for name in "ab"})
    x = torch.randn(5, 4)
    graph = record(
        model, lambda: sum(checkpoint(part, x, use_reentrant=False).sum() for part in model.values()).backward()
    )
    small = select(graph, "b.0.weight")
    assert ops(small).count("bernoulli_") == 1
    assert dead_nodes(small, small.gradients.values()) == []
    assert torch.equal(replay(small).gradients["b.0.weight"], model["b"][0].weight.grad)


def test_a_selection_can_be_selected_again_and_stored(linear, tmp_path):
    graph, truth = linear
    small = select(select(graph, ["weight", "bias"]), "bias")
    save_graph(small, tmp_path / "selected")
    again = dataclasses.replace(read_graph(tmp_path / "selected"), saved=graph.saved)
    assert ops(again) == ops(select(graph, "bias"))
    assert torch.equal(replay(again).gradients["bias"], truth["bias"])


def test_validation_notices_a_missing_or_misplaced_node(linear):
    graph, _ = linear
    with pytest.raises(InvalidGraph, match="before any node allocates it"):
        validate(dataclasses.replace(graph, nodes=[node for node in graph.nodes if node.op != "aten.mm.default"]))
    with pytest.raises(InvalidGraph, match="comes after node"):
        validate(dataclasses.replace(graph, nodes=graph.nodes[::-1]))


def test_passes_do_not_import_torch(tmp_path):
    model = Affine(4, 3)
    with gradcapture.capture(model, dir="out", formats=[]):
        model(torch.randn(5, 4, requires_grad=True)).sum().backward()
    code = (
        "import sys, gradcapture as g; run = g.load('out');"
        "print(g.cost(g.select(run, 'weight').graph()).flops, g.split(run.graph()).handed_bytes);"
        "print('torch' in sys.modules)"
    )
    assert python("-c", code, cwd=tmp_path).stdout.split() == ["120", "4", "False"]


def test_backward_alone_takes_an_activation_that_it_reads_first_in_part_and_then_whole():
    class Model(nn.Linear):
        def forward(self, x):
            hidden = super().forward(x)
            return hidden.abs().sum() + hidden.real.square().sum()

    model = Model(3, 4, dtype=torch.cfloat)
    x = torch.randn(2, 3, dtype=torch.cfloat)
    small = select(record(model, lambda: model(x).backward()), "bias", backward_only=True)
    assert len(small.inputs) <= 2
    assert torch.equal(replay(small).gradients["bias"], model.bias.grad)


def test_a_foreach_op_whose_positions_depend_on_each_other_stays_whole():
    model, x = Affine(1, 1), torch.randn(5, 1)

    def step():
        model(x).square().sum().backward()
        weight, bias = model.weight.grad[0], model.bias.grad
        torch._foreach_add_([weight, bias], [torch._foreach_pow(2.0, [bias, weight])[0], weight])

    small = select(record(model, step), "bias")
    assert torch.equal(replay(small).gradients["bias"], model.bias.grad)
