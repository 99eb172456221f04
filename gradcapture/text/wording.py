"""How findings spell ranks, lines and lists of names."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable
from pathlib import Path

from gradcapture.ir import Node, Source
from gradcapture.ir.location import Location
from gradcapture.text.notation import listed, numbers_text, op_text


def some(noun: str, numbers: Iterable[int]) -> str:
    """ "rank 3", "ranks 0-2"."""
    ordered = sorted(set(numbers))
    return f"{noun}{'s' if len(ordered) > 1 else ''} {numbers_text(ordered)}"


def ranks_do(ranks: Iterable[int], verb: str) -> str:
    """ "rank 3 calls", "ranks 0-2 call"."""
    members = set(ranks)
    return f"{some('rank', members)} {verb}{'' if len(members) > 1 else 's'}"


def line(source: Source) -> str:
    """FILE:LINE, without the working folder or the folder that packages are installed in."""
    file = re.sub(r".*-packages/|.*/(?=gradcapture/demo/)", "", source.file)
    with contextlib.suppress(OSError, ValueError):
        file = str(Path(file).relative_to(Path.cwd()))
    return f"{file}:{source.line}"


def where(module: str, source: Source | None) -> str:
    """ "in blocks.0 at train.py:12". A line in a helper function comes with the line that called it."""
    parts = [f"in {module}"] if module else []
    if source:
        caller = source.caller if source.caller and source.caller.function != "<module>" else None
        parts.append(f"at {line(source)}" + (f" (from {line(caller)})" if caller else ""))
    return " ".join(parts) or "outside your code"


def op_at(item: Node | Location) -> str:
    """ "aten.mm in blocks.0 at train.py:12"."""
    return f"{op_text(item.op)} {where(item.module, item.source)}"


def patterns(names: Iterable[str]) -> list[str]:
    """The names, with those that differ only in layer numbers as one: "blocks.*.norm"."""
    alike: dict[str, list[list[str]]] = {}
    for name in dict.fromkeys(names):
        words = name.split(".")
        alike.setdefault(".".join("*" if word.isdigit() else word for word in words), []).append(words)
    return [
        ".".join(column[0] if len(set(column)) == 1 else "*" for column in zip(*group, strict=True))
        for group in alike.values()
    ]


def names_text(names: Iterable[str]) -> str:
    every = list(dict.fromkeys(names))
    if len(every) <= 3:
        return " and ".join(filter(None, [", ".join(every[:-1]), *every[-1:]]))
    short = patterns(every)
    return f"{len(every)} parameters ({', '.join(short[:3])}{', ...' if len(short) > 3 else ''})"


def modules_text(modules: Iterable[str]) -> str:
    return listed(patterns(filter(None, modules)), 3)
