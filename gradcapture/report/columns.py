"""The encodings that keep the page's data small. page/store.js undoes them.

A model repeats its layers, so columns of differences repeat too, and compress to a few bytes an op.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)

NEAR = 64


class Table(Generic[T]):
    """Numbers each distinct row in order of first use."""

    def __init__(self) -> None:
        self._numbers: dict[T, int] = {}

    def __call__(self, row: T) -> int:
        return self._numbers.setdefault(row, len(self._numbers))

    @property
    def rows(self) -> list[T]:
        return list(self._numbers)


def differences(numbers: Iterable[int]) -> list[int]:
    found = []
    last = 0
    for number in numbers:
        found.append(number - last)
        last = number
    return found


def first_uses(numbers: Iterable[int]) -> list[int]:
    """For a `Table`'s numbers in order: 0 where a row is new, and otherwise one more than its number."""
    found = []
    count = 0
    for number in numbers:
        if number == count:
            found.append(0)
            count += 1
        else:
            found.append(number + 1)
    return found


class Pointers:
    """References to earlier items. 0 is none, and up to NEAR is how far back.

    The rest, such as those from backward to forward, say how far the target is from the last such target.
    """

    def __init__(self) -> None:
        self.codes: list[int] = []
        self._far = 0

    def add(self, origin: int, target: int | None) -> None:
        if target is None:
            self.codes.append(0)
        elif 0 < origin - target <= NEAR:
            self.codes.append(origin - target)
        else:
            step = target - self._far
            self._far = target
            self.codes.append(NEAR + 1 + (2 * step if step >= 0 else -2 * step - 1))
