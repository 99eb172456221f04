"""Trains under DDP once plain, then once for each fault, which strikes one rank's capture. Writes what it saw."""

import contextlib
import io
import json
import os
import resource
import shutil
import time
import warnings
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from matrix import digest
from parts import Net, batch, loss_of
from torch.nn.parallel import DistributedDataParallel

import gradcapture
from gradcapture.record.tape.values import ValueTable


def full_disk(folder, undo):
    """Every open file of the capture becomes the device whose writes fail with ENOSPC."""
    with open("/dev/full", "wb") as full:
        for link in list(Path("/proc/self/fd").iterdir()):
            if link.exists() and link.resolve().is_relative_to(folder.resolve()):
                os.dup2(full.fileno(), int(link.name))


def quota(folder, undo):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    undo.callback(resource.setrlimit, resource.RLIMIT_FSIZE, limits)


def vanished(folder, undo):
    shutil.rmtree(folder.rename(folder.with_name("gone")), ignore_errors=True)


def unwritable(folder, undo):
    """Permissions would not stop root."""
    if folder.exists():
        vanished(folder, undo)
    folder.touch()


def bug(folder, undo):
    undo.enter_context(mock.patch.object(ValueTable, "resolve", side_effect=ZeroDivisionError))


MOMENTS = {
    full_disk: ["forward 0", "backward 2", "forward 1"],
    quota: ["start", "backward 0", "forward 1"],
    vanished: ["forward 1", "backward 2", "forward 3"],
    unwritable: ["start", "forward 1", "forward 2"],
    bug: ["forward 0", "backward 2"],
}
FAULTS = {f"{fault.__name__} at {moment}": (fault, moment) for fault, moments in MOMENTS.items() for moment in moments}


def train(reached=lambda moment: None):
    torch.manual_seed(0)
    model = DistributedDataParallel(Net(dropout=0.2))
    optimizer = torch.optim.AdamW(model.parameters())
    model.module.head.register_forward_hook(lambda *args: reached(f"forward {index}"))
    model.module.head.weight.register_hook(lambda grad: reached(f"backward {index}"))
    for index in range(4):
        loss_of(model(batch(index))).backward()
        optimizer.step()
        optimizer.zero_grad()
    return digest([*model.parameters(), torch.get_rng_state()])


def wait_for_readable_files(root, before_step):
    """The process that writes them makes a step's folder again if it vanishes at the wrong moment."""
    for step in (0, 2):
        while step < before_step and not (root / f"rank1/step{step}/joint.py").exists():
            time.sleep(0.01)


def train_with(name, fault, moment):
    """Each rank has a folder of its own, as on two nodes. Rank 1 is the one that is struck."""
    root = Path(name, f"node{dist.get_rank()}")
    root.parent.mkdir(exist_ok=True)
    with warnings.catch_warnings(record=True) as caught, contextlib.redirect_stderr(io.StringIO()) as printed:
        warnings.simplefilter("always", gradcapture.GradcaptureWarning)
        with contextlib.ExitStack() as undo:

            def reached(now):
                if now == moment and dist.get_rank() == 1:
                    if fault in (vanished, unwritable) and moment != "start":
                        wait_for_readable_files(root, before_step=int(moment.split()[1]))
                    fault(root, undo)

            reached("start")
            with gradcapture.attach(config={"dir": root}):
                result = train(reached)
    said = [str(each.message) for each in caught if each.category is gradcapture.GradcaptureWarning]
    return {"result": result, "said": said + printed.getvalue().splitlines()}


if __name__ == "__main__":
    dist.init_process_group("gloo")
    found = {"plain": train(), **{name: train_with(name, *fault) for name, fault in FAULTS.items()}}
    Path(f"rank{dist.get_rank()}.json").write_text(json.dumps(found))
    dist.barrier()
    dist.destroy_process_group()
