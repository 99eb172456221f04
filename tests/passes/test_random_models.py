"""Random models and random subsets of their gradients, against autograd."""

import random
from functools import partial

import pytest
import torch
from slices import dead_nodes, record, replay, select
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import gradcapture
from gradcapture.passes.validate import validate

WIDTH = 4


class Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return a * b

    @staticmethod
    def backward(ctx, grad):
        a, b = ctx.saved_tensors
        return grad * b, (grad * a).mul_(2)


def overwrite_half(a, b):
    result = a.clone()
    result[..., ::2] = b[..., 1::2]
    return result


LAYERS = [
    lambda: nn.Linear(WIDTH, WIDTH),
    lambda: nn.Linear(WIDTH, WIDTH, bias=False),
    lambda: nn.Conv1d(WIDTH, WIDTH, 3, padding=1),
    lambda: nn.ConvTranspose1d(WIDTH, WIDTH, 3, padding=1, groups=2),
    lambda: nn.LayerNorm(WIDTH),
    lambda: nn.GroupNorm(2, WIDTH),
    lambda: nn.BatchNorm1d(WIDTH),
    lambda: nn.PReLU(WIDTH),
]
MIXERS = [
    torch.add,
    torch.matmul,
    Gate.apply,
    overwrite_half,
    lambda a, b: (a - b).relu_(),
    lambda a, b: torch.cat([a, b], 2)[..., 1 : WIDTH + 1].contiguous(),
    lambda a, b: torch.cat([a.flatten(), b.flatten()]).mul(3)[: a.numel()].view_as(a),
    lambda a, b: functional.dropout(a, 0.3) + b.mean(),
    lambda a, b: functional.max_pool2d(a, 3, 1, 1) * b.detach(),
    lambda a, b: functional.scaled_dot_product_attention(a[None], b[None], b[None])[0],
    lambda a, b: a.transpose(1, 2).tanh() + b.softmax(-1),
]


class RandomModel(nn.Module):
    """Each step takes two earlier tensors. Layers may be used twice, or lead nowhere."""

    def __init__(self, rng):
        super().__init__()
        self.layers = nn.ModuleList(rng.choice(LAYERS)() for _ in range(rng.randint(2, 5)))
        self.steps = [
            (rng.choice(self.layers), rng.choice(MIXERS), rng.randrange(count), rng.random() < 0.2)
            for count in range(2, rng.randint(5, 9))
        ]
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.5)

    def forward(self, x, y):
        known = [x, y]
        for layer, mix, other, recompute in self.steps:
            result = checkpoint(layer, known[-1], use_reentrant=False) if recompute else layer(known[-1])
            known.append(mix(result, known[other]))
        return known[-1]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(30))
def test_selections_and_splits_agree_with_autograd(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    model = RandomModel(rng)
    x, y = (torch.randn(3, WIDTH, WIDTH, requires_grad=True) for _ in range(2))
    measure = rng.choice([torch.sum, torch.var, lambda out: out[0].square().mean()])

    def loss():
        torch.manual_seed(seed)
        return measure(model(x, y))

    def gradients_of(names):
        return torch.autograd.grad(loss(), [leaves[name] for name in names])

    graph = record(model, lambda: loss().backward())
    leaves = {name: leaf for name, leaf in [*model.named_parameters(), ("x", x), ("y", y)] if leaf.grad is not None}
    for _ in range(3):
        names = rng.sample(sorted(leaves), rng.randint(1, min(3, len(leaves))))
        truth = gradients_of(names)
        autograds_own = gradcapture.cost(record(model, partial(gradients_of, names)))
        for backward_only in (False, True):
            small = select(graph, names, backward_only=backward_only)
            assert dead_nodes(small, [*small.gradients.values(), *small.input_gradients.values()]) == []
            gradients = replay(small).gradients
            assert sorted(gradients) == sorted(names)
            for name, expected in zip(names, truth, strict=True):
                assert torch.equal(gradients[name], expected), name
            assert gradcapture.cost(small).flops <= autograds_own.flops

    halves = gradcapture.split(graph)
    found = {}
    for half in (halves.input_graph, halves.weight_graph):
        validate(half)
        assert dead_nodes(half, [*half.gradients.values(), *half.input_gradients.values()]) == []
        found |= replay(half).gradients
    assert sorted(found) == sorted(leaves)
    assert all(torch.equal(found[name], leaf.grad) for name, leaf in leaves.items())
    backward = gradcapture.cost(select(graph, list(leaves), backward_only=True)).flops
    assert gradcapture.cost(halves.input_graph).flops + gradcapture.cost(halves.weight_graph).flops == backward
