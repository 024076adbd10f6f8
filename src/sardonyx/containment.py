"""Where a model's external data may lie."""

import os
from pathlib import Path, PurePosixPath, PureWindowsPath


def contained_path(folder: Path, location: str) -> Path | None:
    """Returns the file that a model in `folder` means by `location`, or None if that leads out of the folder.

    A Hugging Face cache links from `snapshots/` into `blobs/` beside it, so links may lead there too.
    """
    forms = PurePosixPath(location), PureWindowsPath(location)
    if "\0" in location or any(form.anchor or ".." in form.parts for form in forms):
        return None
    path, folder = Path(os.path.realpath(folder / location)), folder.resolve()
    homes = [folder, *(parent.parent / "blobs" for parent in folder.parents if parent.name == "snapshots")]
    return path if any(map(path.is_relative_to, homes)) else None
