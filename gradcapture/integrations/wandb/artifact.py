"""Hands a capture to a wandb run: its files as one artifact, and its digest as entries of the run's summary.

`run.log` would move the run's step. Artifacts and the summary do not.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gradcapture.store.folder import find_ranks, load

ARTIFACT_TYPE = "gradcapture"
PREFIX = "gradcapture/"
DIGEST = "digest.json"
REPORT = "report.html"
CONFIG = "config.yaml"


def log_capture(wandb_run: Any, folder: Path, ranks: list[int], digest: Path, tensors: bool) -> str:
    """Log these ranks' parts of the capture, and say where they went. `digest` is what `write_digest` filled."""
    import wandb

    capture = load(folder)
    first = min(ranks)
    # Nodes that share no folder each send their own part, and those must not look like versions of one another.
    part = f"-from-rank{first}" if any(rank < first for rank in capture.missing_ranks) else ""
    name = re.sub(r"[^A-Za-z0-9_.-]", "-", f"capture-{capture.info[first].run_id}")[:100] + part
    steps = sorted({step for rank in ranks for step in capture.info[rank].steps})
    metadata = {"ranks": ranks, "steps": steps, "world_size": capture.world_size, "tensors": tensors}
    artifact = wandb.Artifact(name, type=ARTIFACT_TYPE, metadata=metadata)
    for home, info in find_ranks(folder).items():
        if info.rank not in ranks:
            continue
        for path in _files(home, tensors):
            artifact.add_file(str(path), name=f"rank{info.rank}/{path.relative_to(home).as_posix()}")
    artifact.add_file(str(digest / CONFIG), name=CONFIG)
    wandb_run.log_artifact(artifact)

    contents = json.loads((digest / DIGEST).read_text())
    entries = {key: wandb.Table(**table) for key, table in contents["tables"].items()} | contents["numbers"]
    if (digest / REPORT).exists():
        with (digest / REPORT).open(encoding="utf-8") as page:
            # wandb's own additions would fetch a stylesheet, and open the page's inner links in new tabs.
            entries["report"] = wandb.Html(page, inject=False)
    for key, entry in entries.items():
        wandb_run.summary[PREFIX + key] = entry
    without = f", without {' and '.join(contents['left_out'])}" if contents["left_out"] else ""
    return f"artifact {name} of {describe_run(wandb_run)}{without}"


def describe_run(wandb_run: Any) -> str:
    return f"the offline run {wandb_run.settings.sync_dir}" if wandb_run.offline else wandb_run.url


def _files(rank_folder: Path, tensors: bool) -> Iterator[Path]:
    """Saved tensors are the user's weights and data. A link could lead to any file of theirs."""
    home = rank_folder.resolve()
    patterns = ["manifest.json", "progress", "step*/*"]
    if tensors:
        patterns.append("step*/tensors/*")
    for pattern in patterns:
        for path in sorted(rank_folder.glob(pattern)):
            if path.is_file() and path.resolve() == home / path.relative_to(rank_folder):
                yield path
