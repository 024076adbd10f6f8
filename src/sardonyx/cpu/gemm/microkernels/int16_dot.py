"""Exact int32 sums of 8-bit codes, multiplied as int16."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import override

import numpy as np

from ....llvm import dots
from ....llvm.builder import Lanes, Pointer
from ....llvm.task_function import TaskFunction
from ....llvm.values import Value
from ....processors.costs import Costs
from ....processors.target import Target
from ....symbolic.dtypes import F32, I16, I32
from ....symbolic.index import Index
from ..request import Request
from ..tile import Microkernel, Run, registered


@registered
@dataclass(frozen=True)
class Int16Dot(Microkernel):
    """Holds both operands as int16, which fits any code less its zero point and never saturates."""

    dtype: np.dtype = I32
    row_type: np.dtype = I16
    together: int = 2
    spare: int = 1

    @classmethod
    @override
    def offers(cls, request: Request) -> Iterator[Microkernel]:
        if request.kernel.runs[0].dtype != F32:
            yield int16_dot_on(request.target)

    @override
    def step_cycles(self, rows: int, vectors: int, costs: Costs) -> float:
        if self.speed < 2:  # Without VNNI a sum waits only for an addition, which is quick.
            return (rows * vectors + 0.2 * (rows + vectors)) / 2
        return super().step_cycles(rows, vectors, costs)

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


def words_of(panel: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Turns (..., depth, columns) into (..., words, columns). A word holds neighbouring steps of depth as `dtype`."""
    *outer, depth, columns = panel.shape
    together = 4 // dtype.itemsize
    words = np.empty((*outer, depth // together, columns, together), dtype)
    for step in range(together):
        words[..., step] = panel[..., step::together, :]
    return words.view(I32)[..., 0]


def int16_dot_on(target: Target) -> Int16Dot:
    spare = 8 if target.architecture == "aarch64" else target.registers // 16  # Arm holds each operand in two halves.
    return Int16Dot(speed=target.pair_speed, spare=spare)
