"""The support matrix's jobs. Each case runs once per test session, in whichever worker asks first."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock
from launching import JOBS, python, torchrun

import gradcapture

RANKS = {"single_cases": 1, "transformers_cases": 1, "parallel_cases": 2, "four_rank_cases": 4}


def _case_names(module):
    text = (JOBS / f"{module}.py").read_text()
    return re.findall(r"^@case\ndef (\w+)", text, re.M) or re.findall(r'^    "(\w+)": \(', text, re.M)


MODULES = {name: module for module in RANKS for name in _case_names(module)}
CASES = list(MODULES)


@dataclass
class Job:
    run: object
    results: list
    """For each rank, what tests/jobs/matrix.py found."""

    def graphs(self):
        return [graph for step in self.run.steps for graph in self.run.graphs(step)]


class Matrix:
    """`matrix["ddp"]` is a Job. The first request runs the case's whole module, or with `one_by_one` just the case."""

    def __init__(self, folder: Path, ranks=RANKS, env=None, only=(), one_by_one=False, fresh=True):
        self.folder = folder
        self._ranks = ranks
        self._env = env
        self._only = only
        self._one_by_one = one_by_one
        self._fresh = fresh and not one_by_one
        folder.mkdir(exist_ok=True)

    def __getitem__(self, name):
        module = MODULES[name]
        log = self.folder / f"{module}.log"
        cases = [case for case in self._only if MODULES[case] == module]
        if self._one_by_one:
            log = self.folder / f"{module}.{name}.log"
            cases = [name]
        with FileLock(self.folder / f"{module}.lock"):
            if not log.exists():
                log.write_text(self._run(module, cases))
        paths = [self.folder / f"{name}.{rank}.json" for rank in range(self._ranks[module])]
        assert all(path.exists() for path in paths), log.read_text()[-6000:]
        results = [json.loads(path.read_text()) for path in paths]
        assert "error" not in results[0], results[0]["error"]
        return Job(gradcapture.load(self.folder / name), results)

    def _run(self, module, cases):
        """Returns what the job wrote to stderr."""
        arguments = JOBS / "matrix.py", self.folder, module, *cases
        options = {"cwd": self.folder, "env": self._env, "timeout": 560, "check": False}
        if RANKS[module] > 1:
            # Under the real torchrun each rank has its own hash seed, as in a user's job.
            fresh = module == "parallel_cases" and self._fresh
            done = torchrun(*arguments, nproc=self._ranks[module], fresh=fresh, **options)
        else:
            done = python(*arguments, **options)
        return "".join(line for line in done.stderr.splitlines(True) if "USDT" not in line)
