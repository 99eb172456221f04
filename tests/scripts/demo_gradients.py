"""Runs one step of each named demo plan, and saves every rank's whole gradients."""

import sys

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from gradcapture.demo.train import train

dist.init_process_group("gloo")
for plan in sys.argv[1:]:
    model = train("moe" if plan == "moe" else "transformer", plan, torch.device("cpu"), steps=1)
    gradients = {
        name: parameter.grad.full_tensor() if isinstance(parameter.grad, DTensor) else parameter.grad
        for name, parameter in model.named_parameters()
    }
    torch.save(gradients, f"{plan}-{dist.get_world_size()}-{dist.get_rank()}.pt")
dist.barrier()
dist.destroy_process_group()
