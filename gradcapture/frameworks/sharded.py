"""What DTensor, FSDP1 and FSDP2 know about their shards. All of it is private to torch."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from gradcapture.ir import Sharding
from gradcapture.torchapi.private import hidden, loaded, outside_transforms


def unwrap(tensor: torch.Tensor) -> tuple[torch.Tensor, Sharding | None]:
    """The plain tensor that holds this rank's data. Never waits for a collective."""
    inner: Any = outside_transforms(tensor)
    if type(inner) is torch.Tensor or type(inner) is torch.nn.Parameter:
        return inner, None
    sharding = None
    if isinstance(inner, loaded("torch.distributed.tensor", "DTensor")):
        sharding = _describe(inner.device_mesh, inner.placements, tuple(inner._spec.shape))
        inner = inner._local_tensor
    if isinstance(inner, loaded("torch.distributed._functional_collectives", "AsyncCollectiveTensor")):
        inner = inner.elem
    return inner, sharding


def forget_meshes() -> None:
    _describe.cache_clear()


@functools.lru_cache(maxsize=4096)
def _describe(mesh: Any, placements: tuple[Any, ...], shape: tuple[int, ...]) -> Sharding | None:
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    coordinate = mesh.get_coordinate()
    if coordinate is None:
        return None
    with hidden():
        grid = mesh.mesh
        lines = [(*coordinate[:axis], slice(None), *coordinate[axis + 1 :]) for axis in range(mesh.ndim)]
        groups = tuple(tuple(grid[line].tolist()) for line in lines)
        offset = compute_local_shape_and_global_offset(shape, mesh, placements)[1]
    names = tuple(map(_placement_name, placements))
    block = tuple(map(int, offset)) if _is_one_block(placements, groups) else None
    return Sharding(shape, names, tuple(mesh.mesh_dim_names or [""] * mesh.ndim), groups, block)


def _placement_name(placement: Any) -> str:
    if hasattr(placement, "split_factor"):
        return f"StridedShard({placement.dim}, {placement.split_factor})"
    if placement.is_shard():
        return f"Shard({placement.dim})"
    return f"Partial({placement.reduce_op})" if placement.is_partial() else "Replicate"


def _is_one_block(placements: tuple[Any, ...], groups: tuple[tuple[int, ...], ...]) -> bool:
    """A strided shard is one block if later axes split the same dim by its factor, as under FSDP2 x TP."""
    for axis, placement in enumerate(placements):
        if hasattr(placement, "split_factor"):
            later = zip(placements[axis + 1 :], groups[axis + 1 :], strict=True)
            ways = math.prod(len(group) for other, group in later if getattr(other, "dim", None) == placement.dim)
            if ways != placement.split_factor:
                return False
    return True


class Fsdp2Parameter:
    """FSDP2 swaps a module's parameter between a sharded DTensor and an unsharded copy."""

    def __init__(self, param: Any) -> None:
        self._param = param
        self.module, self.name = param._module_info.module, param._module_info.param_name

    @property
    def holder(self) -> torch.Tensor:
        """What an optimizer is given."""
        return self._param.sharded_param

    def shard(self) -> tuple[torch.Tensor, Sharding | None]:
        return unwrap(self.holder)

    def gradient(self) -> tuple[torch.Tensor, Sharding | None] | None:
        return None if self.holder.grad is None else unwrap(self.holder.grad)

    def leaf(self) -> torch.Tensor | None:
        """The tensor into whose `.grad` autograd accumulates."""
        return getattr(self._param, "_unsharded_param", None)

    def gathered(self) -> torch.Tensor | None:
        return self.leaf()

    window: tuple[int, tuple[int, ...]] | None = None
    """Where this parameter lies in `leaf().grad` and `gathered()`: all of it."""


class Fsdp1Parameter:
    """FSDP1 keeps a unit's parameters in one flat tensor, of which each rank holds a slice."""

    def __init__(self, handle: Any, index: int, start: int) -> None:
        self._handle, flat = handle, handle.flat_param
        info, place = flat._param_infos[index], flat._shard_param_infos[index]
        self.module, self.name = info.module, info.param_name
        self.holder = flat._params[index] if flat._params else flat
        shape = tuple(flat._shapes[index])
        self.window = start, shape
        self._slice = (
            slice(place.offset_in_shard, place.offset_in_shard + place.numel_in_shard)
            if place.in_shard
            else slice(0, 0)
        )
        held = (place.intra_param_start_idx, place.intra_param_end_idx + 1) if place.in_shard else (0, 0)
        ranks = tuple(dist.get_process_group_ranks(handle.process_group))
        self._sharding = Sharding(shape, ("FlatShard",), ("",), (ranks,), flat=held)

    def _cut(self, shard: torch.Tensor) -> tuple[torch.Tensor, Sharding]:
        with hidden():
            return shard.detach()[self._slice], self._sharding

    def shard(self) -> tuple[torch.Tensor, Sharding | None]:
        flat = self._handle.flat_param
        return self._cut(getattr(flat, "_local_shard", flat))

    def gradient(self) -> tuple[torch.Tensor, Sharding | None] | None:
        flat = self._handle.flat_param
        grad = flat.grad if flat.grad is not None else getattr(flat, "_saved_grad_shard", None)
        # Under `no_sync` the gradient is still unsharded, and is not yet this parameter's gradient.
        return self._cut(grad) if grad is not None and grad.shape == flat._sharded_size else None

    def leaf(self) -> torch.Tensor | None:
        return self._handle.flat_param

    def gathered(self) -> torch.Tensor | None:
        return getattr(self._handle.flat_param, "_full_param_padded", None)


def sharded_parameters(module: torch.nn.Module) -> Iterator[Fsdp1Parameter | Fsdp2Parameter]:
    """The parameters that this module shards, if it is an FSDP unit."""
    unit: Any = module
    if isinstance(unit, loaded("torch.distributed.fsdp", "FSDPModule")):
        state = unit._get_fsdp_state()
        groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
        yield from (Fsdp2Parameter(param) for group in groups if group for param in group.fsdp_params)
    elif isinstance(unit, loaded("torch.distributed.fsdp", "FullyShardedDataParallel")) and unit._handle:
        flat, start, index = unit._handle.flat_param, 0, 0
        for numel, is_padding in zip(flat._numels_with_padding, flat._is_padding_mask, strict=True):
            if not is_padding:
                yield Fsdp1Parameter(unit._handle, index, start)
                index += 1
            start += numel


def tied_to_flat(module: torch.nn.Module) -> Iterator[tuple[Any, str, Any, str]]:
    """FSDP1 deletes tied parameters from their modules: (module, name, the first holder's module, its name)."""
    unit: Any = module
    if isinstance(unit, loaded("torch.distributed.fsdp", "FullyShardedDataParallel")) and unit._handle:
        for info in unit._handle.flat_param._shared_param_infos:
            yield info.module, info.param_name, info.prim_module, info.prim_param_name
