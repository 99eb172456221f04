"""A seeded sample of scripts/sweep.py, and that the sweep finds what it is there to find."""

import json
from pathlib import Path

from launching import python

SCRIPTS = Path(__file__).parents[1] / "scripts"

# One process, since torch's databases take seconds to import and change its global settings.
JOB = f"""
import os, signal, sys
from pathlib import Path
sys.path.insert(0, {str(SCRIPTS)!r})
import gradcapture, sweep
from gradcapture.record.tape import corrections

def run(*arguments):
    sys.argv[1:] = arguments
    print("status", int(sweep.main()))

run("sample.jsonl", "--cases", "80", "--samples", "1", "--seed", "7")

cases = "--only", "op/einsum/autocast/inference_mode", "--only", "op/sin/float32/gradients", "--samples", "8"
whole = corrections.calls_other_ops, gradcapture.select
corrections.calls_other_ops = lambda func: False
gradcapture.select = lambda *args: os.kill(os.getpid(), signal.SIGKILL)
run("planted.jsonl", *cases)
corrections.calls_other_ops, gradcapture.select = whole
run("planted.jsonl", *cases)
run("planted.jsonl", *cases, "--again")
"""


def outcomes(path):
    rows = map(json.loads, Path(path).read_text().splitlines())
    return [(row["case"].split("/")[1], list(row["samples"].values())) for row in rows]


def test_a_sample_has_no_fault_and_planted_faults_are_found_until_they_are_mended(tmp_path):
    printed = python("-c", JOB, cwd=tmp_path).stdout
    statuses = [line for line in printed.splitlines() if line.startswith("status")]
    assert statuses == ["status 0", "status 1", "status 1", "status 0"], printed
    ran = [entry for entry, samples in outcomes("sample.jsonl") if samples and not samples[0]["skipped"]]
    assert len(ran) > 70

    rows = outcomes("planted.jsonl")
    faults = [(entry, {check for sample in samples for check in sample["faults"]}) for entry, samples in rows]
    assert dict(faults[:2]) == {"einsum": {"bits"}, "sin": {"select"}}
    assert dict(faults[2:]) == {"einsum": set(), "sin": set()} and len(faults) == 4
