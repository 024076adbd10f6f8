"""The process's one pool of worker threads. Once started they never leave native code."""

import ctypes
import functools
import math
import os
import threading
from pathlib import Path

import numpy as np

from . import pages
from .abi import Mailbox
from .library import Library

MAX_THREADS = 256


@functools.cache
def default_threads() -> int:
    """The processors that this process may use, by its affinity mask and its container's quota."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    limit = Path("/sys/fs/cgroup/cpu.max")
    if limit.exists():
        quota, period = limit.read_text().split()
        if quota != "max":
            count = min(count, math.ceil(int(quota) / int(period)))
    return min(count, MAX_THREADS)


class Pool:
    """`launch(context, arrays)` runs a context's steps on the calling thread and on whichever workers are idle."""

    def __init__(self, code: bytes) -> None:
        self._library = Library([code], ["launch", "serve"])
        self.launch = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.py_object)(
            self._library.address("launch")
        )
        self._serve = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self._library.address("serve"))
        self._mailboxes = pages.allocate(MAX_THREADS * Mailbox.WORDS * 8).view(np.int64).reshape(MAX_THREADS, -1)
        self.address = self._mailboxes.ctypes.data
        self._forget_workers()
        os.register_at_fork(after_in_child=self._forget_workers)

    def _forget_workers(self) -> None:
        self._mailboxes[:] = 0
        self._lock = threading.Lock()
        self.threads = 1

    def grow(self, threads: int) -> None:
        libc = ctypes.CDLL(None)
        with self._lock:
            while self.threads < threads:
                mailbox = self._mailboxes[self.threads].ctypes.data
                libc.pthread_mutex_init(ctypes.c_void_p(mailbox + 8 * Mailbox.MUTEX), None)
                libc.pthread_cond_init(ctypes.c_void_p(mailbox + 8 * Mailbox.CONDITION), None)
                threading.Thread(target=self._serve, args=(mailbox,), name="sardonyx", daemon=True).start()
                self._mailboxes[0, 0] = self.threads
                self.threads += 1


_pools: list[Pool] = []
_creating = threading.Lock()


def shared_pool(code: bytes) -> Pool:
    """The pool, made from the first scheduler `code` that is offered."""
    with _creating:
        if not _pools:
            _pools.append(Pool(code))
    return _pools[0]
