"""A forked job cannot be told from one in a new interpreter."""

import json
import os
import signal
import subprocess

import psutil
import pytest
from launching import JOBS, can_fork, python, torchrun

DESCRIBE = """
import atexit, json, multiprocessing, os, signal, sys, threading
signals = [str(signal.getsignal(number)) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD, signal.SIGPIPE)]
print(json.dumps([__name__, __file__, sys.argv, sys.orig_argv, sys.path, os.getcwd(), os.environ["GIVEN"], signals]))
print(repr(sys.stdin.read()), os.listdir("/dev/fd"), os.getpgrp() == os.getpid(), multiprocessing.parent_process())
atexit.register(print, "at exit", file=sys.stderr)
threading.Timer(0.1, print, ["a late thread"]).start()
sys.exit(7)
"""


def test_a_script_starts_and_ends_as_in_a_new_interpreter(tmp_path):
    (tmp_path / "job.py").write_text(DESCRIBE)
    options = {"cwd": tmp_path, "env": {"GIVEN": "yes"}, "check": False}
    forked = python("job.py", "a b", **options)
    fresh = python("job.py", "a b", fresh=True, **options)
    assert (forked.returncode, forked.stdout, forked.stderr) == (7, fresh.stdout, "at exit\n")


def test_a_variable_that_is_read_at_start_is_obeyed(tmp_path):
    (tmp_path / "job.py").write_text("import sys; print(sys.flags.optimize)")
    assert python("job.py", cwd=tmp_path, env={"PYTHONOPTIMIZE": "2"}).stdout == "2\n"


def test_ranks_draw_their_own_numbers_and_record_only_their_own_frames(tmp_path):
    (tmp_path / "job.py").write_text("""
import json, os, pathlib, random, numpy, torch
from gradcapture.torchapi.frames import user_frames
assert {frame.f_code.co_filename for frame in user_frames()} == {__file__}
numbers = [random.random(), numpy.random.rand(), torch.rand((), dtype=torch.float64).item()]
pathlib.Path(os.environ["RANK"]).write_text(json.dumps(numbers))
""")
    torchrun("job.py", cwd=tmp_path)
    first, second = (json.loads((tmp_path / rank).read_text()) for rank in "01")
    assert len({*first, *second}) == 6


def test_a_failing_rank_ends_the_others(tmp_path):
    (tmp_path / "job.py").write_text("import os, signal\nassert os.environ['RANK'] == '0', 'mine'\nsignal.pause()")
    done = torchrun("job.py", cwd=tmp_path, check=False)
    assert done.returncode == 1 and "AssertionError: mine" in done.stderr


def test_a_timeout_ends_every_rank_and_the_next_job_runs(tmp_path):
    (tmp_path / "job.py").write_text("import os, signal\nopen(f'{os.getpid()}.pid', 'w').close()\nsignal.pause()")
    with pytest.raises(subprocess.TimeoutExpired):
        torchrun("job.py", cwd=tmp_path, timeout=1)
    for path in tmp_path.glob("*.pid"):  # a rank that survives ends this test at pytest's own timeout
        while is_running(int(path.stem)):
            pass
    (tmp_path / "job.py").write_text("import signal; signal.raise_signal(signal.SIGKILL)")
    assert python("job.py", cwd=tmp_path, check=False).returncode == -signal.SIGKILL


@pytest.mark.skipif(not can_fork(os.environ), reason="jobs are not forked here")
def test_a_job_and_the_server_end_when_the_tests_are_killed(tmp_path):
    (tmp_path / "job.py").write_text("""
import os, pathlib, signal, sys
pathlib.Path("pids").write_text(f"{os.getpid()} {os.getppid()}")
os.kill(int(sys.argv[1]), signal.SIGKILL)
signal.pause()
""")
    tests = "import os, launching; launching.python('job.py', os.getpid(), cwd='.')"
    done = python("-c", tests, cwd=tmp_path, env={"PYTHONPATH": JOBS.parent}, check=False)
    assert done.returncode == -signal.SIGKILL
    for pid in (tmp_path / "pids").read_text().split():
        while is_running(int(pid)):
            pass


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
