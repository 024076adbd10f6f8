"""Every call that generated code makes to the operating system, which is Linux.

A mutex or a condition variable is eight words that start as zeros, so it needs no initialisation.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from ..symbolic.dtypes import I32, I64
from .builder import Function, Pointer
from .values import POINTER, Value

_CLOCK_MONOTONIC, _CLOCK_MONOTONIC_COARSE, _SIG_SETMASK = 1, 6, 2
_FAULTS = 4, 7, 8, 11  # These are SIGILL, SIGBUS, SIGFPE and SIGSEGV.


def nanoseconds(k: Function, coarse: bool = False) -> Value:
    """Read the clock of `time.monotonic`. A `coarse` reading is much cheaper, and right to some milliseconds."""
    time = k.local(2, I64)
    k.call("clock_gettime", I32, 1, k.const(_CLOCK_MONOTONIC_COARSE if coarse else _CLOCK_MONOTONIC, I32), time.base)
    return time.load() * 10**9 + (time + 1).load()


def thread_id(k: Function) -> Value:
    return k.call("pthread_self", I64, 1)


def yield_processor(k: Function) -> None:
    k.call("sched_yield", I32, 1)


def start_thread(k: Function, function: str, argument: Pointer) -> None:
    """The thread inherits a mask that blocks signals, and so leaves them to the program's own threads."""
    blocked, saved, null = k.local(16, I64).base, k.local(16, I64).base, k.zeros(POINTER)
    k.call("sigfillset", I32, 1, blocked)
    for fault in _FAULTS:
        k.call("sigdelset", I32, 1, blocked, k.const(fault, I32))
    k.call("pthread_sigmask", I32, 1, k.const(_SIG_SETMASK, I32), blocked, saved)
    entry = Value(k, f"@{function}", POINTER, 1, null.scope)
    k.call("pthread_create", I32, 1, k.local(1, I64).base, null, entry, argument.address())
    k.call("pthread_sigmask", I32, 1, k.const(_SIG_SETMASK, I32), saved, null)


@contextmanager
def locked(k: Function, mutex: Pointer) -> Iterator[None]:
    k.call("pthread_mutex_lock", I32, 1, mutex.address())
    yield
    k.call("pthread_mutex_unlock", I32, 1, mutex.address())


def wait(k: Function, condition: Pointer, mutex: Pointer) -> None:
    k.call("pthread_cond_wait", I32, 1, condition.address(), mutex.address())


def wake(k: Function, condition: Pointer) -> None:
    k.call("pthread_cond_signal", I32, 1, condition.address())
