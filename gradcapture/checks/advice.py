"""Advice on how to capture more, which depends on how the run was made."""

from __future__ import annotations

from gradcapture.ir import RankInfo, Run


def is_simulated(run: Run) -> bool:
    return bool(run.config.get("simulate", {}).get("world_size"))


def lacks_fingerprints(run: Run) -> bool:
    """By the user's choice. A simulation has none either, and says so once."""
    capture = run.config.get("capture", {})
    return capture.get("stats") == "none" and not capture.get("tensors") and not is_simulated(run)


def more_ranks(run: Run) -> str:
    """How to get the ranks that this run lacks."""
    return "Name more in simulate.ranks." if is_simulated(run) else "Capture with capture.ranks=all."


def never_stepped(info: RankInfo) -> bool:
    """The rank has an optimizer but never stepped it, so all its work counts as one step."""
    return any("no optimizer stepped" in note for note in info.notes)
