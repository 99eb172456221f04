"""Sends a capture, or a sweep, from disk to wandb."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from gradcapture.config import Config, WandbConfig
from gradcapture.config.checking import build
from gradcapture.config.composition import compose_settings
from gradcapture.errors import ConfigError, FormatError
from gradcapture.integrations import sweep
from gradcapture.integrations.wandb.process import publish_in_own_run, publish_sweep
from gradcapture.ir import Run
from gradcapture.store.folder import load
from gradcapture.text.notation import numbers_text
from gradcapture.text.terminal import say

WAIT = 3600.0
"""Seconds for each capture. No job is waiting, and saved tensors can be large."""
_NAMES = ("project", "entity", "name", "group")


def upload(dir: str, arguments: list[str]) -> Iterator[str]:
    """Send each thing in turn, and say where it went."""
    folder = Path(dir).expanduser().absolute()
    asked = _settings(arguments)
    if not (folder / sweep.FILE).exists():
        yield _send(load(dir), asked, {})
        return
    whole = sweep.SweepSummary.read(folder)
    asked = {"group": whole.group, **asked}
    config = WandbConfig(**asked)
    for job in whole.jobs:
        try:
            run = load(folder / job.folder)
        except FormatError as error:
            say(f"job {job.number} is left out: {error}")
            continue
        config = _config(run, asked)
        yield _send(run, {**asked, "name": job.label}, job.settings)
    yield publish_sweep(replace(config, name=asked.get("name")), folder, WAIT)


def _settings(arguments: list[str]) -> dict[str, Any]:
    for argument in arguments:
        key = argument.partition("=")[0].lstrip("+")
        if key.startswith(("capture", "simulate")):
            raise ConfigError(f"{key} cannot change a capture that exists; upload takes the wandb.* settings.")
    mode = "offline" if os.environ.get("WANDB_MODE") in ("offline", "dryrun") else "online"
    given = {key: value for key, value in compose_settings(Config, arguments).items() if key.startswith("wandb.")}
    # Whether there are tensors to send is for the capture to say.
    config = build(Config, {"wandb.mode": mode, **given, "capture.tensors": True}).wandb
    if config.mode == "disabled":
        raise ConfigError("wandb.mode=disabled would upload nothing. Give wandb.mode=online or offline.")
    return {name: value for name, value in vars(config).items() if value}


def _config(run: Run, asked: dict[str, Any]) -> WandbConfig:
    """The names that the job was given still hold. Its mode, and its leave to send tensors, do not."""
    recorded = run.config.get("wandb", {})
    return WandbConfig(**{name: recorded.get(name) for name in _NAMES} | asked)


def _send(run: Run, asked: dict[str, Any], job: dict[str, str]) -> str:
    assert run.path is not None
    config = _config(run, asked)
    if config.tensors and not run.config.get("capture", {}).get("tensors"):
        raise ConfigError(f"wandb.tensors has no tensors to upload: {run.path} was made without capture.tensors=true.")
    if run.missing_ranks:
        say(f"{run.path} lacks ranks {numbers_text(run.missing_ranks)}; copy their folders there to send them too")
    return publish_in_own_run(config, run.path, run.ranks, Path.cwd(), WAIT, job)
