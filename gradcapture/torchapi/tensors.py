"""Between a Value's description and a real tensor."""

from __future__ import annotations

from typing import Any

import torch

from gradcapture.ir import Value

SPARSE_PARTS = {
    torch.sparse_coo: ("_indices", "_values"),
    torch.sparse_csr: ("crow_indices", "col_indices", "values"),
    torch.sparse_bsr: ("crow_indices", "col_indices", "values"),
    torch.sparse_csc: ("ccol_indices", "row_indices", "values"),
    torch.sparse_bsc: ("ccol_indices", "row_indices", "values"),
}


def short_name(constant: object) -> str:
    return str(constant).removeprefix("torch.")


def sparse_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    return [getattr(tensor, part)() for part in SPARSE_PARTS[tensor.layout]]


def view_of(memory: torch.UntypedStorage, value: Value) -> torch.Tensor | None:
    """The strided tensor that `value` describes. None for quantized dtypes, which need more than their bytes."""
    dtype = vars(torch).get(value.dtype)
    if not isinstance(dtype, torch.dtype) or value.dtype.startswith("q"):
        return None
    tensor = torch.empty(0, dtype=dtype, device=memory.device).set_(memory, value.offset, value.shape, value.strides)
    tensor = tensor.conj() if value.conj else tensor
    return torch.ops.aten._neg_view(tensor) if value.neg else tensor


def assemble(value: Value, parts: list[Any]) -> torch.Tensor:
    """The sparse tensor that `value` describes, sharing memory with its parts."""
    if value.layout == "sparse_coo":
        return torch.sparse_coo_tensor(parts[0], parts[1], value.shape, check_invariants=False)
    layout = next(layout for layout in SPARSE_PARTS if short_name(layout) == value.layout)
    return torch.sparse_compressed_tensor(
        parts[0], parts[1], parts[2], value.shape, layout=layout, check_invariants=False
    )


def random_state(device: torch.device) -> torch.Tensor:
    """The state of a device's default generator."""
    return torch.get_rng_state() if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)


def tensors_in(tree: Any) -> list[torch.Tensor]:
    if isinstance(tree, torch.Tensor):
        return [tree]
    if isinstance(tree, list | tuple | dict):
        return [tensor for item in (tree.values() if isinstance(tree, dict) else tree) for tensor in tensors_in(item)]
    return []
