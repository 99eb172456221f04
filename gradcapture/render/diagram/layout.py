"""A layered layout for directed acyclic graphs, in time close to linear.

Boxes go into rows, rows are ordered by the mean position of each box's neighbours, and positions are then fitted to
the neighbours by least squares. An arrow over several rows gets a lane of its own in each.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

GAP = 14.0
ROW_GAP = 26.0
_SWEEPS = 4


@dataclass(eq=False)
class Slot:
    """A box, or the lane of an arrow that passes a row. `x` is its middle, and `y` the top of its row."""

    width: float
    height: float
    row: int
    x: float = 0.0
    y: float = 0.0
    above: list[Slot] = field(default_factory=list)
    below: list[Slot] = field(default_factory=list)


def rows_of(count: int, arrows: Sequence[tuple[int, int]]) -> list[int]:
    """A row for each box. Every arrow must go from a lower index to a higher one, and will point down."""
    above: list[list[int]] = [[] for _ in range(count)]
    below: list[list[int]] = [[] for _ in range(count)]
    for source, target in arrows:
        above[target].append(source)
        below[source].append(target)
    rows = [0] * count
    for index in range(count):
        rows[index] = max((rows[source] + 1 for source in above[index]), default=0)
    # A weight and its transpose belong next to their first user, not in the top row.
    feeder = [False] * count
    for index in range(count):
        feeder[index] = len(above[index]) <= 1 and all(feeder[source] for source in above[index])
    for index in reversed(range(count)):
        if below[index] and (feeder[index] or len(below[index]) > len(above[index])):
            rows[index] = min(rows[target] for target in below[index]) - 1
    return rows


def arrange(boxes: Sequence[Slot], arrows: Sequence[tuple[int, int]]) -> list[list[Slot]]:
    """Set the position of every box. Returns the slots that each arrow passes, both ends included."""
    lanes: dict[tuple[int, int], Slot] = {}  # Arrows from one box share their lanes.
    paths = []
    for source, target in arrows:
        path = [boxes[source]]
        for row in range(boxes[source].row + 1, boxes[target].row):
            if (source, row) not in lanes:
                lanes[source, row] = Slot(0, 0, row)
                _link(path[-1], lanes[source, row])
            path.append(lanes[source, row])
        _link(path[-1], boxes[target])
        paths.append([*path, boxes[target]])
    rows = _first_order(boxes)
    for row_of_slots in rows:
        _fit(row_of_slots, [0.0] * len(row_of_slots))
    for sweep in range(2 * _SWEEPS):
        down = sweep % 2 == 0
        in_order = rows if down else rows[::-1]
        for slots in in_order:
            wanted = {slot: _pull(slot, slot.above if down else slot.below) for slot in slots}
            slots.sort(key=wanted.__getitem__)
            _fit(slots, [wanted[slot] for slot in slots])
    for _ in range(_SWEEPS):
        for slots in (*rows, *reversed(rows)):
            _fit(slots, [_pull(slot, slot.above + slot.below) for slot in slots])
    left = min((slot.x - slot.width / 2 for slots in rows for slot in slots), default=0.0)
    top = 0.0
    for slots in rows:
        height = max(slot.height for slot in slots)
        for slot in slots:
            slot.x = slot.x - left
            slot.y = top
            slot.height = slot.height or height
        top += height + ROW_GAP
    return paths


def _link(upper: Slot, lower: Slot) -> None:
    upper.below.append(lower)
    lower.above.append(upper)


def _first_order(boxes: Sequence[Slot]) -> list[list[Slot]]:
    """Depth first, which keeps each connected piece together."""
    rows: dict[int, list[Slot]] = {}
    seen: set[Slot] = set()
    stack = list(reversed(boxes))
    while stack:
        slot = stack.pop()
        if slot not in seen:
            seen.add(slot)
            rows.setdefault(slot.row, []).append(slot)
            stack += reversed(slot.above + slot.below)
    return [rows[row] for row in sorted(rows)]


def _pull(slot: Slot, neighbours: list[Slot]) -> float:
    return fmean(other.x for other in neighbours) if neighbours else slot.x


def _fit(slots: list[Slot], wanted: list[float]) -> None:
    """Put a row as near to the wanted positions as its order and widths allow, by pooling adjacent violators."""
    offsets = []
    edge = 0.0
    for slot in slots:
        offsets.append(edge + slot.width / 2)
        edge += slot.width + GAP
    pools: list[tuple[float, int]] = []
    for position, offset in zip(wanted, offsets, strict=True):
        total = position - offset
        count = 1
        while pools and pools[-1][0] / pools[-1][1] > total / count:
            earlier, size = pools.pop()
            total = total + earlier
            count = count + size
        pools.append((total, count))
    shifts = (total / count for total, count in pools for _ in range(count))
    for slot, offset, shift in zip(slots, offsets, shifts, strict=True):
        slot.x = offset + shift
