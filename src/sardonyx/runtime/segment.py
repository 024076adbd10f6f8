"""Run a segment of kernels: size it for the run, give it memory, and launch it."""

from __future__ import annotations

import contextlib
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
from .abi import CANCELLED, Context, Header, Step
from .outputs import OutputMemory
from .pool import shared_pool
from .program import KernelInfo, LinkedSegment, Segment, resolve
from .system import pages, resources
from .system.library import Library
from .system.locks import Lock

REMEMBERED_SHAPES = 64
_SPINS = 10_000  # This takes some tenths of a millisecond, which is enough to bridge back-to-back runs.
_WORTH_RELEASING = 1 << 16  # bytes of arena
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
    streams: dict[Any, Any] = field(default_factory=dict, compare=False)  # All variants share a random node's stream.
    device: Any = field(default=None, compare=False)  # This is CUDA's `Provider`, if the session uses a GPU.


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

    @classmethod
    def of(
        cls, info: KernelInfo, derived: Sequence[int], tasks: int, start: float, seconds: float, on_device: bool = False
    ) -> Timing:
        work = resolve(info.flops, derived), resolve(info.bytes, derived), tasks
        return cls(info.label, info.origins, seconds, *work, start, on_device, info.schedule, info.cycles)


class _Code:
    """A segment loaded into this process, and the contexts that no run is using."""

    def __init__(self, segment: Segment, settings: Settings) -> None:
        self.segment, self.settings = segment, settings
        self.pool = shared_pool(segment.executor)
        self.idle: list[_Context] = []
        self._table = table = segment.table.copy()
        table[Header.PATCHES] = segment.patches.ctypes.data
        if segment.code:
            self._library = library = Library(segment.code.values(), segment.code)
            kernels = step_rows(table)[:, Step.KERNEL]
            kernels[:] = [library.address(segment.kernels[kernel]) for kernel in kernels]
            table[Header.SHAPE_FUNCTION] = library.address(segment.shape_function) if segment.shape_function else 0
        settings.memory.add(self)

    def sized(self, *sizes: int) -> Launch | None:
        table, given = self._table.copy(), np.array(sizes, np.int64)
        threads = min(self.settings.threads, resources.processors())  # Any more could only wait for each other.
        return Launch(self, table) if self.pool.prepare(table.ctypes.data, given.ctypes.data, threads) else None


def step_rows(table: np.ndarray) -> np.ndarray:
    return table[Header.WORDS :][: table[Header.STEPS] * Step.WORDS].reshape(-1, Step.WORDS)


class _Context:
    """The records that one launch of a segment owns. They are kept for the next."""

    def __init__(self, code: _Code) -> None:
        segment, settings = code.segment, code.settings
        first_constant = Context.BASES + 1 + len(segment.inputs) + len(segment.outputs)
        self.words = words = pages.allocate(8 * (first_constant + len(segment.constants))).view(np.int64)
        self._counters = pages.allocate(8 * int(segment.table[Header.COUNTER_ROW]) * (settings.threads + 1))
        self.address = words.ctypes.data
        self.table: np.ndarray | None = None
        self.addresses = 0, 0
        words[first_constant:] = [constant.ctypes.data for constant in segment.constants]
        words[Context.POOL], words[Context.COUNTERS] = code.pool.words.ctypes.data, self._counters.ctypes.data
        words[Context.FLUSH_DENORMALS], words[Context.SPINS] = settings.flush_denormals, _SPINS * settings.spinning

    def fit(self, table: np.ndarray, addresses: tuple[int, int]) -> None:
        self.words[Context.BASES], self.words[Context.SCRATCH] = addresses
        self.words[Context.TABLE] = table.ctypes.data
        self.table, self.addresses = table, addresses


class Launch:
    """A segment made ready for one set of sizes. Any number of threads may run it at once."""

    def __init__(self, code: _Code, table: np.ndarray) -> None:
        self._code, self._table, self._inputs, self._memory = code, table, code.segment.inputs, code.settings.memory
        header = table[: Header.WORDS].tolist()
        self._derived = table[header[Header.DERIVED] :].tolist()
        self._arena_bytes = header[Header.ARENA_BYTES]
        self._scratch_bytes = header[Header.THREADS] * header[Header.SCRATCH_BYTES]
        self._bytes, self._outputs = self._arena_bytes + self._scratch_bytes, []
        for output in code.segment.outputs:
            shape = tuple(resolve(size, self._derived) for size in output.shape)
            size = math.prod(shape) * output.dtype.itemsize
            self._outputs.append((shape, output.dtype, self._memory.outputs.allocator(size)))
            self._bytes += size
        self._is_large = self._bytes >= _LARGE_RUN

    def _require_memory(self, into: Sequence[np.ndarray | None] | None) -> None:
        """Check the total, since blocks that each fit in memory may not fit together."""
        memory = self._memory
        held = [*(workspace.arena for workspace in memory.workspaces[-1:]), *memory.outputs.idle.copy(), *(into or ())]
        resources.require_memory(self._bytes, sum(array.nbytes for array in held if array is not None))

    def run(
        self, slots: Slots, profile: list[Timing] | None = None, into: Sequence[np.ndarray | None] | None = None
    ) -> list[np.ndarray]:
        """Returns the outputs, in the arrays `into` where they fit. This is the hot path of every small model."""
        code, arrays, outputs = self._code, [], []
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
        try:
            context = code.idle.pop()
        except IndexError:
            context = _Context(code)
        workspaces = self._memory.workspaces
        try:
            workspace = workspaces.pop()
        except IndexError:
            workspace = _Workspace()
        if context.table is not self._table or context.addresses is not workspace.addresses:
            workspace.fit(self._arena_bytes, self._scratch_bytes)
            context.fit(self._table, workspace.addresses)
        flag = _current_cancellation()
        if flag is None and profile is None:
            stop = code.pool.launch(context.address, (*arrays, *outputs))
        else:
            with flag.watching(context.words) if flag else contextlib.nullcontext():
                stop = self._timed(context, (*arrays, *outputs), profile)
        if stop:
            cancellation.raise_from_handler(context.words)
        code.idle.append(context)
        workspaces.append(workspace)
        if stop:
            raise cancellation.cancelled() if stop == CANCELLED else InvalidArgument(code.segment.failures[stop - 1])
        return outputs

    def _timed(self, context: _Context, arrays: tuple[np.ndarray, ...], profile: list[Timing] | None) -> int:
        launch, steps = self._code.pool.launch, self._code.segment.steps
        if profile is None:
            return launch(context.address, arrays)
        clocks = np.zeros(len(steps) + 1, np.int64)
        context.words[Context.CLOCKS] = clocks.ctypes.data
        stop = launch(context.address, arrays)  # If an exception gets in here, the context is dropped.
        context.words[Context.CLOCKS] = 0
        spans, task_counts = itertools.pairwise(clocks.tolist()), step_rows(self._table)[:, Step.TASKS].tolist()
        for step, (start, end), tasks in zip(steps, spans, task_counts, strict=True):
            profile.append(Timing.of(step, self._derived, tasks, start / 1e9, (end - start) / 1e9))
        return stop


class LoadedSegment:
    """A segment as a step of a program. An array that is already in an output's slot is offered to hold it."""

    def __init__(self, segment: LinkedSegment, settings: Settings) -> None:
        self._slots = [output.slot for output in segment.outputs]
        code = _Code(segment, settings) if isinstance(segment, Segment) else settings.device.load(segment)
        self._sized = functools.lru_cache(REMEMBERED_SHAPES)(code.sized)

    def prepare(self, sizes: Sequence[int]) -> Launch:
        launch: Launch | None = self._sized(*sizes)
        if launch is None:
            raise Mismatch
        return launch

    def __call__(self, slots: dict[int, Any], sizes: list[int], profile: list[Timing] | None) -> None:
        outputs = self.prepare(sizes).run(slots, profile, list(map(slots.get, self._slots)))
        slots.update(zip(self._slots, outputs, strict=True))
