"""Choose each kernel's algorithm, pack its weights, and generate its steps."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..codegen.weights import Weights
from ..llvm.task_function import Argument, Base, Offset, TaskFunction
from ..plan.fingerprint import Fingerprint
from ..plan.kernels import Gemm, Kernel, LoopNest, Repeat, RowFusion, Stencil, TopKKernel, TreeWalkKernel
from ..plan.memory import Storage
from ..processors.target import Target
from ..symbolic.dtypes import F32
from ..symbolic.index import Index, hint
from ..symbolic.index import product as product_of
from .denormals import may_ignore_denormals
from .gemm import packing, tasks
from .gemm.conditioning import examine
from .gemm.microkernels import choice as microkernels
from .gemm.tile import TileShape, choose_tile
from .gemm.winograd import choice as winograd_choice
from .gemm.winograd import steps as winograd
from .kernels import loops, stencil
from .kernels import row_fusion as rows
from .kernels import top_k as selection
from .kernels import tree_walk as descent

type Algorithm = TileShape | tuple[TileShape, ...] | winograd_choice.Choice | None


@dataclass(frozen=True)
class GeneratedStep:
    """A function in LLVM IR, named `unnamed`, and how to call it."""

    text: str
    tasks: Index
    arguments: tuple[Argument, ...]
    scratch_bytes: Index
    label: str
    flops: Index
    origins: tuple[str, ...] = ()
    written: frozenset[Storage] = frozenset()  # all that it may write, and maybe more
    iterations: Index = 1  # how many times the `span` steps that end with this one are run
    span: int = 0
    schedule: str = ""
    cycles: float = 0

    @property
    def storages(self) -> list[Storage]:
        return [argument.storage for argument in self.arguments if isinstance(argument, Base)]


def generate_steps(
    kernels: Sequence[Kernel], target: Target, weights: Weights, optimizing: bool, fast: bool
) -> Iterator[GeneratedStep]:
    known: dict[Hashable, tuple[list[Storage], list[GeneratedStep]]] = {}
    for planned in kernels:
        if isinstance(planned, Repeat):
            *body, last = generate_steps(planned.body, target, weights, optimizing, fast)
            yield from (*body, replace(last, iterations=planned.iterations, span=len(body) + 1))
            continue
        if optimizing and target.slow_denormals and may_ignore_denormals(planned):
            planned = replace(planned, ignores_denormals=True)
        for kernel, algorithm in _prepared(planned, target, weights, optimizing, fast):
            mark = Fingerprint((kernel, algorithm))
            if mark.key not in known:
                known[mark.key] = mark.storages, list(map(_finished, _functions(kernel, algorithm, target, weights)))
            storages, patterns = known[mark.key]
            yield from _rebound(patterns, dict(zip(storages, mark.storages, strict=True)), kernel)


def _finished(k: TaskFunction) -> GeneratedStep:
    return GeneratedStep(k.module("unnamed"), k.tasks, tuple(k.arguments), k.scratch_bytes, k.label, k.flops)


def _rebound(steps: Sequence[GeneratedStep], moved: dict[Storage, Storage], kernel: Kernel) -> Iterator[GeneratedStep]:
    """The steps of an equal kernel, on this one's memory. Working memory that a generator added is made anew."""
    working = {x: replace(x) for step in steps for x in step.storages if x.place == "arena" and x not in moved}
    written, moved = frozenset([*working.values(), *(buffer.storage for buffer in kernel.targets)]), moved | working
    for step in steps:
        arguments = (
            replace(x, storage=moved.get(x.storage, x.storage)) if isinstance(x, Base | Offset) else x
            for x in step.arguments
        )
        yield replace(step, arguments=tuple(arguments), origins=kernel.origins, written=written)


def _prepared(
    kernel: Kernel, target: Target, weights: Weights, optimizing: bool, fast: bool
) -> list[tuple[Kernel, Algorithm]]:
    """The kernels that pack operands, and last the kernel itself with its operands packed."""
    if isinstance(kernel, RowFusion):
        members = [_prepared(member, target, weights, optimizing, fast) for member in kernel.members]
        packed = tuple(x for *_, (x, _tile) in members if isinstance(x, LoopNest | Gemm))
        tiles = tuple(tile for *_, (_x, tile) in members if isinstance(tile, TileShape))
        return [*(step for member in members for step in member[:-1]), (replace(kernel, members=packed), tiles)]
    if not isinstance(kernel, Gemm):
        return [(kernel, None)]
    if narrow := stencil.from_narrow_groups(kernel, target):
        return [(narrow, None)]
    source, direct = kernel.weights, microkernels.candidates(kernel, target, optimizing, fast)
    examined = functools.cache(lambda: examine(source) if isinstance(source, np.ndarray) else None)
    if optimizing and (choice := winograd_choice.choose(kernel, direct[0], target, fast, examined)):
        return [(winograd_choice.packed(kernel, choice, weights), choice)]
    microkernel = microkernels.first_fitted(direct, kernel, examined)
    kernel = microkernel.adapted(kernel)
    if kernel.padded and isinstance(kernel.weights, np.ndarray) and kernel.runs[0].dtype == F32:
        kernel = replace(kernel, skips_padding=bool(np.isfinite(kernel.weights.sum())))
    tile = choose_tile(target, microkernel, _tuned_for(product_of(kernel.rows)), _tuned_for(kernel.columns))
    if kernel.window:  # the height is no part of the packed form, so it may suit the first run's image
        tile = tile.with_height_for(hint(product_of(kernel.rows)), target)
    if microkernel.needs_originals:
        kernel = replace(kernel, originals=packing.pack_originals(kernel, tile, weights))
    panels, fills = packing.pack(kernel, tile, weights)
    return [*((fill, None) for fill in fills), (replace(kernel, weights=panels), tile)]


def _tuned_for(size: Index) -> int:
    """A tile for a free size suits any that is large, so that weights keep one packed form whatever comes first."""
    return size if isinstance(size, int) else 2**10 * 3 * 5 * 7


def _functions(kernel: Kernel, algorithm: Algorithm, target: Target, weights: Weights) -> Iterator[TaskFunction]:
    match kernel, algorithm:
        case LoopNest() as nest, _:
            yield loops.generate(nest, target)
        case RowFusion() as chain, tuple() as tiles:
            yield rows.generate(chain, tiles, target, weights)
        case TopKKernel() as ranking, _:
            yield selection.generate(ranking, target)
        case TreeWalkKernel() as walk, _:
            yield descent.generate(walk, target)
        case Stencil() as window, _:
            yield stencil.generate(window, target, weights)
        case Gemm() as layer, winograd_choice.Choice() as choice:
            yield from winograd.generate(layer, choice, target, weights)
        case Gemm() as layer, TileShape() as tile:
            yield from tasks.generate(layer, tile, target, weights)
