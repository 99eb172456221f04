import copy
import logging
from pathlib import Path

import pytest
import torch
from aot_models import (
    ConvNorm,
    Lin,
    Stages,
    WithLin,
    check_against_eager,
    check_lin,
    check_stages,
    line_of,
    mean_backward,
    needs_annotate,
    ops,
)
from launching import torchrun
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradcapture
from gradcapture import GradcaptureError, GradcaptureWarning
from gradcapture.passes.validate import validate


@pytest.fixture(autouse=True)
def _fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


def compiled(model, dynamic=None, **options):
    return torch.compile(model, backend="gradcapture", dynamic=dynamic, options={"dir": "out", **options})


def fragments(folder="out", rank=0):
    run = gradcapture.load(folder)
    graphs = [run.graph(rank, step) for step in run.info[rank].steps]
    for graph in graphs:
        validate(graph)
    return graphs


def test_the_backend_is_found_by_name_and_writes_an_ordinary_capture(capsys):
    model, x = WithLin(), torch.randn(3, 4)
    torch.compile(model, backend="gradcapture", fullgraph=True)(x).backward()
    (folder,) = Path("gradcapture-runs").iterdir()
    assert folder.name in capsys.readouterr().err
    (graph,) = fragments(folder)
    assert (graph.origin, graph.complete) == ("compiled", True)
    assert graph.fragment == f"forward (aot_models.py:{line_of(WithLin.forward, 'def ')})"
    check_lin(graph)
    model.zero_grad()
    check_against_eager(graph, model, {"x": x})
    texts = {name: (folder / f"rank0/step0/{name}.py").read_text() for name in ("forward", "backward", "joint")}
    assert {name: ("addmm(" in text, "sum(0) + 5" in text) for name, text in texts.items()} == {
        "forward": (True, False),
        "backward": (False, True),
        "joint": (True, True),
    }


class Broken(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        y = self.a(x).tanh()
        print(end="")
        return self.b(gradcapture.log_tensor(y, "resumed"))


def test_training_is_bit_equal_to_eager():
    def train(wrap):
        torch.manual_seed(0)
        model = nn.Sequential(ConvNorm(), nn.Dropout(0.5), Broken(), nn.Flatten(0, 2), WithLin())
        optimizer, run, losses = torch.optim.AdamW(model.parameters()), wrap(model), []
        for _ in range(3):
            optimizer.zero_grad()
            loss = run(torch.randn(2, 1, 4, 4))
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses, model.state_dict(), torch.get_rng_state()

    torch.testing.assert_close(train(compiled), train(lambda model: model), rtol=0, atol=0)
    assert sum(len(graph.gradients) for graph in fragments()) == 12


def test_graph_breaks_are_gaps_and_fragments_keep_the_models_names():
    compiled(nn.ModuleDict({"block": Broken()})["block"])(torch.randn(2, 4))
    first, second = fragments()
    (gap,) = first.gaps
    line = line_of(Broken.forward, "print")
    assert gap.kind == "graph_break" and f"{__file__}:{line}" in gap.message
    assert second.complete and second.fragment == f"forward, resumed (test_backend.py:{line})"
    assert second.markers["resumed"][0].value is second.inputs["y"].value and "resumed.grad" in second.markers
    compiled(nn.Sequential(nn.ReLU(), Broken()), dir="nested")(torch.randn(3, 4))
    assert [list(graph.gradients) for graph in fragments("nested") if graph.gradients] == [
        ["1.a.weight", "1.a.bias"],
        ["1.b.weight", "1.b.bias"],
    ]
    assert {node.module for graph in fragments("nested") for node in graph.nodes} - {"0"} == {"1", "1.a", "1.b"}


def test_a_function_that_gives_no_graph_at_all_is_not_passed_over():
    def route(x):
        for index in range(2):
            if x[index] > 0:
                x = x * 2
        return x

    assert compiled(route)(torch.ones(2)).tolist() == [4, 4]
    (graph,) = fragments()
    assert not graph.nodes and f"{__file__}:{line_of(route, 'if x')}" in graph.gaps[0].message
    compiled(torch.nn.Tanh())(torch.ones(2))
    (graph,) = fragments()
    assert ops(graph) == ["tanh"] and [gap.kind for gap in graph.gaps] == ["not_compiled"]


def test_inference_is_functionalized_too():
    def function(x):
        x[0].relu_()
        return x

    x = -torch.ones(2, 3)
    assert compiled(function)(x) is x and x.tolist() == [[0] * 3, [-1] * 3]
    (graph,) = fragments()
    assert "relu" in ops(graph) and not any(name.endswith("_") for name in ops(graph))
    assert ("mutated_input", "x") in [(each.kind, each.name) for each in graph.descriptors().outputs]
    x = -torch.ones(2, 3)
    gradcapture.to_fx(graph)(x)
    assert x.tolist() == [[0] * 3, [-1] * 3]


def test_functions_and_markers_are_kept_in_inference():
    def twice(x, w):
        for _ in range(2):
            x = Lin.apply(x, w, x)
        return x.sin()

    with torch.no_grad():
        compiled(twice)(torch.randn(4, 4), torch.randn(4, 4))
    (graph,) = fragments()
    assert [node.function for node in graph.nodes] == ["Lin"] * 6 + [None] and len(graph.calls) == 2
    assert [marker.call for marker in graph.markers["weight"]] == graph.calls


def test_symbolic_shapes_are_kept_without_being_fixed():
    model = nn.Linear(4, 6)
    run = compiled(lambda x: model(x).reshape(x.shape[0] * 2, 3).mean(0))
    for rows in (5, 7, 9):
        x = torch.randn(rows, 4)
        torch._dynamo.mark_dynamic(x, 0)
        assert torch.equal(run(x), model(x).reshape(-1, 3).mean(0))
    (graph,) = fragments()
    ((symbol, size),) = graph.symbols.items()
    assert (size, graph.inputs["x"].shape, graph.inputs["x"].value.symbolic) == (5, (5, 4), (symbol, "4"))
    view = next(node for node in graph.nodes if node.op == "aten.view.default")
    assert (view.args[1], view.symbolic) == ([10, 3], {"size": f"[2*{symbol}, 3]"})
    assert view.result.symbolic == (f"2*{symbol}", "3") and not graph.gradients["weight"].value.symbolic
    assert f"f32[2*{symbol},3]" in Path("out/rank0/step0/joint.py").read_text()
    check_against_eager(graph, model, {"x": x[:5]}, lambda model, x: model(x).reshape(10, 3).mean(0))


def test_a_size_that_depends_on_data_is_a_gap():
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert compiled(lambda x: x[x > 0].sum())(torch.tensor([1.0, -1, 2, 3], requires_grad=True)) == 6
    (graph,) = fragments()
    (symbol,) = next(node for node in graph.nodes if node.op == "aten.index.Tensor").result.symbolic
    assert [(gap.kind, symbol in gap.message) for gap in graph.gaps] == [("data_dependent", True)]


@needs_annotate
def test_annotations():
    model = Stages()
    compiled(model)(torch.randn(2, 3))
    check_stages(fragments()[0])


def test_checkpointed_code_is_recomputed():
    model, x = nn.Sequential(nn.Linear(3, 3), nn.Tanh()), torch.randn(2, 3)
    compiled(lambda x: checkpoint(model, x, use_reentrant=False))(x)
    (graph,) = fragments()
    assert [(node.phase, node.recompute) for node in graph.nodes if "tanh." in node.op] == [
        ("forward", False),
        ("backward", True),
    ]
    check_against_eager(graph, model, {"x": x})


def test_markers_leave_other_backends_graphs_as_they_are():
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, mark):
            ctx.mark = mark
            return mark(x, "in") * 2

        @staticmethod
        def backward(ctx, grad):
            return ctx.mark(grad, "back") * 2, None

    def code(mark):
        seen = []

        def function(x, unused):
            y = x.sin()
            mark(unused, "unused")
            return Double.apply(mark(y, "y"), mark), mark(y, "same") is y

        def backend(module, inputs):
            seen.extend((node.op, str(node.target)) for each in module.modules() for node in each.graph.nodes)
            return module

        torch.compiler.reset()
        assert torch.compile(function, backend=backend, fullgraph=True)(torch.ones(2).requires_grad_(), torch.ones(3))[
            1
        ]
        return seen

    compiled(WithLin())(torch.randn(3, 4))
    assert code(gradcapture.log_tensor) == code(lambda t, name: t)


def test_a_compiled_optimizer_step_has_its_phase_and_the_models_names():
    model = nn.Linear(2, 2, bias=False)
    optimizer, before = torch.optim.SGD(model.parameters(), lr=0.5), model.weight.detach().clone()

    def fn(model):
        model(torch.ones(2)).sum().backward()
        optimizer.step()

    gradcapture.dynamo_and_dump(model, fn, "out", [], compile_model_or_fn="fn")
    update = fragments()[-1]
    assert {node.phase for node in update.nodes} == {"optimizer"} and list(update.outputs) == ["weight.updated"]
    assert torch.equal(model.weight, before - 0.5)


def test_settings():
    model, x = WithLin(), torch.randn(3, 4)
    with pytest.raises(GradcaptureError, match="Did you mean 'formats'"):
        compiled(model, format=["code"])(x)
    compiled(model, wrt=["bias"], formats=["table"], source_text=False)(x)
    assert ops(gradcapture.load("out").graph(selected=True), "backward") == [*mean_backward(), "sum", "add"]
    assert Path("out/rank0/step0/joint.txt").exists() and fragments()[0].nodes[0].source.text is None


def test_a_folder_that_cannot_be_written_does_not_stop_the_job():
    compiled(nn.Tanh())(torch.ones(2))
    Path("out/rank0/step1").write_text("in the way")
    with pytest.warns(GradcaptureWarning, match="not written"):
        assert compiled(lambda x: x + 1)(torch.ones(1)) == 2
    Path("out/rank0/step2").write_text("in the way")
    with pytest.raises(GradcaptureError, match="strict"):
        compiled(lambda x: x + 2, strict=True)(torch.ones(1))


def step(x):
    def fn(model):
        loss = model(x)
        loss.backward()
        return loss

    return fn


@pytest.mark.parametrize("what", ["fn", "model"])
def test_dynamo_and_dump_shows_lin(what, capsys):
    model, fn = WithLin(), step(torch.randn(3, 4))
    reference = copy.deepcopy(model)
    fn(reference)
    run = gradcapture.dynamo_and_dump(model, fn, dirname="out", formats=["code"], compile_model_or_fn=what, rank=0)
    (graph,) = fragments()
    check_lin(graph)
    assert graph.complete and run.steps == [0] and run.info[0].outcome == "finished"
    assert all(torch.equal(a.grad, b.grad) for a, b in zip(model.parameters(), reference.parameters(), strict=True))
    assert capsys.readouterr().out.strip() == Path("out/rank0/step0/joint.py").read_text().strip()


def test_dynamo_and_dump_prints_only_on_rank_0_and_joins_ranks_numbered_by_hand(capsys):
    model, fn = WithLin(), step(torch.randn(3, 4))
    gradcapture.dynamo_and_dump(model, fn, "out", ["tabular", "dot"], rank=1, forward_only=True)
    assert not capsys.readouterr().out
    gradcapture.dynamo_and_dump(model, fn, "out", ["tabular", "dot"], rank=0)
    assert capsys.readouterr().out.strip() == Path("out/rank0/step0/joint.txt").read_text().strip()
    (forward,), (joint,) = fragments(rank=1), fragments(rank=0)
    assert ops(forward) == ops(joint, "forward") and not forward.gradients and not forward.tangents
    with pytest.raises(GradcaptureError, match="never overwritten"):
        gradcapture.dynamo_and_dump(model, fn, "out", rank=0)


def test_dynamo_and_dump_logs_only_when_asked_and_refuses_bad_arguments():
    model, fn, logger = WithLin(), step(torch.randn(3, 4)), logging.getLogger("torch._dynamo.output_graph.__graph_code")
    during = []
    for logs in (True, False):
        gradcapture.dynamo_and_dump(model, lambda _: during.append(logger.isEnabledFor(logging.DEBUG)), logs=logs)
    assert during == [True, False]
    assert all("nothing was compiled" in fragments(f)[0].gaps[0].message for f in Path("gradcapture-runs").iterdir())
    for options, message in [
        ({"compile_model_or_fn": "both"}, '"model" or "fn"'),
        ({"formats": ["cod"]}, "code"),
        ({"rank": -1}, "rank must be"),
    ]:
        with pytest.raises(GradcaptureError, match=message):
            gradcapture.dynamo_and_dump(model, fn, "out", **options)
    assert not Path("out").exists()


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    torchrun(Path(__file__).with_name("compile_job.py"), cwd=folder, fresh=True)
    return folder


def test_each_rank_of_a_ddp_job_writes_its_fragments(job):
    run = gradcapture.load(job / "ddp")
    assert (run.ranks, {info.outcome for info in run.info.values()}) == ([0, 1], {"finished"})
    for rank in run.ranks:
        graphs = fragments(job / "ddp", rank)
        assert len(graphs) > 1  # DDP cuts the graph at its buckets
        assert {name for graph in graphs for name in graph.gradients} == {
            f"layers.{module}.{name}" for module in ("0", "1", "2", "3", "3.linear") for name in ("weight", "bias")
        }
        assert any("weight" in graph.markers for graph in graphs)
        assert all(any("DDP" in gap.message for gap in graph.gaps) for graph in graphs)


@pytest.mark.parametrize("name", ["tp", "tp_traced", "by_hand", "by_hand_traced"])
def test_collectives_in_compiled_and_traced_code_match_across_ranks(job, name):
    run = gradcapture.load(job / name)
    validate(*run.graphs(0))
    found = [(match.nodes[0].collective, match.nodes[0].phase, match.missing) for match in run.collectives(0)]
    assert [(c.kind, c.ranks, c.bytes, phase, missing) for c, phase, missing in found] == [
        ("all_reduce", (0, 1), 3 * 4 * 4, phase, []) for phase in ("forward", "backward")
    ]
    graph = run.graph(rank=1)
    assert all(graph.node(node.wait.collective).collective for node in graph.nodes if node.wait)
    assert any(node.collective for node in gradcapture.select(graph, "input:*").nodes)
    if name.startswith("tp"):
        weight = graph.parameters["0.weight"]
        assert (weight.shape, weight.sharding.shape, weight.sharding.offset) == ((4, 4), (8, 4), (4, 0))
        assert graph.gradients["0.weight"].shape == (4, 4)
