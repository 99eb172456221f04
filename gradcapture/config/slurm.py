"""What Slurm's environment says about this job."""

import os


def slurm_job() -> str:
    """The job's id, which a requeue keeps. Empty outside Slurm."""
    return os.environ.get("SLURM_JOB_ID", "")


def slurm_requeues() -> int:
    """How often Slurm has started the job anew, as after a preemption or a node's failure."""
    count = os.environ.get("SLURM_RESTART_COUNT", "")
    return int(count) if count.isdigit() else 0
