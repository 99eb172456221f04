"""What each operator does to its arguments. Schemas say most of it; the tables here add what they leave out."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from gradcapture.ir import ops, randomness
from gradcapture.torchapi.private import kernel, schema

NONE, READ, WRITE = 0, 1, 2
"""Bit flags. WRITE without READ means that the old contents do not matter."""

RESIZING = {"aten.resize_", "aten.resize_as_"}
"""The ops that can grow a storage, and leave the new bytes as they find them."""

_RECOMPUTABLE = {"aten", "prims", "fsdp"}
_COMMUNICATION = {"c10d", "_c10d_functional", "_dtensor", "symm_mem"}
_NOISE = {
    *("prim", "debug_mode_ops", "aten.record_stream", "aten.is_pinned", "aten.is_same_size", "aten.is_contiguous"),
    *("aten.sym_size", "aten.sym_stride", "aten.sym_numel", "aten.sym_storage_offset", "aten.sym_is_contiguous"),
    *("aten.size", "aten.stride", "aten.dim", "aten.numel", "aten._has_compatible_shallow_copy_type"),
    *("aten.sparse_dim", "aten.dense_dim", "aten._nnz", "aten.is_coalesced", "aten._has_same_storage_numel"),
    *("_c10d_functional._wrap_tensor_autograd", "_dtensor.mesh_get_process_group", "c10d.check_for_nan"),
}
_UNINITIALISED = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
_SHAPE_ONLY = {"new_zeros", "new_ones", "new_full", "_new_zeros_with_same_feature_meta", *_UNINITIALISED} | {
    f"{fill}_like" for fill in ("zeros", "ones", "full", "rand", "randn", "randint")
}
_OVERWRITES = {
    *("copy_", "fill_", "zero_", "_foreach_copy_", "_foreach_zero_", "normal_", "uniform_", "bernoulli_", "random_"),
    *("exponential_", "geometric_", "cauchy_", "log_normal_"),
}
_UPDATES_RUNNING_STATS = {
    **dict.fromkeys(("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"), "training"),
    **dict.fromkeys(("batch_norm", "_batch_norm_impl_index"), "training"),
    "instance_norm": "use_input_stats",
    **dict.fromkeys(("batch_norm_update_stats", "batch_norm_gather_stats", "batch_norm_gather_stats_with_counts")),
}
"""Ops that write `running_mean` and `running_var` without saying so, and the argument that decides whether they do."""


@dataclass(frozen=True, slots=True)
class Effects:
    func: Any
    run: Callable[..., Any]
    """Calls `func`, with less overhead."""
    op: str
    name: str
    """Without namespace and overload: "add_"."""
    arguments: tuple[str, ...]
    access: dict[str, int]
    """READ and WRITE flags by argument name."""
    mutates: bool
    in_place: bool
    """It writes to its first argument, and leaves that tensor's shape and storage as they are."""
    view: bool
    """By its schema it only makes views, or changes shapes and strides."""
    uninitialised: bool
    seeded: bool
    """torch tags it as using a generator. Ask `draws` whether a call does."""
    may_draw: bool
    opaque: bool
    communicates: bool
    noise: bool
    scope: bool
    """It enters or leaves a `record_function` block."""
    running_stats: bool
    simple: bool
    """One of torch's own that computes or makes views, and changes no argument's shape or storage."""

    def draws(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        """Whether this call draws random numbers."""
        return self.may_draw and randomness.draws(self.op, args, kwargs, self.seeded)

    def access_for(self, args: Sequence[Any]) -> dict[str, int]:
        if not self.running_stats:
            return self.access
        switch = _UPDATES_RUNNING_STATS[self.name]
        if switch is not None and not args[self.arguments.index(switch)]:
            return self.access
        return {**self.access, "running_mean": READ | WRITE, "running_var": READ | WRITE}


_known: dict[int, Effects] = {}
"""By the operator's id, which `Effects.func` keeps its own."""


def effects_of(func: Any) -> Effects:
    return _known.get(id(func)) or _known.setdefault(id(func), _work_out(func))


def as_opaque(effects: Effects) -> Effects:
    """For one call of torch's own op, which replay could not repeat from its arguments."""
    return dataclasses.replace(effects, opaque=True)


def _work_out(func: Any) -> Effects:
    op = str(func)
    namespace = ops.namespace(op)
    name = ops.stem(op)
    seeded = torch.Tag.nondeterministic_seeded in func.tags
    builtin = namespace in _RECOMPUTABLE
    reshapes = torch.Tag.inplace_view in func.tags or (builtin and name in ("set_", "resize_", "resize_as_"))
    arguments = schema(func).arguments
    access = {argument.name: _access(argument, name if builtin else "", reshapes) for argument in arguments}
    if (builtin and name in _SHAPE_ONLY) or op in ("aten.bernoulli.p", "aten.bernoulli.Tensor"):
        access["self"] = NONE
    if op == "fsdp.all_gather_copy_in.default":
        access["all_gather_output"] = NONE  # it writes only the slice that it returns first
    running_stats = builtin and name in _UPDATES_RUNNING_STATS
    mutates = running_stats or any(flags & WRITE for flags in access.values())
    returns_alias = any(result.alias_info for result in schema(func).returns)
    in_place = builtin and name.endswith("_") and "resize" not in name and bool(access.get("self", NONE) & WRITE)
    noise = namespace in _NOISE or ops.family(op) in _NOISE
    keeps_shapes = not reshapes and (in_place or running_stats or not mutates) and name != "set_data"
    return Effects(
        func=func,
        run=kernel(func),
        op=op,
        name=name,
        arguments=tuple(access),
        access=access,
        mutates=mutates,
        in_place=in_place,
        view=returns_alias and not mutates,
        uninitialised=builtin and name in _UNINITIALISED,
        seeded=seeded,
        may_draw=randomness.may_draw(op, seeded),
        opaque=not builtin,
        communicates=namespace in _COMMUNICATION,
        noise=noise,
        scope=namespace == "profiler",
        running_stats=running_stats,
        simple=namespace == "aten" and keeps_shapes and not noise and name not in _UNINITIALISED,
    )


def _access(argument: Any, builtin_name: str, reshapes: bool) -> int:
    if reshapes:
        return NONE
    if argument.alias_info is None or not argument.alias_info.is_write:
        return READ
    return WRITE if builtin_name and (argument.is_out or builtin_name in _OVERWRITES) else READ | WRITE
