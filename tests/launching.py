"""Starts the processes that tests look at.

Importing torch takes longer than most jobs, so `python`, `cli` and `torchrun` fork theirs from tests/warm_server.py.
Pass `fresh=True` for a new interpreter and the real torchrun, wherever those or the order of imports are the subject.
Forked ranks share one hash seed. `start`, `python -c` and the commands that need no torch are always fresh.
"""

import atexit
import contextlib
import functools
import json
import os
import py_compile
import selectors
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

JOBS = Path(__file__).parent / "jobs"
READ_AT_START = ("PYTHON", "PYTORCH", "TORCH", "TRITON", "OMP_", "MKL_", "LD_", "LC_", "LANG")
"""Prefixes of the environment variables that come too late for a forked process."""


def python(*args, cwd, env=None, timeout=300, check=True, fresh=False):
    return _run(args, None, cwd, env, timeout, check, fresh)


def cli(*args, **options):
    return python("-m", "gradcapture", *args, **options)


def torchrun(*args, nproc=2, cwd, env=None, timeout=300, check=True, fresh=False):
    return _run(args, nproc, cwd, env, timeout, check, fresh)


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


def _run(args, ranks, cwd, env, timeout, check, fresh):
    args = [str(arg) for arg in args]
    env = {**os.environ, **{name: str(value) for name, value in (env or {}).items()}}
    if not fresh and _gains_by_forking(args) and can_fork(env):
        process = ForkedProcess(_server(), args, ranks, cwd, env)
    elif ranks:
        process = start(*torchrun_args(ranks), *args, cwd=cwd, env=env)
    else:
        process = start(*args, cwd=cwd, env=env)
    try:
        stdout, stderr = process.communicate(timeout=timeout)
    except BaseException:
        _end_group(process)
        raise
    assert not check or process.returncode == 0, f"exit status {process.returncode}\n{stdout}\n{stderr}"
    return subprocess.CompletedProcess(args, process.returncode, stdout, stderr)


def _gains_by_forking(args):
    if args[:2] == ["-m", "gradcapture"]:
        return args[2:3] in (["run"], ["replay"])
    if args[0] == "-m":
        return args[1].startswith("gradcapture.")
    return not args[0].startswith("-")


def can_fork(env):
    import torch

    if sys.platform != "linux" or torch.cuda.is_available():  # neither macOS's libraries nor CUDA survive a fork
        return False
    return _read_at_start(env) == _read_at_start(_SERVER_ENV)


def _read_at_start(env):
    variables = {name: value for name, value in env.items() if name.startswith(READ_AT_START)}
    for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):  # torch sets them itself, and reads them at each use
        variables.pop(name, None)
    return variables


def _end_group(process):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGTERM)  # torchrun passes this on to its workers
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(60)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


_SERVER_ENV = dict(os.environ)


@functools.cache
def _server():
    """Start the warm server, and return the socket that leads to it. It runs one job at a time."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs, tempfile.TemporaryDirectory() as folder:
        # Its frames lie below every job's. Under this name, the recorder does not take them for the user's.
        source = Path(__file__).with_name("warm_server.py")
        program = py_compile.compile(source, f"{folder}/warm_server.pyc", "<frozen warm_server>", doraise=True)
        server = subprocess.Popen(
            [sys.executable, program, str(theirs.fileno())],
            cwd="/",
            env=_SERVER_ENV,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
        theirs.close()
        assert ours.recv(16) == b"ready", "the warm server did not start"

    @atexit.register
    def stop():
        server.kill()
        server.wait()

    return ours


class ForkedProcess:
    """As much of `subprocess.Popen` as `_run` needs."""

    def __init__(self, server, args, ranks, cwd, env):
        self._server = server
        self._args = args
        self.returncode = None
        self._stdout, their_stdout = os.pipe()
        self._stderr, their_stderr = os.pipe()
        request = {"args": args, "ranks": ranks, "cwd": os.path.abspath(cwd), "env": env}
        socket.send_fds(server, [json.dumps(request).encode()], [their_stdout, their_stderr])
        os.close(their_stdout)
        os.close(their_stderr)
        self.pid = self._receive(None)

    def communicate(self, timeout):
        deadline = time.monotonic() + timeout
        output = {self._stdout: b"", self._stderr: b""}
        with selectors.DefaultSelector() as selector, contextlib.ExitStack() as pipes:
            for pipe in output:
                selector.register(pipe, selectors.EVENT_READ)
                pipes.callback(os.close, pipe)
            while selector.get_map():
                if time.monotonic() > deadline:
                    raise subprocess.TimeoutExpired(self._args, timeout, *output.values())
                for key, _ in selector.select(deadline - time.monotonic()):
                    data = os.read(key.fd, 1 << 16)
                    output[key.fd] += data
                    if not data:
                        selector.unregister(key.fd)
        self.wait(max(deadline - time.monotonic(), 1))
        return output[self._stdout].decode(), output[self._stderr].decode()

    def wait(self, timeout=None):
        if self.returncode is None:
            self.returncode = self._receive(timeout)

    def _receive(self, timeout):
        self._server.settimeout(timeout)
        try:
            return int(self._server.recv(16))
        except TimeoutError:
            raise subprocess.TimeoutExpired(self._args, timeout) from None
