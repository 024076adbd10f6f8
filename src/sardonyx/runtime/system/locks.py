"""Locks that survive a fork."""

import os
import threading
import weakref


class Lock:
    """A re-entrant lock that is free in a forked child, where the thread that held it does not exist.

    What it guards must therefore be usable at every moment of a change.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _locks.add(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def free_if_orphaned(self) -> None:
        if self._lock.acquire(blocking=False):  # it is free, or the thread that forked holds it
            self._lock.release()
        else:
            self._lock = threading.RLock()


_locks: weakref.WeakSet[Lock] = weakref.WeakSet()


def _after_fork() -> None:
    for lock in _locks:
        lock.free_if_orphaned()


os.register_at_fork(after_in_child=_after_fork)
