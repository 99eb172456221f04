"""Ways to train on four ranks."""

import torch
from parallel_cases import shard, split_blocks
from parts import DEVICE, Net, loop, registry
from torch.distributed.device_mesh import init_device_mesh

CASES, case = registry()


@case
def fsdp2_tp():
    mesh = init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("dp", "tp"))
    model = shard(split_blocks(Net(), mesh["tp"]), mesh["dp"])
    return loop(model, torch.optim.AdamW(model.parameters(), lr=0.01, foreach=False), part=mesh["dp"].get_local_rank())
