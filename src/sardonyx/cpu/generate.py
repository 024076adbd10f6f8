"""Choose each kernel's algorithm, pack its weights, and generate its steps."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..plan.fingerprint import Fingerprint
from ..plan.index import Index, hint
from ..plan.index import product as product_of
from ..plan.kernels import Kernel, Nest, Product, Ranking, Rows, Stencil
from ..plan.memory import Storage
from . import loops, product, selection, stencil, winograd
from .kernel import Argument, Base, Offset, TaskFunction
from .target import Target
from .tile import TileShape, choose_tile
from .weights import Weights

Algorithm = TileShape | winograd.Choice | None


@dataclass(frozen=True)
class GeneratedStep:
    """A function in LLVM IR, named `unnamed`, and how to call it."""

    text: str
    tasks: Index
    arguments: tuple[Argument, ...]
    scratch_bytes: int
    label: str
    flops: Index
    origins: tuple[str, ...] = ()
    written: frozenset[Storage] = frozenset()  # all that it may write, and maybe more

    @property
    def storages(self) -> list[Storage]:
        return [argument.storage for argument in self.arguments if isinstance(argument, Base)]


def generate_steps(
    kernels: Sequence[Kernel], target: Target, weights: Weights, optimizing: bool
) -> list[GeneratedStep]:
    steps: list[GeneratedStep] = []
    known: dict[Hashable, tuple[list[Storage], list[GeneratedStep]]] = {}
    for kernel, algorithm in (pair for planned in kernels for pair in _prepared(planned, target, weights, optimizing)):
        mark = Fingerprint((kernel, algorithm))
        if mark.key not in known:
            functions = _functions(kernel, algorithm, target, weights)
            known[mark.key] = (
                mark.storages,
                [
                    GeneratedStep(k.module("unnamed"), k.tasks, tuple(k.arguments), k.scratch_bytes, k.label, k.flops)
                    for k in functions
                ],
            )
        storages, patterns = known[mark.key]
        # Working memory that the generator added for itself is each layer's own too.
        moved = {
            storage: replace(storage) for step in patterns for storage in step.storages if storage.place == "arena"
        }
        working = [new for old, new in moved.items() if old not in storages]
        written = frozenset([*working, *(buffer.storage for buffer in kernel.targets)])
        moved.update(zip(storages, mark.storages, strict=True))
        for step in patterns:
            arguments = (
                replace(x, storage=moved.get(x.storage, x.storage)) if isinstance(x, Base | Offset) else x
                for x in step.arguments
            )
            steps.append(replace(step, arguments=tuple(arguments), origins=kernel.origins, written=written))
    return steps


def _prepared(kernel: Kernel, target: Target, weights: Weights, optimizing: bool) -> Iterator[tuple[Kernel, Algorithm]]:
    if not isinstance(kernel, Product):
        yield kernel, None
    elif optimizing and isinstance(kernel.weights, np.ndarray) and (choice := winograd.choose(kernel, target)):
        yield replace(kernel, weights=winograd.pack(kernel.weights, choice, weights)), choice
    else:
        tile = choose_tile(target, hint(product_of(kernel.rows)), hint(kernel.columns))
        panels, packing = product.pack(kernel, tile, weights)
        if packing:
            yield packing, None
        yield replace(kernel, weights=panels), tile


def _functions(kernel: Kernel, algorithm: Algorithm, target: Target, weights: Weights) -> Iterator[TaskFunction]:
    match kernel, algorithm:
        case Nest() as nest, _:
            yield loops.generate(nest, target)
        case Rows() as rows, _:
            yield loops.generate_rows(rows, target)
        case Ranking() as ranking, _:
            yield selection.generate(ranking, target)
        case Stencil() as window, _:
            yield stencil.generate(window, target, weights)
        case Product() as layer, winograd.Choice() as choice:
            yield from winograd.generate(layer, choice, target, weights)
        case Product() as layer, TileShape() as tile:
            yield product.generate(layer, tile, target, weights)
