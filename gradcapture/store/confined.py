"""A capture may come from a stranger, so nothing in it may lead a reader elsewhere."""

from pathlib import Path

from gradcapture.errors import FormatError


def check_inside(path: Path, folder: Path) -> None:
    """Refuse anything but a regular file that really lies in `folder`. A missing file is for the caller to report."""
    if not path.resolve().is_relative_to(folder.resolve()):
        raise FormatError(f"{path} is a link that leads outside the capture; copy the file into its place")
    if path.exists() and not path.is_file():
        raise FormatError(f"{path} is not a regular file")
