"""The executor's C interface, and the layout of its records in 64-bit words.

    int64_t prepare(int64_t *table, const int64_t *sizes, int64_t most_threads);  // 0 if a guard fails
    int64_t launch(int64_t *context, void **arrays);                              // 0, or why it stopped

`prepare` fits a table to a run's sizes in place, and may be called on it again. `launch` takes the inputs, then the
outputs. A kernel is `void(arguments, context, scratch, task, iteration)`. It names memory by a base's number and an
offset, so one prepared table serves any number of runs at once.
"""

from enum import IntEnum

LARGEST_SIZE = 1 << 40  # Generated code relies on a run bringing no larger size.
HOST_KINDS = "OUSc"  # Generated code cannot hold these kinds of NumPy type: strings and complex numbers.
MAX_THREADS = 256
CANCELLED, INTERRUPTED = -1, -2


class Header(IntEnum):
    """The start of a table. A row for each step follows, then the kernels' arguments, then the derived numbers."""

    SHAPE_FUNCTION = 0  # The loader sets its address, if there is one.
    PATCHES = 1  # The loader sets the address of these pairs: a place in the table, and its derived number's position.
    PATCH_COUNT = 2
    DERIVED = 3  # The derived numbers start at this place in the table.
    STEPS = 4
    ARRAYS = 5
    COUNTER_ROW = 6  # A row of counters has this many words.
    ARENA_BYTES = 7
    SCRATCH_BYTES = 8  # Each thread needs this much.
    THREADS = 9
    WORDS = 10


class Step(IntEnum):
    """A row of the table."""

    KERNEL = 0  # The loader replaces the kernel's number by its address.
    TASKS = 1
    ARGUMENTS = 2  # They start at this place in the table.
    OVERLAPS = 3  # If it is set, the next step may begin before this one has ended.
    ITERATIONS = 4  # The SPAN steps that end with this one are run this many times.
    SPAN = 5
    FLOPS = 6
    BYTES = 7
    WORDS = 8


class Context(IntEnum):
    """What one run owns. The caller starts from zeros, and provides the memory that the table's header asks for."""

    TABLE = 0
    POOL = 1
    SCRATCH = 2
    COUNTERS = 3  # One row counts finished tasks, and then each thread has a row that counts its claimed ones.
    FLUSH_DENORMALS = 4
    SPINS = 5  # A worker looks for its next job this many times before it sleeps.
    CLOCKS = 6  # If it is set, this array receives the nanoseconds at the start and after each step.
    HOST = 7  # The executor leaves this word to the pool's callback.
    STOP = 12  # It holds a failed check's number, INTERRUPTED, or CANCELLED, which any thread may write.
    JOINED = 16  # It counts the threads that have joined the run.
    BASES = 24  # The arena comes first, then room for the launch's arrays, then the constants.


class PoolHeader(IntEnum):
    """A pool is MAX_THREADS mailboxes of zeros, with this record in place of the first. `launch` starts its workers."""

    WORKERS = 0
    POLL = 1  # If set, the launching thread calls `int64_t poll(context)` now and then. Any result but 0 interrupts.
    HOST = 2  # The executor leaves this word to the callback.


class Mailbox(IntEnum):
    """One worker's record in the pool."""

    JOB = 0  # It holds 0, or a context that is on offer, or that plus 1 once it is taken.
    ASLEEP = 1
    MUTEX = 8
    CONDITION = 16
    WORDS = 32
