"""Run a stretch of kernels: size it for the run, give it memory, and launch it."""

import ctypes
import functools
import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..errors import Fail, InvalidArgument, RuntimeException
from . import pages
from .abi import CANCELLED, Context, Step
from .library import Library
from .pool import shared_pool
from .program import Number, Ref, Stretch

_REMEMBERED_SHAPES = 64
_SPINS = 10_000  # some tenths of a millisecond: enough to bridge back-to-back runs


class Mismatch(Exception):
    """The run is outside what the program was compiled for."""


@dataclass(frozen=True)
class Settings:
    threads: int = 1
    flush_denormals: bool = False
    spinning: bool = True


class Timing(NamedTuple):
    """One kernel of a profiled run."""

    label: str
    origins: tuple[str, ...]
    seconds: float
    flops: int
    bytes: int
    tasks: int


class _Sized:
    """A stretch's table and shapes for one set of sizes."""

    def __init__(self, stretch: Stretch, table: np.ndarray, derived: np.ndarray, settings: Settings) -> None:
        self.derived = derived.tolist()
        self.table = table.copy()
        self.table[stretch.patches[0]] = derived[stretch.patches[1]]
        self.tasks = self.table[Step.TASKS : len(stretch.steps) * Step.WORDS : Step.WORDS]
        self.threads = min(settings.threads, int(self.tasks.max(initial=1)))
        self.outputs = [(tuple(map(self.number, output.shape)), output.dtype) for output in stretch.outputs]
        self.arena_bytes = self.number(stretch.arena_bytes)

    def number(self, number: Number) -> int:
        return self.derived[number.position] if isinstance(number, Ref) else number


class _Context:
    """The memory that one run owns. It is kept for the next."""

    def __init__(self, stretch: Stretch, settings: Settings, pool: int) -> None:
        arrays = len(stretch.inputs) + len(stretch.outputs)
        row = -(-len(stretch.steps) // 16) * 16
        self.words = pages.allocate(8 * (Context.BASES + 1 + arrays + len(stretch.constants))).view(np.int64)
        self._counters = pages.allocate(8 * row * (settings.threads + 1))
        self._scratch = pages.allocate(stretch.scratch_bytes * settings.threads)
        self._arena = pages.allocate(0)
        self.address = self.words.ctypes.data
        self.sized: _Sized | None = None
        self.words[Context.BASES + 1 + arrays :] = [constant.ctypes.data for constant in stretch.constants]
        for field, value in {
            Context.STEPS: len(stretch.steps),
            Context.ARRAYS: arrays,
            Context.SCRATCH: self._scratch.ctypes.data,
            Context.SCRATCH_BYTES: stretch.scratch_bytes,
            Context.COUNTERS: self._counters.ctypes.data,
            Context.COUNTER_ROW: row,
            Context.FLUSH_DENORMALS: settings.flush_denormals,
            Context.SPINS: _SPINS if settings.spinning else 0,
            Context.POOL: pool,
        }.items():
            self.words[field] = value

    def fit(self, sized: _Sized) -> None:
        if len(self._arena) < sized.arena_bytes:
            self._arena = pages.allocate(sized.arena_bytes)
            self.words[Context.BASES] = self._arena.ctypes.data
        self.words[Context.TABLE], self.words[Context.THREADS] = sized.table.ctypes.data, sized.threads
        self.sized = sized


class NativeStretch:
    """A loaded stretch. Any number of threads may run it at once."""

    def __init__(self, stretch: Stretch, settings: Settings) -> None:
        self._stretch, self._settings = stretch, settings
        self._pool = shared_pool(stretch.scheduler)
        self._library = Library(stretch.code.values(), stretch.code) if stretch.code else None
        self._table = stretch.table.copy()
        self._sizer: Any = None
        if self._library:
            kernels = self._table[Step.KERNEL : len(stretch.steps) * Step.WORDS : Step.WORDS]
            kernels[:] = [self._library.address(stretch.kernels[kernel]) for kernel in kernels]
            if stretch.sizer:
                self._sizer = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)(
                    self._library.address(stretch.sizer)
                )
        self._idle: list[_Context] = []
        self._sized = functools.lru_cache(_REMEMBERED_SHAPES)(
            functools.partial(_size, stretch, self._table, self._sizer, settings)
        )

    def run(self, slots: dict[int, Any], sizes: list[int], profile: list[Timing] | None = None) -> None:
        stretch = self._stretch
        sized = self._sized(*sizes)
        if sized is None:
            raise Mismatch
        try:
            outputs = [pages.new_array(shape, dtype) for shape, dtype in sized.outputs]
        except (MemoryError, ValueError) as error:
            raise RuntimeException(f"cannot allocate the outputs: {error}") from error
        if self._pool.threads < sized.threads:
            self._pool.grow(sized.threads)
        try:
            context = self._idle.pop()
        except IndexError:
            context = _Context(stretch, self._settings, self._pool.address)
        if context.sized is not sized:
            context.fit(sized)
        arrays = (*[slots[slot] for slot in stretch.inputs], *outputs)
        stop = (
            self._pool.launch(context.address, arrays)
            if profile is None
            else self._timed(context, sized, arrays, profile)
        )
        self._idle.append(context)
        if stop:
            raise Fail("the run was cancelled") if stop == CANCELLED else InvalidArgument(stretch.failures[stop - 1])
        for output, array in zip(stretch.outputs, outputs, strict=True):
            slots[output.slot] = array

    def _timed(self, context: _Context, sized: _Sized, arrays: tuple[np.ndarray, ...], profile: list[Timing]) -> int:
        clocks = np.zeros((len(self._stretch.steps) + 1, 2), np.int64)
        context.words[Context.CLOCKS] = clocks.ctypes.data
        try:
            stop: int = self._pool.launch(context.address, arrays)
        finally:
            context.words[Context.CLOCKS] = 0
        spans = itertools.pairwise((clocks @ [10**9, 1]).tolist())
        for step, (start, end), tasks in zip(self._stretch.steps, spans, sized.tasks.tolist(), strict=True):
            profile.append(
                Timing(
                    step.label,
                    step.origins,
                    (end - start) / 1e9,
                    sized.number(step.flops),
                    sized.number(step.bytes),
                    tasks,
                )
            )
        return stop


def _size(stretch: Stretch, table: np.ndarray, sizer: Any, settings: Settings, *sizes: int) -> _Sized | None:
    given, derived = np.array(sizes, np.int64), np.empty(stretch.derived, np.int64)
    if sizer and not sizer(given.ctypes.data, derived.ctypes.data):
        return None
    return _Sized(stretch, table, derived, settings)
