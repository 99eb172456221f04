"""Turns the compiler's symbolic numbers into the numbers of the call that was compiled, and into text."""

from __future__ import annotations

from typing import Any

import torch

from gradcapture.torchapi.compiler.aot_autograd import size_terms

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
STAND_IN = 2
"""For a number that depends on data. 0 and 1 would look like empty or broadcast dims."""


class Sizes:
    def __init__(self) -> None:
        self.symbols: dict[str, int] = {}
        self.invented: dict[str, None] = {}
        """The symbols that have no value until the data is seen."""

    def number(self, size: Any) -> Any:
        if not isinstance(size, SYMBOLIC):
            return size
        expression, hint, known = size_terms(size)
        values = {symbol: known.get(symbol, STAND_IN) for symbol in sorted(expression.free_symbols, key=str)}
        self.symbols.update((str(symbol), int(value)) for symbol, value in values.items() if symbol.is_integer)
        self.invented.update((str(symbol), None) for symbol in values if symbol not in known)
        number = expression.subs(values) if hint is None else hint
        if isinstance(size, torch.SymBool):
            return bool(number)
        return int(number) if isinstance(size, torch.SymInt) else float(number)

    def numbers(self, sizes: Any) -> tuple[int, ...]:
        return tuple(map(self.number, sizes))


def is_open(item: Any) -> bool:
    """Whether a number, or any in a list, still has a symbol in it. Guards may have fixed one since it was made."""
    if isinstance(item, list | tuple):
        return any(map(is_open, item))
    return isinstance(item, SYMBOLIC) and bool(size_terms(item)[0].free_symbols)


def text(item: Any) -> str:
    if isinstance(item, list | tuple):
        return f"[{', '.join(map(text, item))}]"
    return str(size_terms(item)[0] if isinstance(item, SYMBOLIC) else item)
