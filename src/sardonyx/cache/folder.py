"""The cache's folder: where it is, who may write to it, and how large it may grow."""

import contextlib
import fcntl
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import platformdirs

from ..errors import InvalidArgument

DEFAULT_MEGABYTES = 16000
_KEY = re.compile(r"[0-9a-f]{64}")


class NotPrivate(PermissionError):
    """Someone else could have written it."""


class Usage(NamedTuple):
    """An entry's folder, its bytes, and when it was last used."""

    path: Path
    size: int
    used: float


def is_enabled() -> bool:
    setting = os.environ.get("SARDONYX_CACHE") or "1"
    if setting not in ("0", "1"):
        raise InvalidArgument(f"SARDONYX_CACHE must be 0 or 1, not {setting!r}")
    return setting == "1"


def location() -> Path:
    return Path(os.environ.get("SARDONYX_CACHE_DIR") or platformdirs.user_cache_dir("sardonyx")).absolute()


def size_limit() -> int:
    setting = os.environ.get("SARDONYX_CACHE_MB") or str(DEFAULT_MEGABYTES)
    if not setting.isdecimal():
        raise InvalidArgument(f"SARDONYX_CACHE_MB must be a whole number of megabytes, not {setting!r}")
    return int(setting) * 10**6


def require_private(status: os.stat_result, path: Path) -> None:
    """Entries hold machine code, so whoever can write one can act as this user."""
    if status.st_uid != os.geteuid():
        raise NotPrivate(f"{str(path)!r} belongs to another user")
    if status.st_mode & 0o022:
        raise NotPrivate(f"other users can write to {str(path)!r}")


def make_private(path: Path) -> None:
    path.mkdir(0o700, parents=True, exist_ok=True)
    require_private(path.stat(), path)


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """This never waits, as another writer is most likely storing the same program. The lock dies with its process."""
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # Closing would not unlock it if the process has forked.
        os.close(descriptor)


def entry_paths(folder: Path) -> list[Path]:
    """Whatever else lies in the folder is not ours."""
    return [path for path in folder.glob("*.entry") if _KEY.fullmatch(path.stem)]


def entries(folder: Path) -> list[Usage]:
    """Returns the entries, least recently used first."""
    found = []
    for path in entry_paths(folder):
        with contextlib.suppress(OSError):  # Another process is changing it.
            found.append(Usage(path, sum(file.stat().st_size for file in path.iterdir()), path.stat().st_mtime))
    return sorted(found, key=lambda usage: usage.used)


def make_room(entry: Path, more: int, limit: int) -> None:
    """Remove other entries until `more` bytes can be added to this one."""
    present = entries(entry.parent)
    others = [usage for usage in present if usage.path != entry]
    excess = sum(usage.size for usage in present) + more - limit
    if excess > sum(usage.size for usage in others):
        raise OSError(f"the entry is larger than the cache's limit of {limit // 10**6} MB")
    for usage in others:
        if excess > 0:
            shutil.rmtree(usage.path, ignore_errors=True)
            excess -= usage.size
