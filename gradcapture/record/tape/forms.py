"""Signatures, worked out once for each form of call: an operator with all its arguments but the tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Struct, structs

from gradcapture.store.records import Signature
from gradcapture.torchapi.arguments import template
from gradcapture.torchapi.effects import READ, WRITE, Effects


class CallForm(Struct, gc=False):
    signature: Signature
    """Without a result. Ops share it, so it is never changed."""
    completed: dict[Any, tuple[int, list[int]]]
    """`BacklogWriter` keeps here, for each kind of result, the number of the whole signature and its `writes`."""


class CallForms:
    def __init__(self) -> None:
        self._forms: dict[bytes, CallForm] = {}
        self._positions: dict[tuple[int, ...], list[int]] = {}
        self.key = msgspec.msgpack.Encoder(enc_hook=lambda item: template(item, [])).encode
        """Tells templates apart, where as dict keys 1, 1.0 and True would be the same, and so would 0.0 and -0.0."""

    def find(self, effects: Effects, args: list[Any], kwargs: dict[str, Any]) -> CallForm:
        """The arguments have placeholders for their tensors."""
        key = self.key((effects.op, effects.opaque, args, kwargs))
        form = self._forms.get(key)
        if form is None:
            form = self._forms[key] = _form(effects, args, kwargs)
            form.signature.reads = self._shared(form.signature.reads)
            form.signature.writes = self._shared(form.signature.writes)
        return form

    def _shared(self, positions: list[int]) -> list[int]:
        """One list for all that are equal, so that the garbage collector has fewer to count."""
        return self._positions.setdefault(tuple(positions), positions)


def _form(effects: Effects, args: list[Any], kwargs: dict[str, Any]) -> CallForm:
    signature = Signature(effects.op, [], {}, None, [], [], effects.opaque)
    access = effects.access_for(args)
    tensors: list[Any] = []

    def take(name: str, argument: Any) -> Any:
        first = len(tensors)
        taken = template(argument, tensors)
        if len(tensors) > first:
            if access[name] & READ:
                signature.reads += range(first, len(tensors))
            if access[name] & WRITE:
                signature.writes += range(first, len(tensors))
        return taken

    signature.args = list(map(take, effects.arguments, args))
    signature.kwargs = {name: take(name, argument) for name, argument in kwargs.items()}
    return CallForm(signature, {})


def completed(signature: Signature, effects: Effects, inputs: int, result: Any, new: Sequence[bool]) -> Signature:
    """The signature with its result. `new` says for each tensor in that whether the op allocated it."""
    writes = signature.writes.copy()
    if not effects.uninitialised:
        writes += [position for position, is_new in enumerate(new, inputs) if is_new and position not in writes]
    if effects.name == "all_gather_copy_in":
        writes.append(inputs)
    only_views = new and not writes and not effects.opaque  # whatever its schema says
    return structs.replace(signature, result=result, reads=[] if only_views else signature.reads, writes=writes)
