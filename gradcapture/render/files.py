"""The formats by name, and the readable files that a capture keeps beside its data."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from gradcapture.errors import ConfigError
from gradcapture.ir import Graph
from gradcapture.ir.collector import collector_paused
from gradcapture.render.code import Listing, render_code
from gradcapture.render.diagram.dot import render_dot
from gradcapture.render.diagram.svg import render_svg
from gradcapture.render.document import render_json
from gradcapture.render.excerpt import JOINT, Excerpt
from gradcapture.render.shown_graph import ShownGraph
from gradcapture.render.table import render_table


class Format(NamedTuple):
    extension: str
    render: Callable[[Excerpt], str]


FORMATS = {
    "code": Format(".py", render_code),
    "table": Format(".txt", render_table),
    "json": Format(".json", render_json),
    "dot": Format(".dot", render_dot),
    "svg": Format(".svg", render_svg),
}


@collector_paused()
def write_files(graph: Graph, folder: Path, formats: Sequence[str]) -> None:
    """Write `forward`, `backward`, `optimizer` and `joint` in each format; for a selection, `selected`."""
    unknown = [name for name in formats if name not in FORMATS]
    if unknown:
        raise ConfigError(f"there is no format {unknown[0]!r}; the formats are {', '.join(FORMATS)}")
    if not formats:
        return
    shown_graph = ShownGraph(graph)
    chosen = [Format(".py", Listing(shown_graph).render) if name == "code" else FORMATS[name] for name in formats]
    folder.mkdir(exist_ok=True)  # but never a capture that has been deleted meanwhile
    phases = [JOINT] if graph.selection else ["forward", "backward", "optimizer", JOINT]
    for phase in phases:
        excerpt = Excerpt(graph, phase, shown_graph=shown_graph)
        name = "selected" if graph.selection else phase
        for extension, render in chosen:
            write_atomically(folder / (name + extension), render(excerpt))


def write_atomically(path: Path, text: str) -> None:
    """A reader sees the whole file or none of it. A link, a pipe or a device is written through, not replaced."""
    if path.is_symlink() or (path.exists() and not path.is_file()):
        path.write_text(text, encoding="utf-8", newline="\n")
        return
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        partial.write_text(text, encoding="utf-8", newline="\n")
        partial.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise OSError(error.errno, error.strerror, str(path)) from None
