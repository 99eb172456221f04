"""Recognises the files that hold a program which has been read before."""

from __future__ import annotations

import functools
import hashlib
from pathlib import Path

from gradcapture.ir import Graph
from gradcapture.ir.collector import collector_paused
from gradcapture.store.program import Program
from gradcapture.store.reader import build_graph, read_graph
from gradcapture.store.records import RankPart
from gradcapture.store.sharing.derivations import Derivations
from gradcapture.store.sharing.graph_file import GraphFile, SharedProgram
from gradcapture.store.sharing.lazy_graph import lazy_graph
from gradcapture.store.stream import Chunk, CutShort, read_chunks, reporting_damage
from gradcapture.store.templates import prepare

_MAX_PROGRAMS = 16
_MAX_NODES = 200_000
"""How much is kept, for jobs in which a few kinds of rank alternate."""
_LONG_LIST_HEADS = {0xDC: 3, 0xDD: 5}
"""The bytes that MessagePack puts before a list's items, by the first of them. A short list has one."""


class SharingReader:
    def __init__(self) -> None:
        self._seen_once: dict[bytes, RankPart] = {}
        self._programs: dict[bytes, tuple[SharedProgram, Derivations]] = {}
        """By digest, the one used last at the end."""
        self._prepare = functools.lru_cache(maxsize=8192)(prepare)

    @collector_paused()
    def read(self, path: Path, rank: int, step: int) -> Graph:
        """The first file of each program is read plainly, and so is any that was cut short."""
        try:
            chunks = list(read_chunks(path))
        except CutShort:
            return read_graph(path, rank, step)
        digest = _program_digest(chunks)
        part = RankPart()
        for chunk in chunks:
            part.extend(chunk.part)
        if digest not in self._programs and digest not in self._seen_once:
            self._note_first(digest, part)
            return build_graph(chunks, path, rank, step)
        with reporting_damage(path):
            shared, derivations = self._program(digest, chunks)
            if shared.program.end is None or part.header is None:
                return build_graph(chunks, path, rank, step)
            templates = [self._prepare(bytes(signature)) for signature in part.signatures]
            return lazy_graph(GraphFile(path, shared, part, templates), derivations)

    def _note_first(self, digest: bytes, part: RankPart) -> None:
        """Its offsets and signatures will show which of them vary."""
        self._seen_once[digest] = RankPart(offsets=part.offsets, signatures=[each.copy() for each in part.signatures])
        if len(self._seen_once) > _MAX_PROGRAMS:
            del self._seen_once[next(iter(self._seen_once))]

    def _program(self, digest: bytes, chunks: list[Chunk]) -> tuple[SharedProgram, Derivations]:
        if digest in self._programs:
            self._programs[digest] = self._programs.pop(digest)
            return self._programs[digest]
        program = Program()
        for chunk in chunks:
            program.take(chunk.records())
        self._programs[digest] = SharedProgram(program), Derivations(self._seen_once.pop(digest))
        while len(self._programs) > 1 and self._is_full():
            del self._programs[next(iter(self._programs))]
        return self._programs[digest]

    def _is_full(self) -> bool:
        nodes = sum(len(shared.program.nodes) for shared, _ in self._programs.values())
        return len(self._programs) > _MAX_PROGRAMS or nodes > _MAX_NODES


def _program_digest(chunks: list[Chunk]) -> bytes:
    """Of the records alone. Where a chunk ends also depends on the rank's own part."""
    digest = hashlib.sha256()
    for chunk in chunks:
        encoded = memoryview(chunk.program)
        digest.update(encoded[_LONG_LIST_HEADS.get(encoded[0], 1) :])
    return digest.digest()
