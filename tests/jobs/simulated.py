"""An ordinary FSDP2 script, with the habits that plain fake tensors cannot run. It asks for NCCL and 17 GB."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("nccl")
dist.new_group([0, 17], backend="gloo")
width = 65_536
model = nn.Sequential(nn.Embedding(100, width), nn.Linear(width, width), nn.BatchNorm1d(width), nn.Linear(width, 100))
model.to(torch.bfloat16)
if sys.argv[1:] == ["ddp"]:
    model = nn.parallel.DistributedDataParallel(model)
for unit in (model[1], model):
    fully_shard(unit)
optimizer = torch.optim.AdamW(model.parameters())
data = TensorDataset(torch.arange(20_000) % 100)

for (tokens,) in DataLoader(data, batch_size=2, sampler=DistributedSampler(data, shuffle=False)):
    loss = nn.functional.cross_entropy(model(tokens), tokens)
    assert not torch.isnan(loss)
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    print(f"rank {dist.get_rank()} of {dist.get_world_size()}: {tokens.tolist()} {loss.item():.1f}")
Path("checkpoint").write_text("weights that mean nothing")
