"""A DDP job whose rank 1 fails in step 1 of the first attempt. It saves its arguments."""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
Path(f"arguments{rank}").write_text(json.dumps(sys.argv[1:]))
# torchrun's store outlives an attempt, and gloo would read the last one's addresses from it.
store = dist.PrefixStore(attempt, dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])))
dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(3):
    if (attempt, rank, step) == ("0", 1, 1):
        raise RuntimeError("the first attempt")
    model(torch.ones(2)).backward()
    optimizer.step()
dist.barrier()
dist.destroy_process_group()
