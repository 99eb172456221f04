"""The readable formats, on real captures."""

import ast
import dataclasses
import itertools
import json
import re
from xml.etree import ElementTree

import pytest
import torch
from msgspec import structs
from rendered_code import blocks, text, variables
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradcapture
from gradcapture import log_tensor
from gradcapture.execute.fx.export_script import render_script
from gradcapture.ir import Gap
from gradcapture.render.excerpt import Excerpt
from gradcapture.render.files import FORMATS, write_files

SVG = "{http://www.w3.org/2000/svg}"


class Lin(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w, b):
        log_tensor(w, "weight")
        ctx.save_for_backward(x, w)
        return x @ w.T + b

    @staticmethod
    def backward(ctx, grad):
        x, w = ctx.saved_tensors
        return grad @ w, grad.T @ x, grad.sum(0) + 5


class Net(nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8))
        self.w, self.b = nn.Parameter(torch.randn(3, 8)), nn.Parameter(torch.zeros(3))
        self.reentrant = reentrant

    def head(self, hidden):
        return Lin.apply(hidden, self.w, self.b).sin()

    def forward(self, x):
        hidden = log_tensor(self.body(x), "hidden")
        return (
            self.head(hidden) if self.reentrant is None else checkpoint(self.head, hidden, use_reentrant=self.reentrant)
        )


def record(model, microbatches=1, **settings):
    optimizer, x = torch.optim.AdamW(model.parameters(), foreach=True), torch.randn(2, 4)
    with gradcapture.capture(model, **{"formats": []} | settings) as cap:
        for _ in range(microbatches):
            model(x).square().mean().backward()
        optimizer.step()
    return cap.graph


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return Net()


@pytest.fixture(scope="module")
def graph(model, tmp_path_factory):
    return record(model, dir=tmp_path_factory.mktemp("render") / "out")


def test_a_function_shows_its_marker_what_it_saved_and_its_own_backward(graph):
    forward, backward = text(graph, phase="forward"), text(graph, phase="backward")
    assert "with Lin.forward(hidden, w, b):" in forward
    assert "ctx.save_for_backward(hidden, w)" in forward
    norm = graph.markers["weight"][0].stats.norm
    assert f'log_tensor(w, "weight")  # f32[3,8]; norm {norm:.4g}' in forward

    ((path, ops),) = blocks(backward)
    assert path == ("Lin.backward",)
    assert ops[:5] == ["aten.mm", "aten.permute", "aten.mm", "aten.sum.dim_IntList", "aten.add.Tensor"]
    line = Lin.backward.__code__.co_firstlineno + 3
    assert f"test_render.py:{line}: return grad @ w, grad.T @ x, grad.sum(0) + 5" in backward
    assert re.search(r"f32\[3\] = aten.add.Tensor\(sum_\d+, 5\)", backward)


def test_backward_ops_name_the_forward_variable_that_they_differentiate(graph):
    (made,) = re.findall(r"(\w+): f32\[2,8\] = aten.addmm\(body_0_bias, x, ", text(graph, phase="forward"))
    assert f"# body.0 | AddmmBackward0 of {made} | test_render.py:" in text(graph, phase="backward")


def test_every_file_defines_what_it_uses_under_the_same_names(graph):
    given, stored, read = variables(text(graph))
    assert len(set(given + stored)) == len(given + stored)
    assert read <= {*given, *stored}
    earlier = set(given)
    for phase in ("forward", "backward", "optimizer"):
        takes, makes, uses = variables(text(graph, phase=phase))
        assert set(takes) <= earlier
        assert uses <= {*takes, *makes}
        earlier |= set(makes)
    assert earlier == {*given, *stored}
    handed = text(graph, phase="forward").partition("# used later by the backward pass")[2].partition("return")[0]
    from_forward = set(variables(text(graph, phase="backward"))[0]) - set(given)
    assert set(re.findall(r"\w+(?=,)", handed.partition("\n")[2])) == from_forward


def test_every_op_is_in_every_format(graph):
    assert len(re.findall(r"aten\.\w+[.\w]*\(", text(graph))) == len(graph.nodes)
    rows = re.findall(r"^(\d+) .* (aten\.\S+)", text(graph, "table"), re.MULTILINE)
    assert rows == [(str(node.id), node.op.removesuffix(".default")) for node in graph.nodes]
    assert re.findall(r'tooltip="node (\d+)', text(graph, "dot")) == [str(node.id) for node in graph.nodes]
    titles = {title.text.partition(":")[0] for title in ElementTree.fromstring(text(graph, "svg")).iter(f"{SVG}title")}
    assert {f"node {node.id}" for node in graph.nodes} <= titles


def test_json_has_the_graphs_edges_and_names(graph):
    data = json.loads(text(graph, "json"))
    assert list(data) == [
        *("rank", "step", "selection", "symbols", "gaps"),
        *("parameters", "buffers", "inputs", "outputs", "gradients", "markers"),
        *("tensors", "nodes"),
    ]
    assert [node["producers"] for node in data["nodes"]] == [[p.id for p in graph.producers(n)] for n in graph.nodes]
    assert data["tensors"][data["gradients"]["body.0.weight"]["tensor"]]["shape"] == [8, 4]
    (plus_five,) = [node for node in data["nodes"] if node["args"][-1:] == [5]]
    assert (plus_five["function"], plus_five["phase"]) == ("Lin", "backward")


def test_non_finite_numbers_are_counted_and_stay_valid_json():
    x = torch.ones(4)
    with gradcapture.capture(formats=[]) as cap:
        log_tensor(x.masked_fill(torch.arange(4) > 2, -torch.inf), "scores")
    assert "1 -inf, norm 1.732, mean 1," in text(cap.graph)
    data = json.loads(text(cap.graph, "json"), parse_constant=pytest.fail)
    assert data["nodes"][-1]["args"][-1] == {"float": "-inf"}


def test_long_lists_are_written_once():
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(40)))
    code = text(record(model), phase="optimizer")
    assert max(len(line.partition("#")[0]) for line in code.splitlines()) <= 120
    assert len(re.findall(r"parameters_\d+ = \[  # 80 tensors", code)) == 1
    assert re.search(r"aten._foreach_lerp_.Scalar\(exp_avg_\d+, gradients_\d+, ", code)
    given, stored, read = variables(code)
    assert read <= {*given, *stored}


def test_microbatches_get_banners():
    banners = re.findall(r"# =+ (.*?) =", text(record(Net(), microbatches=2)))
    assert banners == [f"{phase}, micro-batch {n}" for n in (0, 1) for phase in ("forward", "backward")] + ["optimizer"]


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_is_a_block_of_the_backward_pass(reentrant):
    paths = [path for path, _ in blocks(text(record(Net(reentrant)), phase="backward"))]
    assert paths == [("recompute",), ("recompute", "Lin.forward"), ("Lin.backward",)]


def test_a_crash_shows_in_every_format():
    model = nn.Linear(4, 2)
    with pytest.raises(RuntimeError), gradcapture.capture(model, formats=[]) as cap:
        model(torch.ones(2, 4)) @ torch.ones(3, 3)
    assert re.search(r"aten.mm\(output, \w+\)  # UNFINISHED", text(cap.graph))
    assert cap.graph.gaps
    for format in FORMATS:
        assert cap.graph.gaps[0].kind in text(cap.graph, format, "optimizer")


def test_without_source_text_no_code_of_the_users_is_shown():
    graph = record(Net(), source_text=False)
    for format in FORMATS:
        assert "grad.sum(0)" not in text(graph, format)
    assert "test_render.py:" in text(graph)


def test_a_module_glob_takes_submodules(graph):
    def modules(pattern):
        return {node["module"] for node in json.loads(text(graph, "json", module=pattern))["nodes"]}

    assert modules("body") == {"body.0", "body.1"}
    assert modules("*.1") == {"body.1"}
    given, stored, read = variables(text(graph, module="body.1"))
    assert read <= {*given, *stored}


def test_files_for_a_step_and_for_a_selection(graph, tmp_path):
    write_files(graph, tmp_path / "step", list(FORMATS))
    write_files(gradcapture.select(graph, "b"), tmp_path / "cut", ["code", "svg"])
    stems, extensions = ("forward", "backward", "optimizer", "joint"), ("py", "txt", "json", "dot", "svg")
    assert {path.name for path in (tmp_path / "step").iterdir()} == {f"{s}.{e}" for s in stems for e in extensions}
    assert {path.name for path in (tmp_path / "cut").iterdir()} == {"selected.py", "selected.svg"}
    (line,) = re.findall(r".*Tensor\(sum_\d+, 5\)", (tmp_path / "cut/selected.py").read_text("utf-8"))
    assert line in (tmp_path / "step/backward.py").read_text("utf-8")


@pytest.mark.parametrize("name", ["ddp_bucket_views", "ddp_no_sync", "foreach", "fsdp2", "checkpoint_reentrant"])
def test_files_written_together_read_as_each_does_alone(matrix, name, tmp_path):
    """They share lines, but each must declare its own lists and hidden views."""
    graph = matrix[name].run.graph(0, 2)
    write_files(graph, tmp_path, ["code"])
    for phase in ("forward", "backward", "optimizer", "joint"):
        assert (tmp_path / f"{phase}.py").read_text("utf-8") == text(graph, phase=phase)


def test_boxes_do_not_overlap_in_a_graph_of_thousands_of_ops():
    graph = record(nn.Sequential(*(nn.Linear(4, 4) for _ in range(200))), stats="none")
    assert len(graph.nodes) > 3000
    picture = text(graph, "svg")
    root = ElementTree.fromstring(picture)
    rows = {}
    for box in (group.find(f"{SVG}rect") for group in root.iter(f"{SVG}g") if group.get("class") == "box"):
        rows.setdefault(box.get("y"), []).append((float(box.get("x")), float(box.get("width"))))
    for row in rows.values():
        assert all(x + width < after for (x, width), (after, _) in itertools.pairwise(sorted(row)))
        assert min(row)[0] + 0.1 >= 0 and sum(max(row)) <= float(root.get("width"))
    assert len(picture) < 3000 * len(graph.nodes)


HOSTILE = [
    '</text><script>alert(1)</script>&amp;"\\',
    "x\nraise SystemExit(7)\r# coding: utf-7\x1b[2J\x00\u2028\u202e",
    '"""];raise SystemExit(7);["""',
    "class",
    "torch",
    "\ufb01n",
    "fin",
    "9 \u6a21\u578b",
]


def test_hostile_names_stay_text():
    class Hostile(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = {name: nn.Linear(4, 4) for name in HOSTILE}
            for name, layer in self.layers.items():
                self._modules[name] = layer
                self._parameters[f"{name}\u200b"] = nn.Parameter(torch.ones(4))

        def forward(self, x):
            for name, layer in self.layers.items():
                x = log_tensor(layer(x) * self._parameters[f"{name}\u200b"], name)
            return x

    graph = record(Hostile())
    worst = "".join(HOSTILE)
    source = structs.replace(graph.nodes[0].source, file=worst, text=worst, function=worst)
    nodes = [structs.replace(node, source=source, scope=worst, annotations={worst: worst}) for node in graph.nodes]
    graph = dataclasses.replace(graph, nodes=nodes, gaps=[Gap(worst, worst, 0)])
    texts = {format: text(graph, format) for format in FORMATS} | {"py": render_script(Excerpt(graph))}

    for content in texts.values():
        assert content.replace("\n", "").isprintable()
    given, stored, read = variables(texts["code"])
    assert len(set(given + stored)) == len(given + stored)
    assert read <= {*given, *stored}
    strings = {node.value for node in ast.walk(ast.parse(texts["code"])) if isinstance(node, ast.Constant)}
    assert set(HOSTILE) <= strings
    assert set(HOSTILE) <= set(json.loads(texts["json"])["markers"])
    root = ElementTree.fromstring(texts["svg"])
    assert not list(root.iter(f"{SVG}script"))
    assert HOSTILE[0] in [element.text for element in root.iter(f"{SVG}text")]
    outside_strings = re.sub(r'"(\\.|[^"\\])*"', "", texts["dot"])
    assert "SystemExit" not in outside_strings
    assert "script" not in outside_strings
    script = {"__name__": "__main__"}
    exec(compile(texts["py"].encode(), "step.py", "exec"), script)
    assert f"{HOSTILE[1]}.weight.grad" in script["RESULTS"]
