"""`gradcapture info`."""


def plain_arguments(arguments: list[str]) -> tuple[str, bool] | None:
    """The arguments of `info`, if these are one folder with or without `--json`. Anything else is for typer."""
    rest = [argument for argument in arguments if argument != "--json"]
    if len(rest) != 1 or rest[0].startswith("-"):
        return None
    return rest[0], "--json" in arguments


def info(dir: str, as_json: bool) -> None:
    """Summarise a capture: the job, each rank's steps, and their gaps."""
    import json

    from gradcapture.render.overview import overview, overview_text
    from gradcapture.store.folder import load
    from gradcapture.text.terminal import print_text

    run = load(dir)
    print_text(json.dumps(overview(run), indent=2) + "\n" if as_json else overview_text(run))
