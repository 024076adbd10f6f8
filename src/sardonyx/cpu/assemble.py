"""Compile a list of kernels into a stretch of a program."""

from __future__ import annotations

import hashlib
import itertools
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ..plan.guards import Guard
from ..plan.index import Index, Poly, hint
from ..plan.kernels import Kernel, Nest, Product, Stencil
from ..plan.memory import Storage, share_arena
from ..plan.tensor import Tensor
from ..runtime.abi import Step
from ..runtime.program import KernelInfo, Number, Output, Ref, Stretch
from . import loops, product, sizer, stencil, winograd
from .kernel import Argument, Base, Failure, Offset, TaskFunction
from .machine import compile_module, debug_level
from .scheduler import scheduler_code
from .target import Target
from .weights import Weights


@dataclass(frozen=True)
class Backend:
    """What the programs of one session share. Without `optimizing`, every convolution is direct."""

    target: Target
    optimizing: bool = True
    weights: Weights = field(default_factory=Weights)

    def _functions(self, kernel: Kernel) -> Iterator[TaskFunction]:
        match kernel:
            case Nest():
                yield loops.generate(kernel, self.target)
            case Stencil():
                yield stencil.generate(kernel, self.target, self.weights)
            case Product() if self.optimizing and (choice := winograd.choose(kernel, self.target)):
                yield from winograd.generate(kernel, choice, self.target, self.weights)
            case Product():
                yield from product.generate(kernel, self.target, self.weights)

    def assemble(self, kernels: Sequence[Kernel], outputs: Mapping[int, Tensor], guards: Sequence[Guard]) -> Stretch:
        linker = _Linker(self.target)
        steps = [linker.add_step(function, kernel.origins) for kernel in kernels for function in self._functions(kernel)]
        return linker.link(steps, outputs, guards, self.weights)


@dataclass(frozen=True)
class _Step:
    kernel: str
    tasks: Index
    arguments: tuple[Argument, ...]
    scratch_bytes: int
    info: KernelInfo

    @property
    def storages(self) -> list[Storage]:
        return [argument.storage for argument in self.arguments if isinstance(argument, Base)]


class _Linker:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._code: dict[str, bytes] = {}
        self._derived: dict[Index, int] = {}

    def _compile(self, text: str) -> str:
        """Functions are named by their text, so equal ones are compiled once."""
        name = "k" + hashlib.sha256(text.encode()).hexdigest()[:24]
        if name not in self._code:
            self._code[name] = compile_module(text.replace("@unnamed(", f"@{name}(", 1), self._target)
        return name

    def _number(self, size: Index) -> Number:
        return Ref(self._derived.setdefault(size, len(self._derived))) if isinstance(size, Poly) else int(size)

    def add_step(self, function: TaskFunction, origins: tuple[str, ...]) -> _Step:
        if debug_level() >= 2:
            print(f"{function.label}, {hint(function.tasks)} tasks: {', '.join(origins)}", file=sys.stderr)
        storages = {argument.storage for argument in function.arguments if isinstance(argument, Base)}
        moved = sum(storage.size * storage.dtype.itemsize for storage in storages)
        info = KernelInfo(function.label, origins, self._number(function.flops), self._number(moved))
        return _Step(self._compile(function.module("unnamed")), function.tasks, tuple(function.arguments), function.scratch_bytes, info)

    def link(self, steps: Sequence[_Step], outputs: Mapping[int, Tensor], guards: Sequence[Guard], weights: Weights) -> Stretch:
        storages = list(dict.fromkeys(storage for step in steps for storage in step.storages))
        regions, region_bytes = share_arena([step.storages for step in steps])
        *region_starts, arena_bytes = itertools.accumulate(region_bytes, initial=0)
        inputs = list(dict.fromkeys(storage.slot for storage in storages if storage.place == "slot" and storage.slot not in outputs))
        arrays = {storage: weights.plain(storage.array) for storage in storages if storage.array is not None}
        constants = {id(array): array for array in arrays.values()}
        slot_bases = {slot: base for base, slot in enumerate([*inputs, *outputs], 1)}
        constant_bases = {key: base for base, key in enumerate(constants, 1 + len(slot_bases))}
        failures: dict[str, int] = {}

        def word(argument: Argument) -> Index:
            match argument:
                case Base(storage):
                    return 0 if storage in regions else constant_bases[id(arrays[storage])] if storage in arrays else slot_bases[storage.slot]
                case Offset(storage, elements):
                    return elements * storage.dtype.itemsize + (region_starts[regions[storage]] if storage in regions else 0)
                case Failure(message):
                    return failures.setdefault(message, len(failures) + 1)
            return argument

        kernels = {name: number for number, name in enumerate(self._code)}
        rows: list[Index] = []
        arguments: list[Index] = []
        for step in steps:
            rows += kernels[step.kernel], step.tasks, len(steps) * Step.WORDS + len(arguments)
            arguments += map(word, step.arguments)
        words = [self._number(size) for size in rows + arguments]
        patches = [(place, number.position) for place, number in enumerate(words) if isinstance(number, Ref)]
        shapes = tuple(Output(slot, tensor.dtype, tuple(map(self._number, tensor.shape))) for slot, tensor in outputs.items())
        arena = self._number(arena_bytes)

        sizer_name = None
        if guards or self._derived:
            counts = dict.fromkeys(storage.size for storage in storages if isinstance(storage.size, Poly))
            function, result = sizer.generate(guards, list(self._derived), counts, self._target)
            sizer_name = self._compile(function.module("unnamed", result))
        return Stretch(
            code=self._code,
            scheduler=scheduler_code(self._target),
            kernels=tuple(kernels),
            sizer=sizer_name,
            derived=len(self._derived),
            table=np.array([0 if isinstance(number, Ref) else number for number in words], np.int64),
            patches=np.array(patches, np.int64).reshape(-1, 2).T,
            steps=tuple(step.info for step in steps),
            inputs=tuple(inputs),
            outputs=shapes,
            constants=tuple(constants.values()),
            arena_bytes=arena,
            scratch_bytes=max((step.scratch_bytes for step in steps), default=0),
            failures=tuple(failures),
        )
