"""How types, sizes, ranks and users' text are spelled, the same in every format."""

from __future__ import annotations

import ast
import functools
import keyword
import re
import unicodedata
from collections.abc import Iterable, Sequence

from gradcapture.ir import Collective, Constant, Node, Sharding, Snapshot, Value
from gradcapture.ir.ops import stem

_DTYPES = {"bfloat": "bf", "float": "f", "int": "i", "uint": "u", "complex": "c"}
_PEERS = {"send": "to", "recv": "from", "broadcast": "from", "scatter": "from", "reduce": "to", "gather": "to"}


def printable(text: str) -> str:
    """The text on one line, with newlines, escape codes and other invisible characters spelled out."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def quoted(text: str) -> str:
    """A Python string literal."""
    return '"' + printable(text.replace("\\", "\\\\").replace('"', '\\"')) + '"'


def identifier(name: str) -> str:
    """A Python identifier like the name: "blocks.0.weight" gives "blocks_0_weight"."""
    text = unicodedata.normalize("NFKC", name)  # As Python does, so that distinct identifiers stay distinct.
    if ".." not in text and (dotless := text.replace(".", "_")).isidentifier() and text.isascii():
        text = dotless  # What the expression below would give, but most names take this quicker way.
    if not text.isidentifier():
        text = re.sub(r"\W+", "_", text, flags=0 if text.replace(".", "_").isidentifier() else re.ASCII)
    text = text.strip("_") or "tensor"
    if not text.isidentifier():
        text = "layer_" + re.sub(r"\W", "_", text, flags=re.ASCII)
    return f"{text}_" if keyword.iskeyword(text) else text


def clipped(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def listed(items: Sequence[str], most: int = 4) -> str:
    """ "a, b, c and 7 more"."""
    if len(items) <= most:
        return ", ".join(items)
    return f"{', '.join(items[: most - 1])} and {len(items) - most + 1} more"


def size_text(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if nbytes < 1024:
            return f"{nbytes:.0f} B" if unit == "B" else f"{nbytes:.1f} {unit}"
        nbytes /= 1024
    return f"{nbytes:.1f} TiB"


def numbers_text(numbers: Iterable[int]) -> str:
    """Ranks or steps, with runs folded: "0-3, 8"."""
    runs: list[list[int]] = []
    for number in numbers:
        if runs and number == runs[-1][1] + 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)


def type_text(value: Value) -> str:
    """ "f32[2,8]"; a tensor with no dims is just "f32"."""
    return _type_text(value.dtype, value.shape, value.layout, value.symbolic)


@functools.lru_cache(maxsize=4096)
def _type_text(dtype: str, shape: tuple[int, ...], layout: str, symbolic: tuple[str, ...]) -> str:
    dtype = identifier(re.sub(r"^(bfloat|float|int|uint|complex)(?=\d)", lambda found: _DTYPES[found[1]], dtype))
    if layout != "strided":
        dtype = f"{identifier(layout)}.{dtype}"
    open_sizes = len(symbolic) == len(shape) and all(map(_is_expression, symbolic))
    sizes = (size.replace(" ", "") for size in symbolic) if open_sizes else map(str, shape)
    return f"{dtype}[{','.join(sizes)}]" if shape else dtype


def _is_expression(size: str) -> bool:
    """A symbolic size is text from the capture, and lands in files that must parse."""
    try:
        return bool(
            re.fullmatch(r"[\w+*/%(), -]{1,200}", size, re.ASCII) and ast.parse(size.replace(" ", ""), mode="eval")
        )
    except SyntaxError:
        return False


@functools.lru_cache(maxsize=4096)
def op_text(op: str) -> str:
    """The operator's name without the overload "default"."""
    parts = op.removesuffix(".default").split(".")
    return ".".join(part if part.isidentifier() and not keyword.iskeyword(part) else identifier(part) for part in parts)


@functools.lru_cache(maxsize=4096)
def op_word(op: str) -> str:
    """An op as a plain word, for variable names and sentences: "aten._softmax.default" gives "softmax"."""
    return identifier(stem(op)).rstrip("_")


def constant_text(constant: Constant) -> str:
    if constant.kind in ("dtype", "layout", "memory_format"):
        return f"torch.{identifier(constant.name)}"
    if constant.kind in ("device", "reduce_op"):
        return quoted(constant.name)
    if constant.kind == "group" and re.fullmatch(r"[\[(]?\d+(, ?\d+)*,?[\])]?", constant.name):
        return f"group({quoted(numbers_text(map(int, re.findall(r'[0-9]+', constant.name))))})"
    return f"{identifier(constant.kind)}({quoted(constant.name)})"


def stats_text(snapshot: Snapshot) -> str:
    """The statistics of a named tensor; "" where none were taken."""
    stats, numel = snapshot.stats, snapshot.value.numel
    if stats is None or not numel:
        return ""
    counts = ((stats.nans, "NaN"), (stats.posinfs, "+inf"), (stats.neginfs, "-inf"))
    parts = [f"{count:,} {kind}" for count, kind in counts if count]
    if numel == 1 and not parts and "complex" not in snapshot.dtype:
        return f"value {stats.sum:.6g}"
    if numel > stats.nonfinite:
        mean = stats.sum / (numel - stats.nonfinite)
        parts.append(f"norm {stats.norm:.4g}, mean {mean:.4g}, min {stats.min:.4g}, max {stats.max:.4g}")
    return ", ".join(parts)


def sharding_text(sharding: Sharding) -> str:
    """ "Shard(0) on tp of [8,4]"."""
    placements = (
        f"{placement} on {axis}" if axis else placement
        for placement, axis in zip(sharding.placements, sharding.axes, strict=False)
    )
    return f"{', '.join(placements)} of [{','.join(map(str, sharding.shape))}]"


def collective_text(collective: Collective) -> str:
    """ "all_reduce (sum), 1.5 KiB, ranks 0-3 (dp)"."""
    text = collective.kind + (f" ({collective.reduce_op})" if collective.reduce_op else "")
    if collective.kind in _PEERS:
        peer = "any rank" if collective.peer is None else f"rank {collective.peer}"
        text += f" {_PEERS[collective.kind]} {peer}" + (f", tag {collective.tag}" if collective.tag else "")
    axis = f" ({collective.axis})" if collective.axis not in ("", "default_pg", "undefined") else ""
    return f"{text}, {size_text(collective.bytes)}, ranks {numbers_text(collective.ranks)}{axis}"


def wait_text(node: Node, launcher: Node | None) -> str:
    """What a wait waits for, and how we know."""
    assert node.wait is not None
    if launcher is not None and launcher.collective is not None:
        what = f"the {launcher.collective.kind} of node {launcher.id}"
    else:
        what = "a collective from before this " + ("step" if node.wait.collective is None else "graph")
    return f"waits for {what} ({'observed' if node.wait.observed else 'inferred from first use'})"


def encodable(text: str) -> str:
    """File names and arguments can hold bytes that are not UTF-8."""
    return text.encode(errors="backslashreplace").decode()


def describe_error(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return encodable(type(error).__name__ + (f": {lines[0][:300]}" if lines else ""))
