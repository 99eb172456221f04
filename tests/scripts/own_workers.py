"""Starts its own two ranks, in the way that its argument names."""

import os
import subprocess
import sys

import torch
import torch.multiprocessing as mp
from torch.distributed import barrier, destroy_process_group, init_process_group

import gradcapture


def train(rank, grouped=True):
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    if grouped:
        init_process_group("gloo", init_method=f"file://{os.path.abspath('rendezvous')}", rank=rank, world_size=2)
        model = torch.nn.parallel.DistributedDataParallel(model)
    for _ in range(3):
        for _ in range(2):
            model(torch.ones(2)).backward()
        optimizer.step()
    if grouped:
        barrier()
        del model  # if DDP outlives the group, torch's gloo can deadlock as it is freed
        destroy_process_group()


def run_again():
    """What Lightning does: the script runs again for the other ranks, with LOCAL_RANK and no RANK."""
    if "LOCAL_RANK" in os.environ:
        return train(1)
    os.environ |= {"LOCAL_RANK": "0", "WORLD_SIZE": "2"}
    child = subprocess.Popen([sys.executable, __file__, *sys.argv[1:]], env={**os.environ, "LOCAL_RANK": "1"})
    train(0)
    sys.exit(child.wait())


if __name__ == "__main__":
    way = sys.argv[1]
    if way == "spawn":
        mp.start_processes(int, start_method="fork")  # a helper, which is no rank
        mp.spawn(train, nprocs=2)
    elif way == "attach":
        gradcapture.attach(config={"dir": "out"})
        run_again()
    elif way == "again":
        run_again()
    elif way == "ungrouped":
        mp.start_processes(train, args=(False,), nprocs=2, start_method="fork", join=False).join()
    else:
        processes = [mp.get_context("fork").Process(target=train, args=(rank,)) for rank in range(2)]
        for method in ("start", "join"):
            for process in processes:
                getattr(process, method)()
