"""Tells the loading of data from the step's own work. Its results enter the graph as tensors from outside the step."""

from __future__ import annotations

from typing import Any

import torch

from gradcapture.record.step import Step
from gradcapture.torchapi.frames import in_data_loader

_PICKS_ROWS = (torch.ops.aten.index.Tensor, torch.ops.aten.index_select.default)
_LARGEST_BATCH = 1 << 16


def is_loading(func: Any, args: tuple[Any, ...], step: Step | None) -> bool:
    """A DataLoader's ops are left out, so that a graph is the same with any number of workers.

    So is the picking of a batch from a data set in memory, all of which `capture.tensors` would otherwise save.
    """
    if in_data_loader():
        return True
    if func not in _PICKS_ROWS or type(args[0]) is not torch.Tensor:
        return False
    source = args[0]
    if source.requires_grad or source.numel() <= _LARGEST_BATCH:
        return False
    return step is None or not step.tape.guarded(step.has_computed, source)
