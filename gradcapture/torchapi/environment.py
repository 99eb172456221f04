"""What decides the bits of a result, besides the op, its inputs and the thread count."""

import contextlib
import functools
import importlib.metadata
import platform
from collections.abc import Iterator
from typing import Any

import torch

from gradcapture import signals
from gradcapture.version import __version__


def environment() -> dict[str, str]:
    """The CUDA entries are "tf32" where float32 may be computed as that, however the job asked for it."""
    backends: Any = torch.backends
    cudnn = backends.cudnn.conv.fp32_precision, backends.cudnn.rnn.fp32_precision
    return {
        **cpu_environment(),
        "cuda_matmul_precision": backends.cuda.matmul.fp32_precision,
        "cudnn_precision": "tf32" if "tf32" in cudnn else cudnn[0],
    }


def cpu_environment() -> dict[str, str]:
    return {
        "torch": str(torch.__version__),
        "cpu": f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()} {_processor()}".strip(),
        "default_dtype": str(torch.get_default_dtype()).removeprefix("torch."),
        "deterministic": str(torch.are_deterministic_algorithms_enabled()),
        "mkldnn": str(torch.backends.mkldnn.enabled),
        "matmul_precision": str(getattr(getattr(torch.backends.mkldnn, "matmul", None), "fp32_precision", "none")),
    }


@contextlib.contextmanager
def onednn(enabled: bool) -> Iterator[None]:
    """The public setter raises once the flags are frozen, and `flags()` also resets the other flags."""
    before = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(enabled)
    try:
        yield
    finally:
        torch._C._set_mkldnn_enabled(before)


@functools.cache
def _processor() -> str:
    """The BLAS library picks its kernels by the model of the processor, not only by its instruction set."""
    with signals.suppress(OSError), open("/proc/cpuinfo", encoding="utf-8", errors="replace") as lines:
        return next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), "")
    return ""


def versions() -> dict[str, str]:
    own = {"gradcapture": __version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    return own | _installed()


@functools.cache
def _installed() -> dict[str, str]:
    found = {}
    for name in ("accelerate", "transformers", "hydra-core", "wandb"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found
