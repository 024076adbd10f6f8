"""Turns kernels into steps: it has each one scheduled, packs its weights, and emits it."""

import functools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..codegen.schedule import Schedule
from ..codegen.weights import Weights
from ..llvm.task_function import Argument, Base, Offset, TaskFunction
from ..plan.fingerprint import Fingerprint
from ..plan.kernels import BlockWeights, Gemm, Kernel, LoopNest, Repeat, RowFusion, Stencil, TopKKernel, TreeWalkKernel
from ..plan.memory import Buffer, Storage
from ..processors.target import Target
from ..symbolic.index import Index
from . import scheduling
from .gemm import packing, tasks
from .gemm.winograd import filters
from .gemm.winograd import steps as winograd
from .kernels import loops, row_fusion, stencil, top_k, tree_walk
from .schedules import (
    GemmSchedule,
    LoopSchedule,
    RowFusionSchedule,
    StencilSchedule,
    TopKSchedule,
    TreeWalkSchedule,
    WinogradSchedule,
)


@dataclass(frozen=True)
class GeneratedStep:
    """Holds a function in LLVM IR, named `unnamed`, and how to call it."""

    text: str
    tasks: Index
    arguments: tuple[Argument, ...]
    scratch_bytes: Index
    label: str
    flops: Index
    origins: tuple[str, ...] = ()
    written: frozenset[Storage] = frozenset()  # It writes no other storage.
    iterations: Index = 1  # The `span` steps that end with this one are run this many times.
    span: int = 0
    schedule: str = ""
    cycles: float = 0

    @property
    def storages(self) -> list[Storage]:
        return [argument.storage for argument in self.arguments if isinstance(argument, Base)]


def generate_steps(
    kernels: Sequence[Kernel], target: Target, weights: Weights, optimizing: bool, fast: bool
) -> Iterator[GeneratedStep]:
    """Kernels that differ only in their memory, as a network's repeated layers do, are emitted once."""
    known: dict[Hashable, tuple[list[Storage], list[GeneratedStep]]] = {}
    choose = functools.partial(scheduling.choose, target=target, optimizing=optimizing, fast=fast)

    def generated(kernel: Kernel, schedule: Schedule) -> Iterator[GeneratedStep]:
        kernel, fills = _packed(kernel, schedule, weights)
        for fill in fills:
            yield from generated(fill, choose(fill))
        for k in _emit(kernel, schedule, target):
            step = GeneratedStep(k.module("unnamed"), k.tasks, tuple(k.arguments), k.scratch_bytes, k.label, k.flops)
            is_main = k.flops != 0 or k.label == schedule.label
            yield replace(step, schedule=str(schedule), cycles=schedule.cycles) if is_main else step

    for kernel in kernels:
        if isinstance(kernel, Repeat):
            *body, last = generate_steps(kernel.body, target, weights, optimizing, fast)
            yield from (*body, replace(last, iterations=kernel.iterations, span=len(body) + 1))
            continue
        if isinstance(kernel, Gemm):
            kernel = stencil.from_narrow_groups(kernel, target) or kernel
        # The values of constant weights take part in the choice, so that comes first for them.
        is_weighted = isinstance(kernel, Gemm) and isinstance(kernel.weights, np.ndarray | BlockWeights)
        if schedule := choose(kernel) if is_weighted or isinstance(kernel, Stencil) else None:
            kernel, _ = _packed(kernel, schedule, weights)
        mark = Fingerprint((kernel, schedule))
        if mark.key not in known:
            known[mark.key] = mark.storages, list(generated(kernel, schedule or choose(kernel)))
        storages, patterns = known[mark.key]
        yield from _rebound(patterns, dict(zip(storages, mark.storages, strict=True)), kernel)


def _rebound(steps: Sequence[GeneratedStep], moved: dict[Storage, Storage], kernel: Kernel) -> Iterator[GeneratedStep]:
    """Moves an equal kernel's steps to this one's memory. Working memory that an emitter added is made anew."""
    working = {x: replace(x) for step in steps for x in step.storages if x.place == "arena" and x not in moved}
    written, moved = frozenset([*working.values(), *(buffer.storage for buffer in kernel.targets)]), moved | working
    for step in steps:
        arguments = (
            replace(x, storage=moved.get(x.storage, x.storage)) if isinstance(x, Base | Offset) else x
            for x in step.arguments
        )
        yield replace(step, arguments=tuple(arguments), origins=kernel.origins, written=written)


def _packed(kernel: Kernel, schedule: Schedule, weights: Weights) -> tuple[Kernel, list[LoopNest]]:
    """Returns the kernel with its weights as the schedule reads them, and the loops that pack any at run time."""
    match kernel, schedule:
        case Gemm(weights=Buffer()), _:
            return kernel, []
        case Gemm() as layer, WinogradSchedule() as own:
            return filters.packed(layer, own, weights), []
        case Gemm() as layer, GemmSchedule(tile=tile) as own:
            originals = packing.pack_originals(layer, tile, weights) if tile.microkernel.needs_originals else None
            panels, fills = packing.pack(layer, tile, weights)
            layer = replace(tile.microkernel.adapted(layer), weights=panels, originals=originals)
            return replace(layer, skips_padding=own.skips_padding, ignores_denormals=own.ignores_denormals), fills
        case RowFusion() as chain, RowFusionSchedule() as own:
            packed = [_packed(*pair, weights) for pair in zip(chain.members, own.members, strict=True)]
            members = tuple(x for x, _ in packed if isinstance(x, LoopNest | Gemm))
            return replace(chain, members=members), [fill for _, fills in packed for fill in fills]
    return kernel, []


def _emit(kernel: Kernel, schedule: Schedule, target: Target) -> Iterable[TaskFunction]:
    match kernel, schedule:
        case _, LoopSchedule() as nest:
            return [loops.emit(nest, target)]
        case Gemm() as layer, GemmSchedule() as blocking:
            return tasks.emit(layer, blocking, target)
        case Gemm() as layer, WinogradSchedule() as algorithm:
            return winograd.emit(layer, algorithm, target)
        case RowFusion() as chain, RowFusionSchedule() as rows:
            return [row_fusion.emit(chain, rows, target)]
        case Stencil() as window, StencilSchedule() as pixels:
            return [stencil.emit(window, pixels, target)]
        case TopKKernel() as selection, TopKSchedule() as heaps:
            return [top_k.emit(selection, heaps, target)]
        case TreeWalkKernel() as forest, TreeWalkSchedule() as walks:
            return [tree_walk.emit(forest, walks, target)]
    raise AssertionError(f"{schedule.algorithm} is no schedule for a {type(kernel).__name__}")
