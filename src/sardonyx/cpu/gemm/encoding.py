"""A product's rows in the format that its tile reads."""

from __future__ import annotations

import math
from dataclasses import replace

from ...llvm.task_function import TaskFunction
from ...plan.kernels import Gemm
from ...plan.memory import Buffer, Storage, pitch
from ...processors.target import Target
from ...symbolic.index import Index, ceil_div, dense_strides, hint, minimum, product, round_up, unflatten
from .tile import Microkernel

_TASK_CYCLES = 4_000
_STEP_CYCLES, _PASS_CYCLES = 4_000, 0.1  # of another step, and for each value that passes through memory


def encoded_rows(microkernel: Microkernel, rows: tuple[Index, ...], depth: Index, scratch: bool = False) -> Buffer:
    """Room for `rows` of `depth` values. A row may be longer than its shape says."""
    depth = microkernel.depth(depth)
    length = microkernel.row_length(depth)
    length = pitch(length, microkernel.row_type) if isinstance(length, int) else round_up(length, 32)
    storage = Storage("scratch" if scratch else "arena", microkernel.row_type, product(rows) * length)
    return Buffer(storage, (*rows, depth), dense_strides((*rows, length)))


def is_needed(kernel: Gemm, microkernel: Microkernel) -> bool:
    return not (kernel.is_encoded or microkernel.reads(kernel.runs[0].dtype))


def pays_apart(kernel: Gemm, microkernel: Microkernel, blocks: int) -> bool:
    """Whether a step of its own beats each task encoding the rows that it reads, once for each block of panels."""
    once = hint(product(kernel.runs[0].shape[:-1]) * sum(run.shape[-1] for run in kernel.runs))
    repeatedly = blocks * hint(product((*kernel.batch, *kernel.rows)) * kernel.depth)
    return (repeatedly - once) * microkernel.encoding_cycles > _STEP_CYCLES + once * _PASS_CYCLES


def generate(kernel: Gemm, microkernel: Microkernel, target: Target) -> tuple[TaskFunction, Gemm]:
    """The step that encodes all rows, and the product of its result."""
    shape, depth = kernel.runs[0].shape[:-1], sum(run.shape[-1] for run in kernel.runs)
    rows, count = encoded_rows(microkernel, shape, depth), product(shape)
    k = TaskFunction(target, f"encode {hint(count)}x{hint(depth)}")
    chunk = math.ceil(_TASK_CYCLES / (hint(depth) * (microkernel.encoding_cycles + _PASS_CYCLES) + 10))
    [number] = k.task([ceil_div(count, chunk)])
    for row in k.loop(number * chunk, minimum(number * chunk + chunk, count)):
        first = (*unflatten(k.let(row, count), shape), 0)
        microkernel.encode(k, [(k.pointer(run, first), run.shape[-1]) for run in kernel.runs], k.pointer(rows, first))
    return k, replace(kernel, runs=(rows,), is_encoded=True, fill=microkernel.encoded_fill(kernel.fill))
