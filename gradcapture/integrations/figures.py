"""The few numbers by which jobs are compared, in a sweep's table and on a wandb dashboard."""

from collections.abc import Sequence

from gradcapture.analysis.cost import cost
from gradcapture.checks.finding import Finding
from gradcapture.ir import Run

COSTS = ("ops", "flops", "communication_bytes", "peak_bytes")
NAMES = ("step", *COSTS, "errors", "warnings")


def figures(run: Run, findings: Sequence[Finding] | None) -> dict[str, int]:
    """Each cost on the rank where it is highest, and the findings by severity. What is unknown is left out."""
    found = {}
    if run.steps:
        step = typical_step(run)
        costs = [cost(run.graph(rank, step)) for rank, info in run.info.items() if step in info.steps]
        found["step"] = step
        for name in COSTS:
            found[name] = max(getattr(each, name) for each in costs)
    if findings is not None:
        found["errors"] = sum(finding.severity == "error" for finding in findings)
        found["warnings"] = sum(finding.severity == "warning" for finding in findings)
    return found


def typical_step(run: Run) -> int:
    """The last step that ran to its end on every rank. The first one also sets up buckets and optimizer state."""
    for step in reversed(run.steps):
        if all(step in info.steps and run.graph(rank, step).ended for rank, info in run.info.items()):
            return step
    return run.steps[-1]
