"""Fine-tunes the pretrained distilgpt2 under DDP for a few steps. It knows nothing about gradcapture."""

import hashlib
import json
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "distilbert/distilgpt2"
STEPS, BATCH, LENGTH = 4, 2, 16

dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
torch.manual_seed(rank)

tokens = AutoTokenizer.from_pretrained(NAME)(" ".join(topics["objects"].split()), return_tensors="pt").input_ids[0]
batches = tokens[: STEPS * ranks * BATCH * LENGTH].view(STEPS, ranks, BATCH, LENGTH)[:, rank]
model = torch.nn.parallel.DistributedDataParallel(AutoModelForCausalLM.from_pretrained(NAME).train())
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)


def digests():
    return {name: hashlib.sha256(p.detach().numpy()).hexdigest() for name, p in model.module.named_parameters()}


before, losses = digests(), []
for batch in batches:
    loss = model(input_ids=batch, labels=batch).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())

Path(f"result{rank}.json").write_text(json.dumps({"before": before, "after": digests(), "losses": losses}))
dist.barrier()
dist.destroy_process_group()
