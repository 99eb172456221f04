"""Each pass can be the first that a program imports."""

import subprocess
import sys

import pytest


@pytest.mark.parametrize("module", ["part", "select", "split"])
def test_a_pass_can_be_imported_first(module):
    subprocess.run([sys.executable, "-c", f"import gradcapture.passes.{module}"], check=True, timeout=120)
