"""A graph file, as a shared program and the rest."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from gradcapture.store.program import Program
from gradcapture.store.records import RankPart
from gradcapture.store.templates import Template


class SharedProgram:
    """A program that several files hold. It never changes, and none of its values is ever in a graph."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self._outlines: list[Any] | None = None
        self._written: set[int] = set()

    def written_storages(self, templates: list[Template]) -> set[int]:
        """The ids of the storages that some node writes to, given a file's signatures."""
        outlines = [template.outline for template in templates]
        if outlines != self._outlines:
            writes = {number: outline.writes for number, outline in enumerate(outlines)}
            written = set()
            for node in self.program.nodes.values():
                for position in writes[node.signature]:
                    written.add(self.program.values[node.values[position]].storage.id)
            self._written = written
            self._outlines = outlines
        return self._written


@dataclass(eq=False)
class GraphFile:
    path: Path
    shared: SharedProgram
    part: RankPart
    templates: list[Template]

    @cached_property
    def outline(self) -> tuple[Any, ...]:
        """What a watched graph shows of the rank's own part without noting it: which entries there are, mostly."""
        part = self.part
        return (
            [template.outline for template in self.templates],
            [(shard.offset is None, shard.flat is None) for shard in part.shards],
            len(part.groups),
            set(part.stats),
            set(part.peers),
            set(part.rng),
        )
