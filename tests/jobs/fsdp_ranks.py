"""Captures each of eight FSDP2 ranks in turn, on a process group that sends nothing:  fsdp_ranks.py FOLDER"""

import json
import shutil
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed import fake_pg  # noqa: F401 (it registers the backend)

import gradcapture

RANKS = 8
folder = Path(sys.argv[1])
for rank in range(RANKS):
    dist.init_process_group("fake", store=dist.HashStore(), rank=rank, world_size=RANKS)
    model = nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 8))
    mesh = init_device_mesh("cpu", (RANKS,))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with gradcapture.capture(model, dir=str(folder / f"alone{rank}"), formats=[], stats="none", strict=True):
        loss = (model(torch.randn(2, 8)) * 0).sum()
        loss.backward()
        optimizer.step()
        torch.tensor(rank + 0.5).item()
    dist.destroy_process_group()
    home = Path(shutil.move(folder / f"alone{rank}" / f"rank{rank}", folder / "job" / f"rank{rank}"))
    manifest = json.loads((home / "manifest.json").read_text())
    (home / "manifest.json").write_text(json.dumps({**manifest, "run_id": "one"}))
