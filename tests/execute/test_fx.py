"""`to_fx` and `functionalize` against eager, on inputs that the recording never saw."""

import copy
import dataclasses
import pickle

import pytest
import torch
from msgspec import structs
from rendered_code import blocks, text
from torch import nn
from torch.nn import functional as F

import gradcapture
from gradcapture import GradcaptureError, GradcaptureWarning, functionalize, to_fx
from gradcapture.passes.validate import validate
from gradcapture.torchapi.operators import find_operator

aten = torch.ops.aten
BOTH = pytest.mark.parametrize("form", [lambda graph: graph, functionalize], ids=["recorded", "functional"])


class Call(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def record(model, run, **settings):
    with gradcapture.capture(model, formats=[], **settings) as cap:
        kept = run()  # noqa: F841  (as a caller would, until the block ends)
    return cap.graph


def record_call(function, x):
    model = function if isinstance(function, nn.Module) else Call(function)
    return record(model, lambda: model(x))


def ops(module):
    return [node.target for node in module.graph.nodes if node.op == "call_function"]


def in_place_ops(graph):
    return [node.op for node in graph.nodes if find_operator(node.op)._schema.is_mutable]


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def convnet():
    return nn.Sequential(
        nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.Dropout(0.25), nn.Flatten(), nn.Linear(36, 3)
    )


def train(model, optimizer, x):
    optimizer.zero_grad()
    loss = model(x).square().mean()
    loss.backward()
    gradients = {f"{name}.grad": weight.grad.clone() for name, weight in model.named_parameters()}
    nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    optimizer.step()
    return loss, gradients


def optimizer_state(model, optimizer):
    named = model.named_parameters()
    return {f"{name}.{key}": item for name, weight in named for key, item in optimizer.state[weight].items()}


def first_row_relu(x):
    x[0].relu_()
    return x


@pytest.mark.parametrize("in_module", [False, True])
@pytest.mark.parametrize("remove_views", [False, True])
def test_a_write_to_an_input_reaches_the_callers_tensor(in_module, remove_views):
    x = torch.randn(3, 4)
    graph = record_call(first_row_relu, x) if in_module else record(None, lambda: first_row_relu(x))
    functional = functionalize(graph, remove_views=remove_views)
    assert in_place_ops(graph) == ["aten.relu_.default"]
    assert not in_place_ops(functional)
    assert [name for name in functional.outputs if name.endswith(".updated")]

    for new in (torch.randn(3, 4), torch.randn(4, 3).t(), torch.randn(5, 4)[2:]):
        expected = first_row_relu(new.clone())
        assert to_fx(functional)(new) is new
        same(new, expected)


@BOTH
@pytest.mark.parametrize(
    "make_optimizer",
    [
        lambda weights: torch.optim.SGD(weights, lr=0.1, momentum=0.9),
        lambda weights: torch.optim.AdamW(weights, foreach=True),
        lambda weights: torch.optim.Adam(weights, fused=True),
    ],
    ids=["sgd", "foreach", "fused"],
)
@pytest.mark.parametrize("earlier_steps", [0, 1])
def test_a_whole_step_trains_another_model_as_eager_does(form, make_optimizer, earlier_steps):
    def fresh(seed):
        torch.manual_seed(seed)
        model = convnet().to(memory_format=torch.channels_last if earlier_steps else torch.contiguous_format)
        optimizer = make_optimizer(model.parameters())
        for _ in range(earlier_steps):
            train(model, optimizer, torch.randn(5, 2, 5, 5))
        optimizer.zero_grad()
        return model, optimizer, torch.randn(5, 2, 5, 5)

    model, optimizer, x = fresh(0)
    module = to_fx(form(record(model, lambda: train(model, optimizer, x))))

    eager, eager_optimizer, x = fresh(1)
    loss, gradients = train(eager, eager_optimizer, x)
    model, optimizer, x = fresh(1)
    got = module(
        x, **dict(model.named_parameters()), **dict(model.named_buffers()), **optimizer_state(model, optimizer)
    )

    same(got["loss"], loss)
    same({name: got[name] for name in gradients}, gradients)  # before clipping
    same(model.state_dict(), eager.state_dict())
    expected = optimizer_state(eager, eager_optimizer)
    same(optimizer_state(model, optimizer) if earlier_steps else {name: got[name] for name in expected}, expected)


@BOTH
def test_an_earlier_gradient_is_an_argument_only_if_the_step_adds_to_it(form):
    model, x = nn.Linear(3, 2, bias=False), torch.randn(4, 3)
    model(x).sum().backward()
    adding = to_fx(form(record(model, lambda: model(x).sum().backward())))
    zeroing = to_fx(form(record(model, lambda: (model.zero_grad(set_to_none=False), model(x).sum().backward()))))
    x, earlier = torch.randn(4, 3), torch.ones(2, 3)
    torch.testing.assert_close(zeroing(x, model.weight)["weight.grad"], x.sum(0).expand(2, 3))
    adding(x, weight=model.weight, weight_grad=earlier)
    torch.testing.assert_close(earlier, 1 + x.sum(0).expand(2, 3))


@pytest.mark.parametrize("remove_views", [False, True])
def test_a_functional_step_names_its_updates_and_replays(remove_views):
    model = convnet()
    optimizer = torch.optim.Adam(model.parameters())
    graph = record(model, lambda: train(model, optimizer, torch.randn(5, 2, 5, 5)), tensors=True)
    functional = functionalize(graph, remove_views=remove_views)
    validate(functional)
    assert not in_place_ops(functional)
    assert {"1.running_mean.updated", "1.num_batches_tracked.updated", "5.weight.updated"} <= set(functional.outputs)
    assert {node.module for node in functional.nodes if "batch_norm" in node.op} == {"1"}
    assert {functional.node(node.forward).op for node in functional.nodes if "convolution_b" in node.op} == {
        "aten.convolution.default"
    }
    result = gradcapture.replay(functional)
    assert result.ok
    torch.testing.assert_close(result.outputs["1.running_var.updated"], model[1].running_var)
    torch.testing.assert_close(result.parameters["5.weight"], model[5].weight.detach())


def test_nodes_carry_shapes_and_source_lines():
    model = nn.Sequential(nn.Linear(4, 8), Call(lambda x: x.tanh()))
    module = to_fx(record_call(model, torch.randn(2, 4)))
    assert isinstance(module, torch.fx.GraphModule)
    module.graph.lint()
    assert [node.target for node in module.graph.find_nodes(op="placeholder")] == [
        "input",
        "layer_0_weight",
        "layer_0_bias",
    ]
    (tanh,) = module.graph.find_nodes(op="call_function", target=aten.tanh.default)
    assert (tanh.meta["val"].shape, tanh.meta["val"].dtype) == ((2, 8), torch.float32)
    assert __file__ in tanh.meta["stack_trace"]
    assert "x.tanh()" in tanh.meta["stack_trace"]
    assert tanh.meta["custom"] == {"phase": "forward", "module": "1"}
    x = torch.randn(2, 4)
    same(copy.deepcopy(module)(x, **model.state_dict()), model(x))


def test_a_forward_graph_can_be_differentiated():
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(inplace=True), Call(lambda x: x * x.detach()))
    module = to_fx(record_call(model, torch.randn(2, 4)))
    x, weights = torch.randn(2, 4), dict(model.named_parameters())
    same(*(torch.autograd.grad(y.sum(), weights["0.weight"]) for y in (module(x, **weights), model(x))))


def test_wrong_arguments_are_refused_by_name():
    model = nn.Linear(4, 2)
    module = to_fx(record_call(model, torch.randn(3, 4)))
    with pytest.raises(GradcaptureError, match=r"input was recorded as float32\[3, 4\].*float32\[5, 4\]"):
        module(torch.randn(5, 4), **model.state_dict())
    with pytest.raises(GradcaptureError, match="also needs weight, bias"):
        module(torch.randn(3, 4))
    with pytest.raises(GradcaptureError, match="not a str"):
        to_fx("out")


def test_inputs_that_the_step_made_are_still_arguments():
    model = nn.Embedding(10, 3)
    batch = torch.randint(10, (4, 6))
    module = to_fx(record(model, lambda: model(batch[:, :-1].flip(0))))
    x = torch.randint(10, (4, 5))
    same(module(x, model.weight), model(x))


@BOTH
def test_a_plain_function_returns_what_it_made(form):
    def function(a, b):
        return F.layer_norm(a @ b, (3,)).add_(torch.tensor([1.0, 2.0, 3.0])).t()

    a, b = torch.randn(2, 4), torch.randn(4, 3, requires_grad=True)
    module = to_fx(form(record(None, lambda: function(a, b))))
    a, b = torch.randn(2, 4), torch.randn(4, 3)
    same(module(a, b), function(a, b))


def test_a_plain_function_returns_every_result_of_a_foreach_norm():
    a, b = torch.randn(3), torch.randn(4)
    module = to_fx(record(None, lambda: torch._foreach_norm([a, b])))
    a, b = torch.randn(3), torch.randn(4)
    same(module(a, b), torch._foreach_norm([a, b]))


def test_a_module_can_be_pickled():
    model, x = nn.Linear(4, 3), torch.randn(2, 4)
    module = pickle.loads(pickle.dumps(to_fx(record_call(model, x))))
    same(module(x, *model.parameters()), model(x))


def _resized(x):
    out = torch.empty(0)
    torch.add(x, 1, out=out)
    return out.resize_(2, 6).t_().mul_(2)


def _complex(x):
    z = torch.view_as_complex(x.clone().view(6, 2))
    z.conj().mul_(1 + 2j)
    z.imag.add_(1)
    return z.conj().resolve_conj()


def _out_of_another_dtype(x):
    low, indices = torch.empty(3, dtype=torch.float64), torch.empty(3, dtype=torch.int64)
    torch.sum(x, 1, out=low)
    torch.arange(3, out=indices)
    return low + indices


def _in_inference_mode(x):
    with torch.inference_mode():
        return x.reshape(2, 6).flatten().to(torch.float32).clone().relu_()


def _swap(x):
    first = x[0].clone()
    x[0], x[2] = x[2], first
    return first


@pytest.mark.parametrize("function", [_resized, _complex, _out_of_another_dtype, _in_inference_mode, _swap])
def test_unusual_writes(function):
    graph = record_call(function, torch.randn(3, 4))
    for form in (graph, functionalize(graph), functionalize(graph, remove_views=True)):
        x = torch.randn(3, 4)
        eager_x = x.clone()
        same(to_fx(form)(x), function(eager_x))
        same(x, eager_x)


@BOTH
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Embedding(9, 4, sparse=True),
        lambda: nn.Sequential(nn.Embedding(9, 4), nn.LSTM(4, 3), Call(lambda x: x[0])),
    ],
    ids=["sparse", "lstm"],
)
def test_gradients_of_special_kernels(form, make):
    def run(model, x):
        for _ in range(2):
            model(x).square().sum().backward()

    model, x = make(), torch.randint(9, (5, 2))
    module = to_fx(form(record(model, lambda: run(model, x))))
    model, x = make(), torch.randint(9, (5, 2))
    with torch.no_grad():
        got = module(x, **model.state_dict())
    run(model, x)
    for name, weight in model.named_parameters():
        same(got[f"{name}.grad"].to_dense(), weight.grad.to_dense())


@BOTH
def test_a_branch_on_an_item_is_guarded(form):
    graph = form(record_call(lambda x: x * 2 if x.sum() > 0 else x - 1, torch.ones(3)))
    module = to_fx(graph)
    same(module(torch.full((3,), 5.0)), torch.full((3,), 10.0))
    with pytest.raises(RuntimeError, match=r"Python read True from a tensor at .*test_fx.py"):
        module(-torch.ones(3))

    with pytest.warns(GradcaptureWarning, match="Python read True"):
        unguarded = to_fx(graph, guards=False)
    same(unguarded(-torch.ones(3)), torch.full((3,), -2.0))
    assert "Python read True" in unguarded.meta["assumptions"][0]


def test_a_shape_that_depends_on_data_is_guarded():
    module = to_fx(record_call(lambda x: x.sum() / len(x[x > 0]), torch.tensor([1.0, -1.0, 2.0])))
    same(module(torch.tensor([-1.0, 3.0, 4.0])), torch.tensor(3.0))
    with pytest.raises(RuntimeError, match=r"the shape \[2\]"):
        module(torch.ones(3))


def test_logging_the_loss_is_listed_and_does_not_stop_a_call():
    def run(x):
        loss = model(x).sum()
        loss.double().item()
        (loss / 2).backward()

    model, x = nn.Linear(3, 1), torch.randn(2, 3)
    with pytest.warns(GradcaptureWarning, match="Python read"):
        module = to_fx(record(model, lambda: run(x)))
    same(module(x + 1, **model.state_dict())["weight.grad"], (x + 1).sum(0, keepdim=True) / 2)


@pytest.fixture(scope="module")
def mlp_graph():
    torch.manual_seed(0)
    marked = Call(lambda x: gradcapture.log_tensor(F.gelu(x), "hidden"))
    model = nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6), marked, nn.SiLU(inplace=False), nn.Linear(6, 2))
    x = torch.randn(3, 4, requires_grad=True)
    return model, record(model, lambda: model(x).log_softmax(-1).sum().backward(), dir=None)


def autograd(model, x):
    x = x.clone().requires_grad_()
    hidden = model[:3](x)
    tensors = {"input": x, "hidden": hidden, **dict(model.named_parameters())}
    gradients = torch.autograd.grad(model[3:](hidden).log_softmax(-1).sum(), list(tensors.values()))
    return {f"{name}.grad": gradient for name, gradient in zip(tensors, gradients, strict=True)}


@BOTH
@pytest.mark.parametrize("name", ["1.weight", "4.bias", "input", "hidden"])
def test_a_selection_gives_its_gradient_and_no_other(form, mlp_graph, name):
    model, graph = mlp_graph
    x = torch.randn(3, 4)
    got = to_fx(form(gradcapture.select(graph, [name])))(x, **model.state_dict())
    assert [key for key in got if key.endswith(".grad")] == [f"{name}.grad"]
    same(got[f"{name}.grad"], autograd(model, x)[f"{name}.grad"])


@BOTH
def test_the_halves_of_a_split_run_one_after_the_other(form, mlp_graph):
    model, graph = mlp_graph
    halves, x = gradcapture.split(graph), torch.randn(3, 4)
    wanted = halves.input_graph.sources | halves.weight_graph.sources
    activations = {name: source for name, source in wanted.items() if name not in halves.handed}
    whole = dataclasses.replace(halves.weight_graph.whole, outputs=activations)
    tensors = to_fx(whole)(x, **model.state_dict()) | model.state_dict() | {"input": x}

    first = to_fx(form(halves.input_graph))(**tensors)
    second = to_fx(form(halves.weight_graph))(**tensors | first)
    expected = autograd(model, x)
    same(first["input.grad"], expected["input.grad"])
    for name, _ in model.named_parameters():
        same(second[f"{name}.grad"], expected[f"{name}.grad"])


@pytest.mark.parametrize("table", ["core_aten", "prims"])
def test_decompositions(mlp_graph, table):
    model, graph = mlp_graph
    module, x = to_fx(graph, table), torch.randn(3, 4)
    targets = {target for target in ops(module) if isinstance(target, torch._ops.OpOverload)} - {aten.detach.default}
    if table == "core_aten":
        assert [target for target in targets if torch.Tag.core not in target.tags] == []
    else:
        assert {str(target) for target in targets if target.namespace != "prims"} <= {
            "aten.mm.default",
            "aten.view.default",
        }
    assert all("stack_trace" in node.meta for node in module.graph.nodes if node.op == "call_function")
    got, expected = module(x, **model.state_dict()), autograd(model, x)
    del expected["hidden.grad"]
    torch.testing.assert_close({name: got[name] for name in expected}, expected)


def test_a_table_of_ones_own():
    graph = record_call(F.silu, torch.randn(3))
    assert ops(to_fx(graph, {aten.silu.default: lambda x: x * x.sigmoid()})) == [aten.sigmoid.default, aten.mul.Tensor]
    in_place = to_fx(graph, {aten.silu.default: lambda x: x.sigmoid().mul_(x)})
    assert ops(in_place) == [aten.sigmoid.default, aten.mul.Tensor]
    with pytest.raises(GradcaptureError, match="core_aten"):
        to_fx(graph, "core")


@pytest.mark.slow  # Inductor runs the C++ compiler
def test_a_compiled_region_is_shown_and_runs_as_its_inner_graph():
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2))
    compiled, x = torch.compile(model), torch.randn(3, 4)
    graph = record(compiled, lambda: compiled(x).square().sum().backward())
    forward, backward = (ops for path, ops in blocks(text(graph)) if path == ("compiled",))
    assert "aten.tanh" in forward
    assert "aten.mm" in backward

    x = torch.randn(3, 4)
    (expected,) = torch.autograd.grad(model(x).square().sum(), model[0].weight)
    for form in (graph, functionalize(graph)):
        torch.testing.assert_close(to_fx(form)(x, **model.state_dict())["0.weight.grad"], expected)


def test_the_users_own_op_is_not_run_but_named():
    @torch.library.custom_op("gradcapture_test_fx::triple", mutates_args=())
    def triple(x: torch.Tensor) -> torch.Tensor:
        return x * 3

    graph = record_call(lambda x: triple(x + 1) - 2, torch.randn(3))
    (node,) = [node for node in graph.nodes if node.opaque]
    x, delivered = torch.randn(3), torch.randn(3)
    got = to_fx(graph)(x, **{f"triple_{node.id}.received": delivered})
    same(got, {"output": delivered - 2, f"triple_{node.id}.sent": x + 1})


@pytest.mark.parametrize(
    "change",
    [{"op": "aten.from_file.default"}, {"op": "os.system.default"}, {"kwargs": {"x=print('hi'),y": 1}}],
    ids=["file", "foreign", "keyword"],
)
def test_a_forged_node_is_refused(change):
    graph = record_call(torch.relu, torch.randn(3))
    forged = dataclasses.replace(graph, nodes=[structs.replace(node, **change) for node in graph.nodes])
    with pytest.raises(GradcaptureError):
        to_fx(forged)
