"""The register tile behind every matrix product and convolution."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ..plan.index import Index
from ..plan.memory import CACHE_LINE
from .builder import Function, Lanes, Pointer, Variable
from .target import Target
from .values import Value

_UNROLL = 4
_MAX_ROWS = 8  # each may need an address register
_FMA_LATENCY, _FMA_UNITS = 4, 2


@dataclass(frozen=True)
class TileShape:
    rows: int
    vectors: int
    lanes: int

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes

    def cycles(self, rows: int, columns: int, whole_panels: bool = False) -> float:
        """For each step of depth, over a result of that size."""

        def step(vectors: int) -> float:
            loads = self.rows + vectors
            return max(self.rows * vectors / _FMA_UNITS, loads / 2, _FMA_LATENCY) + 0.05 * loads if vectors else 0

        panels, rest = divmod(columns, self.columns)
        last = self.vectors if rest and whole_panels else math.ceil(rest / self.lanes)
        split_lines = 1.04 if 4 * self.columns % CACHE_LINE and columns > self.columns else 1
        return math.ceil(rows / self.rows) * (panels * step(self.vectors) + step(last)) * split_lines


def choose_tile(target: Target, rows: int, columns: int, whole_panels: bool = False) -> TileShape:
    """The fastest shape that leaves registers for a row of weights and one input."""
    rows, columns = max(rows, 1), max(columns, 1)
    shapes = [
        TileShape(r, v, target.lanes)
        for r in range(1, min(rows, _MAX_ROWS) + 1)
        for v in range(1, min(math.ceil(columns / target.lanes), 8) + 1)
        if r * v + (v if r > 1 else 1) + 1 <= target.registers
    ]
    return min(shapes, key=lambda shape: shape.cycles(rows, columns, whole_panels))


@dataclass(frozen=True)
class Prefetch:
    """Memory to ask for while summing: `rate` elements of it for each step of depth."""

    start: Pointer
    rate: int


class Tile:
    """Sums held in registers: `totals[row][vector]`."""

    def __init__(self, k: Function, starts: Sequence[Sequence[Value]]) -> None:
        self._k = k
        self._totals = [[Variable(start.resized(k.target.lanes)) for start in row] for row in starts]

    def accumulate(
        self,
        rows: Sequence[Pointer],
        step: Index,
        weights: Pointer,
        pitch: Index,
        depth: Index,
        prefetches: Sequence[Prefetch] = (),
    ) -> None:
        """Add `rows[r][d * step] * weights[d * pitch + column]` for each `d` below `depth`."""
        k, lanes = self._k, self._k.target.lanes
        rows = [Pointer(row.address(), row.dtype) for row in rows] if len({row.base.name for row in rows}) > 1 else rows

        def add(d: Index) -> None:
            vectors = [(weights + d * pitch + v * lanes).load(Lanes(lanes)) for v in range(len(self._totals[0]))]
            for row, totals in zip(rows, self._totals, strict=True):
                x = (row + d * step).load().spread(lanes)
                for total, vector in zip(totals, vectors, strict=True):
                    total.set(x.fma(vector, total.get()))

        unrolled = depth // _UNROLL * _UNROLL
        for d in k.loop(0, unrolled, _UNROLL):
            for prefetch in prefetches:
                for ahead in range(0, prefetch.rate * _UNROLL, CACHE_LINE // weights.dtype.itemsize):
                    (prefetch.start + d * prefetch.rate + ahead).prefetch()
            for i in range(_UNROLL):
                add(d + i)
        left = depth % _UNROLL
        for last in range(left) if isinstance(left, int) else k.loop(0, left):
            add(unrolled + last)

    def totals(self) -> list[list[Value]]:
        return [[total.get() for total in row] for row in self._totals]
