"""Runs a test's body on the accelerator: on CUDA where there is one, and otherwise on the stand-in.

The stand-in cannot be taken out of a process again, so the body runs in a process of its own, in the test's folder.
Run as a script, this file is that process.
"""

import functools
import importlib.util
import json
import os
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from standin import compiling

DEVICE = os.environ.get("DEVICE") or ("cuda" if torch.cuda.is_available() else "standin")


def need(device):
    """Skip the test if this machine has no such device. The stand-in is built here, outside any job's time limit."""
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if device == "standin":
        if reason := compiling.missing_tool():
            pytest.skip(reason)
        compiling.library()


def run(function, *args, ranks=0, device=DEVICE, check=True):
    """Call a function of a test file. With `ranks`, each is in a process group with NCCL or its conventions."""
    from launching import python, torchrun

    if device == "cuda" and ranks > torch.cuda.device_count():
        device = "standin"
    need(device)
    arguments = __file__, function.__code__.co_filename, function.__name__, json.dumps(args)
    options = {"cwd": Path.cwd(), "env": {"DEVICE": device}, "timeout": 200, "check": check}
    return torchrun(*arguments, nproc=ranks, **options) if ranks else python(*arguments, **options)


def on_device(test=None, **options):
    """Decorates a test whose arguments are plain parameters, and no fixtures. The options are those of `run`."""
    if test is None:
        return functools.partial(on_device, **options)

    @functools.wraps(test)
    def in_its_own_process(**parameters):
        run(test, *(parameters[name] for name in test.__code__.co_varnames[: test.__code__.co_argcount]), **options)

    return in_its_own_process


on_standin = functools.partial(on_device, device="standin")
"""For a test that counts the device's work, or needs it to be late."""


def main(path, name, arguments):
    if DEVICE == "standin":
        importlib.import_module("standin.device")
    if "RANK" in os.environ:
        torch.accelerator.set_device_index(int(os.environ["RANK"]))
        dist.init_process_group()
    spec = importlib.util.spec_from_file_location("on_device", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    function = getattr(module, name)
    getattr(function, "__wrapped__", function)(*json.loads(arguments))
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parent / "jobs"))
    main(*sys.argv[1:])
