"""The `dot` format, for Graphviz."""

from __future__ import annotations

from gradcapture.render.diagram.drawing import COLORS, Drawing
from gradcapture.render.excerpt import Excerpt
from gradcapture.text.notation import printable


def render_dot(excerpt: Excerpt) -> str:
    drawing = Drawing(excerpt)
    caption = "".join(_escaped(printable(line)) + "\\l" for line in (excerpt.title, *excerpt.summary()))
    lines = [
        "digraph step {",
        f'  graph [label="{caption}", labelloc=t, labeljust=l, fontname=Helvetica];',
        '  node [shape=box, style="filled,rounded", fontname=Helvetica, fontsize=10];',
        '  edge [color="#66707c", arrowsize=0.7];',
    ]
    for index, box in enumerate(drawing.boxes):
        fill, outline = COLORS[box.kind]
        label = _escaped("\n".join(box.lines))
        tooltip = _escaped(box.tooltip)
        lines.append(f'  n{index} [label="{label}", tooltip="{tooltip}", fillcolor="{fill}", color="{outline}"];')
    lines += (f"  n{source} -> n{target};" for source, target in drawing.arrows)
    return "\n".join([*lines, "}"]) + "\n"


def _escaped(text: str) -> str:
    """Graphviz reads backslash escapes and HTML entities inside quoted strings."""
    text = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
