"""What follows a step's graph file: readable files, `capture.wrt` graphs, and `capture.keep`."""

from __future__ import annotations

import shutil
from collections import deque
from pathlib import Path

from gradcapture import signals
from gradcapture.errors import ConfigError
from gradcapture.ir.collector import collector_paused
from gradcapture.store.folder import GRAPH, SELECTED, step_folder
from gradcapture.store.nonfinite import first_nonfinite, report_nonfinite, turned_nonfinite
from gradcapture.store.reader import read_graph
from gradcapture.store.save import save_graph


class Finisher:
    """Does the work for one rank's steps. `notes` collects what the user should be told."""

    def __init__(self, folder: str, formats: list[str], wrt: list[str], keep: int | None) -> None:
        self.folder, self.formats, self.wrt, self.keep = Path(folder), formats, wrt, keep
        self.notes: dict[str, None] = {}
        self._kept: deque[int] = deque()
        self._watching = bool(keep)

    def begin(self, step: int) -> None:
        """The step is about to be recorded."""

    def finish(self, step: int) -> None:
        # In the training process, so that the report is on disk before a rank that syncs with this one is a step on.
        if self._watching and turned_nonfinite(step_folder(self.folder, step) / GRAPH):
            self._watching = False
            report_nonfinite(self.folder.parent, step)
        self.complete(step)

    def complete(self, step: int) -> None:
        self.drop_older(step)
        self.write(step)

    def drop_older(self, step: int) -> None:
        """Delete the steps that are no longer kept, now that this one is closed."""
        if not self.keep or not (step_folder(self.folder, step) / GRAPH).exists():
            return
        if step not in self._kept:
            self._kept.append(step)
        while len(self._kept) > self.keep:
            oldest = self._kept.popleft()
            if oldest != first_nonfinite(self.folder.parent):
                shutil.rmtree(step_folder(self.folder, oldest), ignore_errors=True)

    def write(self, step: int) -> None:
        """Write a closed step's other files, if it is still there."""
        folder = step_folder(self.folder, step)
        if not (folder / GRAPH).exists():
            return
        try:
            self._write(folder, step)
        except Exception as error:
            signals.pass_on(error)
            self.notes[f"the readable files were not all written ({error}); `gradcapture show` prints them"] = None

    @collector_paused()  # until the graph is gone again, so that no collection ever walks it
    def _write(self, folder: Path, step: int) -> None:
        if not (self.formats or self.wrt):
            return
        from gradcapture.render.files import write_files

        graph = read_graph(folder / GRAPH, step=step)
        write_files(graph, folder, self.formats)
        if self.wrt:
            from gradcapture.passes.select import select

            try:
                selected = select(graph, self.wrt)
            except ConfigError as error:
                self.notes[f"capture.wrt gave no graph: {error}"] = None
            else:
                save_graph(selected, folder / SELECTED)
                write_files(selected, folder, self.formats)

    def close(self) -> list[str]:
        return list(self.notes)
