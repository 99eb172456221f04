"""Every kind of collective on three ranks. Each result is a marker, which holds what the backend really delivered."""

import sys

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed import ReduceOp

import gradcapture
from gradcapture import log_tensor

dist.init_process_group("gloo")
RANK, WORLD = dist.get_rank(), dist.get_world_size()
EVERYONE, ENDS = dist.group.WORLD, dist.new_group([0, 2])
torch.manual_seed(RANK)
x = torch.randn(6, 2)
bits = torch.randint(0, 256, (4,))


def empties(*shape):
    return [torch.empty(shape) for _ in range(WORLD)]


def reductions():
    for op in ("SUM", "AVG", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR"):
        y = bits * 1 if op.startswith("B") else x * 2
        dist.all_reduce(y, getattr(ReduceOp, op))
        yield f"all_reduce {op}", y
    y = x * 3
    dist.reduce(y, dst=1)
    if RANK == 1:
        yield "reduce", y
    if RANK != 1:
        y = x * 4
        dist.all_reduce(y, group=ENDS, async_op=True).wait()
        yield "subgroup", y
    y = torch.empty(2, 2)
    dist.reduce_scatter_tensor(y, x * 5)
    yield "reduce_scatter_tensor", y
    y = torch.empty(2, 2)
    dist.reduce_scatter(y, list((x * 6).chunk(WORLD)))
    yield "reduce_scatter", y
    pair = [x * 7, x[0] * 8]
    dist.all_reduce_coalesced(pair)
    yield "all_reduce_coalesced", torch.cat([part.flatten() for part in pair])
    y = (x * 9).relu().to_sparse()
    dist.all_reduce(y)
    yield "sparse", y.to_dense()


def copies():
    y = x * 2
    dist.broadcast(y, src=2)
    yield "broadcast", y
    parts = empties(6, 2)
    dist.all_gather(parts, x * 3)
    yield "all_gather", torch.stack(parts)
    y = torch.empty(18, 2)
    dist.all_gather_into_tensor(y, x * 4)
    yield "all_gather_into_tensor", y
    lists = [[torch.empty(6, 2), torch.empty(2)] for _ in range(WORLD)]
    dist.all_gather_coalesced(lists, [x * 5, x[0] * 6])
    yield "all_gather_coalesced", torch.cat([part.flatten() for parts in lists for part in parts])
    parts = empties(6, 2) if RANK == 2 else None
    dist.gather(x * 7, parts, dst=2)
    if RANK == 2:
        yield "gather", torch.stack(parts)
    y = torch.empty(2, 2)
    dist.scatter(y, list((x * 8).chunk(WORLD)) if RANK == 1 else None, src=1)
    yield "scatter", y
    y = torch.empty(6, 2)
    dist.all_to_all_single(y, x * 9)
    yield "all_to_all", y
    rows = [[1, 2, 3], [0, 4, 2], [5, 0, 1]]
    incoming = [sent[RANK] for sent in rows]
    y = torch.empty(sum(incoming), 2)
    dist.all_to_all_single(y, x * 10, incoming, rows[RANK])
    yield "uneven all_to_all", y
    dist.barrier()


def point_to_point():
    y = torch.empty(6, 2)
    ring = [dist.P2POp(dist.isend, x * 2, (RANK + 1) % WORLD), dist.P2POp(dist.irecv, y, (RANK - 1) % WORLD)]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    yield "ring", y
    if RANK == 0:
        dist.send(y * 3, 2, tag=5)
    if RANK == 2:
        y = torch.empty(6, 2)
        dist.recv(y, tag=5)
        yield "from anyone", y


def functionals():
    yield "functional all_reduce", functional.all_reduce(x * 2, "max", EVERYONE) + 0
    yield "functional all_gather", functional.all_gather_tensor(x * 3, 1, EVERYONE) + 0
    yield "functional reduce_scatter", functional.reduce_scatter_tensor(x * 4, "sum", 0, EVERYONE) + 0
    yield "functional broadcast", functional.broadcast(x * 5, 1, EVERYONE) + 0
    yield "functional all_to_all", functional.all_to_all_single(x * 6, None, None, EVERYONE) + 0
    pair = functional.all_reduce_coalesced([x * 7, x[0] * 8], "sum", EVERYONE)
    yield "functional all_reduce_coalesced", pair[0] + pair[1]
    pair = functional.all_gather_into_tensor_coalesced([x * 9, x[:, :1] * 10], EVERYONE)
    yield "functional all_gather_coalesced", pair[0] + pair[1]
    pair = functional.reduce_scatter_tensor_coalesced([x * 11, x[:3] * 12], "sum", [0, 0], EVERYONE)
    yield "functional reduce_scatter_coalesced", pair[0] + pair[1]


with gradcapture.capture(dir=sys.argv[1], tensors=True, formats=[], strict=True):
    for group in (reductions, copies, point_to_point, functionals):
        for name, result in group():
            log_tensor(result, name)
dist.barrier()
dist.destroy_process_group()
