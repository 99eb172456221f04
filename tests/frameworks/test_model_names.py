"""The names of wrapped models and of models in a list, and patterns that still have a wrapper's prefix."""

from collections import OrderedDict

import pytest
import torch
from launching import cli
from torch import nn

import gradcapture
from gradcapture.frameworks import modules
from gradcapture.frameworks.megatron_layout import parameters_of
from gradcapture.ir.names import current_pattern


class Wrapper(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, x):
        return self.module(x)


class Residual(Wrapper):
    def forward(self, x):
        return x + self.module(x)


def network():
    torch.manual_seed(0)
    model = nn.Sequential(OrderedDict(block=Residual(nn.Linear(2, 2, bias=False)), head=nn.Linear(2, 1, bias=False)))
    model.head.spare = nn.Parameter(torch.ones(1))
    return model


def captured(model, folder="out", scale=1.0, **settings):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    with gradcapture.capture(model, dir=folder, formats=[], strict=True, **settings):
        (model(torch.ones(3, 2)).sum() * scale).backward()
        optimizer.step()
    return gradcapture.load(folder)


def test_wrappers_around_the_model_add_no_prefix_and_a_block_inside_keeps_its_child():
    graph = captured(Wrapper(Wrapper(network()))).graph()
    assert list(graph.parameters) == list(dict(network().named_parameters()))
    assert "block.module" in {node.module for node in graph.nodes}


@pytest.mark.parametrize("own", [nn.Linear(1, 1), nn.Parameter(torch.ones(1)), nn.Buffer(torch.ones(1))])
def test_a_model_with_more_than_its_module_is_no_wrapper(own):
    model = Wrapper(network())
    model.own = own
    assert set(captured(model).graph().parameters) == set(dict(model.named_parameters()))


@pytest.mark.parametrize(
    ("pattern", "meaning"),
    [
        ("module.head.weight", "head.weight"),
        ("module.module.*", "*"),
        ("module", "*"),
        ("module.block.module.weight", "block.module.weight"),
        ("actor.module.head.*", "actor.head.*"),
        ("block.module.weight", "block.module.weight"),
        ("*.module.*", "*.module.*"),
        ("modules.0", "modules.0"),
    ],
)
def test_a_pattern_loses_only_the_prefix_that_no_name_has(pattern, meaning):
    assert current_pattern(pattern, ["head.weight", "block.module.weight"]) == meaning


def test_the_old_prefix_matches_wherever_patterns_are_taken():
    run = captured(Wrapper(network()), wrt=["module.head.weight"])
    assert list(run.graph(selected=True).gradients) == ["head.weight"]
    assert list(gradcapture.select(run.graph(), "module.block.*").gradients) == ["block.module.weight"]
    assert list(gradcapture.trace(Wrapper(network()), (torch.ones(2),), wrt="module.head.weight").gradients) == [
        "head.weight"
    ]
    assert [finding.parameters for finding in gradcapture.check(run, replicated="module.head.*")] == [["head.spare"]]
    assert gradcapture.check(run, ignore="*:module.head.spare") == []
    shown = cli("show", "out", "--module", "module.head", cwd=".").stdout
    assert shown.replace("module.head", "head") == cli("show", "out", "--module", "head", cwd=".").stdout


def test_diff_pairs_names_that_differ_only_by_the_prefix(monkeypatch):
    new = captured(Wrapper(network()), "new")
    doubled = captured(Wrapper(network()), "doubled", scale=2.0)
    monkeypatch.setattr(modules, "_only_holds_module", lambda module: False)
    old = captured(Wrapper(network()), "old")
    assert "module.head.weight" in old.graph().parameters
    assert gradcapture.diff(old, new) == []
    assert gradcapture.diff(new, old) == []
    assert [each.message for each in gradcapture.diff(old, doubled)] == [
        each.message for each in gradcapture.diff(new, doubled)
    ]


def test_models_in_a_list_are_not_named_after_a_loop_variable():
    chunks = []
    for _ in range(2):
        built = nn.Linear(2, 2, bias=False)
        chunks.append(Wrapper(built))
    x = torch.ones(2)
    with gradcapture.capture(formats=[], strict=True) as capture:
        for chunk in chunks:
            x = chunk(x)
        x.sum().backward()
    assert list(capture.graph.parameters) == ["chunks.0.weight", "chunks.1.weight"]


def test_models_in_a_list_keep_their_own_variables():
    encoder = nn.Linear(2, 2, bias=False)
    decoder = nn.Linear(2, 2, bias=False)
    both = [encoder, decoder]
    x = torch.ones(2)
    with gradcapture.capture(formats=[], strict=True) as capture:
        for part in both:
            x = part(x)
        x.sum().backward()
    assert list(capture.graph.parameters) == ["encoder.weight", "decoder.weight"]


def test_models_in_a_list_keep_the_variables_of_a_function_that_is_given_them():
    def distil(student, teacher):
        with gradcapture.capture(formats=[], strict=True) as capture:
            (student(torch.ones(2)) - teacher(torch.ones(2))).sum().backward()
        return capture.graph

    pair = (nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    assert list(distil(*pair).parameters) == ["student.weight", "teacher.weight"]


def test_a_teacher_in_a_list_is_a_model_of_its_own():
    models = [nn.Linear(2, 2), nn.Linear(2, 2)]
    with gradcapture.capture(formats=[], strict=True) as capture:
        with torch.no_grad():
            target = models[1](torch.ones(2))
        (models[0](torch.ones(2)) - target).square().sum().backward()
    assert "models.1.weight" in capture.graph.parameters
    assert {finding.severity for finding in gradcapture.check(capture.dir)} == {"note"}


def test_a_megatron_wrapper_that_keeps_no_groups_leaves_its_parameters_plain():
    assert list(parameters_of(Wrapper(network()))) == []
