"""Signatures, prepared once so that each of their many nodes is quick to fill in."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import msgspec

from gradcapture.ir import Constant
from gradcapture.store.records import Signature

_MAX_NESTING = 16

Pick = Callable[[tuple[Any, ...]], Any]


class Outline(NamedTuple):
    """All of a signature but the arguments and results that are not tensors."""

    op: str
    opaque: bool
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    inputs: int
    outputs: int


class Template(NamedTuple):
    """Each `Pick` takes its part of a node from a pool: `constants`, followed by the node's values."""

    op: str
    opaque: bool
    constants: tuple[Any, ...]
    size: int
    """The least that the pool must hold."""
    args: Pick
    kwargs: Pick | None
    result: Pick
    reads: Pick
    writes: Pick
    outline: Outline


class _Slot(int):
    """Stands for a node's value at this position."""


class _Nest(list[Any]):
    """A list with a tensor somewhere in it."""


decode_signature = msgspec.msgpack.Decoder(Signature).decode


def prepare(encoded: bytes) -> Template:
    """Raises DecodeError, ValueError, LookupError or TypeError for a signature that no recorder writes."""
    signature = decode_signature(encoded)
    slots: list[_Slot] = []
    args = [_parse(item, slots, 2) for item in signature.args]
    kwargs = {key: _parse(item, slots, 2) for key, item in signature.kwargs.items()}
    inputs = len(slots)
    result = _parse(signature.result, slots, 1)
    outputs = len(slots) - inputs
    positions = [*signature.reads, *signature.writes]
    if min(positions, default=0) < 0:
        raise ValueError(f"{signature.op} reads or writes a value at position {min(positions)}")
    pool = _Pool([*args, *kwargs.values(), result])
    first = len(pool.constants)
    return Template(
        signature.op,
        signature.opaque,
        pool.constants,
        first + max(len(slots), max(positions, default=-1) + 1),
        pool.several(args),
        pool.named(kwargs) if kwargs else None,
        pool.one(result),
        _pick([first + position for position in signature.reads]),
        _pick([first + position for position in signature.writes]),
        Outline(signature.op, signature.opaque, tuple(signature.reads), tuple(signature.writes), inputs, outputs),
    )


def _parse(template: Any, slots: list[_Slot], depth: int) -> Any:
    """A `_Slot`, a `_Nest`, or an argument that has no tensor, as nodes will hold it."""
    if type(template) is list:
        if depth > _MAX_NESTING:
            raise ValueError(f"an op's arguments nest more than {_MAX_NESTING} deep")
        before = len(slots)
        items = [_parse(item, slots, depth + 1) for item in template]
        return items if len(slots) == before else _Nest(items)
    if template is None or type(template) in (bool, int, float, str):
        return template
    if type(template) is not dict:
        raise ValueError(f"an op has an argument of type {type(template).__name__}")
    if "kind" in template:
        return Constant(str(template["kind"]), str(template["name"]))
    if template:
        return complex(template["real"], template["imag"])
    slots.append(_Slot(len(slots)))
    return slots[-1]


def _constants(items: list[Any]) -> list[Any]:
    found = []
    for item in items:
        if type(item) is _Nest:
            found += _constants(item)
        elif type(item) is not _Slot:
            found.append(item)
    return found


def _pick(places: list[int]) -> Pick:
    """Picks a tuple. An itemgetter runs without a Python frame, but gives a lone item bare."""
    if len(places) > 1:
        return itemgetter(*places)
    return itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


class _Pool:
    """Knows the place in the pool of each part of a signature."""

    def __init__(self, items: list[Any]) -> None:
        self.constants = tuple(_constants(items))
        self._places = {id(item): place for place, item in enumerate(self.constants)}  # 1, 1.0 and True are equal

    def _place(self, item: Any) -> int:
        return len(self.constants) + item if type(item) is _Slot else self._places[id(item)]

    def one(self, item: Any) -> Pick:
        if type(item) is not _Nest:
            return itemgetter(self._place(item))
        items = self.several(item)
        return lambda pool: list(items(pool))

    def several(self, items: Sequence[Any]) -> Pick:
        """Picks a tuple."""
        if _Nest in map(type, items):
            picks = [self.one(item) for item in items]
            return lambda pool: tuple([pick(pool) for pick in picks])
        return _pick([self._place(item) for item in items])

    def named(self, items: dict[str, Any]) -> Pick:
        """Picks a dict."""
        if not {_Slot, _Nest} & set(map(type, items.values())):
            return lambda pool: items.copy()
        picks = {key: self.one(item) for key, item in items.items()}
        return lambda pool: {key: pick(pool) for key, pick in picks.items()}
