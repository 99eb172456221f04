"""A graph file's framing: a header, then chunks that can each be checked and read without the ones after it."""

from __future__ import annotations

import itertools
import struct
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
import zstandard

from gradcapture.errors import FormatError
from gradcapture.store import format1
from gradcapture.store.confined import check_inside
from gradcapture.store.records import AnyRecord, Record

FORMAT_VERSION = 2
MAGIC = b"gradcapture\n"
MAX_CHUNK_BYTES = 1 << 28
"""The limit on a decompressed chunk. The recorder's stay under a megabyte."""
_MAX_FILE_BYTES = 1 << 32

_START = MAGIC + struct.pack("<I", FORMAT_VERSION)
_FRAME = struct.Struct("<II")
_DECODER = msgspec.msgpack.Decoder(list[AnyRecord])


class CutShort(Exception):
    """The rest of the file is missing or damaged. The message says which."""


def check_version(found: object, path: Path) -> None:
    if found not in range(1, FORMAT_VERSION + 1):
        raise FormatError(
            f"{path} has format version {found!r}, and this gradcapture reads versions up to {FORMAT_VERSION}; "
            "upgrade gradcapture to open it"
        )


class ChunkWriter:
    """Appends chunks, unbuffered: what `write` was given survives the process being killed."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("wb", buffering=0)
        self._encode = msgspec.msgpack.Encoder().encode
        self._compress = zstandard.ZstdCompressor(level=3).compress
        try:
            self._append(_START)
        except OSError:
            self.close()
            raise

    def write(self, records: Sequence[Record]) -> None:
        payload = self._compress(self._encode(records))
        self._append(_FRAME.pack(len(payload), zlib.crc32(payload)) + payload)

    def _append(self, data: bytes) -> None:
        while data:
            data = data[self._file.write(data) :]

    def close(self) -> None:
        self._file.close()


def read_records(path: Path) -> Iterator[AnyRecord]:
    """Yield a file's records, then raise CutShort if it does not end cleanly."""
    return itertools.chain.from_iterable(read_batches(path))


def read_batches(path: Path) -> Iterator[list[AnyRecord]]:
    """Like `read_records`, a chunk's at a time."""
    version, data = _read_file(path)
    for chunk in _chunks(data, path):
        try:
            batch = _DECODER.decode(chunk)
        except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
            raise FormatError(f"{path} holds a record that is not valid: {error}") from None
        yield format1.upgrade(batch) if version == 1 else batch


def read_chunks(path: Path) -> Iterator[bytes]:
    """Yield a file's chunks, checked and decompressed, then raise CutShort if it does not end cleanly."""
    yield from _chunks(_read_file(path)[1], path)


def _read_file(path: Path) -> tuple[int, memoryview]:
    """A file's format version, and its bytes."""
    check_inside(path, path.parent)
    try:
        data = memoryview(path.read_bytes())
    except OSError as error:
        raise FormatError(f"cannot read {path}: {error.strerror}") from None
    if len(data) < len(_START) and MAGIC.startswith(data[: len(MAGIC)]):
        raise CutShort("the file ends before its first record")
    if data[: len(MAGIC)] != MAGIC or len(data) < len(_START):
        raise FormatError(f"{path} is not a gradcapture graph file")
    version = int.from_bytes(data[len(MAGIC) : len(_START)], "little")
    check_version(version, path)
    return version, data


def _chunks(data: memoryview, path: Path) -> Iterator[bytes]:
    position, total, decompress = len(_START), 0, zstandard.ZstdDecompressor().decompress
    while position < len(data):
        start = position + _FRAME.size
        length, checksum = _FRAME.unpack(data[position:start]) if start <= len(data) else (1, 0)
        payload = data[start : start + length]
        if len(payload) < length:
            raise CutShort(f"the file ends inside the chunk at byte {position}")
        if zlib.crc32(payload) != checksum or not length:
            raise CutShort(f"the chunk at byte {position} is damaged")
        try:
            size = zstandard.frame_content_size(payload)
            total += size
            if not 0 <= size <= MAX_CHUNK_BYTES or total > _MAX_FILE_BYTES:
                raise FormatError(
                    f"{path} is over the limit of {MAX_CHUNK_BYTES} bytes a chunk or {_MAX_FILE_BYTES} a file"
                )
            yield decompress(payload)
        except zstandard.ZstdError as error:
            raise FormatError(f"{path} holds a chunk that is not valid: {error}") from None
        position = start + length
