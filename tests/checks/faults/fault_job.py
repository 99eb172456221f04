"""Captures each case with its fault and without, in one process group.

fault_job.py FOLDER MODULE[,MODULE] [CASE ...]
"""

import contextlib
import gc
import importlib
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from fault_parts import CASES

import gradcapture


def main():
    folder = Path(sys.argv[1])
    for module in sys.argv[2].split(","):
        importlib.import_module(module)
    warnings.simplefilter("ignore")
    dist.init_process_group("gloo")
    gc.freeze()  # `attach` looks through all objects for optimizers
    for name in sys.argv[3:] or CASES:
        build, settings = CASES[name]
        settings = {"formats": [], "strict": True, **settings}
        raises, twin_only = settings.pop("raises", False), settings.pop("healthy", False)
        for bad in (False,) if twin_only else (False, True):
            torch.manual_seed(0)
            config = {"dir": folder / f"{name}-{'bad' if bad else 'good'}", **settings}
            with contextlib.suppress(*[Exception] * (bad and raises)), gradcapture.attach(config=config):
                step = build(bad)
                for index in range(4):
                    step(index)
            step = None
            gc.collect()
            dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
