"""The ways to spread the demo over ranks. Each leaves the gradients that one process would compute.

A plan changes the model in place, and returns the function that does forward and backward on a whole batch. That
returns the loss as this rank sees it, or None where it sees none.
"""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from gradcapture.demo.experts import MixtureOfExperts
from gradcapture.demo.model import Transformer, next_character_loss

ForwardBackward = Callable[[Tensor, Tensor], Tensor | None]

MICROBATCHES = 2


def none(model: Transformer, device: torch.device) -> ForwardBackward:
    return _on_part_of_batch(model, 0, 1)


def ddp(model: Transformer, device: torch.device) -> ForwardBackward:
    return _on_part_of_batch(nn.parallel.DistributedDataParallel(model), dist.get_rank(), dist.get_world_size())


def fsdp(model: Transformer, device: torch.device) -> ForwardBackward:
    return _shard(model, init_device_mesh(device.type, (dist.get_world_size(),), mesh_dim_names=("dp",)))


def tp(model: Transformer, device: torch.device) -> ForwardBackward:
    _split_layers(model, init_device_mesh(device.type, (dist.get_world_size(),), mesh_dim_names=("tp",)))
    return _on_part_of_batch(model, 0, 1)


def fsdp_tp(model: Transformer, device: torch.device) -> ForwardBackward:
    mesh = init_device_mesh(device.type, (dist.get_world_size() // 2, 2), mesh_dim_names=("dp", "tp"))
    _split_layers(model, mesh["tp"])
    return _shard(model, mesh["dp"])


def pp(model: Transformer, device: torch.device) -> ForwardBackward:
    from torch.distributed.pipelining import Schedule1F1B

    from gradcapture.demo.torch_stage import Stage

    rank, stages = dist.get_rank(), dist.get_world_size()
    first = rank == 0
    last = rank == stages - 1
    model.blocks = nn.ModuleDict({str(rank): model.blocks[str(rank)]})
    if not first:
        model.embed = model.position = None
    if not last:
        model.norm = model.head = None
    schedule = Schedule1F1B(Stage(model, rank, stages, device), MICROBATCHES, loss_fn=next_character_loss)

    def forward_backward(inputs: Tensor, targets: Tensor) -> Tensor | None:
        stage_inputs = [inputs] if first else []
        if not last:
            schedule.step(*stage_inputs)
            return None
        losses: list[Tensor] = []
        schedule.step(*stage_inputs, target=targets, losses=losses)
        return torch.stack(losses).mean()

    return forward_backward


def moe(model: Transformer, device: torch.device) -> ForwardBackward:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    for module in list(model.modules()):
        if isinstance(module, MixtureOfExperts):
            module.spread(rank, ranks)
    replicated = [parameter for name, parameter in model.named_parameters() if ".experts." not in name]

    def forward_backward(inputs: Tensor, targets: Tensor) -> Tensor:
        loss = next_character_loss(model(inputs.chunk(ranks)[rank]), targets.chunk(ranks)[rank])
        # The all-to-all already sums an expert's gradient over the ranks, so scale first and sum the others too.
        (loss / ranks).backward()
        for parameter in replicated:
            dist.all_reduce(parameter.grad)
        return loss

    return forward_backward


def accelerate(model: Transformer, device: torch.device) -> ForwardBackward:
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=device.type == "cpu", gradient_accumulation_steps=MICROBATCHES)
    prepared = accelerator.prepare(model)

    def forward_backward(inputs: Tensor, targets: Tensor) -> Tensor:
        rank, ranks = accelerator.process_index, accelerator.num_processes
        input_batches = inputs.chunk(ranks)[rank].chunk(MICROBATCHES)
        target_batches = targets.chunk(ranks)[rank].chunk(MICROBATCHES)
        losses = []
        for characters, following in zip(input_batches, target_batches, strict=True):
            with accelerator.accumulate(prepared):
                losses.append(next_character_loss(prepared(characters), following))
                accelerator.backward(losses[-1])
        return torch.stack(losses).mean()

    return forward_backward


def _on_part_of_batch(model: nn.Module, part: int, parts: int) -> ForwardBackward:
    def forward_backward(inputs: Tensor, targets: Tensor) -> Tensor:
        logits = model(inputs.chunk(parts)[part])
        loss = next_character_loss(logits, targets.chunk(parts)[part])
        loss.backward()
        return loss

    return forward_backward


def _shard(model: Transformer, mesh: DeviceMesh) -> ForwardBackward:
    from torch.distributed.fsdp import fully_shard

    for module in (*model.blocks.values(), model):
        fully_shard(module, mesh=mesh)
    return _on_part_of_batch(model, mesh.get_local_rank(), mesh.size())


def _split_layers(model: Transformer, mesh: DeviceMesh) -> None:
    from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel, parallelize_module

    styles: dict[str, ParallelStyle] = {
        "attn.query": ColwiseParallel(),
        "attn.key": ColwiseParallel(),
        "attn.value": ColwiseParallel(),
        "attn.out": RowwiseParallel(),
        "mlp.up": ColwiseParallel(),
        "mlp.down": RowwiseParallel(),
    }
    for block in model.blocks.values():
        parallelize_module(block, mesh, styles)
