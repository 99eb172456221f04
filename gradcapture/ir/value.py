"""Tensors as a graph sees them: views of storages."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from msgspec import Struct

from gradcapture.ir.placement import Sharding


class Storage(Struct, eq=False, gc=False):
    """One allocation. Ids are never reused within a step, although addresses are."""

    id: int
    nbytes: int
    device: str
    external: bool
    """No node of the graph allocates it: it holds a weight, a batch, a DDP bucket, ..."""
    freed: int | None = None
    """The id of the first node that ran after the job freed it."""
    saved: tuple[tuple[int, str], ...] = ()
    """With `capture.tensors`, what an external storage held at the start: (byte offset, key in `graph.saved`).
    Of any other storage, padding: the bytes that `resize_` added to it, or what it had from `empty`."""
    sizes: tuple[tuple[int, int], ...] = ()
    """If the job resized it, as FSDP does to free a weight: each size, from the first on, as (next node id, bytes)."""


class Value(Struct, eq=False, gc=False):
    """A tensor: a window on a storage. Values compare by identity.

    A value is not its contents. An in-place op returns the value that it was given, and a write through one value
    shows in every other that overlaps it. `Graph.producers` says who wrote what a node reads.
    """

    id: int
    dtype: str
    """As torch names it, without the prefix: "float32"."""
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    """In elements, like the strides."""
    storage: Storage
    requires_grad: bool = False
    """As the op that first met the tensor saw it. Autograd marks an op's results only after the op returns."""
    layout: str = "strided"
    parts: tuple[Value, ...] = ()
    """A sparse tensor's index and value tensors, or a nested one's layout and elements.
    They hold its data; its own storage is empty."""
    conj: bool = False
    neg: bool = False
    sharding: Sharding | None = None
    """Set on the local tensor of a DTensor and on FSDP shards."""
    symbolic: tuple[str, ...] = ()
    """Where the compiler left a size open, the shape in terms of `Graph.symbols`: ("2*s0", "4")."""

    @property
    def device(self) -> str:
        return self.storage.device

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts) if self.parts else self.numel * self.itemsize

    def __repr__(self) -> str:
        return f"%{self.id}:{self.dtype}{list(self.shape)}"


class Constant(Struct, frozen=True):
    """An argument that is neither a tensor nor a plain Python value.

    Kinds: "dtype" ("float32"), "device" ("cuda:0"), "layout" ("strided"), "memory_format" ("channels_last"),
    "generator" (its device), "group" (its ranks), "reduce_op" ("sum") and "object" (the name of its type).
    """

    kind: str
    name: str


_LEAVES = frozenset((int, float, bool, str, type(None), Constant))


def values_in(tree: Any) -> Iterator[Value]:
    """Every value in nested arguments or results, in order."""
    return iter(collect_values((tree,), []))


def collect_values(trees: Iterable[Any], found: list[Value]) -> list[Value]:
    """Append every value in these trees to `found`, and return it."""
    for tree in trees:
        if type(tree) is Value:
            found.append(tree)
        elif type(tree) in _LEAVES:
            continue
        elif isinstance(tree, (list, tuple)):
            collect_values(tree, found)
        elif isinstance(tree, dict):
            collect_values(tree.values(), found)
    return found


def map_values(tree: Any, change: Callable[[Value], Any]) -> Any:
    """A copy of nested arguments or results with each value replaced."""
    if isinstance(tree, Value):
        return change(tree)
    if isinstance(tree, list | tuple):
        return type(tree)(map_values(item, change) for item in tree)
    if isinstance(tree, dict):
        return {key: map_values(item, change) for key, item in tree.items()}
    return tree
