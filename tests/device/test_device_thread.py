"""Backward runs on a thread of the device's. The graph must be the CPU's all the same."""

import threading
from collections import Counter

import pytest
import torch
from accelerator import DEVICE, on_device
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradcapture


def network(device):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 8), nn.Sigmoid(), nn.Linear(8, 1)).to(device)


def penalty(model, x):
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    slope.square().sum().backward()


def third_derivative(model, x):
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    (curve,) = torch.autograd.grad(slope.square().sum(), x, create_graph=True)
    curve.exp().sum().backward()


def accumulated_graph(model, x):
    model(x).sum().backward(create_graph=True)
    model[0].weight.grad.square().sum().backward()


def reentrant(model, x):
    checkpoint(model[2:], checkpoint(model[:2], x, use_reentrant=True), use_reentrant=True).sum().backward()


def non_reentrant(model, x):
    checkpoint(model[2:], checkpoint(model[:2], x, use_reentrant=False), use_reentrant=False).sum().backward()


def place(node):
    return node.op, node.phase, node.autograd, node.module, node.recompute, node.source.line


def ties(program, device):
    """On a new thread, whose sequence numbers begin at 0 as the device's do. The engine's order depends on them."""
    found = Counter()

    def record():
        model, x = network(device), torch.ones(3, 4, device=device, requires_grad=True)
        with gradcapture.capture(model, strict=True) as cap:
            program(model, x)
        for node in cap.graph.nodes:
            origin = None if node.forward is None else cap.graph.node(node.forward)
            found[place(node), origin and place(origin)] += 1

    thread = threading.Thread(target=record)
    thread.start()
    thread.join()
    return found


@pytest.mark.parametrize("program", ["penalty", "third_derivative", "accumulated_graph", "reentrant", "non_reentrant"])
@on_device
def test_backward_ops_are_tied_to_the_same_forward_ops(program):
    here, on_cpu = ties(globals()[program], DEVICE), ties(globals()[program], "cpu")
    assert on_cpu.total() > 30 and here == on_cpu, (here - on_cpu, on_cpu - here)


def steps_with_updates_in_backward(device):
    model = network(device)
    optimizers = {param: torch.optim.SGD([param], lr=0.1, foreach=False) for param in model.parameters()}

    def update(param):
        optimizers[param].step()
        optimizers[param].zero_grad()

    for param in optimizers:
        param.register_post_accumulate_grad_hook(update)
    with gradcapture.attach(model, list(optimizers.values()), {"dir": device, "formats": [], "strict": True}):
        for _ in range(5):
            model(torch.ones(3, 4, device=device)).sum().backward()
    run = gradcapture.load(device)
    return {step: [(node.op, node.phase) for node in run.graph(0, step).nodes] for step in run.steps}


@on_device
def test_an_optimizer_that_steps_inside_backward_ends_the_step():
    steps = steps_with_updates_in_backward(DEVICE)
    assert list(steps) == [0, 2] and steps == steps_with_updates_in_backward("cpu")
