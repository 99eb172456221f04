"""`--fast` leaves out the tests that start a process, and those marked `slow`.

The first kind needs no marker: a test or fixture is skipped at the moment that it tries. Processes that the package
itself starts, such as the writer of the readable files, are left alone.
"""

import subprocess
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parent


def pytest_configure(config):
    sys.addaudithook(skip_at_a_process)


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow"):
        pytest.skip("--fast: marked slow")


def skip_at_a_process(event, arguments):
    if event != "subprocess.Popen":
        return
    caller = sys._getframe(1)
    while caller.f_code.co_filename == subprocess.__file__:
        caller = caller.f_back
    if Path(caller.f_code.co_filename).is_relative_to(TESTS):
        pytest.skip("--fast: starts a process")
