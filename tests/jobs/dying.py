"""A job in which rank 1 stops in step 2, in the way that the argument names, while rank 0 enters a collective."""

import gc
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

dist.init_process_group("gloo")
torch.manual_seed(0)
model = nn.parallel.DistributedDataParallel(nn.Linear(4, 4))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
Path(f"pid{dist.get_rank()}").write_text(str(os.getpid()))
for step in range(4):
    loss = model(torch.ones(2, 4)).sum()
    if step == 2 and dist.get_rank() == 1 and sys.argv[1] != "never":
        if sys.argv[1] == "kill":
            time.sleep(1)
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(200)
    dist.all_reduce(loss.detach().clone())
    loss.backward()
    optimizer.step()
del model, loss  # DDP would keep gloo's threads running into the interpreter's exit
gc.collect()
dist.barrier()
dist.destroy_process_group()
