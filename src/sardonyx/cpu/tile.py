"""The register tile behind every matrix product and convolution."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from ..plan.dtypes import BF16, F32, I16, I32, U32
from ..plan.index import Index
from ..plan.memory import CACHE_LINE
from .builder import Function, Lanes, Pointer, Variable
from .target import Target
from .values import Value, type_name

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
            return max(self.rows * vectors / _FMA_UNITS, loads / 2, _FMA_LATENCY + 1) + 0.05 * loads if vectors else 0

        panels, rest = divmod(columns, self.columns)
        last = self.vectors if rest and whole_panels else math.ceil(rest / self.lanes)
        split_lines = 1.04 if 4 * self.columns % CACHE_LINE and columns > self.columns else 1
        return math.ceil(rows / self.rows) * (panels * step(self.vectors) + step(last)) * split_lines


@functools.lru_cache(maxsize=1024)
def choose_tile(target: Target, rows: int, columns: int, whole_panels: bool = False, paired: bool = False) -> TileShape:
    """The fastest shape that leaves registers for a row of weights and one input. `paired` vectors are even."""
    rows, columns = max(rows, 1), max(columns, 1)
    shapes = [
        TileShape(r, v, target.lanes)
        for r in range(1, min(rows, _MAX_ROWS) + 1)
        for v in ((2, 4, 8) if paired else range(1, min(math.ceil(columns / target.lanes), 8) + 1))
        if r * v + (v if r > 1 else 1) + 1 <= target.registers
    ]
    return min(shapes, key=lambda shape: shape.cycles(rows, columns, whole_panels))


@dataclass(frozen=True)
class Prefetch:
    """Memory to ask for while summing: `rate` elements of it for each step of depth."""

    start: Pointer
    rate: int


class Tile:
    """Sums held in registers. A tile too small to keep the adders busy keeps several partial sums of each."""

    def __init__(self, k: Function, starts: Sequence[Sequence[Value]], shape: TileShape) -> None:
        self._k, lanes = k, shape.lanes
        ways = min(math.ceil(_FMA_LATENCY * _FMA_UNITS / (shape.rows * shape.vectors)), _UNROLL)
        self._partials = [
            [
                [Variable(k.zeros(start.dtype, lanes) if way else start.resized(lanes)) for start in row]
                for row in starts
            ]
            for way in range(ways)
        ]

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
        k, lanes, together = self._k, self._k.target.lanes, 2 if weights.dtype == I16 else 1

        def add(d: Index, way: int) -> None:
            partial = self._partials[way % len(self._partials)]
            vectors = [_weight_vector(weights + d * pitch, v, lanes) for v in range(len(partial[0]))]
            for row, totals in zip(rows, partial, strict=True):
                x = _words(row + d * step, 1).spread(lanes) if together > 1 else (row + d * step).load().spread(lanes)
                for total, vector in zip(totals, vectors, strict=True):
                    total.set(total.get() + _dot_pairs(x, vector) if together > 1 else x.fma(vector, total.get()))

        stride = _UNROLL * together
        unrolled = depth // stride * stride
        for d in k.loop(0, unrolled, stride):
            for prefetch in prefetches:
                for ahead in range(0, prefetch.rate * stride, CACHE_LINE // prefetch.start.dtype.itemsize):
                    (prefetch.start + d * prefetch.rate + ahead).prefetch()
            for i in range(_UNROLL):
                add(d + i * together, i)
        left = depth % stride // together
        for last in range(left) if isinstance(left, int) else k.loop(0, left):
            add(unrolled + last * together, 0)

    def totals(self) -> list[list[Value]]:
        rows = (zip(*ways, strict=True) for ways in zip(*self._partials, strict=True))
        return [[functools.reduce(Value.__add__, (part.get() for part in parts)) for parts in row] for row in rows]


def _words(pointer: Pointer, count: int) -> Value:
    """16-bit values, two to a lane."""
    return Pointer(pointer.address(), I32).load(Lanes(count))


def _dot_pairs(a: Value, b: Value) -> Value:
    """Each lane's two int16 products, summed. LLVM knows this form as one instruction."""
    k, width = a.function, 2 * a.width
    left, right = (k.pure(f"bitcast {x} to {type_name(I16, width)}", I16, width, x).cast(I32) for x in (a, b))
    return (left * right).shuffle(range(0, width, 2)) + (left * right).shuffle(range(1, width, 2))


def _weight_vector(row: Pointer, number: int, lanes: int) -> Value:
    if row.dtype == I16:
        return _words(row + 2 * number * lanes, lanes)
    if row.dtype != BF16:
        return (row + number * lanes).load(Lanes(lanes)).cast(F32)
    pair = Pointer((row + number // 2 * 2 * lanes).address(), U32).load(Lanes(lanes), invariant=True)
    return (pair & 0xFFFF0000 if number % 2 else pair << 16).bitcast(F32)
