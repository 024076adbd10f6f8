"""Compile kernels into a segment that runs on the CPU: object code, and a table of steps for the executor."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from ..codegen.backend import TakeGuards
from ..codegen.linker import Linker
from ..codegen.weights import Weights
from ..llvm.task_function import Argument, Base, Failure, Offset
from ..llvm.toolchain import Compiler
from ..plan.kernels import Kernel
from ..plan.memory import CACHE_LINE, Storage
from ..processors.target import Target
from ..runtime.abi import Header, Step
from ..runtime.program import Number, Ref, Segment
from ..symbolic.index import Index, maximum, round_up
from ..tensors.tensor import Tensor
from .executor import executor_code
from .generate import GeneratedStep, generate_steps
from .python_shim import shim_code


@dataclass(frozen=True)
class CpuBackend:
    """One serves all the programs of a session, so that they share packed weights."""

    target: Target
    optimizing: bool = True  # Without it, every convolution is direct.
    weights: Weights = field(default_factory=Weights)
    overlapping: bool = False  # With it, threads do not wait between independent steps.
    fast: bool = False  # With it, float32 products may be computed in int16.
    rounds_float16 = False

    @property
    def host(self) -> Self:
        return self

    def supports(self, tensor: Tensor) -> bool:
        return True

    def compile(
        self, kernels: Sequence[Kernel], outputs: Mapping[int, Tensor], take_guards: TakeGuards
    ) -> Segment | None:
        if not (guards := take_guards()) and not outputs:
            return None
        compiler, names, steps = Compiler(self.target), [], []
        for step in generate_steps(kernels, self.target, self.weights, self.optimizing, self.fast):
            names.append(compiler.add(step.text))  # LLVM works on one while the next is generated.
            steps.append(step)
        loops = [range(end - step.span, end) for end, step in enumerate(steps, 1) if step.span]
        linker = Linker([step.storages for step in steps], outputs, self.weights, loops)
        *region_starts, arena_bytes = itertools.accumulate(linker.region_bytes, initial=0)
        starts = {x: region_starts[n] + _margin(x, linker.region_bytes[n]) for x, n in linker.regions.items()}
        slot_bases = {slot: base for base, slot in enumerate([*linker.inputs, *outputs], 1)}

        def word(argument: Argument) -> Number:
            match argument:
                case Base(storage) if storage in linker.constants:
                    return 1 + len(slot_bases) + linker.constants[storage]
                case Base(storage):
                    return 0 if storage in starts else slot_bases[storage.slot]
                case Offset(storage, elements):
                    return linker.number(starts.get(storage, 0) + elements * storage.dtype.itemsize)
                case Failure(message):
                    return linker.failure(message)
            return linker.number(argument)

        functions = {name: number for number, name in enumerate(dict.fromkeys(names))}
        overlaps = _overlaps(steps, loops, linker) if self.overlapping else [False] * len(steps)
        words: list[Number] = [0] * (Header.WORDS + len(steps) * Step.WORDS)
        for number, (name, step, overlap) in enumerate(zip(names, steps, overlaps, strict=True)):
            moved = sum(x.size * x.dtype.itemsize for x in step.storages)
            info = linker.describe(step.label, step.origins, step.tasks, step.flops, moved, step.schedule, step.cycles)
            row = functions[name], step.tasks, len(words), overlap, step.iterations, step.span
            start = Header.WORDS + number * Step.WORDS
            words[start : start + Step.WORDS] = *map(linker.number, row), info.flops, info.bytes
            words += map(word, step.arguments)
        scratch_bytes = functools.reduce(maximum, dict.fromkeys([0, *(step.scratch_bytes for step in steps)]))
        words[Header.ARENA_BYTES], words[Header.SCRATCH_BYTES] = map(linker.number, (arena_bytes, scratch_bytes))
        words[Header.STEPS], words[Header.ARRAYS], words[Header.DERIVED] = len(steps), len(slot_bases), len(words)
        words[Header.COUNTER_ROW] = linker.number(round_up(len(steps), 16))  # Threads share no cache line.
        patches = [(place, number.position) for place, number in enumerate(words) if isinstance(number, Ref)]
        words[Header.PATCH_COUNT] = len(patches)
        linked = linker.finish(guards, compiler)
        return Segment(
            **vars(linked),
            executor=(executor_code(self.target), shim_code(self.target)),
            kernels=tuple(functions),
            table=np.array([0 if isinstance(x, Ref) else x for x in words] + [0] * linked.derived, np.int64),
            patches=np.array(patches, np.int64),
        )


def _margin(storage: Storage, room: Index) -> Index:
    """A storage lies in the middle of its region, so that each half of the threads keeps to its half of the memory.

    Writing a line that another core holds is as slow as reading it from there, however dead its contents are.
    """
    return (room - storage.size * storage.dtype.itemsize) // (2 * CACHE_LINE) * CACHE_LINE


def _overlaps(steps: Sequence[GeneratedStep], loops: Sequence[range], linker: Linker) -> list[bool]:
    """Returns for each step whether the next may begin before it ends. Within a loop, none may."""
    overlaps, first_running = [False] * len(steps), 0
    writes = (step.written.intersection(step.storages) or step.storages for step in steps)
    for number, earlier in enumerate(linker.dependencies(writes)):
        if max(earlier, default=-1) >= first_running:
            first_running = number
        elif number and not any(loop.start <= number <= loop.stop for loop in loops):
            overlaps[number - 1] = True
    return overlaps
