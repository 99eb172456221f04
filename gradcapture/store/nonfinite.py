"""Remembers the first step in which a value turned non-finite, so that `capture.keep` spares it on every rank."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from gradcapture import signals
from gradcapture.errors import FormatError
from gradcapture.ir.node import UNINITIALISED
from gradcapture.ir.ops import out_of_place_stem
from gradcapture.store import records
from gradcapture.store.stream import CutShort, read_chunks, reporting_damage
from gradcapture.store.templates import decode_signature

_LIST = ".nonfinite"
"""In the run's folder: a line for each rank's first such step."""
_UNSCALE = "_amp_foreach_non_finite_check_and_unscale"


class _Name(NamedTuple):
    table: str
    model: int | None
    name: str
    after: bool


def first_nonfinite(root: Path) -> int | None:
    """The earliest step that any rank has reported."""
    lines = []
    with signals.suppress(OSError):
        lines = (root / _LIST).read_bytes().split()
    return min((int(line) for line in lines if line.isdigit()), default=None)


def report_nonfinite(root: Path, step: int) -> None:
    with signals.suppress(OSError), (root / _LIST).open("ab", buffering=0) as file:
        file.write(b"%d\n" % step)


def turned_nonfinite(path: Path) -> bool:
    """Whether a graph file has a NaN or Inf in its loss, gradients or new weights. It builds no graph, to be quick.

    A step that GradScaler skipped does not count, nor the loss of a pipeline's dry run.
    """
    part = records.RankPart()
    slots: dict[_Name, int | None] = {}
    ops: set[str] = set()
    with signals.suppress(CutShort, FormatError, OSError), reporting_damage(path):
        for chunk in read_chunks(path):
            part.extend(chunk.part)
            ops.update(decode_signature(signature).op for signature in chunk.part.signatures)
            for record in chunk.records():
                if type(record) is records.NamedRecord:
                    slots[_Name(record.table, record.model, record.name, record.after)] = record.stats
    counts: dict[_Name, int] = {}
    for name, slot in slots.items():
        if slot is not None and slot in part.stats:
            counts[name] = records.unpack_stats(part.stats[slot]).nonfinite
    scaled = any(out_of_place_stem(op) == _UNSCALE for op in ops)
    for name, count in counts.items():
        if not count:
            continue
        if name.table == "parameters" and name.after and count > counts.get(name._replace(after=False), 0):
            return True
        is_loss = name.table == "outputs" and name.name.partition("@")[0] == "loss" and UNINITIALISED not in ops
        if not scaled and (is_loss or name.table == "gradients"):
            return True
    return False
