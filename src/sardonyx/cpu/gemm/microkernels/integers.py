"""Exact int32 sums of 8-bit codes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import override

import numpy as np

from ....llvm import dots
from ....llvm.builder import Lanes, Pointer
from ....llvm.task_function import TaskFunction
from ....llvm.values import Value
from ....plan.kernels import Gemm
from ....plan.memory import constant
from ....processors.target import Target
from ....symbolic.dtypes import I16, I32, U8
from ....symbolic.index import Index
from ..tile import Microkernel, Run


@dataclass(frozen=True)
class Int16Dot(Microkernel):
    """Both operands as int16, which holds any code less its zero point and never saturates."""

    dtype: np.dtype = I32
    row_type: np.dtype = I16
    together: int = 2
    spare: int = 1

    @override
    def step_cycles(self, rows: int, vectors: int) -> float:
        # Without VNNI a sum waits only for an addition, which is quick.
        return (rows * vectors + 0.2 * (rows + vectors)) / 2 if self.speed < 2 else super().step_cycles(rows, vectors)

    @override
    def size(self, depth: Index, columns: int) -> Index:
        return depth // self.together * columns

    @override
    def pack(self, panel: np.ndarray, lanes: int) -> np.ndarray:
        return words_of(panel, np.dtype(f"i{4 // self.together}"))

    @override
    def encode(self, k: TaskFunction, runs: Sequence[Run], target: Pointer) -> None:
        [(source, count)] = runs
        for i, lanes in k.vector_loop(0, count, self.together * k.target.lanes):
            (target + i).store(self._encoded((source + i).load(lanes)), lanes)

    def _encoded(self, codes: Value) -> Value:
        return codes.cast(I16)

    @override
    def row_value(self, row: Pointer) -> Value:
        return row.of(I32).load()

    @override
    def weight_vector(self, weights: Pointer, d: Index, pitch: int, number: int, lanes: int) -> Value:
        return (weights + self.size(d, pitch) + number * lanes).load(Lanes(lanes))

    @override
    def dot(self, total: Value, x: Value, weights: Value) -> Value:
        return dots.add_pairs(total, x, weights)


@dataclass(frozen=True)
class Int8Dot(Int16Dot):
    """Both operands as bytes. Rows of the other signedness than the processor's are moved by 128."""

    together: int = 4
    shift: int = 0

    @override
    def adapted(self, kernel: Gemm) -> Gemm:
        if not self.shift:
            return kernel
        assert isinstance(kernel.weights, np.ndarray)
        excess = constant(self.shift * kernel.weights.sum(axis=(-3, -2), dtype=I32))
        return replace(kernel, start=kernel.start - excess[(*kernel.axes[: kernel.batch_rank], kernel.axes[-1])])

    @override
    def encoded_fill(self, fill: int) -> int:
        return fill + self.shift

    @override
    def _encoded(self, codes: Value) -> Value:
        return (codes.bitcast(U8) ^ 0x80).bitcast(self.row_type)

    @override
    def dot(self, total: Value, x: Value, weights: Value) -> Value:
        return dots.add_quads(total, x, weights)


def words_of(panel: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """(..., depth, columns) as (..., words, columns), each word holding neighbouring steps of depth as `dtype`."""
    *outer, depth, columns = panel.shape
    together = 4 // dtype.itemsize
    words = np.empty((*outer, depth // together, columns, together), dtype)
    for step in range(together):
        words[..., step] = panel[..., step::together, :]
    return words.view(I32)[..., 0]


def int16_dot_on(target: Target) -> Int16Dot:
    spare = 8 if target.architecture == "aarch64" else target.registers // 16  # Arm holds each operand in two halves
    return Int16Dot(speed=target.pair_speed, spare=spare)
