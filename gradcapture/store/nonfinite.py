"""Remembers the first step in which a value turned non-finite, so that `capture.keep` spares it on every rank."""

from __future__ import annotations

from pathlib import Path

from gradcapture import signals
from gradcapture.errors import FormatError
from gradcapture.ir.node import UNINITIALISED
from gradcapture.store import records
from gradcapture.store.stream import CutShort, read_records

_LIST = ".nonfinite"
"""In the run's folder: a line for each rank's first such step."""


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
    counts: dict[int | None, int] = {}
    slots: dict[tuple[object, ...], int | None] = {}
    scaled = dry = False
    with signals.suppress(CutShort, FormatError, OSError):
        for record in read_records(path):
            if type(record) is records.NamedRecord:
                slots[record.table, record.after, record.model, record.name] = record.stats
            elif type(record) is records.StatsRecord:
                if nonfinite := records.unpack_stats(record.data).nonfinite:
                    counts[record.slot] = nonfinite
            elif type(record) is records.Signature:
                scaled, dry = scaled or "non_finite_check_and_unscale" in record.op, dry or record.op == UNINITIALISED
    for (table, after, model, name), slot in slots.items():
        if slot in counts:
            is_loss = table == "outputs" and str(name).partition("@")[0] == "loss" and not dry
            grew = (
                table == "parameters" and after and counts[slot] > counts.get(slots.get((table, False, model, name)), 0)
            )
            if grew or (not scaled and (is_loss or table == "gradients")):
                return True
    return False
