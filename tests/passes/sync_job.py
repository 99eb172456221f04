"""Ways to synchronise gradients, on three ranks so that shards are uneven. Each gets a capture and its truth."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import gradcapture

dist.init_process_group("gloo")
RANK, WORLD = dist.get_rank(), dist.get_world_size()


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 5), nn.Tanh(), nn.Linear(5, 2))


def batches(count):
    return torch.randn(count, 3, 4, generator=torch.Generator().manual_seed(RANK))


def backward(model, count=1):
    for x in batches(count):
        model(x).square().sum().backward()


def ddp():
    model = DistributedDataParallel(network())
    return model, lambda: backward(model)


def ddp_views():
    model = DistributedDataParallel(network(), gradient_as_bucket_view=True)

    def step():
        first, second = batches(2)
        with model.no_sync():
            model(first).square().sum().backward()
        model(second).square().sum().backward()

    return model, step


def ddp_fp16():
    model = DistributedDataParallel(network())
    model.register_comm_hook(None, fp16_compress_hook)
    return model, lambda: backward(model)


def fsdp2():
    model = fully_shard(network())
    return model, lambda: backward(model)


def fsdp2_mixed():
    model = network()
    for module in (model[0], model[2], model):
        fully_shard(module, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    return model, lambda: backward(model, 2)


def fsdp1():
    model = FullyShardedDataParallel(network(), device_id=torch.device("cpu"), use_orig_params=True)
    return model, lambda: backward(model)


def flattened():
    model = network()

    def step():
        backward(model)
        grads = [parameter.grad for parameter in model.parameters()]
        flat = torch.cat([grad.view(-1) for grad in grads])
        dist.all_reduce(flat)
        flat /= WORLD
        for grad, synced in zip(grads, flat.split([grad.numel() for grad in grads]), strict=True):
            grad.copy_(synced.view_as(grad))

    return model, step


def hooked():
    model = network()

    def average(parameter):
        dist.all_reduce(parameter.grad.div_(WORLD))

    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(average)
    return model, lambda: backward(model)


def main_grad():
    model = network()
    sizes = [parameter.numel() for parameter in model.parameters()]
    buffer = torch.zeros(sum(sizes))

    def accumulate(parameter):
        parameter.main_grad.add_(parameter.grad)
        parameter.grad = None

    for parameter, part in zip(model.parameters(), buffer.split(sizes), strict=True):
        parameter.main_grad = part.view_as(parameter)
        parameter.register_post_accumulate_grad_hook(accumulate)

    def step():
        buffer.zero_()
        backward(model, 2)
        buffer.div_(WORLD)
        dist.all_reduce(buffer)

    return model, step


out = Path(sys.argv[1])
for plan in (ddp, ddp_views, ddp_fp16, fsdp2, fsdp2_mixed, fsdp1, flattened, hooked, main_grad):
    model, step = plan()
    with gradcapture.capture(model, dir=str(out / plan.__name__), tensors=True, formats=[], strict=True):
        step()

for count in (1, 2):  # what this rank computes when left alone
    model = network()
    backward(model, count)
    save_file({name: p.grad for name, p in model.named_parameters()}, out / f"alone-{count}-{RANK}.safetensors")
dist.barrier()
dist.destroy_process_group()
