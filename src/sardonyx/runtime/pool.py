"""The process's one pool of worker threads. They run only native code, and Python does not know of them."""

import ctypes
import functools
import math
import os
import signal
import threading

import llvmlite.binding as llvm
import numpy as np

from .abi import Mailbox, PoolHeader
from .system import pages, resources
from .system.library import Library
from .system.locks import Lock

MAX_THREADS = 256

_FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL}
_PYTHON_CALLS = {
    PoolHeader.TAKE_GIL: "PyGILState_Ensure",
    PoolHeader.CHECK_SIGNALS: "PyErr_CheckSignals",
    PoolHeader.FETCH_ERROR: "PyErr_Fetch",
    PoolHeader.RELEASE_GIL: "PyGILState_Release",
}


@functools.cache
def _quota() -> float:
    return resources.processor_quota()


def default_threads() -> int:
    """The processors that this process may use, by its affinity mask and its container's quota."""
    return math.ceil(min(resources.processors(), _quota(), MAX_THREADS))


class Pool:
    """`launch(context, arrays)` runs a context's steps on the calling thread and on whichever workers are idle."""

    def __init__(self, code: bytes) -> None:
        self._library = Library([code], ["launch", "serve"])
        self.launch = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.py_object)(
            self._library.address("launch")
        )
        self._records = pages.allocate(MAX_THREADS * Mailbox.WORDS * 8).view(np.uint64).reshape(MAX_THREADS, -1)
        self.address = self._records.ctypes.data
        self._lock = Lock()
        self._reset()
        os.register_at_fork(after_in_child=self._reset)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))  # workers still read it while the interpreter shuts down

    def _reset(self) -> None:
        self._records[:] = 0
        self.threads = 1
        self._records[0, PoolHeader.MAIN_THREAD] = threading.main_thread().ident or 0
        for word, name in _PYTHON_CALLS.items():
            self._records[0, word] = ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value or 0

    def grow(self, threads: int) -> None:
        """If the system refuses a thread, the others do its share."""
        with self._lock:
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
            try:
                # Workers inherit the mask, and so leave the program's signals to its own threads.
                signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - _FAULTS)
                while self.threads < threads:
                    self.threads += 1
                    self._start_worker(self.threads - 1)
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _start_worker(self, number: int) -> None:
        libc, mailbox, pointer = ctypes.CDLL(None), self._records[number].ctypes.data, ctypes.c_void_p
        libc.pthread_mutex_init(pointer(mailbox + 8 * Mailbox.MUTEX), None)
        libc.pthread_cond_init(pointer(mailbox + 8 * Mailbox.CONDITION), None)
        libc.pthread_create(ctypes.byref(pointer()), None, pointer(self._library.address("serve")), pointer(mailbox))
        self._records[0, PoolHeader.WORKERS] = number


_pools: list[Pool] = []
_creating = Lock()

# A fork in the middle of another thread's call would leave LLVM locked and half changed in the child.
_llvm_lock = llvm.ffi.lib._lock._lock
os.register_at_fork(before=_llvm_lock.acquire, after_in_parent=_llvm_lock.release, after_in_child=_llvm_lock.release)


def shared_pool(code: bytes) -> Pool:
    """The pool, made from the first executor `code` that is offered."""
    with _creating:
        if not _pools:
            _pools.append(Pool(code))
    return _pools[0]
