"""Megatron's conventions, which other libraries copy. They are attributes of parameters, so no class is looked for."""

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
