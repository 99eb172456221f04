"""Readable files, `capture.wrt` graphs and `capture.keep`, done by a second process so that training does not wait.

A thread would compete with the job for the interpreter. A process also outlives a killed job, and then still writes
the readable files of the step that was cut short.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import subprocess
import sys
from collections import deque
from pathlib import Path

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
        """The step's file has been opened."""

    def finish(self, step: int) -> None:
        # In the training process, so that the report is on disk before a rank that syncs with this one is a step on.
        if self._watching and turned_nonfinite(step_folder(self.folder, step) / GRAPH):
            self._watching = False
            report_nonfinite(self.folder.parent, step)
        self.complete(step)

    def complete(self, step: int) -> None:
        """Write a closed step's other files, and drop the steps that are no longer kept."""
        folder = step_folder(self.folder, step)
        if not (folder / GRAPH).exists():
            return
        try:
            self._write(folder, step)
        except Exception as error:
            self.notes[f"the readable files were not all written ({error}); `gradcapture show` prints them"] = None
        if step not in self._kept:
            self._kept.append(step)
        while self.keep and len(self._kept) > self.keep:
            oldest = self._kept.popleft()
            if oldest != first_nonfinite(self.folder.parent):
                shutil.rmtree(step_folder(self.folder, oldest), ignore_errors=True)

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


class BackgroundFinisher(Finisher):
    """Hands the same work to a child process."""

    _process: subprocess.Popen[bytes] | None = None

    def _send(self, line: str) -> None:
        if self._process is None:
            package = str(Path(__file__).parents[2])
            code = f"import sys; sys.path.append(sys.argv[1]); from {__name__} import serve; serve(sys.argv[2])"
            settings = json.dumps([str(self.folder), self.formats, self.wrt, self.keep])
            # -P keeps the job's folder off the path. Its own session spares it the signals sent to the job's group.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", code, package, settings],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                bufsize=0,
                start_new_session=True,
            )
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):  # `close` reports a child that died
            self._process.stdin.write(line.encode() + b"\n")

    def begin(self, step: int) -> None:
        self._send(f"begin {step}")

    def complete(self, step: int) -> None:
        self._send(f"finish {step}")

    def close(self) -> list[str]:
        if self._process is None:
            return []
        # Said in words, because a forked DataLoader worker may hold the pipe open.
        self._send("close")
        output, _ = self._process.communicate()
        if self._process.returncode:
            return ["the process that writes the readable files died; `gradcapture show` prints them"]
        return json.loads(output)


def serve(settings: str) -> None:
    finisher = Finisher(*json.loads(settings))
    unfinished = None
    for line in sys.stdin:
        command, _, step = line.strip().partition(" ")
        if command == "close":
            break
        unfinished = int(step) if command == "begin" else None
        if command == "finish":
            finisher.complete(int(step))
    if unfinished is not None:
        finisher.complete(unfinished)
    with contextlib.suppress(BrokenPipeError):  # the job is gone
        os.write(sys.stdout.fileno(), json.dumps(finisher.close()).encode())
