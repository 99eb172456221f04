"""Trains a small model under DeepSpeed, once plain and once captured for each case:  deepspeed_job.py FOLDER CASE..."""

import gc
import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import gradcapture

STEPS = 3
CAPTURED = [0, 1]
ACCUMULATION = 2
CLIP = 0.1
BF16 = {"bf16": {"enabled": True}}
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}


def zero(stage, **more):
    # Small limits give several buckets, and leave only the biases gathered between steps.
    limits = {"reduce_bucket_size": 100, "stage3_param_persistence_threshold": 10, "stage3_prefetch_bucket_size": 60}
    return {"zero_optimization": {"stage": stage, **limits, **more}}


HEALTHY = {
    "zero0_bf16": zero(0) | BF16,
    "zero1": zero(1),
    "zero1_bf16": zero(1) | BF16,
    "zero1_bf16_fp32_sums": zero(1) | BF16 | {"data_types": {"grad_accum_dtype": "fp32"}},
    "zero2": zero(2),
    "zero2_bf16": zero(2, round_robin_gradients=True) | BF16,
    "zero2_offload": zero(2, **OFFLOAD),
    "zero3": zero(3),
    "zero3_bf16": zero(3, sub_group_size=40) | BF16,
    "zero3_offload": zero(3, **OFFLOAD),
}
CASES = HEALTHY | {
    "undivided": zero(2),
    "detached": zero(3),
    "loss_scale": zero(2) | {"fp16": {"enabled": True, "loss_scale": 8}},
}


class Model(nn.Module):
    """Its sizes are odd, so that partitions are padded, and split a parameter."""

    def __init__(self, detaches=False):
        super().__init__()
        torch.manual_seed(0)
        self.detaches = detaches
        self.embed = nn.Embedding(11, 7)
        self.norm = nn.LayerNorm(7)
        self.up = nn.Linear(7, 9)
        self.down = nn.Linear(9, 7)
        self.head = nn.Linear(7, 11, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens, labels):
        hidden = self.embed(tokens)
        wide = self.up(self.norm(hidden))
        if self.detaches:
            wide = wide.detach()
        logits = self.head(hidden + self.down(wide.tanh()))
        return nn.functional.cross_entropy(logits.float(), labels)


def optimizer_for(model):
    matrices = [parameter for parameter in model.parameters() if parameter.dim() > 1]
    vectors = [parameter for parameter in model.parameters() if parameter.dim() == 1]
    return torch.optim.AdamW([{"params": matrices}, {"params": vectors, "weight_decay": 0}], lr=0.01)


def batches():
    """For each step, the tokens and labels of the whole batch."""
    return torch.randint(11, (STEPS, 2, 16), generator=torch.Generator().manual_seed(1))


def attach(model, optimizer, folder):
    settings = {"dir": str(folder), "steps": CAPTURED, "tensors": True, "formats": [], "strict": True}
    return gradcapture.attach(model, optimizer, settings)


def train(case, folder=None):
    """Returns the bytes of all that this rank has trained, and of its random state."""
    import deepspeed

    model = Model(detaches=case == "detached")
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": ACCUMULATION,
        "gradient_clipping": CLIP,
        "zero_force_ds_cpu_optimizer": False,
        **CASES[case],
    }
    engine, optimizer, _, _ = deepspeed.initialize(model=model, optimizer=optimizer_for(model), config=config)
    hook = folder and attach(engine, optimizer, folder)
    for batch in batches():
        own = batch.chunk(dist.get_world_size(), dim=1)[dist.get_rank()]
        for tokens, labels in own.chunk(ACCUMULATION, dim=1):
            engine.backward(engine(tokens, labels), scale_wrt_gas=case != "undivided")
            engine.step()
    if hook:
        hook.close()
    tensors = [getattr(parameter, "ds_tensor", parameter) for parameter in model.parameters()]
    for state in optimizer.optimizer.state.values():
        tensors += state.values()
    engine.destroy()
    return [tensor.detach().float().numpy().tobytes() for tensor in (*tensors, torch.get_rng_state())]


def main(folder, *cases):
    import deepspeed.comm.torch

    # Otherwise DeepSpeed compiles an all-reduce that only its inference uses.
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    deepspeed.get_accelerator().is_fp16_supported = lambda: True  # slow on this CPU, perhaps, but correct
    gc.freeze()  # DeepSpeed collects garbage many times as it starts
    dist.init_process_group("gloo")
    deepspeed.init_distributed("gloo")
    unchanged = {case: train(case) == train(case, Path(folder, case)) for case in cases}
    Path(folder, f"unchanged{dist.get_rank()}.json").write_text(json.dumps(unchanged))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
