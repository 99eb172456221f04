"""What moving or adding a module can break without any import failing."""

import importlib
import pkgutil
from pathlib import Path

import pytest
from launching import python

import gradcapture

HELPER_PROGRAMS = ["gradcapture.record.job.background", "gradcapture.integrations.wandb.process"]


def test_no_module_has_the_name_of_a_public_function():
    """Importing `gradcapture.diff` would put the module in the place of the function."""
    modules = {module.name for module in pkgutil.iter_modules(gradcapture.__path__)}
    assert {"record", "errors"} <= modules
    assert modules & set(gradcapture.__all__) == set()


@pytest.mark.parametrize("program", HELPER_PROGRAMS)
def test_a_helper_process_is_told_where_the_package_is(program):
    """In the tests the package is installed, so the process would start with a wrong folder too."""
    assert Path(gradcapture.__file__).parents[1] == importlib.import_module(program)._IMPORT_ROOT


@pytest.mark.parametrize("program", HELPER_PROGRAMS)
def test_a_helper_process_starts_without_torch_or_wandb(tmp_path, program):
    python("-c", f"import sys, {program}; assert not {{'torch', 'wandb'}} & set(sys.modules)", cwd=tmp_path)
