"""Stop runs from another thread, or from a signal handler."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from ..errors import Fail
from .abi import CANCELLED, Context
from .system.locks import Lock

# Subprograms are called by host functions that know nothing of runs, so the flag travels beside the arguments.
current: ContextVar[Cancellation | None] = ContextVar("cancellation", default=None)


def cancelled() -> Fail:
    return Fail("the run was cancelled, because its terminate flag is set")


def raise_from_handler(words: np.ndarray) -> None:
    """If a signal handler raised something during this context's run, such as `KeyboardInterrupt`, raise it here."""
    exception, words[Context.HOST] = int(words[Context.HOST]), 0
    ctypes.pythonapi.PyErr_SetRaisedException(ctypes.c_void_p(exception))


class Cancellation:
    """A flag, and the native contexts that must hear of it."""

    def __init__(self) -> None:
        self.is_set = False
        self._lock = Lock()  # A signal handler may set the flag on a thread that holds this, so it is re-entrant.
        self._running: dict[int, np.ndarray] = {}

    def set(self, is_set: bool) -> None:
        with self._lock:
            self.is_set = is_set
            for words in self._running.values() if is_set else ():
                words[Context.STOP] = words[Context.STOP] or CANCELLED

    def check(self) -> None:
        if self.is_set:
            raise cancelled()

    @contextmanager
    def governing(self) -> Iterator[None]:
        """Make every run on this thread obey the flag, within the block."""
        self.check()
        token = current.set(self)
        try:
            yield
        finally:
            current.reset(token)

    @contextmanager
    def watching(self, words: np.ndarray) -> Iterator[None]:
        """Pass the flag on to a native context, within the block."""
        try:
            with self._lock:
                self._running[id(words)] = words
                self.check()
            yield
        finally:
            with self._lock:
                self._running.pop(id(words), None)
                words[Context.STOP] = 0  # The flag may have been set just after the launch ended.
