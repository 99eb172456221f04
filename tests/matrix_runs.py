"""The support matrix's jobs. Each group of cases runs once per test session, whichever worker asks first."""

import functools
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
    """`matrix["ddp"]` is a Job."""

    def __init__(self, folder: Path, ranks=RANKS, env=None, only=()):
        self.folder, self._ranks, self._env, self._only = folder, ranks, env, only
        folder.mkdir(exist_ok=True)

    def __getitem__(self, name):
        module = MODULES[name]
        ranks, log = self._ranks[module], self.folder / f"{module}.log"
        with FileLock(self.folder / f"{module}.lock"):
            if not log.exists():
                launch = functools.partial(torchrun, nproc=ranks) if RANKS[module] > 1 else python
                chosen = [case for case in self._only if MODULES[case] == module]
                arguments = JOBS / "matrix.py", self.folder, module, *chosen
                done = launch(*arguments, cwd=self.folder, env=self._env, timeout=560, check=False)
                log.write_text("".join(line for line in done.stderr.splitlines(True) if "USDT" not in line))
        paths = [self.folder / f"{name}.{rank}.json" for rank in range(ranks)]
        assert all(path.exists() for path in paths), log.read_text()[-6000:]
        results = [json.loads(path.read_text()) for path in paths]
        assert "error" not in results[0], results[0]["error"]
        return Job(gradcapture.load(self.folder / name), results)
