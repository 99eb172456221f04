"""A wandb run of our own, in a child process that has no terminal to prompt on. This file is also that program."""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

from gradcapture.config import WandbConfig
from gradcapture.errors import GradcaptureError

CONNECT_SECONDS = 30.0

DISCREET: dict[str, Any] = {
    # Our run says nothing about the machine, the checkout or the console.
    "silent": True,
    "console": "off",
    "host": "gradcapture",
    "disable_git": True,
    "disable_code": True,
    "save_code": False,
    "x_disable_stats": True,
    "x_disable_meta": True,
    "x_disable_machine_info": True,
    "x_save_requirements": False,
}

_JOB_ONLY = (
    # These describe the job's own run. Ours would take over its id, or join its sweep as one more trial.
    "WANDB_RUN_ID",
    "WANDB_RESUME",
    "WANDB_RESUME_FROM",
    "WANDB_FORK_FROM",
    "WANDB_NAME",
    "WANDB_SERVICE",
    "WANDB_SWEEP_ID",
    "WANDB_SWEEP_PARAM_PATH",
    "WANDB_CONFIG_PATHS",
    "WANDB_LAUNCH",
)


def publish_in_own_run(config: WandbConfig, folder: Path, ranks: list[int], cwd: Path, timeout: float) -> str:
    """Log the capture to a new run, and say where it went. Raises GradcaptureError with wandb's reason."""
    environment = {name: value for name, value in os.environ.items() if name not in _JOB_ONLY}
    environment |= {"WANDB_MODE": config.mode, "WANDB_ERROR_REPORTING": "false"}
    request = {"config": asdict(config), "folder": str(folder), "ranks": ranks}
    # A file, because wandb's own child could hold a pipe open after we have stopped ours.
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as output:
        try:
            subprocess.run(
                [sys.executable, "-m", __name__],
                input=json.dumps(request).encode(),
                stdout=output,
                stderr=output,
                cwd=cwd,
                env=environment,
                timeout=timeout,
            )
        except subprocess.TimeoutExpired:
            raise GradcaptureError(f"wandb had not finished after {timeout:.0f} s") from None
        output.seek(0)
        lines = output.read().splitlines()
    answers = [json.loads(line) for line in lines if line.startswith('{"gradcapture"')]
    if not answers:
        raise GradcaptureError(lines[-1] if lines else "the process that talks to wandb was stopped")
    if answers[0]["gradcapture"] != "published":
        raise GradcaptureError(answers[0]["message"])
    return answers[0]["message"]


def _publish(config: WandbConfig, folder: Path, ranks: list[int]) -> str:
    import wandb

    from gradcapture.integrations.wandb_artifact import log_capture
    from gradcapture.store.folder import load

    timeout = float(os.environ.get("WANDB_INIT_TIMEOUT", CONNECT_SECONDS))
    with wandb.init(
        project=config.project or os.environ.get("WANDB_PROJECT") or "gradcapture",
        entity=config.entity,
        name=config.name or folder.name,
        group=config.group,
        job_type="capture",
        config=load(folder / f"rank{ranks[0]}").config,
        settings=wandb.Settings(init_timeout=timeout, **DISCREET),
    ) as run:
        return log_capture(run, folder, ranks)


def _main() -> None:
    request = json.load(sys.stdin)
    try:
        message = _publish(WandbConfig(**request["config"]), Path(request["folder"]), request["ranks"])
        outcome = "published"
    except Exception as error:
        outcome, message = "failed", " ".join(str(error).split()) or type(error).__name__
    print("\n" + json.dumps({"gradcapture": outcome, "message": message}), flush=True)


if __name__ == "__main__":
    _main()
