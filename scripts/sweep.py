"""Captures every entry of torch's own op, module and optimizer databases, and looks for a broken promise.

    python scripts/sweep.py results.jsonl                       # everything; the same command goes on after a stop
    python scripts/sweep.py results.jsonl --again               # once more, the cases that had a fault
    python scripts/sweep.py results.jsonl --only 'op/linalg.*/bfloat16/*' --samples 50

A case is DATABASE/ENTRY/PRECISION/GRAD_MODE. Each of its samples must give the same bits with and without a capture, or
have a `changed_result` gap; and replay, `select` and `to_fx` must give those bits again. Exits with 1 on any fault.
"""

from __future__ import annotations

import argparse
import dataclasses
import gc
import json
import multiprocessing
import random
import signal
import sys
from collections import Counter, defaultdict
from fnmatch import fnmatchcase
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from sweep_checks import Outcome, check
from sweep_programs import Case, all_cases

Row = dict[str, Any]
"""A line of the results file: a case's name, and the outcome of each sample by its number."""

_SECONDS_PER_CHECK = 120
"""Of processor time, so that a busy machine causes no fault."""


def work(cases: list[Case], samples: int, parent: Connection) -> None:
    """Sends (sample, check) before each check, and a row after each case."""
    for case in cases:
        outcomes = {}
        parent.send((0, "plain"))
        try:
            recipes = case.recipes(samples)
        except Exception as error:
            recipes = []
            outcomes[0] = Outcome(skipped=f"torch makes no samples: {error}")
        for number, recipe in recipes:

            def announce(name: str, number: int = number) -> None:
                signal.setitimer(signal.ITIMER_PROF, _SECONDS_PER_CHECK)
                parent.send((number, name))

            outcomes[number] = check(recipe, announce)
        parent.send(_row(case, outcomes))


def _row(case: Case, outcomes: dict[int, Outcome]) -> Row:
    return {"case": case.name, "samples": {number: dataclasses.asdict(each) for number, each in outcomes.items()}}


def sweep(cases: list[Case], samples: int, results: Path) -> None:
    """Runs the cases in a child process. If that dies, the case has a fault, and a new child takes the rest."""
    context = multiprocessing.get_context("fork")
    pending = list(cases)
    gc.freeze()  # Or each full collection walks the databases.
    while pending:
        receiver, sender = context.Pipe(duplex=False)
        child = context.Process(target=work, args=(pending, samples, sender), daemon=True)
        child.start()
        sender.close()
        number, name = 0, "start"
        while pending:
            try:
                message = receiver.recv()
            except EOFError:
                child.join()
                death = f"the process died with status {child.exitcode}"
                outcome = Outcome(skipped=death) if name == "plain" else Outcome(faults={name: death})
                _append(results, _row(pending.pop(0), {number: outcome}))
                break
            if isinstance(message, tuple):
                number, name = message
            else:
                _append(results, message)
                pending.pop(0)
        child.join()


def _append(results: Path, row: Row) -> None:
    with results.open("a") as file:
        file.write(json.dumps(row) + "\n")


def read(results: Path) -> dict[str, Row]:
    """The last row of each case."""
    rows = map(json.loads, results.read_text().splitlines()) if results.exists() else ()
    return {row["case"]: row for row in rows}


def has_fault(row: Row) -> bool:
    return any(outcome["faults"] for outcome in row["samples"].values())


def report(rows: list[Row]) -> None:
    counts: Counter[str] = Counter()
    entries: dict[str, set[str]] = defaultdict(set)
    gaps: dict[str, set[str]] = defaultdict(set)
    faults: dict[tuple[str, str], list[str]] = defaultdict(list)
    for row in rows:
        database, entry, precision, grad_mode = row["case"].split("/")
        for number, outcome in row["samples"].items():
            counts["skipped" if outcome["skipped"] else "run"] += 1
            if not outcome["skipped"]:
                entries[database].add(entry)
            for gap in outcome["gaps"]:
                gaps[gap].add(entry + ("*" if outcome["changed"] else ""))
            for name, fault in outcome["faults"].items():
                faults[f"{database}/{entry}", name].append(f"{precision}/{grad_mode} sample {number}: {fault}")
    covered = ", ".join(f"{len(names)} {database}s" for database, names in entries.items())
    print(f"torch {torch.__version__}: {covered}; {len(rows)} cases, {counts['run']} programs")
    print(f"{counts['skipped']} more programs were skipped, as they do not run without a capture either")
    for gap, names in sorted(gaps.items()):
        shown = sorted(name for name in names if f"{name}*" not in names)
        print(f"gap, {gap}\n    in {', '.join(shown)}")
    if gaps:
        print("* marks an entry whose results did differ")
    for (entry, name), found in sorted(faults.items()):
        print(f"FAULT {entry}, {name}, {len(found)} times: {found[0]}")
    print(f"{sum(map(len, faults.values()))} faults")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path, help="a file of JSON lines; the cases in it are not run again")
    parser.add_argument("--only", action="append", metavar="GLOB", help="the cases to run; may be repeated")
    parser.add_argument("--cases", type=int, metavar="N", help="run N of them, picked by --seed")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--samples", type=int, default=4, metavar="N", help="of each case (default: 4)")
    parser.add_argument("--again", action="store_true", help="also run the cases that had a fault")
    options = parser.parse_args()

    torch.set_num_threads(1)  # A forked child cannot use its parent's pool of threads.
    cases = [case for case in all_cases() if any(fnmatchcase(case.name, glob) for glob in options.only or ["*"])]
    if not cases:
        parser.error("--only matches no case; a case's name is like op/addmm/bfloat16/no_grad")
    random.Random(options.seed).shuffle(cases)
    cases = cases[: options.cases]
    done = {name for name, row in read(options.results).items() if not (options.again and has_fault(row))}
    sweep([case for case in cases if case.name not in done], options.samples, options.results)
    found = read(options.results)
    rows = [found[case.name] for case in cases]
    report(rows)
    return any(map(has_fault, rows))


if __name__ == "__main__":
    sys.exit(main())
