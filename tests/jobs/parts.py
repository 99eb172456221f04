"""What the matrix's cases share."""

import importlib
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

DEVICE = os.environ.get("DEVICE", "cpu")
WIDTH = 8

if DEVICE == "standin":
    sys.path.append(str(Path(__file__).parents[1]))
    importlib.import_module("standin.device")


def registry():
    cases = {}

    def case(function):
        cases[function.__name__] = function
        return function

    return cases, case


class Block(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 2 * WIDTH)
        self.drop = nn.Dropout(dropout)
        self.down = nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(self.drop(nn.functional.gelu(self.up(self.norm(x)))))


class Net(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.blocks = nn.ModuleList(Block(dropout) for _ in range(2))
        self.head = nn.Linear(WIDTH, 3)
        self.to(DEVICE)

    def run_block(self, block, x):
        return block(x)

    def forward(self, x):
        for block in self.blocks:
            x = self.run_block(block, x)
        return self.head(x)


NAMES = {name for name, _ in Net().named_parameters()}


def batch(index, part=None, shape=(2, 4, WIDTH)):
    """Different for each step and, unless `part` says otherwise, for each rank."""
    part = (dist.get_rank() if dist.is_initialized() else 0) if part is None else part
    return torch.randn(shape, generator=torch.Generator().manual_seed(1000 * index + part)).to(DEVICE)


def loss_of(output):
    return output.float().pow(2).mean()


def loop(model, optimizer=None, part=None, before_update=None):
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), lr=0.01)

    def step(index):
        loss_of(model(batch(index, part))).backward()
        if before_update:
            before_update()
        optimizer.step()
        optimizer.zero_grad()

    return step, lambda: [*model.parameters(), *model.buffers()]
