"""The file that says which attempt of which run owns a folder. Of those that start together, exactly one gets it."""

from __future__ import annotations

import errno
import time
from pathlib import Path

import msgspec
from msgspec import Struct

from gradcapture.ir import RankInfo

FILE = ".claim"
_WAIT_FOR_CONTENTS = 30.0
"""In seconds. The file exists a moment before its maker has filled it."""
_POLL = 0.05


class Claim(Struct, frozen=True):
    """The fields of a manifest that say which start of which job a rank belongs to."""

    run_id: str
    attempt: int = 0
    slurm_job: str = ""
    requeues: int = 0

    @staticmethod
    def of(info: RankInfo) -> Claim:
        return Claim(info.run_id, info.attempt, info.slurm_job, info.requeues)

    def is_same_attempt(self, other: Claim) -> bool:
        """The nodes of one run may be Slurm jobs of their own, so what Slurm says does not count."""
        return (self.run_id, self.attempt) == (other.run_id, other.attempt)

    def was_requeued_as(self, slurm_job: str, requeues: int) -> bool:
        return bool(slurm_job) and slurm_job == self.slurm_job and requeues > self.requeues


def first_claim(folder: Path, mine: Claim) -> Claim:
    """Claim the folder unless another has. Exclusive creation is atomic on NFS too, which appending is not."""
    path = folder / FILE
    deadline = time.monotonic() + _WAIT_FOR_CONTENTS
    while not _create(path, mine):
        if theirs := read_claim(folder):
            return theirs
        if time.monotonic() > deadline:
            raise OSError(errno.EEXIST, f"its {FILE} file was never completed")
        time.sleep(_POLL)
    return mine


def read_claim(folder: Path) -> Claim | None:
    """None if there is none, or not yet a whole one."""
    try:
        return msgspec.json.decode((folder / FILE).read_bytes(), type=Claim)
    except (FileNotFoundError, msgspec.DecodeError):
        return None


def _create(path: Path, claim: Claim) -> bool:
    try:
        file = path.open("xb")
    except FileExistsError:
        return False
    try:
        with file:
            file.write(msgspec.json.encode(claim) + b"\n")
    except BaseException:  # such as a full disk. Others must not wait for the contents
        path.unlink()
        raise
    return True
