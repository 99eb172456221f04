"""Whose line an op gets: the library's, with the nearest of the user's project beside it."""

import importlib
import inspect
import json
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn

import gradcapture
from gradcapture.cli import main
from gradcapture.text.wording import where

LIBRARY = """
import torch
import torch.distributed as dist

class Stack(torch.nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.layers = torch.nn.Sequential(*layers)

    def forward(self, x):
        return self.layers(x).tanh()

def gather(tensor, depth=0):
    if depth:
        return gather(tensor, depth - 1)
    dist.all_gather_into_tensor(torch.empty_like(tensor), tensor)
"""


@pytest.fixture
def load_library(tmp_path, monkeypatch):
    def load(folder):
        package = tmp_path / folder / "stacking"
        package.mkdir(parents=True)
        (package / "__init__.py").write_text(LIBRARY)
        monkeypatch.syspath_prepend(package.parent)
        return importlib.import_module("stacking")

    yield load
    sys.modules.pop("stacking", None)


@pytest.fixture
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


class Twice(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        once = self.inner(x)
        return self.inner(once)


def record(package, **settings):
    model = package.Stack(nn.Linear(2, 2), Twice(package.Stack(package.Stack(nn.Linear(2, 2)))))
    with gradcapture.capture(model, dir="out", strict=True, **settings) as cap:
        output = model(torch.ones(1, 2))
        output.sum().backward()
    return cap.graph


OUTER = "output = model(torch.ones(1, 2))"
FIRST = "once = self.inner(x)"
SECOND = "return self.inner(once)"
PROJECT_LINES = [OUTER, *[FIRST] * 3, *[SECOND] * 3, OUTER]


def layers(graph):
    return [node for node in graph.nodes if node.op in ("aten.addmm.default", "aten.tanh.default")]


def test_an_installed_packages_line_comes_with_the_nearest_of_the_project(load_library):
    graph = record(load_library("site-packages"))
    assert {node.source.text for node in layers(graph)} == {"return self.layers(x).tanh()"}
    assert [node.source.project.text for node in layers(graph)] == PROJECT_LINES
    for node in graph.nodes:
        if node.op == "aten.tanh_backward.default":
            assert node.source == graph.node(node.forward).source
    line = inspect.getsourcelines(Twice.forward)[1] + 1
    assert where("", layers(graph)[1].source) == f"at stacking/__init__.py:11 (from {__file__}:{line})"


def test_the_readable_formats_show_the_projects_line(load_library, capsys):
    record(load_library("site-packages"))
    assert main(["show", "out", "--phase", "forward"]) == 0
    shown = [line for line in capsys.readouterr().out.splitlines() if "# called from test_sources.py:" in line]
    assert [line.partition(": ")[2] for line in shown] == [OUTER, FIRST, SECOND, OUTER]
    assert main(["show", "out", "--format", "json"]) == 0
    nodes = json.loads(capsys.readouterr().out)["nodes"]
    assert {node["project_source"]["file"] for node in nodes} == {__file__}


def test_a_package_beside_the_script_is_part_of_the_project(load_library):
    for node in layers(record(load_library("ours"))):
        assert node.source.project is node.source and node.source.caller is None


@pytest.mark.parametrize("folder", ["site-packages", "ours"])
def test_a_package_named_in_library_is_never_the_source(load_library, folder):
    graph = record(load_library(folder), library=["stacking", "never.imported"])
    assert [node.source.text for node in layers(graph)] == PROJECT_LINES


def test_library_takes_import_names():
    with pytest.raises(gradcapture.GradcaptureError, match=r"capture\.library cannot hold 'src/ours'"):
        gradcapture.capture(library=["src/ours"]).__enter__()


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_collective_has_the_users_line_however_deep_it_lies(load_library, one_rank):
    library = load_library("site-packages")
    with gradcapture.capture(dir="out", strict=True) as cap:
        dist.reduce_scatter_tensor(torch.empty(2), torch.ones(2))
        library.gather(torch.ones(2), depth=20)
    direct, deep = (node.source for node in cap.graph.nodes if node.collective)
    assert direct.file == __file__
    assert deep.text.startswith("dist.all_gather_into_tensor(")
    assert deep.project.text == "library.gather(torch.ones(2), depth=20)"


def test_under_the_trainer_the_models_ops_have_the_line_of_compute_loss():
    transformers = pytest.importorskip("transformers")

    class OwnLoss(transformers.Trainer):
        def compute_loss(self, model, inputs, **options):
            return model(inputs["input_ids"]).logits.square().mean()

    config = transformers.GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
    arguments = transformers.TrainingArguments(
        "trainer", use_cpu=True, max_steps=1, report_to="none", save_strategy="no"
    )
    trainer = OwnLoss(transformers.GPT2LMHeadModel(config), arguments, train_dataset=[{"input_ids": [1, 2, 3]}])
    with gradcapture.attach(config={"dir": "out", "steps": [0], "formats": [], "strict": True}):
        trainer.train()
    inside = [node for node in gradcapture.load("out").graph().nodes if node.module and "mm" in node.op]
    assert {node.phase for node in inside} == {"forward", "backward"}
    assert all("/transformers/" in node.source.file for node in inside)
    assert {node.source.project.function for node in inside} == {"compute_loss"}
