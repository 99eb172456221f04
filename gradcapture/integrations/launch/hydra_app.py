"""The Hydra app behind `gradcapture launch`. It drives torchrun from outside, so that a sweep can vary the ranks."""

import argparse
import os
import re
import secrets
import shlex
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from unittest import mock

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Override
from omegaconf import DictConfig, OmegaConf

from gradcapture.config.checking import build
from gradcapture.config.composition import VERSION_BASE, compose_settings, config_dir, own_hydra, settings_in
from gradcapture.config.overrides import combinations, parse
from gradcapture.config.schema import LaunchConfig, WandbConfig
from gradcapture.config.slurm import slurm_job, slurm_requeues
from gradcapture.errors import ConfigError, GradcaptureError
from gradcapture.integrations.launch.torchrun import DemoCommand, TorchrunJob
from gradcapture.integrations.sweep import SweepJob, SweepSummary
from gradcapture.integrations.wandb.process import publish_sweep
from gradcapture.integrations.wandb.publisher import WAIT_FOR_WANDB
from gradcapture.store.folder import latest_attempt, owner_of
from gradcapture.text.notation import printable
from gradcapture.text.terminal import say

_RUNS = Path("gradcapture-runs")
_FOLDER_RESOLVER = "gradcapture.folder"


def drive(arguments: list[str], demo_command: DemoCommand, *, multirun: bool) -> int:
    """Run the job, or each job of the sweep. Returns the highest exit status."""
    overrides = parse(LaunchConfig, arguments, sweeps=multirun)
    keys = {override.key_or_group for override in overrides}
    if "capture.dir" in keys and keys & {"hydra.run.dir", "hydra.sweep.dir"}:
        raise ConfigError("capture.dir and Hydra's output folder are the same folder. Set only capture.dir.")
    # Hydra would find a typo in the last job only after running the others.
    dirs = set()
    for job_arguments in combinations(overrides):
        settings = compose_settings(LaunchConfig, job_arguments)
        chosen = build(LaunchConfig, settings).capture.dir
        dirs.add(chosen)
        _check_unused(Path(chosen or _RUNS / "new"))
        if not multirun:
            TorchrunJob(settings, demo_command)
    if len(dirs) > 1:
        raise ConfigError("capture.dir cannot be swept. Give one folder, and each job gets a numbered folder in it.")

    stamp = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
    sweep = SweepSummary(f"sweep-{stamp}") if multirun else None
    jobs = _JobRunner(overrides, sweep, demo_command)

    def run_job(composed: DictConfig) -> None:
        jobs.run(composed)

    command_line = [str(override.input_line) for override in overrides]
    if multirun:
        command_line.insert(0, "--multirun")
    with own_hydra(), _as_hydra_app(command_line, dirs.pop() or str(_RUNS / stamp)):
        hydra.main(config_path=str(config_dir()), config_name="launch", version_base=VERSION_BASE)(run_job)()
    jobs.conclude()
    return max(jobs.statuses, default=0)


class _JobRunner:
    """Runs each job that Hydra hands over, and keeps their exit statuses."""

    def __init__(self, overrides: list[Override], sweep: SweepSummary | None, demo_command: DemoCommand) -> None:
        self._overrides = overrides
        self._sweep = sweep
        self._demo_command = demo_command
        self.statuses: list[int] = []
        self._root = Path()
        self._wandb: WandbConfig | None = None

    def run(self, composed: DictConfig) -> None:
        context = HydraConfig.get()
        folder = Path(context.runtime.output_dir)
        entry = None
        if self._sweep is not None:
            self._root = Path(context.sweep.dir).absolute()
            varied = self._varied_settings(context.overrides.task)
            entry = SweepJob(int(context.job.num), varied, "skipped", os.path.relpath(folder, self._root))
            self._sweep.jobs.append(entry)
            say(f"job {entry.number}: {entry.label}")
        try:
            _check_unused(folder)
            job = TorchrunJob(settings_in(LaunchConfig, composed, self._overrides), self._demo_command)
            if self._sweep is not None and entry is not None and job.config.wandb.mode != "disabled":
                job.join_sweep(self._sweep.group, entry.label, entry.settings)
                self._wandb = replace(job.config.wandb, name=None)
            status = job.run(folder)
        except ConfigError as error:
            say(str(error))
            status = 2
        else:
            capture = latest_attempt(folder)
            job.report(capture, status, briefly=entry is not None)
            if entry is not None:
                entry.outcome = "failed" if status else "finished"
                entry.folder = os.path.relpath(capture, self._root)
                entry.measure(capture)
        self.statuses.append(status)
        with suppress(OSError):
            folder.rmdir()  # if the job left nothing
        if self._sweep is not None:
            self._sweep.save(self._root)

    def _varied_settings(self, job_overrides: list[str]) -> dict[str, str]:
        """This job's values of the swept keys, without the quotes that Hydra adds to plain words."""
        swept = [override.key_or_group for override in self._overrides if override.is_sweep_override()]
        varied = {}
        for line in job_overrides:
            key, _, value = line.partition("=")
            if key in swept:
                varied[key] = re.sub(r"'([\w./*=-]+)'", r"\1", value)
        return varied

    def conclude(self) -> None:
        if self._sweep is None:
            return
        root = os.path.relpath(self._root) if self._root.is_relative_to(Path.cwd()) else str(self._root)
        print(f"\n{self._sweep.text()}\nEach job's capture is in a numbered folder in {printable(root)}", flush=True)
        if self._wandb is not None:
            try:
                say(f"the sweep is in wandb, as {publish_sweep(self._wandb, self._root, WAIT_FOR_WANDB)}")
            except GradcaptureError as error:
                later = f"To send it later: gradcapture upload {shlex.quote(root)}"
                say(f"the sweep's table was not published to wandb: {str(error).rstrip('.')}. {later}")
        failed = [str(number) for number, status in enumerate(self.statuses) if status]
        if failed:
            say(f"jobs that failed: {', '.join(failed)}")


def _check_unused(folder: Path) -> None:
    """Refuse here what every rank would refuse, inside torchrun's report of their failure."""
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.exists(path))
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        reason = "read-only" if existing.is_dir() else "a file"
        raise ConfigError(f"cannot write to {folder}: {existing} is {reason}. Give another capture.dir.")
    is_sweep = (folder / "multirun.yaml").exists()
    if not is_sweep and not any(folder.glob("rank*/manifest.json")):
        return
    if not any(map(_is_from_before_requeue, folder.glob("*/") if is_sweep else [folder])):
        raise ConfigError(f"{folder} already holds a capture. Remove it, or give another capture.dir.")


def _is_from_before_requeue(folder: Path) -> bool:
    owner = owner_of(folder) if slurm_requeues() and folder.is_dir() else None
    return owner is not None and owner.was_requeued_as(slurm_job(), slurm_requeues())


@contextmanager
def _as_hydra_app(command_line: list[str], folder: str) -> Iterator[None]:
    with ExitStack() as stack:
        OmegaConf.register_new_resolver(_FOLDER_RESOLVER, lambda: folder)
        stack.callback(OmegaConf.clear_resolver, _FOLDER_RESOLVER)
        stack.enter_context(mock.patch.object(sys, "argv", ["gradcapture launch", *command_line]))
        if hasattr(argparse.ArgumentParser, "_check_help"):  # from Python 3.14, and it rejects a help text of Hydra's
            stack.enter_context(mock.patch.object(argparse.ArgumentParser, "_check_help"))
        yield
