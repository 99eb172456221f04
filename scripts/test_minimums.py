"""Tests the oldest release of each dependency that pyproject.toml allows, all together in one new environment.

    python3.11 scripts/test_minimums.py                     # torch's oldest release is several GB
    python3.11 scripts/test_minimums.py --torch 2.13.0      # the oldest of everything else
    python3.11 scripts/test_minimums.py --keep /tmp/oldest tests/cli

What those releases depend on in turn is as new as they allow, as it would be for a user. Other arguments go to pytest.
Without any, it runs the tests that start no process, and then those in which a dependency runs in a job.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TEST_TOOLS = ("pytest", "pytest-timeout", "filelock", "psutil")
JOB_TESTS = (
    "tests/cli",
    "tests/config",
    "tests/integrations/test_hydra.py",
    "tests/integrations/test_trainers.py",
    "tests/integrations/test_wandb.py",
    # Their job resumes on several CPU ranks, which the oldest Trainer cannot do, with or without a capture.
    "--deselect=tests/integrations/test_trainers.py::test_the_trainers_steps_are_its_own",
)


def declared_minimums(pyproject: Path) -> dict[str, str]:
    """The oldest allowed version of each package that users get, with or without an extra."""
    project = tomllib.loads(pyproject.read_text())["project"]
    requirements = list(project["dependencies"])
    for extra, packages in project["optional-dependencies"].items():
        if extra != "dev":
            requirements += packages
    minimums = {}
    for requirement in requirements:
        bound = re.fullmatch(r"([\w.-]+)>=([\d.]+)", requirement)
        if bound is None:
            sys.exit(f"{pyproject.name} declares {requirement!r}; write it as NAME>=VERSION, so that it can be tested")
        minimums[bound[1]] = bound[2]
    return minimums


def install(environment: Path, versions: dict[str, str]) -> Path:
    """Returns the environment's interpreter."""
    python = environment / "bin" / "python"
    if not python.exists():
        venv.create(environment, with_pip=True)
    pins = [f"{name}=={version}" for name, version in versions.items()]
    print("Installing", *pins, flush=True)
    command = [python, "-m", "pip", "install", "--quiet", "--no-cache-dir", *pins, *TEST_TOOLS, "--editable", ROOT]
    if subprocess.call(command):
        sys.exit("These releases do not install together. Raise the bound that pip names above.")
    return python


def run_tests(python: Path, arguments: list[str]) -> int:
    runs = [arguments] if arguments else [["--fast"], JOB_TESTS]
    return max(subprocess.call([python, "-m", "pytest", "-q", *run], cwd=ROOT) for run in runs)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--torch", metavar="VERSION", help="install this torch, and not the oldest")
    parser.add_argument("--keep", metavar="DIR", type=Path, help="make or reuse the environment here, and leave it")
    options, pytest_arguments = parser.parse_known_args()
    versions = declared_minimums(ROOT / "pyproject.toml")
    if options.torch:
        versions["torch"] = options.torch
    with tempfile.TemporaryDirectory(prefix="gradcapture-minimums-") as scratch:
        python = install((options.keep or Path(scratch)).absolute(), versions)
        return run_tests(python, pytest_arguments)


if __name__ == "__main__":
    sys.exit(main())
