"""Compile a list of kernels into a segment of a program."""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ..codegen import shape_function
from ..codegen.weights import Weights
from ..llvm.task_function import Argument, Base, Failure, Offset
from ..llvm.toolchain import Compiler, debug_level
from ..plan.kernels import Kernel
from ..plan.memory import CACHE_LINE, Storage, share_arena
from ..processors.target import Target
from ..runtime.abi import Step
from ..runtime.program import KernelInfo, Number, Output, Ref, Segment
from ..symbolic.guards import Guard
from ..symbolic.index import Index, Poly, hint, maximum
from ..tensors.tensor import Tensor
from .executor import executor_code
from .generate import GeneratedStep, generate_steps


@dataclass(frozen=True)
class Backend:
    """What the programs of one session share. Without `optimizing`, every convolution is direct.

    With `overlapping`, threads do not wait between steps that are independent. With `fast`, float32 products may
    be computed in int16.
    """

    target: Target
    optimizing: bool = True
    weights: Weights = field(default_factory=Weights)
    overlapping: bool = False
    fast: bool = False

    def assemble(self, kernels: Sequence[Kernel], outputs: Mapping[int, Tensor], guards: Sequence[Guard]) -> Segment:
        compiler, steps = Compiler(self.target), []
        for step in generate_steps(kernels, self.target, self.weights, self.optimizing, self.fast):
            compiler.add(step.text)
            steps.append(step)
        return _Linker(self.target, self.overlapping, compiler).link(steps, outputs, guards, self.weights)


def _margin(storage: Storage, room: Index) -> Index:
    """A storage lies in the middle of its region, so that each half of the threads keeps to its half of the memory.

    Writing a line that another core holds is as slow as reading it from there, however dead its contents are.
    """
    return (room - storage.size * storage.dtype.itemsize) // (2 * CACHE_LINE) * CACHE_LINE


def _overlaps(steps: Sequence[GeneratedStep], regions: Mapping[Storage, int]) -> list[bool]:
    """For each step, whether the next may begin before it ends.

    In a run of such steps, none writes memory that another uses. The arena is planned as for sequential steps, so
    overlapping only ever removes waits.
    """

    def places(storages: Iterable[Storage]) -> set[Hashable]:
        return {(x.place, regions.get(x, x.slot)) for x in storages if x.place in ("arena", "slot")}

    joins: list[bool] = []
    used: set[Hashable] = set()
    written: set[Hashable] = set()
    for step in steps:
        uses, writes = places(step.storages), places(step.written.intersection(step.storages) or step.storages)
        joins.append(uses.isdisjoint(written) and writes.isdisjoint(used))
        used, written = (used | uses, written | writes) if joins[-1] else (uses, writes)
    return [*joins[1:], False][: len(steps)]


class _Linker:
    def __init__(self, target: Target, overlapping: bool, compiler: Compiler) -> None:
        self._target, self._overlapping, self._compiler = target, overlapping, compiler
        self._derived: dict[Index, int] = {}

    def _number(self, size: Index) -> Number:
        return Ref(self._derived.setdefault(size, len(self._derived))) if isinstance(size, Poly) else int(size)

    def _describe(self, step: GeneratedStep) -> KernelInfo:
        if debug_level() >= 2:
            print(f"{step.label}, {hint(step.tasks)} tasks: {', '.join(step.origins)}", file=sys.stderr)
        moved = sum(storage.size * storage.dtype.itemsize for storage in step.storages)
        return KernelInfo(
            step.label, step.origins, self._number(step.flops), self._number(moved), step.schedule, step.cycles
        )

    def link(
        self, steps: Sequence[GeneratedStep], outputs: Mapping[int, Tensor], guards: Sequence[Guard], weights: Weights
    ) -> Segment:
        storages = list(dict.fromkeys(storage for step in steps for storage in step.storages))
        in_use = [step.storages for step in steps]
        repeated = [range(end - step.span, end) for end, step in enumerate(steps, 1) if step.span]
        for group in repeated:  # what one iteration uses, the next may read
            in_use[group[0]] = in_use[group[-1]] = [storage for number in group for storage in in_use[number]]
        regions, region_bytes = share_arena(in_use)
        *region_starts, arena_bytes = itertools.accumulate(region_bytes, initial=0)
        starts = {x: region_starts[n] + _margin(x, region_bytes[n]) for x, n in regions.items()}
        inputs = list(
            dict.fromkeys(
                storage.slot for storage in storages if storage.place == "slot" and storage.slot not in outputs
            )
        )
        arrays = {storage: weights.plain(storage.array) for storage in storages if storage.array is not None}
        constants = {id(array): array for array in arrays.values()}
        slot_bases = {slot: base for base, slot in enumerate([*inputs, *outputs], 1)}
        constant_bases = {key: base for base, key in enumerate(constants, 1 + len(slot_bases))}
        failures: dict[str, int] = {}

        def word(argument: Argument) -> Index:
            match argument:
                case Base(storage) if storage in arrays:
                    return constant_bases[id(arrays[storage])]
                case Base(storage):
                    return 0 if storage in regions else slot_bases[storage.slot]
                case Offset(storage, elements):
                    return starts.get(storage, 0) + elements * storage.dtype.itemsize
                case Failure(message):
                    return failures.setdefault(message, len(failures) + 1)
            return argument

        infos = tuple(map(self._describe, steps))
        names = [self._compiler.add(step.text) for step in steps]
        kernels = {name: number for number, name in enumerate(dict.fromkeys(names))}
        rows: list[Index] = []
        arguments: list[Index] = []
        overlaps = _overlaps(steps, regions) if self._overlapping else [False] * len(steps)
        for group in repeated:
            for number in (group[0] - 1, *group):
                overlaps[number] = False
        for name, step, overlap in zip(names, steps, overlaps, strict=True):
            rows += kernels[name], step.tasks, len(steps) * Step.WORDS + len(arguments), int(overlap)
            rows += step.iterations, step.span
            arguments += map(word, step.arguments)
        words = [self._number(size) for size in rows + arguments]
        patches = [(place, number.position) for place, number in enumerate(words) if isinstance(number, Ref)]
        shapes = tuple(
            Output(slot, tensor.dtype, tuple(map(self._number, tensor.shape))) for slot, tensor in outputs.items()
        )
        arena = self._number(arena_bytes)

        scratch = self._number(functools.reduce(maximum, dict.fromkeys([0, *(step.scratch_bytes for step in steps)])))

        shape_function_name = None
        if guards or self._derived:
            counts = dict.fromkeys(storage.size for storage in storages if isinstance(storage.size, Poly))
            function, result = shape_function.generate(guards, list(self._derived), counts, self._target)
            shape_function_name = self._compiler.add(function.module("unnamed", result))
        return Segment(
            code=self._compiler.finish(),
            executor=executor_code(self._target),
            kernels=tuple(kernels),
            shape_function=shape_function_name,
            derived=len(self._derived),
            table=np.array([0 if isinstance(number, Ref) else number for number in words], np.int64),
            patches=np.array(patches, np.int64).reshape(-1, 2).T,
            steps=infos,
            inputs=tuple(inputs),
            outputs=shapes,
            constants=tuple(constants.values()),
            arena_bytes=arena,
            scratch_bytes=scratch,
            failures=tuple(failures),
        )
