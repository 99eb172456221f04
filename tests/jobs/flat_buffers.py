"""Moves each layer into a flat buffer of its own, as frameworks do. Real, the wide layer's would take 17 GB."""

import weakref

import torch
import torch.distributed as dist
from torch import nn

dist.init_process_group("gloo")
width = 65_536
model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, width), nn.Linear(width, width))
weight = model[0].weight
weight.mark = "kept"
reference = weakref.ref(weight)
model.to("cpu", torch.float32)

buffers = []
for layer in model:
    sizes = [parameter.numel() for parameter in layer.parameters()]
    buffers.append(torch.zeros(sum(sizes)))
    for parameter, room in zip(layer.parameters(), buffers[-1].split(sizes), strict=True):
        before = parameter.data
        parameter.data = room.view(parameter.shape)
        parameter.data.copy_(before)
assert reference() is model[0].weight and model[0].weight.mark == "kept"

optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(3):
    model(torch.ones(2, 4)).sum().backward()
    optimizer.step()
    for buffer in buffers:
        dist.broadcast(buffer, 0)
