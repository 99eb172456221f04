"""The adapter protocol. What each adapter knows is tested on real jobs, in the support matrix."""

import importlib
import pkgutil

import pytest
import torch
from launching import python
from torch import nn

import gradcapture
from gradcapture import frameworks
from gradcapture.frameworks import registry
from gradcapture.frameworks.adapter import Adapter, ManagedParameter, Method, OptimizerShard, Replication, flat_shard
from gradcapture.frameworks.plain import PlainSource
from gradcapture.ir import Role, Sharding

RECORD_A_STEP = """
import sys, torch, gradcapture
model = torch.nn.Linear(2, 2)
with gradcapture.capture(model, formats=[], strict=True):
    model(torch.ones(2)).sum().backward()
print([name for name in ("fsdp", "tensor", "pipelining", "optim") if "torch.distributed." + name in sys.modules])
"""


def test_every_adapter_in_the_package_is_registered_under_a_name_of_its_own():
    for module in pkgutil.iter_modules(frameworks.__path__, "gradcapture.frameworks."):
        importlib.import_module(module.name)
    defined = {kind for kind in Adapter.__subclasses__() if kind.__module__.startswith("gradcapture.")}
    assert {type(adapter) for adapter in registry.ADAPTERS} == defined
    assert len({adapter.name for adapter in registry.ADAPTERS}) == len(defined)


def test_adapters_import_nothing_that_the_job_has_not(tmp_path):
    assert python("-c", RECORD_A_STEP, cwd=tmp_path).stdout.strip() == "[]"


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


class ToyUnit(nn.Module):
    """Keeps its weight where `named_parameters` cannot find it."""

    def __init__(self):
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(2))
        self.hidden = {"weight": torch.ones(2, requires_grad=True)}

    def forward(self, x):
        return Double.apply(x * self.hidden["weight"]) + self.bias


FIRST_HALF = Sharding((4,), ("Shard(0)",), ("",), ((0, 1),), offset=(0,))


class ToySource(PlainSource):
    def shard(self):
        return self.holder, FIRST_HALF


class ToyAdapter(Adapter):
    name = "toy"

    def managed_parameters(self, module):
        if isinstance(module, ToyUnit):
            yield ManagedParameter(module, "weight", ToySource(module.hidden, "weight"))

    def replication(self, module):
        if isinstance(module, ToyUnit):
            return Replication(self.name, [0, 1], [module.bias], waits_in_backward=False)

    def function_role(self, function, args):
        return Role(self.name, "sharding") if function is Double else None

    def watch(self, patches, step):
        step.begin_microbatch(7)


def register(monkeypatch, adapter):
    monkeypatch.setattr(registry, "ADAPTERS", (*registry.ADAPTERS, adapter))
    monkeypatch.setattr(registry, "_answering", registry._answering.__wrapped__)  # it remembers the old list


def test_a_new_adapter_needs_only_its_place_in_the_list(monkeypatch):
    register(monkeypatch, ToyAdapter())
    model = nn.Sequential(ToyUnit())
    with gradcapture.capture(model, formats=[], strict=True) as cap:
        model(torch.ones(2)).sum().backward()
    graph = cap.graph
    assert graph.parameters["0.weight"].value.sharding == FIRST_HALF
    assert graph.parameters["0.bias"].attributes == {"toy": [0, 1]}
    assert set(graph.gradients) == {"0.weight", "0.bias"}
    (doubling,) = (node for node in graph.nodes if node.is_sharding)
    assert (doubling.op, doubling.phase, doubling.microbatch) == ("aten.mul.Tensor", "forward", 7)


def test_a_functions_role_gives_way_to_sharding_and_remembers_a_model_call(monkeypatch):
    monkeypatch.setattr(registry, "function_role", lambda function, args: Role("dtensor", "to_local"))
    model = nn.Linear(2, 2)
    with gradcapture.capture(model, formats=[], strict=True) as cap:
        output = model(torch.ones(2))
        for label in ("mine", "DistributedDataParallel.forward", "FSDP::all_gather"):
            with torch.profiler.record_function(label):
                Double.apply(output)
    doublings = [node for node in cap.graph.nodes if node.call]
    assert [(node.role.work, node.in_model_call) for node in doublings] == [
        ("to_local", False),
        ("to_local", True),
        ("sharding", False),
    ]


class HalfOptimizer:
    """Updates elements 1 to 4 of a weight, through a master that begins with two elements of padding."""

    def __init__(self, model):
        self.model = model
        self.master = torch.cat([torch.zeros(2), model.weight.detach().flatten()[1:4]])
        self.optimizer = torch.optim.SGD([self.master], lr=0.5, momentum=0.9)

    def step(self):
        self.master.grad = torch.cat([torch.zeros(2), self.model.weight.grad.flatten()[1:4]])
        self.optimizer.step()
        self.model.weight.detach().view(-1)[1:4].copy_(self.master[2:])
        self.model.zero_grad()


class HalfAdapter(Adapter):
    name = "half"
    update_methods = (Method(__name__, "HalfOptimizer", "step"),)

    def optimizer_shards(self, owner, method):
        weight, bias = owner.model.parameters()
        gradient = weight.grad.flatten()
        yield OptimizerShard(weight, owner.optimizer, flat_shard((2, 3), [0], 1, 4), gradient[1:4], owner.master, 2)
        yield OptimizerShard(bias, owner.optimizer, flat_shard((2,), [0], 0, 0), gradient[:0], None)


def test_an_adapter_says_which_elements_a_sharded_optimizer_updates(monkeypatch):
    register(monkeypatch, HalfAdapter())
    model = nn.Linear(3, 2)
    optimizer = HalfOptimizer(model)
    hook = gradcapture.attach(model, None, {"steps": [0], "formats": [], "strict": True, "stats": "ops"})
    model(torch.tensor([1.0, 2.0, 3.0])).sum().backward()
    optimizer.step()
    hook.close()
    graph = gradcapture.load(hook.dir).graph(rank=0, step=0)
    expected = pytest.approx(torch.tensor([2.0, 3.0, 1.0]).norm().item())
    assert graph.complete
    assert graph.gradients["weight"].sharding.flat == (1, 4)
    assert graph.gradients["weight"].stats.norm == expected
    assert graph.gradients["bias"].shape == (0,)
    assert set(graph.optimizer_state) == {"weight.master", "weight.momentum_buffer"}
    assert graph.optimizer_state["weight.momentum_buffer"].after.stats.norm == expected
    assert [state.optimizers for state in graph.parameters.values()] == [("SGD",), ("SGD",)]
    weight = graph.parameters["weight"]
    assert weight.after.stats.hash != weight.stats.hash  # the copy back to the weight is part of the step
