"""`capture.tensors`: keeps what replay cannot compute."""

from __future__ import annotations

import shutil
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import torch

from gradcapture import signals
from gradcapture.ir import Storage, Value
from gradcapture.ir.memory import RangeMap, byte_ranges, span
from gradcapture.record.tape.values import ValueTable
from gradcapture.store import records
from gradcapture.store.tensors import TensorWriter
from gradcapture.store.writer import GraphWriter
from gradcapture.torchapi.private import hidden
from gradcapture.torchapi.tensors import short_name

_SPARE_DISK = 256 << 20


class Allowance:
    """How many more bytes of tensors this rank may save."""

    def __init__(self, gigabytes: float, folder: Path, tell: Callable[[str], None]) -> None:
        self._gigabytes = gigabytes
        self._folder = folder
        self._tell = tell
        self._used: dict[int, int] = {}
        self._free = self._left = 0

    def begin(self, step: int, keep: int | None) -> None:
        self._used.pop(step, None)
        if keep:  # older steps are deleted, and no longer count
            self._used = dict(list(self._used.items())[-keep:])
        self._left = int(self._gigabytes * 1e9) - sum(self._used.values())
        self._free = shutil.disk_usage(self._folder).free - _SPARE_DISK
        self._used[step] = 0

    def take(self, step: int, nbytes: int) -> bool:
        needed = self._used[step] + nbytes
        if needed <= min(self._left, self._free):
            self._used[step] = needed
            return True
        if needed > self._left:
            cause = f"they would pass capture.max_tensor_gb={self._gigabytes:g}; raise it or capture fewer steps"
        else:
            cause = f"the disk has only {max(self._free, 0) / 1e9:.2f} GB to spare; choose another capture.dir"
        self._tell(f"stopped saving tensors in step {step}, which is captured but cannot be replayed: {cause}")
        return False


class Saver:
    def __init__(self, folder: Path, writer: GraphWriter, values: ValueTable, allow: Callable[[int], bool]) -> None:
        self._folder = folder
        self._writer = writer
        self._values = values
        self._allow = allow
        self._files = TensorWriter(folder)
        self._accounted: dict[Storage, RangeMap[bool]] = defaultdict(lambda: RangeMap(False))
        self._padded: set[Storage] = set()
        self._last_state: tuple[torch.Tensor, str | None] | None = None
        self.whole = True
        """Nothing has had to be left out."""

    def _keep(self, tensor: torch.Tensor) -> str | None:
        if self.whole and not self._allow(tensor.numel() * tensor.itemsize):
            self.whole = False
            self._files = TensorWriter(self._folder)
            shutil.rmtree(self._folder, ignore_errors=True)
        if not self.whole:
            return None
        if not tensor.is_cpu:
            self._writer.flush()  # The copy waits for the device, which may hang.
        try:
            copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)
        except RuntimeError as error:
            signals.pass_on(error)
            self._values.unreadable(f"a {short_name(tensor.dtype)} tensor could not be saved ({type(error).__name__})")
            return None
        return self._files.add(copy.view(-1).view(torch.uint8).numpy())

    def before_use(self, value: Value, overwritten: bool = False) -> None:
        """Keep the bytes of an external value that the step has neither set nor kept already."""
        for part in value.parts:
            self.before_use(part)
        if not value.storage.external or value.parts or not self.whole:
            return
        accounted = self._accounted[value.storage]
        if overwritten:
            ranges, exact = byte_ranges(value)
            if exact:
                for start, stop in ranges:
                    accounted.set(start, stop, True)
                return
        memory = self._values.memory(value.storage)
        if memory is None:
            return
        first, last = span(value)
        for start, stop, done in list(accounted.get(first, min(last, memory.nbytes()))):
            if not done:
                self._keep_contents(value.storage, memory, start, stop)
                accounted.set(start, stop, True)

    def forget(self, value: Value) -> None:
        """Its bytes are to be kept anew."""
        self._accounted[value.storage].set(*span(value), False)

    def growth(self, storage: Storage) -> None:
        """Keep what `resize_` has added to a storage of the step's own. An external one's is kept when it is used."""
        memory = self._values.memory(storage)
        if memory is not None and not storage.external and memory.nbytes() > storage.nbytes:
            self._keep_contents(storage, memory, storage.nbytes, memory.nbytes())
            storage.nbytes = memory.nbytes()

    def padding(self, storage: Storage) -> None:
        """Keep what a storage from `empty` holds, for replay to begin it with. No op sets some of those bytes."""
        memory = self._values.memory(storage)
        if memory is not None and storage not in self._padded:
            self._padded.add(storage)
            self._keep_contents(storage, memory, 0, memory.nbytes())

    def _keep_contents(self, storage: Storage, memory: torch.UntypedStorage, start: int, stop: int) -> None:
        with hidden():
            key = self._keep(torch.empty(0, dtype=torch.uint8, device=memory.device).set_(memory)[start:stop])
        if key is not None:
            self._writer.add(records.ContentsRecord(storage.id, start, key))

    def elements(self, value: Value) -> str | None:
        """Keep a value's elements, in row-major order."""
        with hidden():
            tensor = self._values.tensor(value)
            return None if tensor is None or value.parts else self._keep(tensor)

    def generator(self, state: torch.Tensor) -> str | None:
        with hidden():
            if self._last_state is None or not torch.equal(state, self._last_state[0]):
                self._last_state = state, self._keep(state)
        return self._last_state[1]

    def flush(self) -> None:
        self._files.flush()
