"""On which of this machine's devices a graph replays."""

from __future__ import annotations

import torch

from gradcapture.ir import Graph


def devices_of(graph: Graph) -> set[str]:
    return {value.device for node in graph.nodes for value in (*node.reads, *node.writes)} - {"meta"}


def device_here(recorded: str) -> torch.device:
    """The same device, or else another of its kind, or else the CPU."""
    kind, _, index = recorded.partition(":")
    if kind == "meta":
        return torch.device(kind)
    accelerator = None if kind == "cpu" else torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or kind != accelerator.type:
        return torch.device("cpu")
    return torch.device(kind, int(index or 0) % torch.accelerator.device_count())


def falls_back_to_cpu(graph: Graph) -> bool:
    """Whether this machine has no device of a kind that the graph ran on."""
    return any(device_here(name).type == "cpu" for name in devices_of(graph) - {"cpu"})
