"""`gradcapture replay`."""

import json
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gradcapture.errors import ConfigError

if TYPE_CHECKING:
    from gradcapture.execute.replay.one_rank import Replay
    from gradcapture.ir import Graph, Run


def replay(
    dir: Annotated[str, typer.Argument(metavar="DIR", help="A capture folder, made with capture.tensors=true.")],
    rank: Annotated[int | None, typer.Option(metavar="R", help="Default: every captured rank.")] = None,
    step: Annotated[int | None, typer.Option(metavar="S", help="Default: every captured step.")] = None,
    wrt: Annotated[
        list[str] | None,
        typer.Option(
            metavar="GLOB", help="Only what these gradients need, with all ranks run together. May be repeated."
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Run the captured graphs without the user's code, and compare the results with the recording."""
    from gradcapture.passes.select import select
    from gradcapture.store.folder import load
    from gradcapture.text.notation import printable

    run = load(dir)
    if not run.steps:
        raise ConfigError(f"{dir} has no captured step; `gradcapture info` says why")
    if wrt:
        run = select(run if step is None else _one_step(run, step), wrt)
    steps = run.steps if step is None else [step]
    reports = []
    for each in steps:
        for graph, result in _replays(run, rank, each, together=bool(wrt)):
            reports.append(_report(graph, result))
            if not as_json:
                print("\n".join(map(printable, _lines(graph, result))), flush=True)
    ok = all(report["ok"] for report in reports)
    if as_json:
        print(json.dumps({"ok": ok, "replays": reports}, indent=2))
    if not ok:
        raise typer.Exit(1)


def _one_step(run: "Run", step: int) -> "Run":
    """Selecting from this is an error if the step has no such gradient, whatever the other steps have."""
    from msgspec import structs

    from gradcapture.ir import Run

    graphs = {graph.rank: graph for graph in run.graphs(step)}
    info = {rank: structs.replace(each, steps=[step] if rank in graphs else []) for rank, each in run.info.items()}
    return Run(info, lambda rank, step, selected: graphs[rank], run.path)


def _replays(run: "Run", rank: int | None, step: int, together: bool) -> Iterator[tuple["Graph", "Replay"]]:
    """A slice crosses ranks, so all of them run. `rank` then hides the others' results unless they are wrong."""
    from gradcapture.execute.replay.all_ranks import replay_together
    from gradcapture.execute.replay.one_rank import replay_graph

    asked = run.graphs(step) if rank is None else [run.graph(rank, step)]
    if together:
        graphs = run.graphs(step)
        for graph, result in zip(graphs, replay_together(graphs), strict=True):
            if rank in (None, graph.rank) or not result.ok:
                yield graph, result
    else:
        for graph in asked:
            yield graph, replay_graph(graph)


def _report(graph: "Graph", result: "Replay") -> dict[str, Any]:
    node = result.first_node
    first = None
    if node is not None:
        source = str(node.source) if node.source else None
        first = {"id": node.id, "op": node.op, "module": node.module, "source": source}
    return {
        "rank": result.rank,
        "step": result.step,
        "ok": result.ok,
        "tolerance": result.tolerance,
        "compared": result.compared,
        "mismatches": result.mismatches,
        "first_node": first,
        "not_recomputed": [{"id": node.id, "op": node.op} for node in result.not_recomputed],
        "gaps": [gap.message for gap in graph.gaps],
    }


def _lines(graph: "Graph", result: "Replay") -> list[str]:
    verdict = result.verdict() if result.ok else f"MISMATCH: {result.verdict()}"
    lines = [f"rank {result.rank}, step {result.step}: {verdict}"]
    fed_back = Counter(node.op for node in result.not_recomputed)
    lines += [f"  not recomputed: {op} ({count} x)" for op, count in fed_back.items()]
    return lines + [f"  gap: {gap}" for gap in graph.gaps]
