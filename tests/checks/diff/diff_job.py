"""Captures training jobs for `diff`, each into FOLDER/NAME, with the default settings unless the name has a suffix.

    diff_job.py FOLDER NAME ...

A name is FAMILY:VARIANT, then optionally +ops or +tensors. In one process, the variant "reference" is the plain job.
"""

import gc
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from diff_cases import FAMILIES

import gradcapture

SETTINGS = {"": {}, "ops": {"stats": "ops"}, "tensors": {"tensors": True}, "none": {"stats": "none"}}


def run_case(folder, name):
    case, _, suffix = name.partition("+")
    family, _, variant = case.partition(":")
    torch.manual_seed(0)
    with gradcapture.attach(config={"dir": Path(folder) / name, "strict": True, "formats": [], **SETTINGS[suffix]}):
        FAMILIES[family](variant)


if __name__ == "__main__":
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    for name in sys.argv[2:]:
        run_case(sys.argv[1], name)
        gc.collect()
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()
