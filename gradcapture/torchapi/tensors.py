"""Between a Value's description and a real tensor."""

from __future__ import annotations

from typing import Any

import torch

from gradcapture import signals
from gradcapture.ir import Value

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_NESTED_PARTS = ("_nested_tensor_size", "_nested_tensor_strides", "_nested_tensor_storage_offsets", "values")
"""Private methods, but the only way to the tensors from which a strided nested tensor can be made again."""
_SPARSE_PARTS = {
    torch.sparse_coo: ("_indices", "_values"),
    torch.sparse_csr: ("crow_indices", "col_indices", "values"),
    torch.sparse_bsr: ("crow_indices", "col_indices", "values"),
    torch.sparse_csc: ("ccol_indices", "row_indices", "values"),
    torch.sparse_bsc: ("ccol_indices", "row_indices", "values"),
}


def short_name(constant: object) -> str:
    return str(constant).removeprefix("torch.")


def parts_of(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The strided tensors that make up a sparse or nested one, with the elements last. Any other has none."""
    is_nested = tensor.is_nested and tensor.layout is torch.strided
    names = _NESTED_PARTS if is_nested else _SPARSE_PARTS.get(tensor.layout, ())
    return [getattr(tensor, name)() for name in names]


def inner_tensors(tensor: torch.Tensor) -> dict[str, torch.Tensor]:
    """What a wrapper subclass holds, by attribute. The largest comes first: the data, before its scales or offsets."""
    if type(tensor) in PLAIN_TYPES or not hasattr(type(tensor), "__tensor_flatten__"):
        return {}
    names, _ = tensor.__tensor_flatten__()  # type: ignore[attr-defined]
    inner = {name: item for name in names if isinstance(item := getattr(tensor, name), torch.Tensor)}
    return dict(sorted(inner.items(), key=lambda entry: -entry[1].numel()))


def has_data(memory: torch.UntypedStorage) -> bool:
    """Meta tensors, wrapper subclasses and autograd's zero tensors have a storage with a size, and no memory."""
    if memory.device.type == "meta":
        return False
    try:
        memory.data_ptr()
    except RuntimeError as error:
        signals.pass_on(error)
        return False
    return True


def is_quantized(dtype: str) -> bool:
    """Whether tensors of this dtype carry a scale, besides their bytes."""
    return dtype.startswith("q")


def view_of(memory: torch.UntypedStorage, value: Value) -> torch.Tensor | None:
    """The strided tensor that `value` describes. None for quantized dtypes, which need more than their bytes."""
    dtype = vars(torch).get(value.dtype)
    if not isinstance(dtype, torch.dtype) or is_quantized(value.dtype):
        return None
    tensor = torch.empty(0, dtype=dtype, device=memory.device).set_(memory, value.offset, value.shape, value.strides)
    tensor = tensor.conj() if value.conj else tensor
    return torch.ops.aten._neg_view(tensor) if value.neg else tensor


def assemble(value: Value, parts: list[Any]) -> torch.Tensor:
    """The sparse or nested tensor that `value` describes, sharing memory with its parts."""
    if value.layout == "nested":
        sizes, strides, offsets, elements = parts
        return torch._nested_view_from_buffer(elements, sizes, strides, offsets)
    if value.layout == "sparse_coo":
        return torch.sparse_coo_tensor(parts[0], parts[1], value.shape, check_invariants=False)
    layout = next(layout for layout in _SPARSE_PARTS if short_name(layout) == value.layout)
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
