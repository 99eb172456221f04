"""Two ranks compile and trace parallel models, and check that the gradients stay eager's."""

import torch
import torch.distributed as dist
from aot_models import WithLin
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import gradcapture


class Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        x = x.clone()
        dist.all_reduce(x)
        return x

    @staticmethod
    def backward(ctx, grad):
        grad = grad.clone()
        dist.all_reduce(grad)
        return grad


class ByHand(nn.Linear):
    def forward(self, x):
        return Sum.apply(super().forward(x))


class Whole(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = layers

    def forward(self, x):
        return self.layers(x)


def ddp():
    """Large enough for two buckets."""
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1 << 16), nn.Linear(1 << 16, 4), WithLin())
    return nn.parallel.DistributedDataParallel(Whole(model), bucket_cap_mb=1)


def tp():
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))
    return parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


def gradients(make, wrap):
    torch.manual_seed(0)
    model = make()
    x = (torch.randn(3, 4) + dist.get_rank()).requires_grad_()
    wrap(model, x)(x).square().sum().backward()
    return [getattr(each.grad, "to_local", each.grad.clone)() for each in (x, *model.parameters())]


def check(name, make, traced):
    def compiled(model, x):
        return torch.compile(model, backend="gradcapture", options={"dir": name, "strict": True})

    def from_trace(model, x):
        joint = gradcapture.trace(model, (x,))
        joint.save(f"{name}_traced")
        return joint.to_module()

    expected = gradients(make, lambda model, x: model)
    for wrap in (compiled, from_trace)[: 1 + traced]:
        torch.testing.assert_close(gradients(make, wrap), expected, rtol=0, atol=0)


dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
check("ddp", ddp, traced=False)
check("tp", tp, traced=True)
check("by_hand", lambda: ByHand(4, 4), traced=True)


def others(x):
    whole, part, mixed = x.new_empty(4), x.new_empty(1), torch.empty_like(x)
    dist.all_gather_into_tensor(whole, x, async_op=True).wait()
    dist.reduce_scatter_tensor(part, x, op=dist.ReduceOp.MAX)
    dist.all_to_all_single(mixed, x)
    return whole, part, mixed


x = torch.arange(2.0) + 2 * dist.get_rank()
torch.testing.assert_close(gradcapture.trace(others, x).to_module()(x), others(x))
try:
    gradcapture.trace(lambda x: (dist.broadcast(x, 0), x + 1), x)
except gradcapture.GradcaptureError as error:
    assert "no functional form" in str(error), error
else:
    raise AssertionError("a broadcast was traced as if it wrote nothing")
dist.destroy_process_group()
