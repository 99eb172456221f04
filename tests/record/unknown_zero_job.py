"""Correct ZeROs that no adapter knows, on any number of ranks:  unknown_zero_job.py FOLDER"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import gradcapture


class FlatJob:
    """The parameters are views of one buffer, of which each rank updates a part through a master copy."""

    def __init__(self, rank, world):
        torch.manual_seed(0)
        self.rank = rank
        self.world = world
        self.model = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2))
        self.parameters = list(self.model.parameters())
        self.weights = nn.utils.parameters_to_vector(self.parameters).detach()
        nn.utils.vector_to_parameters(self.weights, self.parameters)
        self.master = self.own(self.weights).clone()
        self.optimizer = torch.optim.SGD([self.master], lr=0.1)

    def own(self, tensor):
        return tensor.chunk(self.world)[self.rank]

    def views(self, flat):
        pieces = flat.split([parameter.numel() for parameter in self.parameters])
        return [piece.view_as(parameter) for piece, parameter in zip(pieces, self.parameters, strict=True)]

    def step(self, batch):
        (self.model(self.own(batch)).square().mean() / self.world).backward()
        self.master.grad = self.own_gradient()
        self.optimizer.step()
        dist.all_gather(list(self.weights.chunk(self.world)), self.master)
        self.clear()

    def clear(self):
        self.model.zero_grad()


class ReducesACopy(FlatJob):
    def own_gradient(self):
        flat = torch.cat([parameter.grad.flatten() for parameter in self.parameters])
        dist.all_reduce(flat)
        return self.own(flat)


class ReducesInPlace(FlatJob):
    """Here `.grad` is the whole, final gradient."""

    def own_gradient(self):
        for parameter in self.parameters:
            dist.all_reduce(parameter.grad)
        return self.own(torch.cat([parameter.grad.flatten() for parameter in self.parameters]))


class HookTakesGradients(FlatJob):
    def __init__(self, rank, world):
        super().__init__(rank, world)
        self.sums = torch.zeros_like(self.weights)
        self.places = dict(zip(self.parameters, self.views(self.sums), strict=True))
        for parameter in self.parameters:
            parameter.register_post_accumulate_grad_hook(self.take)

    def take(self, parameter):
        self.places[parameter].add_(parameter.grad)
        parameter.grad = None

    def own_gradient(self):
        dist.reduce_scatter_tensor(self.own(self.sums), self.sums)
        return self.own(self.sums)

    def clear(self):
        self.sums.zero_()


class ScattersMainGrad(HookTakesGradients):
    def __init__(self, rank, world):
        super().__init__(rank, world)
        for parameter, place in self.places.items():
            parameter.main_grad = place


JOBS = {kind.__name__: kind for kind in (ReducesACopy, ReducesInPlace, HookTakesGradients, ScattersMainGrad)}


def batches():
    return torch.randn(3, 6, 3, generator=torch.Generator().manual_seed(1))


def attach(model, folder):
    return gradcapture.attach(model, None, {"dir": str(folder), "steps": [0, 1], "formats": [], "strict": True})


def main(folder):
    dist.init_process_group("gloo")
    for name, kind in JOBS.items():
        job = kind(dist.get_rank(), dist.get_world_size())
        hook = attach(job.model, Path(folder, name))
        for batch in batches():
            job.step(batch)
        hook.close()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
