"""The command line itself, and `run`."""

import json
import signal
from pathlib import Path

import pytest
from launching import cli, python

import gradcapture
from gradcapture.cli import main

ECHO = "import json, sys\nprint(json.dumps([__name__, sys.argv[1:]]))\n"
TRAIN = """
import torch
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(3):
    model(torch.ones(2)).backward()
    optimizer.step()
"""


def test_help_and_version_import_nothing_heavy(tmp_path):
    program = """
import sys
from gradcapture.cli import main
for arguments in (["--help"], ["--version"], ["run", "capture.steps=0", "-h"], ["launch", "--help"]):
    assert main(arguments) == 0
print(sorted({"torch", "hydra", "wandb", "numpy"} & set(sys.modules)))
"""
    output = python("-c", program, cwd=tmp_path).stdout
    assert output.endswith("\n[]\n")
    assert f"gradcapture {gradcapture.__version__}\n" in output
    assert "run [KEY=VALUE ...] [--] (SCRIPT | -m MODULE) [ARGS ...]" in output
    assert all(f"\n  {command} " in output for command in ("run", "launch", "info", "show", "replay"))


def test_plain_info_needs_no_typer_and_says_what_it_does_through_typer(tmp_path, capsys):
    folder = str(Path(__file__).parents[1] / "fixtures" / "format1")
    program = """
import sys
from gradcapture.cli import main
assert main(["info", sys.argv[1]]) == main(["info", sys.argv[1], "--json"]) == 0
assert not {"torch", "typer", "numpy"} & set(sys.modules)
"""
    assert main(["info", "--", folder]) == main(["info", "--json", "--", folder]) == 0
    assert python("-c", program, folder, cwd=tmp_path).stdout == capsys.readouterr().out
    assert main(["info"]) == main(["info", folder, folder]) == main(["info", "--jsn", folder]) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run"], "name the script to run"),
        (["run", "capture.steps=0", "-m"], "name the module to run"),
        (["run", "missing.py"], "there is no script 'missing.py'"),
        (["run", "python", "train.py"], "Leave out `python`"),
        (["run", "--steps=0", "train.py"], "`run` has no option --steps=0"),
        (["run", "capture.step=0", "train.py"], "Did you mean capture.steps?"),
        (["run", "nproc=2", "train.py"], "nproc is a setting of `gradcapture launch`"),
        (["info", "[red]\x1b[2J\nnowhere"], "[red]\\x1b[2J nowhere"),
    ],
)
def test_a_refusal_is_one_plain_line_and_status_2(tmp_path, capsys, arguments, message):
    (tmp_path / "train.py").write_text("print('started')")
    assert main(arguments) == 2
    output = capsys.readouterr()
    assert output.out == ""
    assert output.err.startswith("gradcapture: ") and output.err.count("\n") == 1
    assert message in output.err


@pytest.mark.parametrize("target", [["echo.py"], ["--", "lr=1/echo.py"], ["-m", "echo"]])
def test_the_scripts_arguments_are_its_own(tmp_path, target):
    (tmp_path / "lr=1").mkdir()
    for path in ("echo.py", "lr=1/echo.py"):
        (tmp_path / path).write_text(ECHO)
    arguments = ["--help", "--", "capture.dir=theirs", "-m", "", "--version", "a b"]
    result = cli("run", "capture.dir=ours", *target, *arguments, cwd=tmp_path)
    assert json.loads(result.stdout) == ["__main__", arguments]
    assert (tmp_path / "ours").exists() and not (tmp_path / "theirs").exists()


@pytest.mark.parametrize(
    ("ending", "statuses", "last_line"),
    [
        ("raise SystemExit(7)", {7}, ""),
        ("raise BrokenPipeError(32, 'theirs')", {1}, "BrokenPipeError: [Errno 32] theirs"),
        ("raise KeyboardInterrupt", {-signal.SIGINT, 128 + signal.SIGINT}, "KeyboardInterrupt"),
    ],
)
def test_the_scripts_ending_is_its_own(tmp_path, ending, statuses, last_line):
    (tmp_path / "train.py").write_text(ending)
    result = cli("run", "train.py", cwd=tmp_path, check=False)
    assert result.returncode in statuses
    assert last_line in result.stderr
    assert "Aborted" not in result.stderr and "typer" not in result.stderr


def test_a_hydra_app_keeps_its_overrides_and_an_earlier_capture_is_kept(tmp_path):
    (tmp_path / "app.yaml").write_text("lr: 1\n")
    body = TRAIN.replace("\n", "\n    ")
    (tmp_path / "app.py").write_text(
        "import hydra\n"
        "@hydra.main(config_path='.', config_name='app', version_base=None)\n"
        f"def main(config):{body}print(config)\n"
        "main()\n"
    )
    command = ["run", "capture.dir=out", "capture.steps=[1]", "app.py", "lr=5", "hydra.job.chdir=true"]
    assert cli(*command, cwd=tmp_path).stdout == "{'lr': 5}\n"
    assert gradcapture.load(tmp_path / "out").steps == [1]

    again = cli(*command, cwd=tmp_path, check=False)
    assert (again.returncode, again.stdout) == (2, "")
    assert "already holds another run" in again.stderr


def test_a_launchers_local_rank_goes_to_the_script(tmp_path):
    flag = "--local_rank=1"
    (tmp_path / "echo.py").write_text(ECHO)
    output = cli(flag, "run", "capture.steps=0", "echo.py", "--lr", "3", cwd=tmp_path).stdout
    assert json.loads(output) == ["__main__", [flag, "--lr", "3"]]
