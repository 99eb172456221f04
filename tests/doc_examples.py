"""Runs a page of docs/ as a reader would: saves the blocks that start with a file name, and runs the `sh` blocks."""

import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

from wandb_logs import wandb_env

REPOSITORY = Path(__file__).parents[1]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return str(probe.getsockname()[1])


def shell(commands, cwd, env=None):
    """Run these in bash, with this environment's programs on the path and every rendezvous on loopback."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    settings = {"PATH": path, "MASTER_PORT": free_port(), "PET_LOCAL_ADDR": "127.0.0.1", "HF_HUB_OFFLINE": "1"}
    # accelerate and DeepSpeed take their ports from no variable, and tests run side by side.
    commands = commands.replace("deepspeed --", f"deepspeed --master_port {free_port()} --")
    commands = commands.replace("accelerate launch ", f"accelerate launch --main_process_port {free_port()} ")
    process = subprocess.Popen(
        ["bash", "-euc", commands],
        cwd=cwd,
        env={**os.environ, **settings, **wandb_env(cwd), **(env or {})},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )
    try:
        output, _ = process.communicate(timeout=550)
    except BaseException:
        os.killpg(process.pid, signal.SIGTERM)
        raise
    assert process.returncode == 0, f"{commands}\n{output}"
    return output


def run_page(name, tmp_path_factory):
    """The folder that the page ran in, and what each of its `sh` blocks printed."""
    folder, outputs = tmp_path_factory.mktemp(name), []
    (folder / "launch").symlink_to(REPOSITORY / "launch")
    page = (REPOSITORY / "docs" / f"{name}.md").read_text()
    for language, body in re.findall(r"^```(\w+)\n(.*?)^```", page, re.MULTILINE | re.DOTALL):
        if language == "sh":
            outputs.append(shell(body, folder))
        elif language != "text":
            path = folder / re.match(r"# (\S+)\n", body)[1]
            path.parent.mkdir(exist_ok=True)
            path.write_text(body)
    return folder, outputs
