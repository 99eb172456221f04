import ast
import copy
import dataclasses
import json
import re
import runpy
from collections import namedtuple
from pathlib import Path

import pytest
import torch
from aot_models import (
    HAS_ANNOTATE,
    ConvNorm,
    Stages,
    WithLin,
    annotate,
    check_against_eager,
    check_lin,
    check_stages,
    eager,
    line_of,
    mean_backward,
    needs_annotate,
    ops,
)
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from typer.testing import CliRunner

import gradcapture
from gradcapture import GradcaptureError
from gradcapture.passes.validate import validate
from gradcapture.render.excerpt import Excerpt
from gradcapture.render.files import FORMATS


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def kinds(descriptors):
    return [(each.kind, each.name) for each in descriptors]


def test_a_linear_layer_has_descriptors_pairs_and_eagers_gradients():
    model, x = nn.Linear(3, 2), torch.randn(4, 3, requires_grad=True)
    joint = gradcapture.trace(model, (x,))
    inputs, outputs = joint.descriptors()
    assert kinds(inputs) == [("parameter", "weight"), ("parameter", "bias"), ("input", "input"), ("tangent", "output")]
    assert kinds(outputs) == [
        ("output", "output"),
        ("parameter_gradient", "weight"),
        ("parameter_gradient", "bias"),
        ("input_gradient", "input"),
    ]
    shapes = {
        name: (first.shape, second.shape)
        for pairs in (joint.parameter_pairs(), joint.input_pairs(), joint.output_pairs())
        for name, (first, second) in pairs.items()
    }
    assert shapes == {"weight": ((2, 3),) * 2, "bias": ((2,),) * 2, "input": ((4, 3),) * 2, "output": ((4, 2),) * 2}
    assert (joint.origin, joint.complete) == ("traced", True)
    check_against_eager(joint, model, {"input": x}, lambda model, input: model(input))


def test_batch_norm_in_training_has_three_buffer_updates_as_named_outputs():
    model, x = ConvNorm(), torch.randn(2, 1, 4, 4)
    joint = gradcapture.trace(model, (x,))
    buffers = ["norm.running_mean", "norm.running_var", "norm.num_batches_tracked"]
    assert [each.name for each in joint.descriptors().outputs if each.kind == "mutated_buffer"] == buffers
    assert list(joint.buffers) == buffers
    assert all(joint.buffers[name].after.value is joint.outputs[f"{name}.updated"].value for name in buffers)
    assert not any(name.endswith("_") for name in ops(joint))
    check_against_eager(joint, model, {"x": x})
    assert list(gradcapture.trace(model.eval(), (x,)).outputs) == ["output"]


Pair = namedtuple("Pair", "low high")


@dataclasses.dataclass
class Extra:
    best: torch.Tensor
    label: str


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.unused = nn.Linear(3, 2), nn.Linear(3, 2), nn.Linear(3, 2)

    def forward(self, batch, *, scale, power=1):
        y, z = self.a(batch["x"]) * scale, self.b(batch["rest"][0]) ** power
        return {"y": y, "pair": Pair(z[:2], z[2:]), "more": [Extra(y.argmax(), "best"), None]}


def nested_call(model, **t):
    return model({"x": t["batch.x"], "rest": [t["batch.rest.0"]]}, scale=t["scale"], power=2)


def nested_outputs(result):
    pair, best = result["pair"], result["more"][0].best
    return {"output.y": result["y"], "output.pair.low": pair.low, "output.pair.high": pair.high} | {
        "output.more.0.best": best
    }


@pytest.fixture
def nested():
    model = Nested()
    inputs = {"batch.x": torch.randn(4, 3), "batch.rest.0": torch.randn(4, 3), "scale": torch.randn(2).requires_grad_()}
    return model, inputs, nested_call(lambda *args, **kwargs: gradcapture.trace(model, args, kwargs), **inputs)


def test_keyword_arguments_and_nested_outputs(nested):
    model, inputs, joint = nested
    assert {name: pair[1] is not None for name, pair in joint.input_pairs().items()} == {
        "batch.x": False,
        "batch.rest.0": False,
        "scale": True,
    }
    assert [name for name, (_, tangent) in joint.output_pairs().items() if tangent is None] == ["output.more.0.best"]
    assert joint.parameter_pairs()["unused.weight"][1] is None
    check_against_eager(joint, model, inputs, nested_call, outputs_of=nested_outputs)


@pytest.mark.parametrize("compiled", [False, True])
def test_the_module_from_a_joint_graph_is_differentiable_and_keeps_structure(nested, compiled):
    model, inputs, joint = nested
    taken, expected, _ = eager(model, inputs, nested_call, nested_outputs)
    module = torch.compile(joint.to_module(), fullgraph=True, backend="aot_eager") if compiled else joint.to_module()
    result = nested_call(module, **inputs)
    assert result["more"][0].label == "best" and result["more"][1] is None
    outputs = nested_outputs(result)
    torch.autograd.backward([outputs[n] for n in joint.tangents], [taken[f"{n}.tangent"] for n in joint.tangents])
    named = (*model.named_parameters(), *inputs.items())
    torch.testing.assert_close(outputs | {f"{n}.grad": t.grad for n, t in named if t.grad is not None}, expected)


def test_the_compiled_module_trains_like_the_model():
    model, x = ConvNorm(), torch.randn(2, 1, 4, 4)
    reference = copy.deepcopy(model)
    module = torch.compile(gradcapture.trace(model, x).to_module(), fullgraph=True, backend="aot_eager")
    for each in (reference, module):
        optimizer = torch.optim.SGD(each.parameters(), lr=0.1)
        for step in range(3):
            optimizer.zero_grad()
            each(x + step).square().mean().backward()
            optimizer.step()
    torch.testing.assert_close(model.state_dict(), reference.state_dict())
    assert model.norm.num_batches_tracked == 3


def test_the_module_refuses_arguments_for_which_the_graph_is_wrong(nested):
    _, inputs, joint = nested
    module, batch = joint.to_module(), {"x": inputs["batch.x"], "rest": [inputs["batch.rest.0"]]}
    with pytest.raises(GradcaptureError, match="power was 2, and is now 3"):
        module(batch, scale=inputs["scale"], power=3)
    with pytest.raises(GradcaptureError, match=r"scale was traced as float32\[2\].*float32\[1\]"):
        module(batch, power=2, scale=torch.ones(1))


def test_the_module_takes_inputs_with_other_strides():
    model, x = nn.Sequential(nn.Flatten(), nn.Linear(6, 2)), torch.randn(4, 3, 2).transpose(1, 2)
    assert torch.equal(gradcapture.trace(model, x.contiguous()).to_module()(x), model(x))


def test_decompositions():
    model, x = nn.Sequential(nn.Linear(3, 3), nn.SiLU()), torch.randn(2, 3)
    assert {"silu", "t"} <= set(ops(gradcapture.trace(model, (x,))))
    own = gradcapture.trace(model, (x,), decompositions={torch.ops.aten.silu.default: lambda x: x / (1 + (-x).exp())})
    assert "silu" not in ops(own) and [node.module for node in own.nodes if "exp." in node.op] == ["1"]
    for table in ("core_aten", torch.export.default_decompositions()):
        core = gradcapture.trace(model, (x,), decompositions=table)
        assert "permute" in ops(core) and "t" not in ops(core)
    for joint in (own, core):
        check_against_eager(joint, model, {"input": x}, lambda model, input: model(input), exact=False)
    with pytest.raises(GradcaptureError, match="decompositions must be"):
        gradcapture.trace(model, (x,), decompositions="core")


@pytest.mark.parametrize(("wrt", "mm", "sums"), [("weight", 1, 0), ("b*", 0, 1), ("input:input", 1, 0)])
def test_wrt_leaves_only_the_chosen_gradient(wrt, mm, sums):
    model, x = nn.Linear(3, 2), torch.randn(4, 3)
    joint = gradcapture.trace(model, (x,), wrt=[wrt])
    assert (ops(joint, "backward").count("mm"), ops(joint, "backward").count("sum")) == (mm, sums)
    taken, expected, _ = eager(model, {"input": x.clone().requires_grad_()}, lambda model, input: model(input))
    results = gradcapture.to_fx(joint)(**taken)
    assert len(results) == 2 and all(torch.equal(results[name], expected[name]) for name in results)
    assert model.bias.requires_grad and model.weight.requires_grad and not x.requires_grad


def test_wrt_cuts_inside_functions_takes_markers_and_lists_near_names():
    model, x = WithLin(), torch.randn(3, 4)
    assert ops(gradcapture.trace(model, (x,), wrt="bias"), "backward") == [*mean_backward(), "sum", "add"]
    hidden = gradcapture.trace(model, (x,), wrt="marker:hidden")
    assert "hidden.grad" in hidden.markers and not hidden.gradients and ops(hidden, "backward").count("mm") == 1
    with pytest.raises(GradcaptureError, match=r"linear\.weight"):
        gradcapture.trace(model, (x,), wrt="linaer.weight")


def test_functions_and_markers_are_kept():
    model, x = WithLin(), torch.randn(3, 4)
    joint = gradcapture.trace(model, (x,))
    check_lin(joint)
    check_against_eager(joint, model, {"x": x})
    for node in joint.nodes:
        if node.autograd == "AddmmBackward0":
            assert (joint.node(node.forward).op, node.module) == ("aten.addmm.default", "linear")
            assert node.source.line == line_of(WithLin.forward, "self.linear(x)")


def test_a_traced_graph_names_what_a_recording_names():
    model, x = WithLin(), torch.randn(3, 4)
    with gradcapture.capture(model, formats=[]) as capture:
        model(x).backward()

    def work(graph):
        chosen = (node for node in graph.nodes if node.op.split(".")[1] in ("mm", "addmm", "mean", "div", "sum"))
        return [(n.op, n.phase, n.module, n.function, n.autograd, n.source.line, n.result.shape) for n in chosen]

    joint = gradcapture.trace(model, (x,))
    assert work(joint) == work(capture.graph)
    assert set(joint.markers) == set(capture.graph.markers) and set(joint.inputs) == set(capture.graph.inputs)


def test_a_marker_on_a_tensor_that_nothing_uses_is_kept_with_every_occurrence():
    def function(x):
        for power in (2, 3):
            gradcapture.log_tensor(x.pow(power).sum(), "moment")
        return x.sin()

    joint = gradcapture.trace(function, (torch.randn(3, requires_grad=True),))
    validate(joint)
    assert [[node.args[1:] for node in joint.ancestors([m])] for m in joint.markers["moment"]] == [
        [(2,), ()],
        [(3,), ()],
    ]


@needs_annotate
def test_annotations_in_traced_and_recorded_graphs():
    model, x = Stages(), torch.randn(2, 3)
    check_stages(gradcapture.trace(model, (x,)))
    with gradcapture.capture(model, formats=[]) as capture:
        model(x).backward()
    check_stages(capture.graph)


@needs_annotate
def test_a_write_to_a_view_keeps_its_annotation_in_backward():
    def function(x):
        y = x.clone()
        with annotate({"stage": 0}):
            y[0].sigmoid_()
        with annotate({"stage": 1}):
            mask = torch.ones(2, 3)
        return (y * mask).sum()

    x = torch.randn(2, 3, requires_grad=True)
    with gradcapture.capture(formats=[]) as capture:
        function(x).backward()
    for graph in (gradcapture.trace(function, (x,)), capture.graph):
        assert [node.annotations for node in graph.nodes if "sigmoid_backward" in node.op] == [{"stage": 0}]
        assert not any(node.annotations == {"stage": 1} for node in graph.nodes if node.phase == "backward")


@pytest.mark.parametrize("form", ["program", "module", "unflattened", "strict"])
def test_modules_from_torch_export_keep_names_lines_and_annotations(form):
    model, x = Stages(), torch.randn(2, 3)
    with torch.fx.traceback.preserve_node_meta():
        program = torch.export.export(model, (), {"x": x}, strict=form == "strict")
    exported = {"program": lambda: program, "unflattened": lambda: torch.export.unflatten(program)}.get(form)
    joint = gradcapture.trace(exported() if exported else program.module(), (), {"x": x})
    if HAS_ANNOTATE:
        check_stages(joint)
    check_against_eager(joint, model, {"x": x})
    assert {node.module for node in joint.nodes if "mm" in node.op} == {"first"}
    assert {node.source.line for node in joint.nodes if "tanh" in node.op} == {line_of(Stages.forward, "tanh")}


def test_an_exported_batch_norm_still_updates_its_buffers():
    model, x = ConvNorm(), torch.randn(2, 1, 4, 4)
    check_against_eager(gradcapture.trace(torch.export.export(model, (x,)), (x,)), model, {"x": x})


def test_select_split_cost_and_export_work_on_a_traced_graph():
    model, x = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2)), torch.randn(4, 3, requires_grad=True)
    joint = gradcapture.trace(model, (x,))
    taken, expected, _ = eager(model, {"input": x}, lambda model, input: model(input))
    small = gradcapture.select(joint, "2.weight")
    validate(small)
    assert ops(small, "backward").count("mm") == 1 and list(small.tangents) == ["output"]
    assert torch.equal(gradcapture.to_fx(small)(**taken)["2.weight.grad"], expected["2.weight.grad"])
    halves = gradcapture.split(joint)
    assert [ops(half).count("mm") for half in (halves.input_graph, halves.weight_graph)] == [2, 2]
    assert halves.handed_bytes == 4 * 5 * 4
    with FlopCounterMode(display=False) as counter:
        model(x).sum().backward()
    assert gradcapture.cost(joint).flops == counter.get_total_flops()
    assert gradcapture.cost(joint).saved_activation_bytes == (4 * 3 + 4 * 5) * 4
    check_against_eager(gradcapture.functionalize(joint), model, {"input": x}, lambda model, input: model(input))
    with pytest.raises(GradcaptureError, match="tensors"):
        gradcapture.replay(joint)


def test_a_saved_graph_is_an_ordinary_capture():
    model, x = WithLin(), torch.randn(3, 4)
    joint = gradcapture.trace(model, (x,))
    folder = joint.save("out", wrt=["bias"], formats=["code", "json"])
    run = gradcapture.load("out")
    loaded = run.graph()
    check_lin(loaded)
    check_against_eager(loaded, model, {"x": x})
    assert loaded.origin == "traced" and [kinds(d) for d in loaded.descriptors()] == list(
        map(kinds, joint.descriptors())
    )
    assert list(run.graph(selected=True).gradients) == ["bias"] and run.info[0].outcome == "finished"
    assert all(format.render(Excerpt(loaded)) == format.render(Excerpt(joint)) for format in FORMATS.values())
    assert len(json.loads((folder / "rank0/step0/joint.json").read_text())["nodes"]) == len(joint.nodes)
    assert "sum(0) + 5" in cli("show", "out", "--phase", "backward") and "Lin" in cli("info", "out")
    cli("report", "out", "-o", "report.html")
    assert Path("report.html").read_text().startswith("<!doctype html>")
    with pytest.raises(GradcaptureError, match="never overwritten"):
        joint.save("out")
    assert "sum(0)" not in cli("show", str(joint.save("bare", source_text=False)))


def cli(*args):
    from gradcapture.cli.app import app

    result = CliRunner().invoke(app, args)
    assert result.exit_code == 0, result.exception
    return result.output


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(5, 3), nn.Linear(3, 5, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("mean", torch.zeros(3))
        self.scale, self.history, self.calls = torch.full((3,), 2.0), [], 0

    def forward(self, x):
        hidden = self.embed(x) * self.scale * torch.tensor([1.0, 2.0, 3.0])
        self.mean = 0.9 * self.mean + 0.1 * hidden.detach().mean(0)
        self.last, self.calls = hidden, self.calls + 1
        self.history.append(hidden)
        return self.head(hidden) * self.calls


def test_tied_weights_constants_and_reassigned_buffers_with_the_model_left_as_it_was():
    model, x = Stateful(), torch.tensor([1, 4])
    before, random = dict(vars(model)), torch.get_rng_state()
    joint = gradcapture.trace(model, (x,))
    assert vars(model).keys() == before.keys() and (model.history, model.calls) == ([], 0)
    assert type(model.mean) is torch.Tensor and not model.mean.any() and not model._forward_hooks
    assert torch.equal(torch.get_rng_state(), random) and model.embed.weight.grad is None
    assert joint.parameters["embed.weight"].aliases == ("head.weight",)
    assert ("mutated_buffer", "mean") in kinds(joint.descriptors().outputs)
    taken, expected, buffers = eager(model, {"x": x}, lambda model, x: model(x))
    torch.testing.assert_close(gradcapture.to_fx(joint)(**taken, scale=model.scale), expected)
    torch.testing.assert_close(taken["mean"], buffers["mean"])


def test_without_gradients_the_graph_is_the_functional_forward_pass():
    def function(x):
        x[0].relu_()
        return x * 2

    joint = gradcapture.trace(function, (torch.randn(2, 3),))
    assert kinds(joint.descriptors().outputs) == [("output", "output"), ("mutated_input", "x")]
    assert {node.phase for node in joint.nodes} == {"forward"} and "relu" in ops(joint)
    for callable in (gradcapture.to_fx(joint), joint.to_module()):
        x = -torch.ones(2, 3)
        assert callable(x).tolist() == [[0] * 3, [-2] * 3] and x.tolist() == [[0] * 3, [-1] * 3]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_code_is_traced_plainly_and_says_so(reentrant):
    class Checkpointed(nn.Module):
        def __init__(self):
            super().__init__()
            self.block = nn.Sequential(nn.Linear(3, 3), nn.Tanh())

        def forward(self, x):
            return checkpoint(self.block, x, use_reentrant=reentrant)

    model, x = Checkpointed(), torch.randn(2, 3, requires_grad=True)
    joint = gradcapture.trace(model, (x,))
    with pytest.warns(gradcapture.GradcaptureWarning, match="gap"):
        check_against_eager(joint, model, {"x": x})
    assert [node.module for node in joint.nodes if "tanh." in node.op] == ["block.1"]
    assert [gap.kind for gap in joint.gaps] == ["checkpoint"]


def test_an_lstm_and_autocast_give_eagers_gradients():
    def gradients(model, output):
        return torch.autograd.grad(output.float().square().sum(), list(model.parameters()))

    model, x = nn.LSTM(3, 4), torch.randn(2, 1, 3)
    module = gradcapture.trace(model, x).to_module()
    torch.testing.assert_close(gradients(model, module(x)[0]), gradients(model, model(x)[0]))
    model = nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4), nn.Linear(4, 2))
    with torch.autocast("cpu"):
        joint, expected = gradcapture.trace(model, x), model(x)
    assert joint.outputs["output"].dtype == "bfloat16"
    torch.testing.assert_close(gradients(model, joint.to_module()(x)), gradients(model, expected), rtol=0, atol=0)


def test_a_model_on_the_meta_device_needs_no_memory():
    with torch.device("meta"):
        model, x = nn.Linear(1 << 20, 1 << 20), torch.empty(8, 1 << 20)
    assert gradcapture.trace(model, (x,)).gradients["weight"].value.nbytes == 4 << 40


def test_a_compiled_model_is_traced_as_the_model_inside():
    model, x = nn.Sequential(torch.compile(nn.Linear(3, 3), backend="eager")), torch.randn(2, 3)
    joint = gradcapture.trace(torch.compile(model, backend="eager"), (x,))
    assert list(joint.gradients) == ["0.weight", "0.bias"] and {node.module for node in joint.nodes} == {"0"}


class Branching(nn.Module):
    def forward(self, x, how):
        if how == "branch" and x.sum() > 0:
            return x
        if how == "mask":
            return x[x > 0]
        return torch.from_numpy(x.detach().numpy())


@pytest.mark.parametrize(("how", "line"), [("branch", "x.sum() > 0"), ("mask", "x[x > 0]"), ("numpy", "from_numpy")])
def test_a_model_that_cannot_be_traced_gets_its_line_and_a_pointer_to_recording(how, line):
    with pytest.raises(GradcaptureError) as raised:
        gradcapture.trace(Branching(), (torch.randn(3, requires_grad=True), how))
    message = str(raised.value)
    assert f"{__file__}:{line_of(Branching.forward, line)}" in message and line in message
    assert "gradcapture.capture(" in message
    assert not gradcapture.marker.listeners and type(torch.ones(1)) is torch.Tensor
    check_lin(gradcapture.trace(WithLin(), (torch.randn(3, 4),)))


def test_an_exported_model_that_cannot_be_traced_gets_the_original_line():
    program = torch.export.export(Branching(), (torch.randn(3), "mask"))
    with pytest.raises(GradcaptureError, match=f"test_trace.py:{line_of(Branching.forward, 'x[x > 0]')}"):
        gradcapture.trace(program, (torch.randn(3), "mask"))


def test_bad_arguments_are_named():
    for arguments, message in [
        (("model",), "not a str"),
        ((nn.Linear(2, 2), {"input": torch.ones(2)}), "as a tuple and a dict"),
        ((nn.Linear(2, 2), (), {"x": torch.ones(2)}), "do not fit a model"),
        ((nn.LazyLinear(2), (torch.ones(2),)), "call the model once"),
    ]:
        with pytest.raises(GradcaptureError, match=message):
            gradcapture.trace(*arguments)


def test_what_the_graph_cannot_show_is_a_gap():
    outside = torch.ones(3, requires_grad=True)
    x = torch.ones(3, requires_grad=True)
    assert [gap.kind for gap in gradcapture.trace(lambda x: x * outside, (x,)).gaps] == ["constant"]
    branching = gradcapture.trace(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), (x,))
    validate(branching)
    assert {branching.node(gap.node).op for gap in branching.gaps} == {"higher_order.cond"}
    assert torch.equal(branching.to_module()(-x), x.cos())


@pytest.mark.slow
def test_a_transformer_from_transformers():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=11, **sizes))
    ids = torch.randint(11, (2, 5))
    joint = gradcapture.trace(model, (ids,), {"labels": ids})
    validate(joint)
    assert set(joint.gradients) == dict(model.named_parameters()).keys()
    assert "model.layers.0.self_attn.q_proj" in {node.module for node in joint.nodes if node.phase == "backward"}
    expected = torch.autograd.grad(model(ids, labels=ids).loss, list(model.parameters()))
    torch.testing.assert_close(
        torch.autograd.grad(joint.to_module()(ids, labels=ids).loss, list(model.parameters())), expected
    )


def test_a_symbolic_size_from_a_capture_is_shown_only_if_it_is_an_expression():
    joint = gradcapture.trace(torch.sin, torch.ones(3))
    for size, shown in [("2*s0 + 1", "f32[2*s0+1]"), ("s0]\nimport os", "f32[3]"), ("(s0", "f32[3]")]:
        joint.nodes[0].result.symbolic = (size,)
        code = FORMATS["code"].render(Excerpt(joint))
        assert f"output: {shown} = " in code and ast.parse(code)


def test_the_examples_in_the_docs_run_and_print_what_is_shown(capsys):
    page = (Path(__file__).parents[2] / "docs/ahead-of-time.md").read_text()
    blocks = re.findall(r"```(\w*)\n(.*?)```", page, re.DOTALL)
    script = Path("examples.py").absolute()
    code = "".join(
        text for language, text in blocks if language == "python" and (HAS_ANNOTATE or "annotate" not in text)
    )
    script.write_text(code.replace("fullgraph=True", 'fullgraph=True, backend="aot_eager"'))  # Inductor takes long
    runpy.run_path(str(script))
    assert capsys.readouterr().out.startswith(blocks[1][1])
    assert [gradcapture.load(name).steps for name in ("traced", "out", "dump")] == [[0], [0, 1], [0, 1, 2]]
