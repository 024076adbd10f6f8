"""The layout, in 64-bit words, of the records that Python and generated code share.

A kernel is `void(arguments, context, scratch, task, iteration)`. It names memory by a base's number and an offset,
so one table of steps serves every run.
"""

from enum import IntEnum

LARGEST_SIZE = 1 << 40  # generated code relies on a run bringing no larger size
HOST_KINDS = "OUSc"  # of the NumPy types that generated code cannot hold: strings and complex numbers


class Context(IntEnum):
    """What one run owns."""

    TABLE = 0
    STEPS = 1
    THREADS = 2
    ARRAYS = 3  # how many inputs and outputs the launch brings
    SCRATCH = 4
    SCRATCH_BYTES = 5  # for each thread
    COUNTERS = 6
    COUNTER_ROW = 7  # words in a row of counters: the first row counts finished tasks, then each thread has its claims
    FLUSH_DENORMALS = 8
    SPINS = 9
    CLOCKS = 10  # if set, receives a timespec at the start and after each step
    POOL = 11
    STOP = 12  # the number of a failed check, CANCELLED or INTERRUPTED
    EXCEPTION = 13  # three words: what a signal handler raised, as PyErr_Fetch gives it
    JOINED = 16
    BASES = 24  # the arena, then the launch's arrays, then the constants


CANCELLED = -1
INTERRUPTED = -2


class Step(IntEnum):
    """A row of the table. The rows are followed by the kernels' arguments."""

    KERNEL = 0
    TASKS = 1
    ARGUMENTS = 2
    OVERLAPS = 3  # whether the next step may begin before this one has ended
    ITERATIONS = 4  # how many times the SPAN steps that end with this one are run
    SPAN = 5
    WORDS = 6


class PoolHeader(IntEnum):
    """The pool's first record. The addresses of Python's functions let a long run call signal handlers."""

    WORKERS = 0
    MAIN_THREAD = 1
    TAKE_GIL = 2
    CHECK_SIGNALS = 3
    FETCH_ERROR = 4
    RELEASE_GIL = 5


class Mailbox(IntEnum):
    """One worker's record in the pool."""

    JOB = 0  # 0, or a context on offer, or that plus 1 once taken
    ASLEEP = 1
    MUTEX = 8
    CONDITION = 16
    WORDS = 32


# CPython keeps a tuple's items, and NumPy an array's data pointer, straight after their headers.
TUPLE_ITEMS = tuple.__basicsize__ // 8
ARRAY_DATA = object.__basicsize__ // 8
