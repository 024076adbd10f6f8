"""Measures the core and its memory with small generated kernels."""

import ctypes
import functools
import itertools
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from sardonyx.llvm import dots
from sardonyx.llvm.builder import Function, Lanes, Pointer, Variable
from sardonyx.llvm.toolchain import compile_module
from sardonyx.llvm.values import POINTER, Value
from sardonyx.processors.target import Target
from sardonyx.runtime.system import pages
from sardonyx.runtime.system.library import Library
from sardonyx.symbolic.dtypes import F32, I64
from sardonyx.symbolic.index import Index

from .timing import Finding, fastest, interleaved, two_digits

_TRIPS, _UNROLL = 20_000, 8
_BEYOND_CACHES = 512 << 20
_LEAST_READ = 64 << 20  # Each thread reads this much in a trial, so that the threads' starts differ by little of it.
_READ_VECTORS = 8


class _Probe:
    """A native function of an array and a count, whose body `emit` writes."""

    def __init__(self, target: Target, emit: Callable[[Function, Pointer, Index], None]) -> None:
        k = Function(target, [POINTER, I64])
        emit(k, Pointer(k.parameters[0], F32), k.bind(k.parameters[1]))
        self._library = Library([compile_module(k.module("probe"), target)], ["probe"])
        self._function = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(self._library.address("probe"))

    def __call__(self, array: np.ndarray, count: int) -> None:
        self._function(array.ctypes.data, count)


def _pinned(x: Value) -> Value:
    """Passes a value through empty assembly, so that LLVM neither drops nor regroups what computes it."""
    k = x.function
    register = "r" if x.width == 1 else "w" if k.target.architecture == "aarch64" else "v"
    return k.effect(f'call {x.type} asm sideeffect "", "={register},0"({x}) nounwind memory(none)', x.dtype, x.width)


def _integer_chain(k: Function, data: Pointer, trips: Index) -> None:
    # The addend is a register, because some cores add small constants in no time.
    addend, total = data.of(I64).load(), Variable(k.const(0))
    for _ in k.loop(0, trips):
        for _ in range(_UNROLL):
            total.set(_pinned(total.get() + addend))


def _fma_chains(k: Function, data: Pointer, trips: Index, count: int, adding: bool) -> None:
    """With `adding`, each FMA is followed by an addition that nothing waits for."""
    left, right = (Variable((data + n).load().spread(k.target.lanes)) for n in (0, 1))
    totals = [Variable(_pinned(right.get())) for _ in range(count)]
    is_fused = k.target.architecture != "x86_64" or k.target.has("fma")
    for _ in k.loop(0, trips):
        for total in totals * _UNROLL:
            if not is_fused:  # LLVM would take a separate multiplication out of the loop.
                left.set(_pinned(left.get()))
            total.set(_pinned(dots.add_product(total.get(), left.get(), right.get())))
            if adding:
                _pinned(total.get() + right.get())


def _read(k: Function, data: Pointer, count: Index) -> None:
    lanes = k.target.lanes
    totals = [Variable(k.zeros(F32, lanes)) for _ in range(_READ_VECTORS)]
    for start in k.loop(0, count, _READ_VECTORS * lanes):
        for number, total in enumerate(totals):
            total.set(total.get() + (data + start + number * lanes).load(Lanes(lanes)))
    _pinned(functools.reduce(Value.__add__, (total.get() for total in totals)))


def _link_timer(target: Target, emit: Callable, factor: float = 1) -> Callable[[], float]:
    """Returns a trial that gives the seconds in which every chain advances by one instruction."""
    run = partial(_Probe(target, emit), np.array([factor, 0.5], F32), _TRIPS)
    return lambda: fastest(run) / (_TRIPS * _UNROLL)


def clock(target: Target, rounds: int) -> float:
    """Returns the cycles in a second. Each of a chain of dependent integer additions takes one."""
    return 1 / float(interleaved([_link_timer(target, _integer_chain)], 4 * rounds).min())


def measure(target: Target, hertz: float, threads: int, rounds: int) -> Iterator[Finding]:
    yield from _arithmetic(target, hertz, rounds)
    yield from _memory(target, hertz, threads, rounds)


def _arithmetic(target: Target, hertz: float, rounds: int) -> Iterator[Finding]:
    def chains(count: int, adding: bool = False, factor: float = 1) -> Callable[[], float]:
        return _link_timer(target, partial(_fma_chains, count=count, adding=adding), factor)

    count = target.registers - 4
    trials = chains(1), chains(count), chains(count, adding=True), chains(count, factor=1e-40)
    # Another thread on the same core halves these rates, so it takes many rounds to meet a moment without one.
    latency, plain, mixed, denormal = (interleaved(trials, 8 * rounds).min(0) * hertz).tolist()
    yield Finding("fma_latency", max(round(latency), 1), f"{latency:.2f} cycles for each of a chain of FMAs")
    yield Finding("fma_units", max(round(count / plain), 1), f"{count / plain:.2f} independent FMAs in a cycle")
    # The ratio is 1 with an adder for each multiplier, 1.33 if a third unit only adds, and 2 without any.
    yield Finding("spare_adders", mixed / plain < 1.25, f"an addition with each FMA takes {mixed / plain:.2f}x as long")
    yield Finding("slow_denormals", denormal / plain > 1.5, f"FMAs of denormals take {denormal / plain:.2f}x as long")


def _memory(target: Target, hertz: float, threads: int, rounds: int) -> Iterator[Finding]:
    # These are each thread's bytes, from twice its own cache to more than all threads could keep in a shared one.
    sizes = [2 * target.l2_bytes]
    while sizes[-1] * threads < _BEYOND_CACHES or len(sizes) < 4:
        sizes.append(2 * sizes[-1])
    shares = pages.allocate(threads * sizes[-1]).view(F32).reshape(threads, -1)
    shares.fill(1)
    probe, barrier = _Probe(target, _read), threading.Barrier(threads)

    def read(share: np.ndarray, size: int) -> float:
        count, passes = size // F32.itemsize, max(_LEAST_READ // size, 1)
        for _ in range(min(passes - 1, 3)):
            probe(share, count)
        barrier.wait()
        began = time.perf_counter()
        for _ in range(passes):
            probe(share, count)
        return passes * size / (time.perf_counter() - began) / hertz

    with ThreadPoolExecutor(threads) as pool:
        trials = [lambda size=size: min(pool.map(partial(read, size=size), shares)) for size in sizes]
        # Other tenants of a host share its cache and memory, so the typical round counts, and not the best.
        speeds = np.median(interleaved(trials, rounds), axis=0).tolist()

    cache, memory = speeds[0], speeds[-1]
    totals = [size * threads for size in sizes]
    curve = ", ".join(f"{speed:.3g} at {total / 2**20:g}" for speed, total in zip(speeds, totals, strict=True))
    yield Finding("memory_speed", two_digits(memory), f"every thread reads its share of {totals[-1] >> 20} MiB")
    yield Finding("shared_cache_speed", two_digits(cache), "every thread reads twice its second-level cache")
    if cache > 1.25 * memory:
        cached = len(list(itertools.takewhile(lambda speed: speed > (cache + memory) / 2, speeds)))
        # The other half is left to the kernel's other operands.
        how = f"half of the most that reads nearer to the cache's speed than to memory's ({curve} MiB)"
        yield Finding("shared_cache_bytes", totals[cached - 1] // 2, how)
