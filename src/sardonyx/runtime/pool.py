"""The process's one executor and its pool of workers. They run only native code, and Python does not know of them."""

import ctypes
import functools
import math
import threading
from collections.abc import Iterable

import numpy as np

from .abi import MAX_THREADS, Mailbox, PoolHeader
from .system import pages, resources
from .system.library import Library
from .system.locks import Lock, after_fork

_quota = functools.cache(resources.processor_quota)


def default_threads() -> int:
    """Returns how many processors this process may use, by its affinity mask and its container's quota."""
    return math.ceil(min(resources.processors(), _quota(), MAX_THREADS))


class Pool:
    """`prepare` and `launch` are as `abi` describes them, except that `launch` takes a tuple of NumPy arrays."""

    def __init__(self, code: Iterable[bytes]) -> None:
        self._library = library = Library(code, ["prepare", "launch_tuple", "check_signals"])
        self.prepare = library.function("prepare", ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)
        self.launch = library.function("launch_tuple", ctypes.c_void_p, ctypes.py_object)
        self.words = pages.allocate(MAX_THREADS * Mailbox.WORDS * 8).view(np.uint64)
        self._reset()
        after_fork(self._reset)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))  # Workers still read it while the interpreter shuts down.

    def _reset(self) -> None:
        self.words[:] = 0
        self.words[PoolHeader.POLL] = self._library.address("check_signals")
        self.words[PoolHeader.HOST] = threading.main_thread().ident or 0


_pools: list[Pool] = []
_creating = Lock()


def shared_pool(code: Iterable[bytes]) -> Pool:
    """Returns the pool, which is made from the first executor `code` that is offered."""
    with _creating:
        if not _pools:
            _pools.append(Pool(code))
    return _pools[0]
