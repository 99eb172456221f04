"""`gradcapture info`."""

from typing import Annotated

import typer


def info(
    dir: Annotated[str, typer.Argument(metavar="DIR", help="A capture folder.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Summarise a capture: the job, each rank's steps, and their gaps."""
    import json

    from gradcapture.render.overview import overview, overview_text
    from gradcapture.render.terminal import print_text
    from gradcapture.store.folder import load

    run = load(dir)
    print_text(json.dumps(overview(run), indent=2) + "\n" if as_json else overview_text(run))
