"""Starts the real processes that tests look at."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

JOBS = Path(__file__).parent / "jobs"


def start(*args, cwd, env=None):
    """Start Python with these arguments, in a process group of its own."""
    return subprocess.Popen(
        [sys.executable, *map(str, args)],
        cwd=cwd,
        env={**os.environ, **(env or {})},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def python(*args, cwd, env=None, timeout=300, check=True):
    process = start(*args, cwd=cwd, env=env)
    try:
        stdout, stderr = process.communicate(timeout=timeout)
    except BaseException:
        os.killpg(process.pid, signal.SIGTERM)  # torchrun passes this on to its workers
        process.wait(60)
        raise
    assert not check or process.returncode == 0, f"exit status {process.returncode}\n{stdout}\n{stderr}"
    return subprocess.CompletedProcess(args, process.returncode, stdout, stderr)


def torchrun_args(nproc):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    return [
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={nproc}",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]


def torchrun(*args, nproc=2, **options):
    return python(*torchrun_args(nproc), *args, **options)


def cli(*args, **options):
    return python("-m", "gradcapture", *args, **options)
