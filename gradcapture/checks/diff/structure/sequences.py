"""A longest common subsequence, in time near linear."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

_WORK = 2_000_000
"""The length times the number of edits that one search may look through."""

Path = tuple[int, int, int, "Path | None"]
"""Where a run of matches ends in each sequence, its length, and the path that led to it."""


def common(a: Sequence[Hashable], b: Sequence[Hashable]) -> list[tuple[int, int]]:
    """Pairs of positions with equal items, rising in both. It is the longest such list unless edits are very many."""
    # Items that only one sequence has are dropped, and the others become numbers, which are quick to compare.
    numbers = {item: number for number, item in enumerate(set(a) & set(b))}
    kept_in_a = [position for position, item in enumerate(a) if item in numbers]
    kept_in_b = [position for position, item in enumerate(b) if item in numbers]
    xs = [numbers[a[position]] for position in kept_in_a]
    ys = [numbers[b[position]] for position in kept_in_b]

    affordable_edits = _WORK // max(len(xs) + len(ys), 1)
    limit = max(32, min(1024, affordable_edits))
    pairs: list[tuple[int, int]] = []
    x = y = 0
    while x < len(xs) and y < len(ys):
        x, y = _search(xs, ys, x, y, limit, pairs)
    return [(kept_in_a[x], kept_in_b[y]) for x, y in pairs]


def _search(
    xs: list[int], ys: list[int], x0: int, y0: int, limit: int, pairs: list[tuple[int, int]]
) -> tuple[int, int]:
    """Myers's greedy search from (x0, y0). After `limit` edits it settles for the path that got furthest.

    Adds that path's matches to `pairs`, and returns where it ends.
    """

    def slide(x: int, y: int, before: Path | None) -> Path:
        start = x
        while x < len(xs) and y < len(ys) and xs[x] == ys[y]:
            x, y = x + 1, y + 1
        return x, y, x - start, before

    front = [slide(x0, y0, None)]
    best = front[0]
    for _ in range(limit):
        if best[:2] == (len(xs), len(ys)):
            break
        moves: dict[int, tuple[int, int, Path]] = {}  # for each diagonal x - y, the furthest that one more edit gets
        for path in front:
            for x, y in ((path[0] + 1, path[1]), (path[0], path[1] + 1)):
                if x <= len(xs) and y <= len(ys) and (x - y not in moves or x > moves[x - y][0]):
                    moves[x - y] = x, y, path
        front = [slide(*move) for move in moves.values()]
        best = max(front, key=lambda path: path[0] + path[1])
    found: list[tuple[int, int]] = []
    step: Path | None = best
    while step is not None:
        x, y, length, step = step
        found += [(x - back, y - back) for back in range(1, length + 1)]
    pairs += reversed(found)
    return best[0], best[1]
