"""Loops on two ranks that communicate before the model and after the update. Each has a capture of its own."""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import gradcapture


def attach(name, model, **settings):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    settings = {"dir": name, "strict": True, "formats": [], **settings}
    return optimizer, gradcapture.attach(model, optimizer, settings)


def prefetches():
    model = nn.Sequential(nn.Embedding(4, 4), nn.Linear(4, 2))
    nn.init.constant_(model[0].weight, float("nan"))
    fully_shard(model)
    optimizer, hook = attach("prefetches", model, stats="ops")
    with hook:
        for _ in range(3):
            model.unshard()
            model(torch.arange(4)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()


def evaluate_on_rank_0(model):
    if dist.get_rank() == 0:
        with torch.no_grad():
            for _ in range(3):
                model(torch.ones(50, 4))
    dist.barrier()


def logs_and_evaluates():
    torch.manual_seed(0)
    inner = nn.Linear(4, 1)
    model = nn.parallel.DistributedDataParallel(inner)
    optimizer, hook = attach("logs", model, tensors=True)
    with hook:
        for index in range(3):
            batch = torch.randn(8, 4) if dist.get_rank() == 0 else torch.empty(8, 4)
            dist.broadcast(batch, 0)
            evaluate_on_rank_0(inner)
            loss = model(batch.chunk(2)[dist.get_rank()]).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            evaluate_on_rank_0(inner)
            if index % 10 == 0:
                dist.all_reduce(loss.detach())
                assert gradcapture.load(f"logs/rank{dist.get_rank()}").graph().complete


def dies_while_logging():
    model = nn.Linear(4, 1)
    optimizer, _ = attach("dies", model, steps=[1])
    for index in range(2):
        model(torch.ones(4)).backward()
        optimizer.step()
        if index == 1 and dist.get_rank() == 0:
            dist.all_reduce(torch.ones(3), async_op=True)
    os._exit(0)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    prefetches()
    logs_and_evaluates()
    dist.barrier()
    dies_while_logging()
