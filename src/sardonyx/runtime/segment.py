"""Run a segment of kernels: size it for the run, give it memory, and launch it."""

from __future__ import annotations

import ctypes
import functools
import itertools
import math
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..errors import InvalidArgument, RuntimeException
from . import cancellation
from .abi import CANCELLED, INTERRUPTED, Context, Step
from .outputs import SMALLEST, OutputMemory
from .pool import shared_pool
from .program import DeviceSegment, Number, Ref, Segment
from .system import pages, resources
from .system.library import Library
from .system.locks import Lock

REMEMBERED_SHAPES = 64
_SPINS = 10_000  # some tenths of a millisecond: enough to bridge back-to-back runs
_WORTH_RELEASING = 1 << 16  # bytes of arena
_FEW_TASKS = 64
_LITTLE_WORK = 1 << 21  # operations, with a byte moved as 8: some tens of microseconds
_LARGE_RUN = 128 << 20  # bytes of arena and outputs

type Slots = Mapping[int, Any] | Sequence[Any]
_current_cancellation = cancellation.current.get


class Mismatch(Exception):
    """The run is outside what the program was compiled for."""


class _Workspace:
    """The arena and the scratch of one launch. `addresses` is a new object whenever either has moved."""

    def __init__(self) -> None:
        self.arena = self._scratch = pages.allocate(0)
        self.addresses = self.arena.ctypes.data, self._scratch.ctypes.data

    def fit(self, arena_bytes: int, scratch_bytes: int) -> None:
        if len(self.arena) < arena_bytes or len(self._scratch) < scratch_bytes:
            self.arena = self.arena if len(self.arena) >= arena_bytes else pages.allocate(arena_bytes)
            self._scratch = self._scratch if len(self._scratch) >= scratch_bytes else pages.allocate(scratch_bytes)
            self.addresses = self.arena.ctypes.data, self._scratch.ctypes.data


class IdleMemory:
    """The working memory that one session keeps between launches. All its segments and variants share it."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._users: weakref.WeakSet[_Code] = weakref.WeakSet()
        self.workspaces: list[_Workspace] = []
        self.outputs = OutputMemory()

    def add(self, user: _Code) -> None:
        with self._lock:
            self._users.add(user)
            self.outputs.serve(sum(len(code.segment.outputs) for code in self._users))

    def release(self) -> None:
        self.outputs.idle.clear()
        if any(len(workspace.arena) >= _WORTH_RELEASING for workspace in self.workspaces):
            self.workspaces.clear()


@dataclass(frozen=True)
class Settings:
    threads: int = 1
    flush_denormals: bool = False
    spinning: bool = True
    memory: IdleMemory = field(default_factory=IdleMemory, compare=False)
    streams: dict[Any, Any] = field(default_factory=dict, compare=False)  # each random node's, for all variants
    device: Any = field(default=None, compare=False)  # a cuda.launch.Provider, if the session uses a GPU


class Timing(NamedTuple):
    """One kernel or host call of a profiled run. `start` is on the clock of `time.monotonic`."""

    label: str
    origins: tuple[str, ...]
    seconds: float
    flops: int
    bytes: int
    tasks: int
    start: float = 0.0
    on_device: bool = False
    schedule: str = ""
    cycles: float = 0


class _Code:
    """A segment loaded into this process, and the contexts that no run is using."""

    def __init__(self, segment: Segment, settings: Settings) -> None:
        self.segment, self.settings = segment, settings
        self.pool = shared_pool(segment.executor)
        self.table = segment.table.copy()
        self.idle: list[_Context] = []
        self._library = Library(segment.code.values(), segment.code) if segment.code else None
        self._shape_function: Any = None
        if self._library:
            kernels = self.table[Step.KERNEL : len(segment.steps) * Step.WORDS : Step.WORDS]
            kernels[:] = [self._library.address(segment.kernels[kernel]) for kernel in kernels]
            if segment.shape_function:
                prototype = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)
                self._shape_function = prototype(self._library.address(segment.shape_function))
        settings.memory.add(self)

    def sized(self, *sizes: int) -> Launch | None:
        given, derived = np.array(sizes, np.int64), np.empty(self.segment.derived, np.int64)
        if self._shape_function and not self._shape_function(given.ctypes.data, derived.ctypes.data):
            return None
        return Launch(self, derived)


class _Context:
    """The records that one launch of a segment owns. They are kept for the next."""

    def __init__(self, segment: Segment, settings: Settings, pool: int) -> None:
        arrays = len(segment.inputs) + len(segment.outputs)
        row = -(-len(segment.steps) // 16) * 16
        self.words = pages.allocate(8 * (Context.BASES + 1 + arrays + len(segment.constants))).view(np.int64)
        self._counters = pages.allocate(8 * row * (settings.threads + 1))
        self.address = self.words.ctypes.data
        self.table: np.ndarray | None = None
        self.addresses = 0, 0
        self.words[Context.BASES + 1 + arrays :] = [constant.ctypes.data for constant in segment.constants]
        for word, value in {
            Context.STEPS: len(segment.steps),
            Context.ARRAYS: arrays,
            Context.COUNTERS: self._counters.ctypes.data,
            Context.COUNTER_ROW: row,
            Context.FLUSH_DENORMALS: settings.flush_denormals,
            Context.SPINS: _SPINS if settings.spinning else 0,
            Context.POOL: pool,
        }.items():
            self.words[word] = value

    def fit(self, table: np.ndarray, threads: int, addresses: tuple[int, int], scratch_bytes: int) -> None:
        self.words[Context.BASES], self.words[Context.SCRATCH] = addresses
        self.words[Context.SCRATCH_BYTES] = scratch_bytes
        self.words[Context.TABLE], self.words[Context.THREADS] = table.ctypes.data, threads
        self.table, self.addresses = table, addresses


class Launch:
    """A segment made ready for one set of sizes. Any number of threads may run it at once."""

    def __init__(self, code: _Code, derived: np.ndarray) -> None:
        segment = code.segment
        self._code, self._derived, self._inputs = code, derived.tolist(), segment.inputs
        self._table = code.table.copy()
        self._table[segment.patches[0]] = derived[segment.patches[1]]
        self._tasks = self._table[Step.TASKS : len(segment.steps) * Step.WORDS : Step.WORDS]
        # More threads than processors could only wait for each other.
        most = min(code.settings.threads, resources.processors(), int(self._tasks.max(initial=1)))
        self._threads = most if most > 1 and self._is_worth_sharing() else 1
        self._memory = memory = code.settings.memory
        self._outputs = []
        output_bytes = 0
        for output in segment.outputs:
            shape = tuple(map(self._number, output.shape))
            size = math.prod(shape) * output.dtype.itemsize
            self._outputs.append(
                (shape, output.dtype, memory.outputs.new_array if size >= SMALLEST else pages.new_array)
            )
            output_bytes += size
        self._arena_bytes, self._scratch_bytes = self._number(segment.arena_bytes), self._number(segment.scratch_bytes)
        self._bytes = output_bytes + self._arena_bytes + self._threads * self._scratch_bytes
        self._is_large = self._bytes >= _LARGE_RUN

    def _is_worth_sharing(self) -> bool:
        """A worker that has to wake up, or to compete for a processor, can hold up a short run many times over."""
        steps = self._code.segment.steps
        shared = np.flatnonzero(self._tasks > 1)
        return bool(
            self._tasks[shared].sum() > _FEW_TASKS
            or self._table[Step.ITERATIONS : len(steps) * Step.WORDS : Step.WORDS].max() > 1
            or sum(self._number(steps[n].flops) + 8 * self._number(steps[n].bytes) for n in shared) > _LITTLE_WORK
        )

    def _require_memory(self, into: Sequence[np.ndarray | None] | None) -> None:
        """Blocks that each fit may not fit together."""
        memory = self._memory
        held = [*(workspace.arena for workspace in memory.workspaces[-1:]), *memory.outputs.idle.copy(), *(into or ())]
        resources.require_memory(self._bytes, sum(array.nbytes for array in held if array is not None))

    def _number(self, number: Number) -> int:
        return self._derived[number.position] if isinstance(number, Ref) else number

    def run(
        self, slots: Slots, profile: list[Timing] | None = None, into: Sequence[np.ndarray | None] | None = None
    ) -> list[np.ndarray]:
        """The outputs, for which the arrays `into` are used where they fit. Every small model's call pays for this."""
        code, arrays, outputs = self._code, [], []
        pool = code.pool
        if self._is_large:
            self._require_memory(into)
        for slot in self._inputs:
            arrays.append(slots[slot])
        try:
            for position, (shape, dtype, new_array) in enumerate(self._outputs):
                offered = into[position] if into else None
                fits = offered is not None and offered.shape == shape and offered.dtype == dtype
                outputs.append(offered if offered is not None and fits else new_array(shape, dtype))
        except (MemoryError, ValueError) as error:
            raise RuntimeException(f"cannot allocate the outputs: {error}") from error
        if pool.threads < self._threads:
            pool.grow(self._threads)
        try:
            context = code.idle.pop()
        except IndexError:
            context = _Context(code.segment, code.settings, pool.address)
        workspaces = self._memory.workspaces
        try:
            workspace = workspaces.pop()
        except IndexError:
            workspace = _Workspace()
        if context.table is not self._table or context.addresses is not workspace.addresses:
            workspace.fit(self._arena_bytes, self._threads * self._scratch_bytes)
            context.fit(self._table, self._threads, workspace.addresses, self._scratch_bytes)
        flag = _current_cancellation()
        if flag is None and profile is None:
            stop = pool.launch(context.address, (*arrays, *outputs))
        elif flag is None:
            stop = self._timed(context, (*arrays, *outputs), profile)
        else:
            with flag.watching(context.words):
                stop = self._timed(context, (*arrays, *outputs), profile)
        if stop == INTERRUPTED:
            cancellation.raise_from_handler(context.words)
        code.idle.append(context)
        workspaces.append(workspace)
        if stop:
            raise cancellation.cancelled() if stop == CANCELLED else InvalidArgument(code.segment.failures[stop - 1])
        return outputs

    def _timed(self, context: _Context, arrays: tuple[np.ndarray, ...], profile: list[Timing] | None) -> int:
        launch, steps = self._code.pool.launch, self._code.segment.steps
        if profile is None:
            return int(launch(context.address, arrays))
        clocks = np.zeros((len(steps) + 1, 2), np.int64)
        context.words[Context.CLOCKS] = clocks.ctypes.data
        try:
            stop: int = launch(context.address, arrays)
        finally:
            context.words[Context.CLOCKS] = 0
        spans = itertools.pairwise((clocks @ [10**9, 1]).tolist())
        for step, (start, end), tasks in zip(steps, spans, self._tasks.tolist(), strict=True):
            work = (end - start) / 1e9, self._number(step.flops), self._number(step.bytes), tasks, start / 1e9
            profile.append(Timing(step.label, step.origins, *work, False, step.schedule, step.cycles))
        return stop


class LoadedSegment:
    """A segment as a step of a program. An array that is already in an output's slot is offered to hold it."""

    def __init__(self, segment: Segment | DeviceSegment, settings: Settings) -> None:
        self._slots = [output.slot for output in segment.outputs]
        code = settings.device.load(segment) if isinstance(segment, DeviceSegment) else _Code(segment, settings)
        self._sized = functools.lru_cache(REMEMBERED_SHAPES)(code.sized)

    def prepare(self, sizes: Sequence[int]) -> Launch:
        launch: Launch | None = self._sized(*sizes)
        if launch is None:
            raise Mismatch
        return launch

    def __call__(self, slots: dict[int, Any], sizes: list[int], profile: list[Timing] | None) -> None:
        outputs = self.prepare(sizes).run(slots, profile, list(map(slots.get, self._slots)))
        slots.update(zip(self._slots, outputs, strict=True))
