"""The last rank skips a branch, and the job hangs for ever."""

import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn


class Vision(nn.Linear):
    def forward(self, x):
        dist.all_reduce(x)
        return super().forward(x)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.vision, self.text = Vision(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        return self.text(x if dist.get_rank() == 3 else self.vision(x))


dist.init_process_group("gloo")
Path(f"pid{dist.get_rank()}").write_text(str(os.getpid()))
other = dist.new_group()
model = Model()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
model(torch.ones(2, 4)).sum().backward()
dist.barrier(other)
optimizer.step()
