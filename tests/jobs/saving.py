"""Saves a checkpoint in all the places where scripts do:  saving.py STEPS WAY_TO_SAVE [OPTION ...]"""

import atexit
import pickle
import sys
from pathlib import Path

import torch
from torch.distributed.elastic.multiprocessing.errors import record
from torch.utils.data import DataLoader

steps, way, *options = sys.argv[1:]
torch.distributed.init_process_group("gloo")
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
torch.save(torch.ones(int(steps), 2), "cached_data")


def save():
    if way == "torch":
        torch.save(model.state_dict(), "checkpoint")
    elif way == "safetensors":
        from safetensors.torch import save_model

        save_model(model, "checkpoint")
    elif way == "distributed":
        from torch.distributed import checkpoint

        checkpoint.save(model.state_dict(), checkpoint_id="checkpoint")
    elif way == "opened":
        with open("checkpoint", "wb") as file:
            torch.save(model.state_dict(), file)
    else:
        Path("checkpoint").write_text(str(model.state_dict()))


@record
def train():
    for step, batch in enumerate(DataLoader(torch.load("cached_data"), num_workers=1)):
        print("step", step)
        if "fails_at_once" in options:
            raise ValueError("no shape came from the previous stage")
        Path("status").write_text(f"step {step}")
        model(batch).sum().backward()
        optimizer.step()
        pickle.dumps(torch.ones(1))
        if "each_step" in options:
            save()
        if "fails" in options:
            raise ValueError("no shape came from the next stage")


if "wandb" in options:
    import wandb

    wandb.init(mode="offline")
atexit.register(save)
if "only_at_exit" in options:
    train()
    sys.exit()
try:
    train()
    if "finish" in options:
        wandb.finish()
except BaseException:
    save()
finally:
    save()
