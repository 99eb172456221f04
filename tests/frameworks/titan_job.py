"""torchtitan's Trainer on its Llama debug model, captured and then plain for each plan:  titan_job.py FOLDER PLAN...

Every plan starts from the same weights and trains on the same global batches.
"""

import gc
import json
import sys
import time
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist

import gradcapture

STEPS = 3
CAPTURED = [0, 2]
BATCH = 4
LENGTH = 8
LAYERS = 1
CHUNKS = 2
PLANS = {
    "fsdp": {"data_parallel_shard_degree": 2},
    "tp": {"tensor_parallel_degree": 2},
}


def run_on_cpu():
    """torchtitan expects a GPU, TensorBoard, Triton, a tokenizer's files and a data set."""
    for unused in ("torch.utils.tensorboard", "torchtitan.distributed.minimal_async_ep.kernels"):
        sys.modules[unused] = mock.Mock()
    from torchtitan.tools import utils

    device = mock.Mock()
    device.get_device_name.return_value = "cpu"
    device.get_device_properties.return_value = SimpleNamespace(total_memory=1 << 30)
    device.memory_stats.return_value = defaultdict(int)
    utils.device_type = "cpu"
    utils.device_module = device
    utils.get_local_device = lambda: torch.device("cpu")
    utils.get_peak_flops = lambda name: 1e12

    from torchtitan import trainer
    from torchtitan.components.dataloader import BaseDataLoader
    from torchtitan.components.tokenizer import BaseTokenizer
    from torchtitan.distributed import fsdp
    from torchtitan.models import llama3
    from torchtitan.models.common.attention import ScaledDotProductAttention

    def sum_gradients(model, divide_by_one=fsdp.disable_fsdp_gradient_division):
        divide_by_one(model)
        for module in model.modules():
            if isinstance(module, fsdp.FSDPModule):
                module.set_force_sum_reduction_for_comms(True)  # gloo cannot multiply as it sums

    fsdp.disable_fsdp_gradient_division = sum_gradients
    llama3.get_attention_config = lambda backend: ScaledDotProductAttention.Config()  # flex has no backward here
    trainer.dist_utils.set_pg_timeouts = lambda **options: None
    trainer.time = SimpleNamespace(perf_counter=time.perf_counter, sleep=lambda seconds: None)
    BaseTokenizer.Config.build = lambda config, **options: None
    BaseDataLoader.Config.build = lambda config, **options: batches(**options)


def batches(dp_world_size, dp_rank, local_batch_size, **_):
    for batch in torch.randint(64, (STEPS, BATCH, LENGTH + 1), generator=torch.Generator().manual_seed(1)):
        for tokens in batch.chunk(dp_world_size)[dp_rank].split(local_batch_size):
            yield {"input": tokens[:, :-1].clone()}, tokens[:, 1:].clone()


def configure(plan):
    from torchtitan.components.dataloader import BaseDataLoader
    from torchtitan.components.tokenizer import BaseTokenizer
    from torchtitan.config import ParallelismConfig
    from torchtitan.models.llama3.config_registry import llama3_debugmodel

    config = llama3_debugmodel()
    del config.model_spec.model.layers[LAYERS:]
    config.parallelism = ParallelismConfig(spmd_backend="partial_dtensor", **PLANS.get(plan, {}))
    config.tokenizer = BaseTokenizer.Config()
    config.dataloader = BaseDataLoader.Config()
    config.loss.num_chunks = CHUNKS
    config.debug.seed = 0
    config.training.steps = STEPS
    config.training.seq_len = LENGTH
    config.training.local_batch_size = 2
    config.training.global_batch_size = BATCH
    config.training.mixed_precision_param = "float32"
    config.training.disable_cuda_graphs = True
    return config


@torch.no_grad()
def set_weights(model):
    """torchtitan's own initial weights depend on the plan."""
    for name, parameter in model.named_parameters():
        if parameter.dim() > 1:
            seed = sum(name.encode())
            whole = torch.randn(parameter.shape, generator=torch.Generator().manual_seed(seed)) / 20
            layout = parameter.device_mesh, parameter.placements
            parameter.copy_(dist.tensor.distribute_tensor(whole, *layout, src_data_rank=None))


def train(plan, folder=None):
    """Returns the bytes of this rank's weights and of its random state."""
    trainer = configure(plan).build()
    (model,) = trainer.model_parts
    set_weights(model)
    settings = {"dir": str(folder), "steps": CAPTURED, "tensors": True, "formats": [], "strict": True}
    hook = folder and gradcapture.attach(config=settings)
    trainer.train()
    if hook:
        hook.close()
    trainer.close()
    weights = [parameter.to_local() for parameter in model.parameters()]
    return [tensor.detach().numpy().tobytes() for tensor in (*weights, torch.get_rng_state())]


def main(folder, *plans):
    """One process is only a reference, so it does not train plain."""
    run_on_cpu()
    gc.freeze()  # torchtitan collects garbage as it starts
    dist.init_process_group("gloo")
    captured = {plan: train(plan, Path(folder, plan)) for plan in plans}
    if dist.get_world_size() > 1:
        unchanged = {plan: train(plan) == captured[plan] for plan in plans}
        Path(folder, f"unchanged{dist.get_rank()}.json").write_text(json.dumps(unchanged))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
