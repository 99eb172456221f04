"""What goes to wandb: the capture's files as one artifact, and a table that sums them up."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gradcapture.errors import FormatError
from gradcapture.ir import Run
from gradcapture.store.folder import SELECTED, load, step_folder

ARTIFACT_TYPE = "gradcapture"
SUMMARY_KEY = "gradcapture/summary"
COLUMNS = [
    "rank",
    "step",
    "ops",
    "forward_ops",
    "backward_ops",
    "optimizer_ops",
    "selected_ops",
    "collectives",
    "collective_bytes",
    "gradients",
    "complete",
    "gaps",
]


def log_capture(wandb_run: Any, folder: Path, ranks: list[int]) -> str:
    """Log these ranks' parts of the capture, and say where they went. The run's step does not move."""
    import wandb

    capture = load(folder)
    infos = [capture.info[rank] for rank in ranks]
    artifact = wandb.Artifact(
        re.sub(r"[^A-Za-z0-9_.-]", "-", f"capture-{infos[0].run_id}")[:128],
        type=ARTIFACT_TYPE,
        metadata={
            "ranks": ranks,
            "steps": sorted({step for info in infos for step in info.steps}),
            "world_size": capture.world_size,
        },
    )
    name = artifact.name
    for rank in ranks:
        for path in _files(folder / f"rank{rank}"):
            artifact.add_file(str(path), name=path.relative_to(folder).as_posix())
    rows = [_row(capture, folder, info.rank, step) for info in infos for step in info.steps]
    wandb_run.log_artifact(artifact)
    wandb_run.summary[SUMMARY_KEY] = wandb.Table(columns=list(COLUMNS), data=rows)
    place = f"the offline run {wandb_run.settings.sync_dir}" if wandb_run.offline else wandb_run.url
    return f"artifact {name} of {place}"


def _files(rank_folder: Path) -> Iterator[Path]:
    """The manifest, graphs and readable files. Saved tensors stay behind: they are the user's weights and data."""
    yield rank_folder / "manifest.json"
    yield from sorted(path for path in rank_folder.glob("step*/*") if path.is_file())


def _row(capture: Run, folder: Path, rank: int, step: int) -> list[Any]:
    try:
        graph = capture.graph(rank, step)
        has_selection = (step_folder(folder / f"rank{rank}", step) / SELECTED).exists()
        selected = len(capture.graph(rank, step, selected=True).nodes) if has_selection else None
    except FormatError as error:
        return [rank, step, *[None] * (len(COLUMNS) - 4), False, str(error)]
    phases = Counter(node.phase for node in graph.nodes)
    collectives = [node.collective for node in graph.nodes if node.collective]
    return [
        rank,
        step,
        len(graph.nodes),
        phases["forward"],
        phases["backward"],
        phases["optimizer"],
        selected,
        len(collectives),
        sum(collective.bytes for collective in collectives),
        len(graph.gradients),
        graph.complete,
        ", ".join(sorted({gap.kind for gap in graph.gaps})),
    ]
