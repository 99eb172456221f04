"""Keys for parts of saved tensors, so that a narrowed collective needs no bytes of its own on disk."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

from gradcapture.errors import FormatError

_EXCERPT = re.compile(r"(.+)@([0-9]{1,18}),([0-9]{1,18}),([0-9]{1,18})")


def excerpt_key(key: str, start: int, stop: int, rows: int) -> str:
    """Stands for bytes [start, stop) of each of the `rows` equal parts of what `key` holds."""
    return f"{key}@{start},{stop},{rows}"


class Excerpts(Mapping[str, bytes]):
    """Saved tensors that also answer to `excerpt_key`s."""

    def __init__(self, saved: Mapping[str, bytes]) -> None:
        self._saved: Mapping[str, bytes] = saved._saved if isinstance(saved, Excerpts) else saved

    def __getitem__(self, key: str) -> bytes:
        found = _EXCERPT.fullmatch(key)
        if found is None:
            return self._saved[key]
        data = self[found[1]]
        start, stop, rows = map(int, found.groups()[1:])
        if not (rows and start < stop <= len(data) // rows):
            raise FormatError(f"saved tensor {found[1]} has {len(data)} bytes, which do not hold the part {key}")
        width = len(data) // rows
        return b"".join(data[row * width + start : row * width + stop] for row in range(rows))

    def __iter__(self) -> Iterator[str]:
        return iter(self._saved)

    def __len__(self) -> int:
        return len(self._saved)
