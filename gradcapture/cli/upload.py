"""`gradcapture upload`."""

from typing import Annotated

import typer


def upload(
    dir: Annotated[str, typer.Argument(metavar="DIR", help="A capture folder, or the folder of a sweep.")],
    settings: Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE ...]", show_default=False)] = None,
) -> None:
    """Send a capture to wandb, in a new run.

    It takes the wandb.* settings. The mode is online, and the names are those that the job was given.

    \b
    gradcapture upload out
    gradcapture upload out wandb.project=debugging wandb.tensors=true
    """
    from gradcapture.errors import ConfigError, FormatError, GradcaptureError
    from gradcapture.integrations.wandb import upload
    from gradcapture.text.notation import printable

    try:
        for where in upload.upload(dir, settings or []):
            print(f"Uploaded as {printable(where)}", flush=True)
    except (ConfigError, FormatError):
        raise
    except GradcaptureError as error:
        raise GradcaptureError(f"cannot upload {dir}: {error}") from None
