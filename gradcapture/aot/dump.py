"""Writes graphs that were made ahead of time as an ordinary capture folder, one step for each."""

from __future__ import annotations

import dataclasses
import os
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from msgspec import structs

from gradcapture import signals
from gradcapture.config import Config, resolve
from gradcapture.errors import ConfigError, FormatError, GradcaptureError, GradcaptureWarning, nearest
from gradcapture.ir import Gap, Graph
from gradcapture.passes.relink import TABLES
from gradcapture.render.step_files import write_step_files
from gradcapture.store.folder import GRAPH, RankFolder, load, step_folder
from gradcapture.store.save import save_graph
from gradcapture.text.notation import describe_error
from gradcapture.torchapi import identity
from gradcapture.torchapi.rank_info import capture_folder, new_rank_info

_KEYS = ("dir", "ranks", "wrt", "formats", "source_text", "strict")
"""The settings that mean something where no step runs."""


def settings_of(options: Mapping[str, Any]) -> Config:
    settings = {str(key).removeprefix("capture."): value for key, value in options.items()}
    for key in settings:
        if key not in _KEYS:
            raise ConfigError(
                f"{key!r} is no setting for a graph that is made ahead of time. "
                f"Did you mean {nearest(key, _KEYS)[0]!r}? They are {', '.join(_KEYS)}."
            )
    return resolve({"capture": settings})


class Dump:
    """One rank's folder. Making it claims the folder, or raises ConfigError."""

    def __init__(self, config: Config, rank: int | None = None) -> None:
        self.config = config
        own_rank, world_size = identity.rank_and_world() or (0, 1)
        self.rank = own_rank if rank is None else rank
        run_id = identity.run_id(config.capture.dir, world_size)
        self.dir = capture_folder(config, run_id)
        self.steps = 0
        self.wanted = config.capture.wants_rank(self.rank)
        self._last: Graph | None = None
        self._reported: set[Gap] = set()
        if not self.wanted:
            return
        numbered_by_hand = rank is not None and world_size == 1
        if numbered_by_hand:
            run_id = self._run_of_other_ranks() or run_id
        info = new_rank_info(config, self.dir, run_id, self.rank, max(world_size, self.rank + 1))
        if numbered_by_hand:
            info.config["capture"]["ranks"] = [rank]
        self._pid = os.getpid()
        self._folder = RankFolder(self.dir, info)
        self._folder.close()
        self.dir = self._folder.root
        self.path = self._folder.path

    def _run_of_other_ranks(self) -> str | None:
        """Ranks that the user numbers by hand, one call each, make one capture."""
        try:
            run = load(self.dir)
        except FormatError:
            return None
        info = run.info[run.ranks[0]]
        return info.run_id if info.steps and run.graph().origin == "compiled" else None

    def add(self, graph: Graph) -> None:
        """A first step that only held gaps gives way to it."""
        if self._last is not None and not self._last.fragment:
            graph.gaps = list(dict.fromkeys([*self._last.gaps, *graph.gaps]))
            self.steps = 0
        self._reported.update(graph.gaps)
        graph.step = self.steps
        self.steps += 1
        self._last = graph
        self._write(graph)

    def add_gaps(self, gaps: Iterable[Gap]) -> None:
        """Code that gave no graph is listed with the latest that did, or else in an empty one."""
        new = [gap for gap in dict.fromkeys(gaps) if gap not in self._reported]
        if not new:
            return
        if self._last is None:
            self.add(Graph(origin="compiled", gaps=new))
        else:
            self._reported.update(new)
            self._last.gaps += new
            self._write(self._last)

    def _write(self, graph: Graph) -> None:
        if not self.wanted:
            return
        capture = self.config.capture
        folder = step_folder(self.path, graph.step)
        graph.rank = self.rank
        graph.world_size = self._folder.info.world_size
        try:
            folder.mkdir(exist_ok=True)
            save_graph(graph if capture.source_text else _without_text(graph), folder / GRAPH)
        except OSError as error:
            raise GradcaptureError(f"cannot write to {folder}: {error.strerror}") from error
        note = write_step_files(folder, graph.step, list(capture.formats), capture.wrt)
        if note is not None:
            self.note(f"step {graph.step}: {note}")

    def note(self, message: str) -> None:
        if self.wanted and message not in self._folder.info.notes:
            self._folder.info.notes = [*self._folder.info.notes, message]
            self._write_manifest()

    def fail(self, error: Exception) -> None:
        """Our own fault, which the job does not pay for unless `strict` is set."""
        signals.pass_on(error)
        message = f"a compiled fragment was not written: {describe_error(error)}"
        if self.config.capture.strict:
            raise GradcaptureError(f"rank {self.rank}: {message} (strict is set)") from error
        self.note(message)
        warnings.warn(f"gradcapture, rank {self.rank}: {message}. The job goes on", GradcaptureWarning, stacklevel=1)

    def close(self, error: BaseException | None = None) -> None:
        if self.wanted and self._pid == os.getpid() and not self._folder.info.sealed:
            info = self._folder.info
            info.outcome = "finished" if error is None else "failed"
            info.error = None if error is None else describe_error(error)
            info.sealed = True
            self._write_manifest()

    def _write_manifest(self) -> None:
        if self.path.is_dir():  # the job may have removed the folder
            self._folder.write_manifest()


def _without_text(graph: Graph) -> Graph:
    def bare(item: Any) -> Any:
        return structs.replace(item, source=item.source and structs.replace(item.source, text=None))

    tables: dict[str, Any] = {}
    for table in TABLES:
        tables[table] = {name: bare(snapshot) for name, snapshot in getattr(graph, table).items()}
    markers = {name: list(map(bare, occurrences)) for name, occurrences in graph.markers.items()}
    return dataclasses.replace(graph, nodes=list(map(bare, graph.nodes)), markers=markers, **tables)
