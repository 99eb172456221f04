"""Which elements of each parameter, and of its gradient, a rank holds under megatron-core's DistributedDataParallel."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from gradcapture.frameworks.adapter import LocalPart, ManagedParameter, TensorSource
from gradcapture.ir import Sharding
from gradcapture.ir.placement import Placement
from gradcapture.torchapi.private import hidden, loaded, own_state

_LAYERS = "megatron.core.tensor_parallel.layers"
_SPLIT_DIMS = {"ColumnParallelLinear": 0, "RowParallelLinear": 1, "VocabParallelEmbedding": 0}
"""Of their weights, which have no `partition_dim` under `perform_initialization=False`."""
_REPLICATE = Placement("Replicate")
_FLAT_SHARD = Placement("FlatShard")


class _Axis(NamedTuple):
    name: str
    placement: Placement
    ranks: tuple[int, ...]


class MegatronParameter(TensorSource):
    """Tensor parallelism gives a rank a block of the whole. The distributed optimizer gives it a slice of that."""

    def __init__(self, parameter: torch.Tensor, tensor_axes: list[_Axis], buffer: Any, copies: tuple[int, ...]) -> None:
        """`buffer` holds its gradient; a frozen parameter has none. `copies` are the data-parallel ranks."""
        self._parameter = parameter
        self._block = _sharding(parameter, [*tensor_axes, _Axis("dp", _REPLICATE, copies)], flat=None)
        self.updated_part = self._block
        """What this rank has of the final gradient, the master weight and the optimizer's state."""
        self._gathers_late = False
        """Other ranks' slices of the weight stay out of date until the next forward pass gathers them."""
        if buffer is not None and buffer.ddp_config.use_distributed_optimizer and len(copies) > 1:
            sharers = _ranks(buffer.data_parallel_group)
            instances = copies[copies.index(dist.get_rank()) % len(sharers) :: len(sharers)]
            axes = [*tensor_axes, _Axis("dp_replicate", _REPLICATE, instances), _Axis("dp", _FLAT_SHARD, sharers)]
            self.updated_part = _sharding(parameter, axes, _own_elements(parameter, buffer))
            self._gathers_late = buffer.ddp_config.overlap_param_gather

    @property
    def holder(self) -> torch.Tensor:
        return self._parameter

    def shard(self) -> LocalPart:
        return self._updated_part_of(self._parameter) if self._gathers_late else (self._parameter, self._block)

    def gathered(self) -> torch.Tensor | None:
        return self._parameter if self._gathers_late else None

    def gradient(self) -> LocalPart | None:
        """Under a loss scale, only the master weight's copy of it is unscaled."""
        master = getattr(self._parameter, "main_param", None)
        if master is not None and master.grad is not None:
            with hidden():
                is_slice = self.updated_part is not None and self.updated_part.flat is not None
                return master.grad if is_slice else master.grad.view(self._parameter.shape), self.updated_part
        return self.main_gradient()

    def main_gradient(self) -> LocalPart | None:
        """The buffer is reduce-scattered in place, so outside this rank's slice it keeps unreduced terms."""
        gradient = getattr(self._parameter, "main_grad", None)
        return None if gradient is None else self._updated_part_of(gradient)

    def leaf(self) -> torch.Tensor:
        return self._parameter

    def _updated_part_of(self, block: torch.Tensor) -> LocalPart:
        sharding = self.updated_part
        if sharding is None or sharding.flat is None:
            return block, sharding
        with hidden():
            return block.detach().view(-1)[slice(*sharding.flat)], sharding


_SOURCES: weakref.WeakValueDictionary[int, MegatronParameter] = weakref.WeakValueDictionary()
"""By the parameter's id, for as long as a step holds them. Not every optimizer refers to its model's wrapper."""


_WRAPPER_ATTRIBUTES = ("buffers", "expert_parallel_buffers", "dp_cp_group", "expt_dp_group", "tp_group")


def parameters_of(wrapper: Any) -> Iterator[ManagedParameter]:
    """Nothing under a release whose wrapper does not keep its groups. Its parameters then count as plain ones."""
    if not all(hasattr(wrapper, name) for name in _WRAPPER_ATTRIBUTES):
        return
    buffers: dict[int, tuple[Any, tuple[int, ...]]] = {}
    kinds = (wrapper.buffers, wrapper.dp_cp_group), (wrapper.expert_parallel_buffers, wrapper.expt_dp_group)
    for kind, group in kinds:
        for buffer in kind:
            buffers.update(dict.fromkeys(map(id, buffer.params), (buffer, _ranks(group))))
    in_experts = _modules_of_experts(wrapper)
    for module in wrapper.modules():
        for name, parameter in own_state(module)[0].items():
            if parameter is not None:
                default_group = None if id(module) in in_experts else wrapper.tp_group
                axes = _tensor_axes(module, name, parameter, default_group)
                buffer, copies = buffers.get(id(parameter), (None, ()))
                source = _SOURCES.setdefault(id(parameter), MegatronParameter(parameter, axes, buffer, copies))
                yield ManagedParameter(module, name, source)


def source_of(parameter: torch.Tensor) -> MegatronParameter | None:
    """None unless the step that is being recorded knows the parameter's wrapper."""
    return _SOURCES.get(id(parameter))


def _modules_of_experts(model: nn.Module) -> set[int]:
    """Experts have a tensor-parallel group of their own."""
    found: set[int] = set()
    for module in model.modules():
        if isinstance(module, loaded("megatron.core.transformer.moe.moe_layer", "MoELayer")):
            found.update(map(id, module.experts.modules()))
    return found


def _tensor_axes(module: nn.Module, name: str, parameter: Any, default_group: Any) -> list[_Axis]:
    """The tensor-parallel axis, or nothing if its group is not known."""
    group = default_group
    dim = parameter.partition_dim if getattr(parameter, "tensor_model_parallel", False) else None
    for layer, weight_dim in _SPLIT_DIMS.items():
        if isinstance(module, loaded(_LAYERS, layer)):
            group = getattr(module, "tp_group", group)
            if name == "weight":
                dim = weight_dim
    if group is None or (dim is not None and not 0 <= dim < parameter.dim()):
        return []
    stride = getattr(parameter, "partition_stride", 1)
    if dim is None:
        placement = _REPLICATE
    elif stride > 1:  # a gated MLP's first weight: a slice of the gate, then one of the projection
        placement = Placement("StridedShard", dim=dim, split_factor=stride)
    else:
        placement = Placement("Shard", dim=dim)
    return [_Axis("tp", placement, _ranks(group))]


def _ranks(group: Any) -> tuple[int, ...]:
    return tuple(dist.get_process_group_ranks(group))


def _own_elements(parameter: torch.Tensor, buffer: Any) -> tuple[int, int]:
    """Each bucket is cut into equal slices, wherever its parameters begin and end."""
    start, stop, bucket = buffer.param_index_map[parameter]
    bucket_start, bucket_stop = buffer.bucket_indices[bucket]
    length = (bucket_stop - bucket_start) // buffer.data_parallel_group.size()
    own_start = bucket_start + length * buffer.data_parallel_group.rank()
    first = max(start, own_start) - start
    last = min(stop, own_start + length) - start
    return (first, last) if first < last else (0, 0)


def _sharding(block: torch.Tensor, axes: list[_Axis], flat: tuple[int, int] | None) -> Sharding | None:
    axes = [axis for axis in axes if len(axis.ranks) > 1]
    if not axes:
        return None
    shape = list(block.shape)
    offset = [0] * len(shape)
    for axis in axes:
        dim = axis.placement.dim
        if dim is not None:
            offset[dim] = shape[dim] * axis.ranks.index(dist.get_rank())
            shape[dim] *= len(axis.ranks)
    is_one_block = all(axis.placement.kind != "StridedShard" for axis in axes)
    return Sharding(
        tuple(shape),
        placements=tuple(str(axis.placement) for axis in axes),
        axes=tuple(axis.name for axis in axes),
        groups=tuple(axis.ranks for axis in axes),
        offset=tuple(offset) if is_one_block else None,
        flat=flat if any(axis.placement == _FLAT_SHARD for axis in axes) else None,
    )
