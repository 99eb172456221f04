"""`gradcapture report`."""

from pathlib import Path
from typing import Annotated

import typer


def report(
    dir: Annotated[str, typer.Argument(metavar="DIR", help="A capture folder.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Where to write. Default: DIR/report.html.")
    ] = None,
) -> None:
    """Write one HTML file that shows the whole capture, and works offline."""
    import sys

    from rich.console import Console
    from rich.progress import Progress

    from gradcapture.report import write_report
    from gradcapture.store.folder import load
    from gradcapture.text.terminal import print_text

    run = load(dir)
    path = output or Path(dir).expanduser() / "report.html"
    with Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as progress:
        task = progress.add_task("writing", total=2 * sum(len(info.steps) for info in run.info.values()))
        write_report(run, path, lambda: progress.advance(task))
    if path.resolve() != Path("/dev/stdout").resolve():
        print_text(f"{path}\n")
