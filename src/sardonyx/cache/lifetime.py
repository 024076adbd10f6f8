"""An entry holds a model's weights, so it lasts only as long as the model's files do."""

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from . import folder

OWNER = "owner"  # An entry's file of this name holds its `Owner`.
SYSTEM_TEMPORARY = "/tmp", "/var/tmp", "/dev/shm"

# An owner lists the real path, size and modification time of each of a model's files. A kept entry's is empty.
type Owner = Sequence[tuple[str, int, int]]


def _stamp(path: str) -> tuple[str, int, int]:
    status = Path(path).stat()
    return path, status.st_size, status.st_mtime_ns


def owner_of(files: Iterable[Path]) -> Owner:
    return [_stamp(os.path.realpath(file)) for file in files]


def is_temporary(owner: Owner) -> bool:
    """`tempfile.gettempdir` would write a file to find the folder, and fail where nothing can be written."""
    named = tempfile.tempdir, *map(os.environ.get, ("TMPDIR", "TEMP", "TMP")), *SYSTEM_TEMPORARY
    return any(Path(path).is_relative_to(os.path.realpath(x)) for x in named if x for path, _, _ in owner)


def _is_orphan(entry: Path) -> bool:
    """Other errors propagate, since a file that lacks a permission or a network may well be there."""
    try:
        return any(_stamp(stamp[0]) != tuple(stamp) for stamp in json.loads((entry / OWNER).read_bytes()))
    except (FileNotFoundError, NotADirectoryError, ValueError, LookupError, TypeError):
        return True


def claim(entry: Path, owner: Owner) -> None:
    """The first owner stays while its files do, unless the entry is now to be kept."""
    if _is_orphan(entry) or (not owner and (entry / OWNER).read_bytes() != b"[]"):
        with tempfile.NamedTemporaryFile("w", dir=entry, delete=False) as file:
            json.dump(owner, file)
        Path(file.name).replace(entry / OWNER)


def sweep(location: Path) -> None:
    """Remove the entries whose model has gone or changed."""
    for entry in folder.entry_paths(location):
        with contextlib.suppress(OSError):
            if _is_orphan(entry):
                with folder.locked(entry):  # A writer may be about to claim it.
                    shutil.rmtree(entry)
