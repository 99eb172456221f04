"""Two ranks run the collectives whose form differs between torch's releases: each that this one has."""

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol

import gradcapture

dist.init_process_group("gloo")
group, rank, Op = dist.group.WORLD, dist.get_rank(), dist.ReduceOp
weight = torch.arange(1.0, 5.0, requires_grad=True)


def reduce_ops(x):
    options = dist.AllreduceOptions()
    options.reduceOp = Op.MIN
    dist.all_reduce(x, Op.MAX)
    group.allreduce([x], options).wait()
    group.allreduce(x, op=Op.PRODUCT).wait()
    group.allreduce([x]).wait()
    dist.reduce(x.clone(), 0, Op.MIN)
    with dist._coalescing_manager():
        dist.all_reduce(x, Op.MAX)
    dist.reduce_scatter_tensor(part := x.new_empty(2), x, Op.MIN)
    return funcol.all_reduce(part.repeat(2), "max", group) + 0


def wait_tensors(x):
    pending = torch.ops._c10d_functional.all_reduce_coalesced([x, -2 * x], "sum", group.group_name)
    return sum(funcol.wait_tensors(pending))


def gather(x):
    whole = funcol.gather(funcol.reduce(x, 1, Op.MAX, group) + x, 0, group)
    return funcol.scatter(whole + 1, 0, group) + 0


def objects(x):
    word = "longer" * (1 + 3 * rank)
    words = [None, None]
    dist.all_gather_object(words, word)
    dist.gather_object(word, [None, None] if rank == 0 else None)
    dist.broadcast_object_list(words, 1)
    dist.scatter_object_list([None], words if rank == 0 else None)
    padded = (x[: 1 + rank].long() + 1).resize_(4096)  # as on an accelerator, where the step has made the storage
    dist.all_gather([torch.empty_like(padded) for _ in range(2)], padded)
    torch.rand(4, 4096).clone()  # leaves other bytes than replay will find
    part_filled = x.new_empty(2, 4096)
    part_filled[:, :4] = x
    for padded in (part_filled, torch.cat([x, torch.empty(4096)])):
        dist.all_gather([torch.empty_like(padded) for _ in range(2)], padded)
    return x * len(words[1])


for case in (reduce_ops, objects, wait_tensors, gather):
    if case in (reduce_ops, objects) or hasattr(funcol, case.__name__):
        with gradcapture.capture({"weight": weight}, dir=case.__name__, tensors=True, strict=True, formats=[]):
            weight.grad = None
            (case(torch.arange(4.0) + rank) * weight).sum().backward()
            dist.all_reduce(weight.grad)
if hasattr(funcol, "wait_tensors"):
    gradcapture.trace(wait_tensors, torch.ones(4)).save("traced", formats=[])
dist.destroy_process_group()
