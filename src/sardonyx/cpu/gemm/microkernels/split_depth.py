"""Float32 products with too few columns to fill whole vectors. Each column takes several lanes, one for each step."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, override

import numpy as np

from ....llvm import dots
from ....llvm.builder import Lanes, Pointer
from ....llvm.values import Value
from ....processors.target import Target
from ....symbolic.index import Index, static
from ..request import Request
from ..tile import Microkernel, registered

_MOST_VECTORS = 3  # With more columns, little of the last vector is wasted.


@registered
@dataclass(frozen=True)
class SplitDepth(Microkernel):
    """A column's lanes are added up once, after all its `taps`."""

    taps: int = 1
    is_baseline: ClassVar[bool] = False

    @classmethod
    @override
    def offers(cls, request: Request) -> Iterator[Microkernel]:
        kernel, lanes = request.kernel, request.target.lanes
        if request.floats is not None and static(kernel.columns) < _MOST_VECTORS * lanes:
            common = math.gcd(lanes, *(static(run.shape[-1]) for run in kernel.runs))
            yield from (cls(together=n, speed=n, taps=kernel.taps) for n in (2, 4, 8, 16) if common % n == 0)

    @override
    def lanes(self, target: Target) -> int:
        return target.lanes // self.together

    @override
    def overhead(self, depth: int, columns: int, lanes: int) -> float:
        return math.ceil(columns * self.together / lanes) * (2 + 1.5 * math.log2(self.together)) / self.taps

    @override
    def pack(self, panel: np.ndarray, lanes: int) -> np.ndarray:
        *outer, depth, columns = panel.shape
        return panel.reshape(*outer, depth // self.together, self.together, columns).swapaxes(-1, -2)

    @override
    def row_value(self, row: Pointer) -> Value:
        width = row.base.function.target.lanes
        return row.load(Lanes(self.together)).shuffle([lane % self.together for lane in range(width)])

    @override
    def weight_vector(self, weights: Pointer, d: Index, pitch: int, number: int, lanes: int) -> Value:
        width = lanes * self.together
        return (weights + d * pitch + number * width).load(Lanes(width))

    @override
    def opened(self, start: Value, lanes: int) -> Value:
        first = start.resized(lanes).padded(2 * lanes)
        return first.shuffle([i if step == 0 else lanes for i in range(lanes) for step in range(self.together)])

    @override
    def closed(self, total: Value, lanes: int) -> Value:
        # At full width. LLVM would take x86's horizontal addition, which confines sums to half the registers.
        for bit in range(self.together.bit_length() - 1):
            total = dots.added(total, total.shuffle([lane ^ 1 << bit for lane in range(total.width)]))
        return total.shuffle(range(0, total.width, self.together))
