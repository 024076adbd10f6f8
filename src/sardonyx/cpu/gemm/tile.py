"""The register tile behind every matrix product and convolution."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ...llvm.builder import Lanes, Pointer, Variable
from ...llvm.task_function import TaskFunction
from ...llvm.values import Value
from ...plan.kernels import BlockWeights, Gemm
from ...plan.memory import CACHE_LINE
from ...processors.target import Target
from ...symbolic.dtypes import BF16, BOOL, F32, I64, U32
from ...symbolic.index import Index
from .conditioning import Conditioning

type Run = tuple[Pointer, Index]  # so many adjacent values

_MAX_ROWS = 8  # each may need an address register
_WRITTEN_OUT = 16  # steps of depth, in a tile one vector wide
_FMA_LATENCY, _FMA_UNITS, _MOST_PARTIALS = 4, 2, 4


@dataclass(frozen=True)
class Microkernel:
    """How a tile holds and multiplies its operands. This one is for float32; `microkernels` has the others."""

    dtype: np.dtype = F32  # of packed weights
    row_type: np.dtype = F32  # rows of any other type are encoded first
    encodes: bool = False  # even rows of that type
    together: int = 1  # steps of depth in one instruction
    unroll: int = 4  # such instructions for each sum in one trip of the loop
    spare: int = 0  # registers that it needs besides sums and operands
    most_vectors: int = 8
    is_expanded: bool = False  # for many rows, a task turns its panels into floats first
    needs_originals: bool = False  # Some rows are multiplied by the plain weights.
    skips_zeros: bool = False  # Rows mostly fail the test of their data for being sparse, so their fallback does this.
    chain: int = 0  # If set, sums begin afresh after so many steps, which keeps their rounding errors small.
    speed: float = 1  # beside float32
    encoding_cycles: float = 0.07  # for each value

    def depth(self, given: Index) -> Index:
        """Of a tap, once it is encoded."""
        return given

    def row_length(self, depth: Index) -> Index:
        return depth

    def size(self, depth: Index, columns: int) -> Index:
        """The elements of packed weights in so many steps of a panel."""
        return depth * columns

    def overhead(self, depth: int, columns: int, lanes: int) -> float:
        """Cycles for each row, besides encoding and multiplying."""
        return 0

    def lanes(self, target: Target) -> int:
        """The columns in a vector."""
        return target.lanes

    def widths(self, vectors: int) -> Sequence[int]:
        """In vectors, of the tiles that suit a result so wide."""
        return (2, 4, 8) if self.dtype == BF16 else range(1, min(vectors, self.most_vectors) + 1)

    def registers(self, rows: int, vectors: int) -> int:
        return rows * vectors + (vectors if rows > 1 else 1) + 1 + self.spare

    def step_cycles(self, rows: int, vectors: int) -> float:
        """Of a tile, for one step of depth at the `speed` of float32."""
        loads = rows + vectors
        return max(rows * vectors / _FMA_UNITS, loads / 2, _FMA_LATENCY + 1) + 0.05 * loads

    def reads(self, dtype: np.dtype) -> bool:
        """Whether it takes rows of that type as they are."""
        return dtype == self.row_type and not self.encodes

    def fitted(self, conditioning: Callable[[], Conditioning | None]) -> Microkernel | None:
        """The form for the weights that `conditioning` examines, or None if it does not suit them."""
        return self

    def for_one_row(self) -> Microkernel:
        return self

    def adapted(self, kernel: Gemm) -> Gemm:
        """The kernel, with whatever undoes the encoding."""
        return kernel

    def panels(self, source: np.ndarray | BlockWeights, width: int, lanes: int) -> Iterator[np.ndarray]:
        assert isinstance(source, np.ndarray)
        return (self.pack(panel, lanes) for panel in panels_of(source, width))

    def pack(self, panel: np.ndarray, lanes: int) -> np.ndarray:
        """Weights of shape (..., depth, columns), in the order that they are read."""
        if self.dtype != BF16:
            return panel
        pairs = panel.reshape(-1, 2, lanes)  # each lane holds that lane of two neighbouring vectors
        return bfloat_words(pairs[:, 0], pairs[:, 1])

    def encode(self, k: TaskFunction, runs: Sequence[Run], target: Pointer) -> None:
        raise NotImplementedError

    def expand(self, k: TaskFunction, shape: TileShape, weights: Pointer, depth: Index, floats: Pointer) -> None:
        raise NotImplementedError

    def encoded_fill(self, fill: int) -> int:
        return fill

    def row_value(self, row: Pointer) -> Value:
        return row.load()

    def weight_vector(self, weights: Pointer, d: Index, pitch: int, number: int, lanes: int) -> Value:
        if self.dtype != BF16:
            return (weights + d * pitch + number * lanes).load(Lanes(lanes)).cast(F32)
        pair = (weights + d * pitch + number // 2 * 2 * lanes).of(U32).load(Lanes(lanes), invariant=True)
        return bfloat_half(pair, number % 2)

    def opened(self, start: Value, lanes: int) -> Value:
        """The register in which sums begin."""
        return start.resized(4 * lanes // start.dtype.itemsize)

    def closed(self, total: Value, lanes: int) -> Value:
        return total

    def dot(self, total: Value, x: Value, weights: Value) -> Value:
        return x.fma(weights, total)

    def add_step(self, tile: Tile, rows: Sequence[Pointer], weights: Pointer, d: Index, way: int) -> None:
        """Add the steps from `d` that go together to one set of partial sums. `rows` point at them."""
        shape = tile.shape
        vectors = [self.weight_vector(weights, d, shape.columns, v, shape.lanes) for v in range(tile.vectors)]
        for row, totals in zip(rows, tile.partials[way], strict=True):
            x = self.row_value(row).spread(vectors[0].width)
            for total, vector in zip(totals, vectors, strict=True):
                total.set(self.dot(total.get(), x, vector))

    def accumulate(
        self,
        tile: Tile,
        rows: Sequence[Pointer],
        step: Index,
        weights: Pointer,
        depth: Index,
        ahead: Sequence[Prefetch],
    ) -> None:
        def add(d: Index, way: int) -> None:
            self.add_step(tile, [row + d * step for row in rows], weights, d, way % len(tile.partials))

        k = tile.k
        if self.skips_zeros:
            for d in _steps_in_use(k, rows, depth, self.together):
                add(d, 0)
            return
        if self.chain:
            for start in k.loop(0, depth, self.chain):
                part = Tile(
                    k,
                    [[k.const(0, F32)] * tile.vectors] * len(rows),
                    replace(tile.shape, microkernel=replace(self, chain=0)),
                )
                later = weights + self.size(start, tile.shape.columns)
                part.accumulate(
                    [row + start * step for row in rows], step, later, self.chain, [x.after(start) for x in ahead]
                )
                for totals, parts in zip(tile.partials[0], part.totals(), strict=True):
                    for total, value in zip(totals, parts, strict=True):
                        total.set(total.get() + value)
            return
        unroll = self.unroll
        if isinstance(depth, int) and tile.vectors == 1 and 0 < depth // self.together <= _WRITTEN_OUT:
            unroll = depth // self.together  # a few trips would not repay stepping each row's pointer
        stride = unroll * self.together
        unrolled = depth // stride * stride
        for d in k.loop(0, unrolled, stride):
            for prefetch in ahead:
                for line in range(0, prefetch.rate * stride, CACHE_LINE):
                    (prefetch.after(d).start + line).prefetch()
            for i in range(unroll):
                add(d + i * self.together, i)
        left = depth % stride // self.together
        for last in range(left) if isinstance(left, int) else k.loop(0, left):
            add(unrolled + last * self.together, 0)


def _steps_in_use(k: TaskFunction, rows: Sequence[Pointer], depth: Index, together: int) -> Iterator[Index]:
    """A loop over those steps of depth, so many `together`, at which any of the rows is not zero."""
    for start in k.loop(0, depth, 32):
        lanes = Lanes(32) if depth % 32 == 0 else k.first_lanes(depth - start, 32)
        used = functools.reduce(Value.__or__, ((row + start).load(lanes).bitcast(U32) for row in rows)) << 1
        bits = k.effect(f"bitcast {~used.equals(0)} to i32", U32)
        steps = Variable(bits if together == 1 else (bits | bits >> 1) & 0x55555555)
        with k.repeat() as go_on:
            go_on((left := steps.get()) > 0)
            yield start + k.bind(k.call("llvm.cttz.i32", U32, 1, left, k.const(True, BOOL)).cast(I64), 32)
            steps.set(left & left - 1)


def bfloat_words(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Two arrays of floats that fit bfloat16, with one of each in a word."""
    return (low.view(U32) >> 16 | high.view(U32) & 0xFFFF0000).view(BF16)


def bfloat_half(words: Value, half: int) -> Value:
    return (words & 0xFFFF0000 if half else words << 16).bitcast(F32)


def panels_of(matrix: np.ndarray, width: int) -> Iterator[np.ndarray]:
    """Its columns, `width` at a time, the last filled up with zeros. Each is valid until the next is asked for."""
    panel = np.empty((*matrix.shape[:-1], width), matrix.dtype)
    for start in range(0, matrix.shape[-1], width):
        part = matrix[..., start : start + width]
        panel[..., : part.shape[-1]], panel[..., part.shape[-1] :] = part, 0
        yield panel


@dataclass(frozen=True)
class TileShape:
    rows: int
    vectors: int
    lanes: int
    microkernel: Microkernel = field(default_factory=Microkernel)

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes

    def cycles(self, rows: int, columns: int, whole_panels: bool = False) -> float:
        """For each step of depth, over a result of that size."""

        def step(vectors: int) -> float:
            return self.microkernel.step_cycles(self.rows, vectors) if vectors else 0

        panels, rest = divmod(columns, self.columns)
        last = self.vectors if rest and whole_panels else math.ceil(rest / self.lanes)
        split_lines = 1.04 if 4 * self.columns % CACHE_LINE and columns > self.columns > self.lanes else 1
        each = (panels * step(self.vectors) + step(last)) * split_lines / self.microkernel.speed
        return math.ceil(rows / self.rows) * each

    def with_height_for(self, rows: int, target: Target) -> TileShape:
        heights = [r for r in (self.rows, self.rows - 1, self.rows + 1) if 0 < r <= _MAX_ROWS]
        shapes = [
            replace(self, rows=r) for r in heights if self.microkernel.registers(r, self.vectors) <= target.registers
        ]
        return min(shapes, key=lambda shape: shape.cycles(rows, self.columns))


@functools.lru_cache(maxsize=1024)
def choose_tile(
    target: Target, microkernel: Microkernel, rows: int, columns: int, whole_panels: bool = False
) -> TileShape:
    """The fastest shape that leaves registers for a row of weights and one input."""
    rows, columns = max(rows, 1), max(columns, 1)
    shapes = [
        TileShape(r, v, microkernel.lanes(target), microkernel)
        for r in range(1, min(rows, _MAX_ROWS) + 1)
        for v in microkernel.widths(math.ceil(columns / microkernel.lanes(target)))
        if microkernel.registers(r, v) <= target.registers
    ]
    return min(shapes, key=lambda shape: shape.cycles(rows, columns, whole_panels))


def tallest(shape: TileShape, rows: int, target: Target) -> TileShape:
    """The tile of this width that is fastest over so many rows."""
    heights = (r for r in range(1, _MAX_ROWS + 1) if shape.microkernel.registers(r, shape.vectors) <= target.registers)
    return min((replace(shape, rows=r) for r in heights), key=lambda shape: shape.cycles(rows, shape.columns))


@dataclass(frozen=True)
class Prefetch:
    """Memory to ask for while summing: `rate` bytes for each step of depth."""

    start: Pointer
    rate: int

    def after(self, steps: Index) -> Prefetch:
        return Prefetch(self.start + steps * self.rate, self.rate)


class Tile:
    """Sums held in registers. A tile too small to keep the adders busy keeps several partial sums of each."""

    def __init__(self, k: TaskFunction, starts: Sequence[Sequence[Value]], shape: TileShape) -> None:
        self.k, self.shape, self.vectors = k, shape, len(starts[0])
        self.originals: Pointer | None = None  # These are the plain weights for the steps in hand.
        ways = min(math.ceil(_FMA_LATENCY * _FMA_UNITS / (shape.rows * shape.vectors)), _MOST_PARTIALS)
        opened = [[shape.microkernel.opened(x, shape.lanes) for x in row] for row in starts]
        self.partials = [
            [[Variable(k.zeros(x.dtype, x.width) if way else x) for x in row] for row in opened] for way in range(ways)
        ]

    def accumulate(
        self, rows: Sequence[Pointer], step: Index, weights: Pointer, depth: Index, ahead: Sequence[Prefetch] = ()
    ) -> None:
        """Add `rows[r][d * step]` times step `d` of a panel of `weights`, for each `d` below `depth`."""
        self.shape.microkernel.accumulate(self, rows, step, weights, depth, ahead)

    def add_scaled(
        self, sums: Sequence[Sequence[Value]], columns: Sequence[Value], rows: Sequence[Pointer] | None = None
    ) -> None:
        """Add `sums`, times a scale for each column and maybe one for each row."""
        for r, (totals, parts) in enumerate(zip(self.partials[0], sums, strict=True)):
            own = rows[r].load() if rows else None
            for total, part, scale in zip(totals, parts, columns[: self.vectors], strict=True):
                total.set(part.fma(scale, total.get()) if own is None else (part * scale).fma(own, total.get()))

    def take(self) -> list[list[Value]]:
        """The sums so far. They then begin again from zero."""
        totals = self.totals()
        for part in (part for way in self.partials for row in way for part in row):
            part.set(self.k.zeros(part.dtype, part.width))
        return totals

    def totals(self) -> list[list[Value]]:
        rows = (zip(*ways, strict=True) for ways in zip(*self.partials, strict=True))
        sums = [[functools.reduce(Value.__add__, (part.get() for part in parts)) for parts in row] for row in rows]
        return [[self.shape.microkernel.closed(total, self.shape.lanes) for total in row] for row in sums]
