"""Seeded random programs of views, in-place writes and custom Functions."""

import random

import torch
from torch import nn


class Odd(torch.autograd.Function):
    """Its backward is not its forward's derivative, and works in place."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x.clone())
        return x.sin().mul_(2)

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return (grad * x).add_(1)


def _dim(t, n):
    return n % t.dim()


VIEWS = [
    lambda t, n: t.transpose(0, -1),
    lambda t, n: t.select(_dim(t, n), n % t.shape[_dim(t, n)]) if t.dim() > 1 else t,
    lambda t, n: t[..., n % t.shape[-1] :],
    lambda t, n: t[::2],
    lambda t, n: t.reshape(-1),
    lambda t, n: t.unsqueeze(_dim(t, n)),
    lambda t, n: t.diagonal() if t.dim() > 1 else t,
    lambda t, n: t.narrow(0, 0, 1 + n % len(t)),
    lambda t, n: t.as_strided(t.shape[::-1], t.stride()[::-1]),
    lambda t, n: t.view(2, -1) if t.is_contiguous() and t.numel() % 2 == 0 else t,
]
UNTRACKED_VIEWS = [
    lambda t, n: t.chunk(2, _dim(t, n))[-1],
    lambda t, n: t.unbind(0)[n % len(t)] if t.dim() > 1 else t,
    lambda t, n: t.data,
    lambda t, n: t.detach().transpose_(0, -1),
    lambda t, n: t.detach().unsqueeze_(0),
    lambda t, n: t.new_empty(0).set_(t),
    lambda t, n: t.view(torch.int64).view(torch.float64),
]
WRITES = [
    lambda t, other: t.add_(other),
    lambda t, other: t.mul_(0.75),
    lambda t, other: t.copy_(other),
    lambda t, other: t.copy_(other.flatten()[0]),
    lambda t, other: t.sub_(other, alpha=0.5),
    lambda t, other: t.masked_fill_(other > 0, 0.25),
    lambda t, other: t.fill_(0.5),
    lambda t, other: t.add_(other.float()),
]
UNTRACKED_WRITES = [
    lambda t, other: t.zero_(),
    lambda t, other: t.relu_(),
    lambda t, other: t.cumsum_(0),
    lambda t, other: t.gt_(other),
    lambda t, other: torch.mul(other, 1.5, out=t),
    lambda t, other: torch._foreach_add_([t], [other]),
    lambda t, other: t.view(torch.int64).bitwise_xor_(-(2**63)),
    lambda t, other: t.view(torch.int32)[..., ::2].zero_() if t.stride(-1) == 1 else None,
    lambda t, other: t.uniform_(),
    lambda t, other: t.bernoulli_(0.5),
    lambda t, other: t.index_put_((torch.tensor([0]),), other[:1], accumulate=True),
]
NEW = [
    lambda t: t * 1.5,
    lambda t: t.clone(),
    lambda t: Odd.apply(t).clone(),
    lambda t: t.clone().sin() + t,
]


class Program(nn.Module):
    """With `train` it can be differentiated. Without, it also writes to its inputs and aliases them out of sight."""

    def __init__(self, seed, train):
        super().__init__()
        self.seed, self.train_it = seed, train
        self.weight = nn.Parameter(torch.randn(4, 6, dtype=torch.float64), requires_grad=train)
        self.register_buffer("state", torch.randn(3, 2, 4, dtype=torch.float64))

    def forward(self, x, y):
        choose = random.Random(self.seed)
        views, writes = VIEWS, WRITES
        pool = [x * self.weight, y + 1]
        if self.train_it:
            self.state[1].add_(x.detach()[:2, :4])
        else:
            views, writes = VIEWS + UNTRACKED_VIEWS, WRITES + UNTRACKED_WRITES
            pool += [x, y, self.state]
        for _ in range(14):
            t, kind, n = choose.choice(pool), choose.random(), choose.randrange(100)
            if kind < 0.45:
                pool.append(choose.choice(views)(t, n))
            elif kind < 0.85:
                source = choose.choice(pool).flatten()
                other = source.repeat(-(-t.numel() // len(source)))[: t.numel()].view(t.shape)
                choose.choice(writes)(t, other)
            else:
                pool.append(choose.choice(NEW)(t))
        return torch.cat([t.flatten() for t in pool]), pool[-1]


def inputs(seed, train):
    """Two tensors; for some seeds they overlap, or have gaps."""
    x = torch.randn(4, 6, dtype=torch.float64)
    if seed % 3 == 0 and not train:
        return x, x[1:3, 2:]
    if seed % 3 == 1:
        return x, torch.randn(3, 8, dtype=torch.float64)[:, 1::2]
    return x, torch.randn(5, 2, dtype=torch.float64).t()
