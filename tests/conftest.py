import compileall
import gc
import os
import signal
from pathlib import Path

import pytest

# Set before torch or wandb is imported, and inherited by every job that a test starts.
os.environ.update(
    OMP_NUM_THREADS="1",
    GLOO_SOCKET_IFNAME="lo0" if os.uname().sysname == "Darwin" else "lo",
    WANDB_ERROR_REPORTING="false",
    WANDB__DISABLE_STATS="true",
    WANDB__DISABLE_META="true",
    WANDB_BASE_URL="http://127.0.0.1:9",
    WANDB__STATS_COREWEAVE_METADATA_BASE_URL="http://127.0.0.1:9",
)
# Otherwise Inductor tries each of the CPU's vector instruction sets in a new process that imports torch.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")

# A shell starts background commands with SIGINT ignored, and the jobs that tests start would inherit that.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)


LONGEST = ("tests/test_matrix.py", "tests/integrations/", "tests/test_install.py", "tests/report/")
"""These run first, so that neither worker ends with a long file while the other has nothing to do."""


def pytest_addoption(parser):
    parser.addoption("--fast", action="store_true", help="skip the tests that start a process or are marked slow")


def pytest_configure(config):
    if config.getoption("fast"):
        config.pluginmanager.import_plugin("fast_mode")
    # Under PYTHONDONTWRITEBYTECODE, each of the hundreds of processes that tests start would compile the package anew.
    if "PYTEST_XDIST_WORKER" not in os.environ:
        compileall.compile_dir(config.rootpath / "gradcapture", quiet=2)


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not item.nodeid.startswith(LONGEST))


def pytest_collection_finish():
    # `attach` and every full collection walk all objects, and most of them are those of torch's modules.
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    """Captures with the default folder land in the test's own."""
    monkeypatch.chdir(tmp_path)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def shared_folder(tmp_path_factory):
    """One folder for the whole session, also across pytest-xdist's workers."""
    own = tmp_path_factory.getbasetemp()
    return own.parent if "PYTEST_XDIST_WORKER" in os.environ else own


@pytest.fixture(scope="session")
def matrix(shared_folder, request):
    from matrix_runs import Matrix

    if "GRADCAPTURE_TEST_MATRIX" in os.environ:
        return Matrix(Path(os.environ["GRADCAPTURE_TEST_MATRIX"]))
    # A few tests need a few cases, and should not wait minutes for all the others.
    users = sum("matrix" in item.fixturenames for item in request.session.items)
    return Matrix(shared_folder / "matrix", one_by_one=users < 40)
