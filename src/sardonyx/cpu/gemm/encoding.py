"""Converts a product's rows to the format that its micro-kernel reads."""

from dataclasses import replace

from ...llvm.task_function import TaskFunction
from ...plan.kernels import Gemm
from ...plan.memory import Buffer, Storage, pitch
from ...symbolic.index import Index, ceil_div, dense_strides, minimum, product, round_up, unflatten
from .tile import Microkernel


def encoded_rows(microkernel: Microkernel, rows: tuple[Index, ...], depth: Index, scratch: bool = False) -> Buffer:
    """Allocates `rows` of `depth` values. The micro-kernel may keep scales after each row's values."""
    depth = microkernel.depth(depth)
    length = microkernel.row_length(depth)
    length = pitch(length, microkernel.row_type) if isinstance(length, int) else round_up(length, 32)
    storage = Storage("scratch" if scratch else "arena", microkernel.row_type, product(rows) * length)
    return Buffer(storage, (*rows, depth), dense_strides((*rows, length)))


def is_needed(kernel: Gemm, microkernel: Microkernel) -> bool:
    return not (kernel.is_encoded or microkernel.reads(kernel.runs[0].dtype))


def encoded(kernel: Gemm, microkernel: Microkernel) -> Gemm:
    """Returns the same product, on new memory for its encoded rows."""
    rows = encoded_rows(microkernel, kernel.runs[0].shape[:-1], sum(run.shape[-1] for run in kernel.runs))
    return replace(kernel, runs=(rows,), is_encoded=True, fill=microkernel.encoded_fill(kernel.fill))


def emit(k: TaskFunction, kernel: Gemm, microkernel: Microkernel, rows: Buffer, chunk: int) -> None:
    """Emits the step that fills `rows`, with `chunk` of them in each task."""
    shape, count = rows.shape[:-1], product(rows.shape[:-1])
    [number] = k.task([ceil_div(count, chunk)])
    for row in k.loop(number * chunk, minimum(number * chunk + chunk, count)):
        first = (*unflatten(k.let(row, count), shape), 0)
        microkernel.encode(k, [(k.pointer(run, first), run.shape[-1]) for run in kernel.runs], k.pointer(rows, first))
