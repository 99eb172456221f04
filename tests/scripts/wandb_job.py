"""A DDP job that uses wandb in the way that its first argument names, and prints what must not change."""

import os
import random
import signal
import sys

import numpy
import torch
import torch.distributed as dist

import gradcapture

style, steps = sys.argv[1], int(sys.argv[2])
rank = int(os.environ.get("RANK", 0))
random.seed(0)
numpy.random.seed(0)
torch.manual_seed(0)

model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout(), torch.nn.Linear(4, 1))
if "RANK" in os.environ:
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

hook = None
if style == "attach":
    hook = gradcapture.attach(model, optimizer, {"dir": "out", "steps": [0, 99], "wandb.mode": "offline"})

logs = style in ("finish", "leave_open", "attach") and rank == 0
if logs:
    import wandb

    wandb.init(project="theirs", id="job", mode="offline")

for step in range(steps):
    optimizer.zero_grad()
    gradcapture.log_tensor(model(torch.randn(2, 4)), "result").sum().backward()
    optimizer.step()
    if logs:
        wandb.log({"seen": step}, step=step)

if style == "crash":
    raise KeyError("the job's own fault")
if logs and style == "finish":
    wandb.finish()
if dist.is_initialized():
    dist.destroy_process_group()

if rank == 0:
    import atexit

    @atexit.register
    def report():
        print("draws", random.random(), numpy.random.rand(), torch.rand(1).item())
        print("handlers", signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT).__name__)
        print("wandb imported", "wandb" in sys.modules)
