"""The Hydra app behind `gradcapture launch`. It drives torchrun from outside, so that a sweep can vary the ranks."""

import argparse
import os
import secrets
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from unittest import mock

import hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from gradcapture.config.checking import build
from gradcapture.config.composition import VERSION_BASE, compose_settings, config_dir, own_hydra, settings_in
from gradcapture.config.overrides import combinations, parse
from gradcapture.config.schema import LaunchConfig
from gradcapture.errors import ConfigError
from gradcapture.integrations.torchrun import Job
from gradcapture.terminal import say

_RUNS = Path("gradcapture-runs")
_FOLDER_RESOLVER = "gradcapture.folder"


def drive(arguments: list[str], *, multirun: bool) -> int:
    """Run the job, or each job of the sweep. Returns the highest exit status."""
    overrides = parse(LaunchConfig, arguments, sweeps=multirun)
    swept = [override.key_or_group for override in overrides if override.is_sweep_override()]
    if "capture.dir" in swept:
        raise ConfigError("capture.dir cannot be swept. Give one folder, and each job gets a numbered folder in it.")
    keys = {override.key_or_group for override in overrides}
    if "capture.dir" in keys and keys & {"hydra.run.dir", "hydra.sweep.dir"}:
        raise ConfigError("capture.dir and Hydra's output folder are the same folder. Set only capture.dir.")
    # Hydra would find a typo in the last job only after running the others.
    for job_arguments in combinations(overrides):
        settings = compose_settings(LaunchConfig, job_arguments)
        config = build(LaunchConfig, settings)
        _check_unused(Path(config.capture.dir or _RUNS / "new"))
        if not multirun:
            Job(settings)

    statuses: list[int] = []

    def run_job(composed: DictConfig) -> None:
        context = HydraConfig.get()
        folder = Path(context.runtime.output_dir)
        if multirun:
            chosen = [line for line in context.overrides.task if line.partition("=")[0] in swept]
            say(f"job {context.job.num}: {' '.join(chosen)}")
        try:
            _check_unused(folder)
            job = Job(settings_in(composed, overrides))
            statuses.append(job.run(folder))
        except ConfigError as error:
            say(str(error))
            statuses.append(2)
        else:
            job.report(folder, statuses[-1], briefly=multirun)
        with suppress(OSError):
            folder.rmdir()  # if the job left nothing

    command_line = ["--multirun"] * multirun + [str(override.input_line) for override in overrides]
    with own_hydra(), _as_hydra_app(command_line):
        hydra.main(config_path=str(config_dir()), config_name="launch", version_base=VERSION_BASE)(run_job)()
    if multirun and any(statuses):
        say(f"jobs that failed: {', '.join(str(job) for job, status in enumerate(statuses) if status)}")
    return max(statuses, default=0)


def _check_unused(folder: Path) -> None:
    """Refuse here what every rank would refuse, inside torchrun's report of their failure."""
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.exists(path))
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        reason = "read-only" if existing.is_dir() else "a file"
        raise ConfigError(f"cannot write to {folder}: {existing} is {reason}. Give another capture.dir.")
    if any(folder.glob("rank*/manifest.json")) or (folder / "multirun.yaml").exists():
        raise ConfigError(f"{folder} already holds a capture. Remove it, or give another capture.dir.")


@contextmanager
def _as_hydra_app(command_line: list[str]) -> Iterator[None]:
    @cache
    def folder(chosen: str | None) -> str:
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
        return str(_RUNS / name if chosen is None else Path(chosen).expanduser())

    with ExitStack() as stack:
        OmegaConf.register_new_resolver(_FOLDER_RESOLVER, folder)
        stack.callback(OmegaConf.clear_resolver, _FOLDER_RESOLVER)
        stack.enter_context(mock.patch.object(sys, "argv", ["gradcapture launch", *command_line]))
        if hasattr(argparse.ArgumentParser, "_check_help"):  # from Python 3.14, and it rejects a help text of Hydra's
            stack.enter_context(mock.patch.object(argparse.ArgumentParser, "_check_help"))
        yield
