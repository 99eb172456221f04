"""Becomes `torch.standin`, with the parts of `torch.cuda` that torch and the tests use."""

import collections
import contextlib
import importlib.util
import sys

import torch
import torch.distributed as dist

from standin.compiling import library

NAME = "standin"
WATCHDOG_STATUS = 86
"""With which a process ends that waits for a stalled collective."""

_spec = importlib.util.spec_from_file_location("_standin", library())
torch.utils.rename_privateuse1_backend(NAME)
_C = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(_C)

current_device = torch.accelerator.current_device_index
set_device = torch.accelerator.set_device_index
stall_collectives = _C.stall_collectives
is_current_stream_capturing = _C.is_capturing


@contextlib.contextmanager
def counting():
    """Yields a Counter that the block's end fills: kernels, reads, syncs, device_syncs and events."""
    counts = collections.Counter()
    before = _C.counts()
    yield counts
    counts.update(collections.Counter(_C.counts()) - collections.Counter(before))


def is_available():
    return True


def is_initialized():
    return True


def _lazy_init():
    """Without it torch 2.9 takes the device for unused, and skips its syncs."""


def _is_in_bad_fork():
    return False


def device_count():
    return _C.DEVICES


def synchronize(device=None):
    torch._C._accelerator_synchronizeDevice(current_device() if device is None else torch.device(device).index)


def get_amp_supported_dtype():
    return [torch.bfloat16, torch.float16]


def manual_seed_all(seed):
    """Its kernels draw from the CPU's generator."""


def get_rng_state(device=None):
    return torch.get_rng_state()


def set_rng_state(state, device=None):
    torch.set_rng_state(state)


def device(chosen):
    return torch.accelerator.device_index(chosen if isinstance(chosen, int) else torch.device(chosen).index)


class Event(torch.Event):
    """A class in Python, as `torch.cuda.Event` is."""

    def __new__(cls, **options):
        return super().__new__(cls, NAME)


class Stream(torch.Stream):
    """A class in Python, which waits through events, as `torch.cuda.Stream` does."""

    def __new__(cls, priority=0, **identity):
        return super().__new__(cls, **identity) if identity else super().__new__(cls, NAME)

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        event.wait(self)

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())


def current_stream(device=None):
    plain = torch.accelerator.current_stream(device)
    return Stream(stream_id=plain.stream_id, device_index=plain.device_index, device_type=plain.device_type)


def default_stream(index):
    return Stream(stream_id=0, device_index=index, device_type=current_stream().device_type)


@contextlib.contextmanager
def stream(chosen):
    before = current_stream()
    torch.accelerator.set_stream(chosen or before)
    try:
        yield
    finally:
        torch.accelerator.set_stream(before)


class STANDINGraph:
    """Named as `torch.cuda.CUDAGraph` and `torch.xpu.XPUGraph` are."""

    def capture_begin(self):
        _C.begin_capture()

    def capture_end(self):
        _C.end_capture()

    def replay(self):
        pass


def _backend(store, rank, size, timeout):
    return _C.backend(dist.ProcessGroupGloo(store, rank, size, timeout))


torch._register_device_module(NAME, sys.modules[__name__])
torch.utils.generate_methods_for_privateuse1_backend()
if not torch._C._dispatch_has_backend_fallback(torch._C.DispatchKey.AutogradPrivateUse1):  # torch 2.9, for c10d's ops
    _fallbacks = torch.library.Library("_", "IMPL")
    _fallbacks.fallback(torch.library.fallthrough_kernel, "AutogradPrivateUse1")
dist.Backend.register_backend(NAME, _backend, devices=[NAME])
