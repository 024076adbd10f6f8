"""Locks that survive a fork."""

import os
import threading
import weakref
from collections.abc import Callable


def after_fork(repair: Callable[[], object]) -> None:
    os.register_at_fork(after_in_child=repair)


def hold_during_fork(*locks: "threading.RLock") -> None:
    """Make a fork wait for these locks. It takes those that were registered last first."""
    for lock in locks:
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


class Lock:
    """A re-entrant lock that is free in a forked child, where the thread that held it does not exist.

    What it protects must therefore be usable at every moment of a change.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _locks.add(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def free_if_orphaned(self) -> None:
        if self._lock.acquire(blocking=False):  # It is free, or the thread that forked holds it.
            self._lock.release()
        else:
            self._lock = threading.RLock()


_locks: weakref.WeakSet[Lock] = weakref.WeakSet()


@after_fork
def _free_orphans() -> None:
    for lock in _locks:
        lock.free_if_orphaned()
