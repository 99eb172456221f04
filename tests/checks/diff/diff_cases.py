"""Small jobs that have a one-process reference, healthy parallel forms, and planted faults."""

import contextlib

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel as DDP

from gradcapture import log_tensor
from gradcapture.demo import train as demo

STEPS, BATCH, LENGTH, WIDTH, WORDS = 3, 8, 4, 8, 16
IGNORED = -100


def place():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def train(parameters, backward, adam=True, before_update=lambda: None):
    optimizer = torch.optim.AdamW(parameters, lr=0.01, foreach=False) if adam else torch.optim.SGD(parameters, lr=0.5)
    for step in range(STEPS):
        backward(step)
        before_update()
        optimizer.step()
        optimizer.zero_grad()


class Language(nn.Module):
    """Its key bias, and a third of its fused bias, have gradients that are zero but for rounding."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.embed = nn.Embedding(WORDS, WIDTH)
        self.query, self.key = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.fused = nn.Linear(WIDTH, 3 * WIDTH)
        self.drop = nn.Dropout(dropout)
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, WORDS)

    def forward(self, tokens):
        x = self.embed(tokens)
        x = x + F.scaled_dot_product_attention(self.query(x), self.key(x), x)
        x = log_tensor(x + F.scaled_dot_product_attention(*self.fused(x).chunk(3, -1)), "mixed")
        return self.head(self.norm(self.drop(x)))


def sentences(step, padded):
    tokens, labels = torch.randint(1, WORDS, (2, BATCH, LENGTH), generator=torch.Generator().manual_seed(step))
    if padded:
        labels[:3, 1:] = IGNORED
    return tokens.clone(), labels.clone()


def data_parallel(variant, padded=False, dropout=0.0, adam=True, bf16=False):
    """The batch is cut among ranks and micro-batches."""
    rank, world = place()
    words = set(variant.split("_"))
    if "seed" in words:
        torch.manual_seed(1)
    model = wrapped = Language(dropout)
    if "relu" in words:
        model.norm.register_forward_hook(lambda module, args, output: output.relu())
    if "lone" in words and rank == 1:
        model.query.register_forward_hook(lambda module, args, output: output.sin())
    if "frozen" in words:
        model.query.requires_grad_(False)
    if "fsdp1" in words:
        from torch.distributed.fsdp import FullyShardedDataParallel

        wrapped = FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params="orig" in words)
    elif "fsdp2" in words:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        fully_shard(model, mesh=init_device_mesh("cpu", (world,)))
    elif "ddp" in words:
        wrapped = DDP(model)
    turns = 2 if "micro" in words else 4 if "four" in words else 1

    def part(tensor, turn):
        if "strided" in words:  # as DistributedSampler deals them
            return tensor[rank::world].clone()
        if "uneven" in words:
            return tensor.split([3, 5])[rank].clone()
        if "interleaved" in words:
            return tensor.chunk(turns)[turn].chunk(world)[rank].clone()
        return tensor.chunk(world)[rank].chunk(turns)[turn].clone()

    def backward(step):
        tokens, labels = sentences(step + 100 * ("data" in words), padded)
        labels = labels.roll(1, 1) % 7 if "labels" in words else labels
        count = int((labels != IGNORED).sum())
        batches = [(part(tokens, turn), part(labels, turn)) for turn in range(turns)]
        for turn, (x, y) in enumerate(batches):
            with wrapped.no_sync() if "ddp" in words and turn < turns - 1 else contextlib.nullcontext():
                with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
                    logits = wrapped(x).flatten(0, 1)
                if "tokens" in words:
                    loss = F.cross_entropy(logits.float(), y.flatten(), reduction="sum") * world / count
                else:
                    loss = F.cross_entropy(logits.float(), y.flatten())
                    loss = loss if "undivided" in words or turns == 1 else loss / turns
                (loss * 3 if "late" in words and step == 1 else loss).backward()

    def sync():
        for name, parameter in model.named_parameters() if "manual" in words else ():
            if not ("forgets" in words and name.startswith("norm")):
                dist.all_reduce(parameter.grad)  # the sync
                parameter.grad /= 1 if "sum" in words else world
        for parameter in model.parameters() if "twice" in words else ():
            parameter.grad /= world
        if "clip" in words:
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)

    train(wrapped.parameters(), backward, adam, sync)


class GatherSequence(torch.autograd.Function):
    """Sequence parallelism: gathers [batch, length / ranks, width] for a column-parallel layer."""

    @staticmethod
    def forward(ctx, x, fault):
        ctx.fault = fault
        if not dist.is_initialized():
            return x.clone()
        parts = [torch.empty_like(x) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, x.contiguous())
        return torch.cat(parts, 1)

    @staticmethod
    def backward(ctx, grad):
        rank, world = place()
        grad = grad.clone()
        if world > 1:
            dist.all_reduce(grad)
        if ctx.fault == "reshape":
            return grad.view(world, BATCH, LENGTH // world, WIDTH)[rank].clone(), None  # cut along the batch
        if ctx.fault == "neighbour":
            return grad.chunk(world, 1)[1 - rank], None  # another rank's slice
        return grad.chunk(world, 1)[rank].clone(), None


class RowLinear(torch.autograd.Function):
    """Multiplies by a slice of the weight's columns, sums over the ranks, and keeps a slice of the sequence."""

    @staticmethod
    def forward(ctx, x, weight, fault, marks):
        ctx.save_for_backward(x, weight)
        ctx.fault, ctx.marks = fault, marks
        rank, world = place()
        y = x @ weight.t()
        if world > 1:
            dist.all_reduce(y)
        return y.chunk(world, 1)[rank].clone()

    @staticmethod
    def backward(ctx, grad):
        (x, weight), world = ctx.saved_tensors, place()[1]
        parts = [torch.empty_like(grad) for _ in range(world)]
        if world > 1:
            dist.all_gather(parts, grad.contiguous())
        if ctx.fault == "rows":
            whole = torch.cat(parts, 0).view(BATCH, LENGTH, WIDTH)  # joined along the batch
        else:
            whole = torch.cat(parts, 1) if world > 1 else grad.clone()
        if ctx.marks:
            log_tensor(whole, "gathered")
        return whole @ weight, whole.flatten(0, 1).t() @ x.flatten(0, 1), None, None


class Slice(nn.Module):
    """A linear layer with this rank's rows or columns, and no attribute that says so."""

    def __init__(self, fan_in, fan_out, dim, variant):
        super().__init__()
        rank, world = place()
        self.weight = nn.Parameter((torch.randn(fan_out, fan_in) / fan_in**0.5).chunk(world, dim)[rank].clone())
        self.bias = nn.Parameter(torch.zeros(fan_out // world)) if dim == 0 else None
        self.fault, self.marks = variant.partition("_")[0], "marked" in variant

    def forward(self, x):
        if self.bias is None:
            return RowLinear.apply(x, self.weight, self.fault, self.marks)
        x = log_tensor(x, "sequence") if self.marks else x
        return F.linear(GatherSequence.apply(x, self.fault), self.weight, self.bias)


class Megatron(nn.Module):
    def __init__(self, variant):
        super().__init__()
        self.first = nn.Linear(WIDTH, WIDTH)
        self.up, self.down = Slice(WIDTH, 2 * WIDTH, 0, variant), Slice(2 * WIDTH, WIDTH, 1, variant)
        self.head = nn.Linear(WIDTH, 3)

    def forward(self, x):
        return self.head(self.down(self.up(self.first(x).tanh()).tanh()))


def features(step):
    return torch.randn(BATCH, LENGTH, WIDTH, generator=torch.Generator().manual_seed(step))


def megatron(variant):
    rank, world = place()
    model = Megatron(variant)

    def sync():
        for parameter in (*model.first.parameters(), *model.head.parameters()) if world > 1 else ():
            dist.all_reduce(parameter.grad)

    def backward(step):
        (model(features(step).chunk(world, 1)[rank].clone()).pow(2).mean() / world).backward()

    train(model.parameters(), backward, before_update=sync)


class OwnStage(nn.Sequential):
    """Each rank keeps all the layers, and runs its own half."""

    def forward(self, x):
        for layer in list(self)[dist.get_rank() * 6 :][:6]:
            x = layer(x)
        return x


def stages(variant):
    """A pipeline by hand, whose stages both number their layers from 0."""
    rank, world = place()
    layers = [layer for _ in range(4) for layer in (nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.Tanh())]
    model = nn.Sequential(*layers[rank * 6 : rank * 6 + 12 // world])
    if variant == "whole_copies":
        model = OwnStage(*layers)

    def backward(step):
        for x in features(step).chunk(world):
            if world == 1:
                model(x).pow(2).mean().backward()
            elif rank == 0:
                hidden, grad = model(x), torch.empty_like(x)
                dist.send(hidden.detach(), 1)
                dist.recv(grad, 1)
                hidden.backward(grad)
            else:
                hidden = torch.empty_like(x)
                dist.recv(hidden, 0)
                (model(hidden.requires_grad_()).pow(2).mean() / (1 if variant == "undivided" else 2)).backward()
                dist.send(hidden.grad, 0)

    train(model.parameters(), backward)


FAMILIES = {
    "plain": data_parallel,
    "sgd": lambda variant: data_parallel(variant, adam=False),
    "padded": lambda variant: data_parallel(variant, padded=True),
    "dropout": lambda variant: data_parallel(variant, dropout=0.25),
    "bf16": lambda variant: data_parallel(variant, bf16=True),
    "megatron": megatron,
    "stages": stages,
    "demo": lambda plan: demo.train("transformer", plan.replace("reference", "none"), torch.device("cpu"), STEPS),
    "experts": lambda plan: demo.train("moe", plan.replace("reference", "none"), torch.device("cpu"), STEPS),
}
