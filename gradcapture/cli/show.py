"""`gradcapture show`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gradcapture.errors import ConfigError

if TYPE_CHECKING:
    from gradcapture.ir import Graph

RUNNABLE = "py"


def show(
    dir: Annotated[str, typer.Argument(metavar="DIR", help="A capture folder.")],
    rank: Annotated[int | None, typer.Option(metavar="R", help="Default: the first captured rank.")] = None,
    step: Annotated[int | None, typer.Option(metavar="S", help="Default: the first captured step.")] = None,
    phase: Annotated[
        str, typer.Option(metavar="P", help="forward, backward, optimizer, other, or joint for all of them.")
    ] = "joint",
    module: Annotated[
        str | None, typer.Option(metavar="GLOB", help="Only the ops in these modules and their submodules.")
    ] = None,
    wrt: Annotated[
        list[str] | None, typer.Option(metavar="GLOB", help="Only what these gradients need. May be repeated.")
    ] = None,
    local: Annotated[bool, typer.Option("--local", help="With --wrt: the gradients before they are synced.")] = False,
    format: Annotated[
        str | None,
        typer.Option(
            metavar="F",
            help="code, table, json, dot, svg, or py for a file that runs. Default: by FILE's extension, else code.",
        ),
    ] = None,
    output: Annotated[Path | None, typer.Option("-o", metavar="FILE", help="Write here, not to stdout.")] = None,
) -> None:
    """Print one rank's graph of one step, or a part of it."""
    from gradcapture.render.excerpt import Excerpt, gap_lines
    from gradcapture.render.files import FORMATS, write_atomically
    from gradcapture.store.folder import load
    from gradcapture.text.notation import printable
    from gradcapture.text.terminal import print_text

    by_extension = {known.extension: name for name, known in FORMATS.items()}
    extension = output.suffix.lower() if output else ""
    format = (format or by_extension.get(extension, "code")).lower()
    if format not in (*FORMATS, RUNNABLE):
        raise ConfigError(f"there is no format {format!r}; the formats are {', '.join(FORMATS)} and {RUNNABLE}")
    if local and not wrt:
        raise ConfigError("--local needs --wrt to say which gradients; --wrt '*' takes them all")
    graph = load(dir).graph(rank, step)
    notes: list[str] = []
    if wrt:
        graph, notes = _selected(graph, wrt, local)
    excerpt = Excerpt(graph, phase.lower(), module, notes=notes)
    if format == RUNNABLE:
        from gradcapture.execute.fx.export_script import render_script

        text = render_script(excerpt)
    else:
        text = FORMATS[format].render(excerpt)
    if output:
        write_atomically(output, text)
    else:
        print_text(text)
    if output or format not in ("code", "table"):  # Where the text is not being read, say what matters in it.
        for line in (*notes, *gap_lines(graph)):
            print(printable(line), file=sys.stderr)


def _selected(graph: "Graph", wrt: list[str], local: bool) -> tuple["Graph", list[str]]:
    """The selection, and lines that say what it saves."""
    from gradcapture.analysis.cost import cost
    from gradcapture.passes.select import select
    from gradcapture.render.costs import saving_lines

    selection = select(graph, wrt, local=local)
    return selection, saving_lines(cost(graph), cost(selection))
