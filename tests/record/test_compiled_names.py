"""Markers and custom Functions inside Inductor's regions. The truth is a capture of the same model, uncompiled."""

import contextlib
import gc
import re

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor import config as inductor_config
from torch._inductor.graph import GraphLowering
from torch.utils.checkpoint import checkpoint

import gradcapture
from gradcapture import GradcaptureWarning, log_tensor, marker
from gradcapture.torchapi.compiler.guards import GUARDS_IGNORE_MODES

pytestmark = pytest.mark.slow  # Inductor runs the C++ compiler
OPTIONS = {"tensors": True, "strict": True, "formats": []}
COMPILATIONS = 1 if GUARDS_IGNORE_MODES else 2
"""Where guards compare a mode's dispatch keys, captured steps share a compilation of their own."""


class Lin(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, log_tensor(w, "weight"))
        return log_tensor(x @ w.t(), "product") + 1

    @staticmethod
    def backward(ctx, grad):
        log_tensor(grad, "incoming")
        x, w = ctx.saved_tensors
        return grad @ w, grad.t() @ x + 5


class Block(nn.Module):
    def __init__(self, name="block"):
        super().__init__()
        self.name = name
        self.weight = nn.Parameter(torch.randn(4, 4))

    def forward(self, x):
        hidden = Lin.apply(log_tensor(x, "input"), self.weight)
        log_tensor(hidden.abs().sum(), "used by nothing")
        hidden = log_tensor(hidden.clone(), "removed as a no-op")
        hidden = log_tensor(hidden * 2, "before the write")
        hidden[:, 0].mul_(3)
        log_tensor(hidden, "after the write")
        return log_tensor(checkpoint(self.normalise, hidden, use_reentrant=False), self.name)

    def normalise(self, x):
        return log_tensor(log_tensor(x, "checkpoint's input").sin(), "checkpointed").softmax(-1)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Linear(4, 4)
        self.blocks = nn.ModuleList(Block(f"block{index}") for index in range(2))

    def forward(self, x):
        x = self.embed(x)
        for block in self.blocks:
            x = block(x) + x  # so a block's input has a gradient from outside it too
        return x


def compiled_blocks(backend="inductor"):
    model = Model()
    for block in model.blocks:
        block.compile(fullgraph=True, backend=backend)
    return model


@pytest.fixture(autouse=True)
def _fresh_compiler(monkeypatch, recwarn):
    torch.compiler.reset()
    monkeypatch.setattr(marker, "compiled_unseen", False)
    yield
    assert not [str(each.message) for each in recwarn if each.category is GradcaptureWarning]


def train(model, folder=None):
    """Step 0 compiles, and step 1 is captured."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    hook = folder and gradcapture.attach(model, optimizer, {"dir": folder, "steps": [1], **OPTIONS})
    for _ in range(2):
        optimizer.zero_grad()
        for _ in range(2):
            model(torch.randn(3, 4)).square().sum().backward()
        optimizer.step()
    if hook:
        hook.close()
    return [param.tolist() for param in model.parameters()]


@contextlib.contextmanager
def generated_code():
    """What Inductor generates, without its comments, which number the compilations."""
    found = []
    before = GraphLowering.save_output_code
    GraphLowering.save_output_code = lambda code: found.append(re.sub(r"(?m)^ *#.*", "", code))
    try:
        with inductor_config.patch(fx_graph_cache=False), torch._functorch.config.patch(enable_autograd_cache=False):
            yield found
    finally:
        GraphLowering.save_output_code = before


def markers_of(graph):
    """Each with where it was made and what replay computes for it. Recomputation marks again only when uncompiled."""
    result = gradcapture.replay(graph)
    assert result.ok
    found = {}
    for name, occurrences in graph.markers.items():
        pairs = [pair for pair in zip(occurrences, result.markers[name], strict=True) if not pair[0].recompute]
        places = [(each.phase, each.microbatch, each.module, each.function, each.source.line) for each, _ in pairs]
        found[name] = places, [tensor for _, tensor in pairs]
    return found


def assert_same_markers(graph, eager):
    found, expected = markers_of(graph), markers_of(eager)
    assert {name: each[0] for name, each in found.items()} == {name: each[0] for name, each in expected.items()}
    for name in expected:
        torch.testing.assert_close(found[name][1], expected[name][1], rtol=1e-3, atol=1e-4, msg=name)


def test_markers_and_functions_are_kept_and_the_kernels_and_weights_are_the_same():
    counters.clear()
    with generated_code() as plain_code:
        plain = train(compiled_blocks())
    torch.compiler.reset()
    with generated_code() as captured_code:
        captured = train(compiled_blocks(), "compiled")
    # One forward and one backward graph serve both blocks, although their markers have other names.
    assert len(plain_code) == 2 and captured_code == plain_code * COMPILATIONS and captured == plain
    assert not counters["graph_break"]

    train(Model(), "eager")
    run, reference = gradcapture.load("compiled"), gradcapture.load("eager")
    graph, eager = run.graph(0, 1), reference.graph(0, 1)
    assert graph.complete and len(graph.regions) == 8
    assert_same_markers(graph, eager)
    assert [call.name for call in graph.calls] == [call.name for call in eager.calls] == ["Lin"] * 4
    products = [(node.phase, node.call.id) for node in graph.nodes if node.op == "aten.mm.default" and node.call]
    assert products == [
        (node.phase, node.call.id) for node in eager.nodes if node.op == "aten.mm.default" and node.call
    ]
    assert graph.markers["block0"][0].stats is not None  # the kernels returned it
    assert graph.markers["checkpointed"][0].stats is None
    assert gradcapture.check(run) == []
    assert not [each for each in gradcapture.diff(reference, run) if each.kind in ("marker", "gradient")]
    selected = gradcapture.replay(gradcapture.select(graph, wrt=["checkpointed"]))
    assert torch.equal(
        selected.gradients["checkpointed.grad"], gradcapture.replay(graph).gradients["checkpointed.grad"]
    )


def test_under_aot_eager_every_marker_has_statistics_and_replay_is_exact():
    plain = train(compiled_blocks("aot_eager"))
    torch.compiler.reset()
    assert train(compiled_blocks("aot_eager"), "compiled") == plain
    train(Model(), "eager")
    run = gradcapture.load("compiled")
    graph = run.graph(0, 1)
    assert_same_markers(graph, gradcapture.load("eager").graph(0, 1))
    assert all(each.stats is not None for occurrences in graph.markers.values() for each in occurrences)
    assert [call.name for call in graph.calls] == ["Lin"] * 4
    assert graph.complete and gradcapture.replay(graph).tolerance == 0 and gradcapture.check(run) == []


def test_warm_caches_lose_no_marker_and_a_capture_leaves_them_usable():
    plain = train(compiled_blocks())
    torch.compiler.reset()
    counters.clear()
    assert train(compiled_blocks(), "compiled") == plain
    assert (
        counters["inductor"]["fxgraph_cache_hit"] == 2 * COMPILATIONS and not counters["inductor"]["fxgraph_cache_miss"]
    )
    train(Model(), "eager")
    assert_same_markers(gradcapture.load("compiled").graph(0, 1), gradcapture.load("eager").graph(0, 1))


@pytest.mark.skipif(not GUARDS_IGNORE_MODES, reason="this torch compiles anew for the capture")
def test_markers_that_were_compiled_before_the_capture_are_said_to_be_missing():
    model = compiled_blocks()
    model(torch.randn(3, 4)).sum().backward()
    with pytest.warns(GradcaptureWarning, match="torch.compiler.reset"), gradcapture.capture(model, **OPTIONS) as cap:
        model(torch.randn(3, 4)).sum().backward()
    assert not cap.graph.markers and gradcapture.replay(cap.graph).ok
    torch.compiler.reset()
    with gradcapture.capture(model, **OPTIONS) as cap:
        model(torch.randn(3, 4)).sum().backward()
    assert "block1.grad" in cap.graph.markers


def test_around_dropout_replay_gives_the_values_that_it_can():
    weight = torch.randn(4, 4, requires_grad=True)

    @torch.compile(fullgraph=True)
    def function(x, labels):
        log_tensor(labels, "unused input")
        kept = nn.functional.dropout(log_tensor(x @ weight, "before") * 2)
        return log_tensor(log_tensor(kept, "after") + 1, "returned")

    x = torch.randn(3, 4)
    with (
        pytest.warns(GradcaptureWarning, match="lacks the markers unused input"),
        gradcapture.capture(**OPTIONS) as cap,
    ):
        output = function(x, torch.ones(3))
        output.sum().backward()
    result = gradcapture.replay(cap.graph)
    assert result.ok and result.markers["after"] == [None]
    assert torch.equal(result.markers["before"][0], x @ weight) and torch.equal(result.markers["returned"][0], output)
    assert torch.equal(result.gradients["before.grad"], (output != 1) * 4.0)


class Wide(nn.Module):
    """Each weight fills one of DDP's buckets, and Dynamo cuts its graph at those."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.weights = nn.ParameterList(torch.randn(520, 520) / 20 for _ in range(3))

    def forward(self, x):
        for weight in self.weights:
            x = log_tensor(log_tensor(x, "input") @ weight, "output")
        return x


def test_under_ddp_with_dynamic_shapes_each_marker_is_in_one_piece_of_the_graph():
    def captured(compile):
        model = nn.parallel.DistributedDataParallel(Wide(), bucket_cap_mb=1)
        with gradcapture.capture(model, **OPTIONS) as cap:
            compile(model)(torch.randn(3, 520)).sum().backward()
        return cap.graph

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        eager = captured(lambda model: model)
        graph = captured(lambda model: torch.compile(model, dynamic=True))
    finally:
        torch.compiler.reset()
        gc.collect()  # gloo can deadlock if a DDP model outlives its group
        dist.destroy_process_group()
    assert graph.complete and len(graph.regions) == 6
    assert not any(value.device == "meta" for node in graph.nodes for value in node.outputs)
    assert_same_markers(graph, eager)
