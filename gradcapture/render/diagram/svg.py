"""The `svg` format: a picture that needs no Graphviz, no script and no font to be fetched."""

from __future__ import annotations

import itertools
import textwrap
from collections.abc import Iterator
from html import escape

from gradcapture.render.diagram.drawing import COLORS, Box, Drawing
from gradcapture.render.diagram.layout import Slot, arrange, rows_of
from gradcapture.render.excerpt import Excerpt
from gradcapture.text.notation import printable

FAR = 16
"""An arrow over more rows than this starts from a small link to its source. Drawn in full, the activations that
backward takes from forward would bury the graph, and their lanes would grow with the square of its size."""

_CHAR = 6.7
_LINE = 14
_PAD = 8
_MARGIN = 20
_STYLE = (
    "text{font-family:'DejaVu Sans Mono',Menlo,Consolas,monospace;font-size:11px;fill:#1d2530}"
    ".box text{text-anchor:middle}.first{font-weight:bold}.rest{fill:#46505c}.gap{fill:#c62828}"
    ".arrow{fill:none;stroke:#7b8591;stroke-width:1.1}.box:target rect{stroke-width:4}"
)


def render_svg(excerpt: Excerpt) -> str:
    drawing = Drawing(excerpt)
    boxes = list(drawing.boxes)
    rows = rows_of(len(drawing.boxes), drawing.arrows)
    links: dict[tuple[int, int], int] = {}
    arrows = []
    for source, target in drawing.arrows:
        if rows[target] - rows[source] > FAR:
            if (source, rows[target]) not in links:
                links[source, rows[target]] = len(boxes)
                boxes.append(boxes[source]._replace(lines=[boxes[source].name]))
                rows.append(rows[target] - 1)
            source = links[source, rows[target]]
        arrows.append((source, target))
    slots = [
        Slot(max(map(len, box.lines), default=0) * _CHAR + 2 * _PAD, len(box.lines) * _LINE + _PAD, row)
        for box, row in zip(boxes, rows, strict=True)
    ]
    paths = arrange(slots, arrows)
    origins = {index: source for (source, _), index in links.items()}
    caption = list(_caption(excerpt, {box.kind for box in boxes}))
    top = _MARGIN + (len(caption) + 1) * (_LINE + 2)
    right = max((slot.x + slot.width / 2 for slot in itertools.chain(slots, *paths)), default=0)
    width = max(right, 110 * _CHAR) + 2 * _MARGIN
    height = top + max((slot.y + slot.height for slot in slots), default=0) + _MARGIN
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0f}" height="{height:.0f}" '
        f'viewBox="0 0 {width:.0f} {height:.0f}">',
        f"<title>{excerpt.title}</title><style>{_STYLE}</style>",
        '<defs><marker id="head" viewBox="0 0 8 8" refX="8" refY="4" markerWidth="6" markerHeight="6" orient="auto">'
        '<path d="M0 0L8 4L0 8z" fill="#7b8591"/></marker></defs>',
        '<rect width="100%" height="100%" fill="#ffffff"/>',
        *(
            f'<g transform="translate({_MARGIN} {_MARGIN + n * (_LINE + 2)})">{row}</g>'
            for n, row in enumerate(caption)
        ),
        f'<g transform="translate({(width - right) / 2:.0f} {top})">',
        *map(_arrow, paths),
        *(_box(index, box, slots[index], origins.get(index)) for index, box in enumerate(boxes)),
        "</g></svg>",
    ]
    return "\n".join(lines) + "\n"


def _caption(excerpt: Excerpt, kinds: set[str]) -> Iterator[str]:
    yield f'<text class="first" y="10">{excerpt.title}</text>'
    style = "rest"
    for line in excerpt.summary():
        if line.startswith("INCOMPLETE"):
            style = "gap"
        indent = 14 if line.startswith(" ") else 0
        for part in textwrap.wrap(printable(line), 110):
            yield f'<text class="{style}" x="{indent}" y="10">{escape(part)}</text>'
    legend = ""
    left = 0.0
    for kind, (fill, outline) in COLORS.items():
        if kind in kinds:
            legend += f'<rect x="{left:.0f}" y="4" width="11" height="11" rx="2" fill="{fill}" stroke="{outline}"/>'
            legend += f'<text class="rest" x="{left + 15:.0f}" y="13">{kind}</text>'
            left += len(kind) * _CHAR + 26
    yield legend


def _box(index: int, box: Box, slot: Slot, origin: int | None) -> str:
    fill, outline = COLORS[box.kind]
    look = f'fill="{fill}"' if origin is None else 'fill="#ffffff" stroke-dasharray="3 2"'
    round_ends = origin is not None or box.kind in ("tensor", "marker", "result")
    parts = [
        f'<g class="box" id="n{index}"><title>{escape(box.tooltip)}</title>',
        f'<rect x="{slot.x - slot.width / 2:.1f}" y="{slot.y:.0f}" width="{slot.width:.1f}" '
        f'height="{slot.height:.0f}" rx="{11 if round_ends else 3}" {look} stroke="{outline}"/>',
    ]
    for number, line in enumerate(box.lines):
        style = "first" if number == 0 and origin is None else "rest"
        y = slot.y + (number + 1) * _LINE + 1
        parts.append(f'<text class="{style}" x="{slot.x:.1f}" y="{y:.0f}">{escape(line)}</text>')
    text = "".join(parts) + "</g>"
    return text if origin is None else f'<a href="#n{origin}">{text}</a>'


def _arrow(path: list[Slot]) -> str:
    start = path[0]
    end = path[-1]
    x, y = _port(start, path[1].x), start.y + start.height
    steps = [f"M{x:.1f} {y:.0f}"]
    for slot in path[1:]:
        to = _port(slot, x)
        steps.append(f"C{x:.1f} {slot.y - 12:.0f} {to:.1f} {slot.y - 18:.0f} {to:.1f} {slot.y:.0f}")
        if slot is not end:
            steps.append(f"v{slot.height:.0f}")
        x = to
    return f'<path class="arrow" d="{"".join(steps)}" marker-end="url(#head)"/>'


def _port(slot: Slot, toward: float) -> float:
    """Where an arrow meets a box: off its middle, on the side of the other end."""
    reach = slot.width * 0.4
    return slot.x + max(-reach, min(reach, (toward - slot.x) * 0.3))
