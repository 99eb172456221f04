from pathlib import Path

from launching import python

TESTS = Path(__file__).parent


def test_fast_skips_what_starts_a_process_and_runs_the_rest():
    in_process = "ir/test_placement.py"
    chosen = [in_process, "test_launching.py::test_a_failing_rank_ends_the_others", "test_install.py"]
    output = python("-m", "pytest", "--fast", "-q", "-rs", "-p", "no:cacheprovider", *chosen, cwd=TESTS).stdout
    assert "passed, 3 skipped" in output and "--fast: starts a process" in output
