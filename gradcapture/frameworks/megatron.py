"""Megatron's conventions, which other libraries copy. They are only attributes, so no class is looked for."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from gradcapture.frameworks.adapter import Adapter

_FLAGS = ("tensor_model_parallel", "partition_dim", "sequence_parallel", "allreduce")


class MegatronAdapter(Adapter):
    name = "megatron"
    gradient_attributes = ("main_grad",)

    def parameter_attributes(self, parameter: torch.Tensor) -> Mapping[str, Any]:
        attributes = {}
        for flag in _FLAGS:
            value = getattr(parameter, flag, None)
            if isinstance(value, int):
                attributes[flag] = value
        return attributes

    def stepping_optimizer(self, wrapper: Any) -> torch.optim.Optimizer | None:
        """accelerate's wrapper keeps its optimizer under the same name."""
        inner = getattr(wrapper, "__dict__", {}).get("optimizer")
        return inner if isinstance(inner, torch.optim.Optimizer) else None
