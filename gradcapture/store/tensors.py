"""A step's saved tensors: raw bytes in numbered safetensors files. A key is "FILE.ENTRY", as in "0.17"."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from gradcapture.errors import FormatError
from gradcapture.store.confined import check_inside

_FILE_BYTES = 64 << 20


def inline_key(data: bytes) -> str:
    """A key that is its own contents, for a few bytes that need no file."""
    return f"={data.hex()}"


class TensorWriter:
    """Holds copies on the host until they fill a file."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file = 0
        self._arrays: dict[str, Any] = {}
        self._bytes = 0

    def add(self, data: Any) -> str:
        """Keep a flat uint8 numpy array that nobody else will change. Returns its key."""
        key = f"{self._file}.{len(self._arrays)}"
        self._arrays[key] = data
        self._bytes += data.nbytes
        if self._bytes >= _FILE_BYTES:
            self.flush()
        return key

    def flush(self) -> None:
        from safetensors.numpy import save_file

        if self._arrays:
            self._folder.mkdir(exist_ok=True)
            path = self._folder / f"{self._file}.safetensors"
            save_file(self._arrays, path)
            path.chmod(self._folder.stat().st_mode & 0o666)  # safetensors makes its files private to their owner
            self._file += 1
            self._arrays = {}
            self._bytes = 0


class SavedTensors(Mapping[str, bytes]):
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._open: tuple[Path, Any] | None = None

    def _file(self, path: Path) -> Any:
        from safetensors import safe_open

        if self._open is None or self._open[0] != path:
            check_inside(path, self._folder.parent)
            self._open = path, safe_open(path, framework="numpy")
        return self._open[1]

    def __getitem__(self, key: str) -> bytes:
        from safetensors import SafetensorError

        if re.fullmatch(r"=([0-9a-f]{2})*", key):
            return bytes.fromhex(key[1:])
        if not re.fullmatch(r"[0-9]+\.[0-9]+", key):
            raise KeyError(key)
        path = self._folder / f"{key.partition('.')[0]}.safetensors"
        try:
            return self._file(path).get_tensor(key).tobytes()
        except (OSError, SafetensorError) as error:
            raise FormatError(f"cannot read saved tensor {key} from {path}: {error}") from None

    def __iter__(self) -> Iterator[str]:
        for path in sorted(self._folder.glob("*.safetensors")):
            yield from self._file(path).keys()

    def __len__(self) -> int:
        return sum(1 for _ in self)
