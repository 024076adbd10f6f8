"""The processors and memory that this process may use, within its container."""

import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from ...errors import RuntimeException

PROC = Path("/proc")
_WORTH_CHECKING = 64 << 20  # Touching this many bytes takes far longer than the check.


def processors() -> int:
    return len(os.sched_getaffinity(0))


def processor_quota() -> float:
    """Returns how many processors' time the control groups allow."""
    quotas = [math.inf]
    for group in _groups("cpu"):
        words = (_read(group / "cpu.max") or _read(group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us")).split()
        if len(words) == 2 and words[0].isdigit():  # No limit is `max` in version 2, and -1 in version 1.
            quotas.append(int(words[0]) / int(words[1]))
    return min(quotas)


def require_memory(size: int, held: int = 0) -> None:
    """Refuse `size` bytes, of which `held` are in use already, if they cannot be had.

    The system would grant them, and kill the process when it touched them.
    """
    if size - held >= _WORTH_CHECKING and size - held > (room := _free_memory()):
        raise RuntimeException(f"cannot allocate {size} bytes: only {max(room, 0) + held} are available")


def _free_memory() -> float:
    system = _table(PROC / "meminfo")
    swap = 1024 * system.get("SwapFree", 0)
    rooms = [1024 * system.get("MemAvailable", math.inf)]
    for group in _groups("memory"):
        limit = (_read(group / "memory.max") or _read(group / "memory.limit_in_bytes")).strip()
        if limit.isdigit():
            usage = _table(group / "memory.stat")  # Cached files do not count: the system drops them on demand.
            rooms.append(int(limit) - usage.get("anon", usage.get("total_rss", 0)))
    return min(rooms) + swap


def _groups(controller: str) -> Iterator[Path]:
    """Yields the folders of this process's control groups and of their ancestors, whose limits also bind it."""
    memberships = [line.split(":", 2) for line in _read(PROC / "self/cgroup").splitlines()]
    paths = {name: PurePosixPath(path) for _, names, path in memberships for name in names.split(",")}
    for line in _read(PROC / "self/mountinfo").splitlines():
        _, _, _, root, mount, *_, kind, _, options = line.split(" ")
        path = None
        if kind == "cgroup2":  # One tree serves every controller.
            path = paths.get("")
        elif kind == "cgroup" and controller in options.split(","):
            path = paths.get(controller)
        if path is not None:
            inner = path.relative_to(root) if path.is_relative_to(root) else PurePosixPath()
            yield from (Path(mount, part) for part in (inner, *inner.parents))


def _read(*paths: Path) -> str:
    """Returns an empty string if the system has no such files or hides them."""
    try:
        return " ".join(path.read_text(errors="surrogateescape") for path in paths)
    except OSError:
        return ""


def _table(path: Path) -> dict[str, int]:
    return {name.rstrip(":"): int(value) for name, value, *_ in map(str.split, _read(path).splitlines())}
