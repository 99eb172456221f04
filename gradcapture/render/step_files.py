"""Writes what goes beside a step's graph file: its readable files, and the graph that `capture.wrt` selects."""

from __future__ import annotations

from pathlib import Path

from gradcapture import signals
from gradcapture.errors import ConfigError
from gradcapture.ir.collector import collector_paused
from gradcapture.store.folder import GRAPH, SELECTED
from gradcapture.store.reader import read_graph
from gradcapture.store.save import save_graph


def write_step_files(folder: Path, step: int, formats: list[str], wrt: list[str]) -> str | None:
    """Write them from the graph file in the step's `folder`. Returns what to tell the user if some are missing."""
    if not formats and not wrt:
        return None
    try:
        return _write(folder, step, formats, wrt)
    except Exception as error:
        signals.pass_on(error)
        return f"the readable files were not all written ({error}); `gradcapture show` prints them"


@collector_paused()  # until the graph is gone again, so that no collection ever walks it
def _write(folder: Path, step: int, formats: list[str], wrt: list[str]) -> str | None:
    # Imported late, because a training job that leaves this work to a second process never needs them.
    from gradcapture.render.files import write_files

    graph = read_graph(folder / GRAPH, step=step)
    write_files(graph, folder, formats)
    if not wrt:
        return None

    from gradcapture.passes.select import select

    try:
        selected = select(graph, wrt)
    except ConfigError as error:
        return f"capture.wrt gave no graph: {error}"
    save_graph(selected, folder / SELECTED)
    write_files(selected, folder, formats)
    return None
