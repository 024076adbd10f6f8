"""The register tile behind every matrix product and convolution."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, override

import numpy as np

from ...llvm.builder import Lanes, Pointer, Variable
from ...llvm.task_function import TaskFunction
from ...llvm.values import Value
from ...plan.kernels import BlockWeights, Gemm
from ...plan.memory import CACHE_LINE
from ...processors.costs import Costs
from ...processors.target import Target
from ...symbolic.dtypes import BF16, BOOL, F32, I64, U32
from ...symbolic.index import Index
from .request import Request

type Run = tuple[Pointer, Index]  # A run is so many adjacent values.

_MOST_PARTIALS = 4

MICROKERNELS: list[type[Microkernel]] = []


def registered[Kind: type[Microkernel]](kind: Kind) -> Kind:
    """Makes a micro-kernel a candidate for every product, and subjects it to the tests of edge cases."""
    MICROKERNELS.append(kind)
    return kind


@registered
@dataclass(frozen=True)
class Microkernel:
    """Says how a tile holds and multiplies its operands. This one is for float32; `microkernels` has the others."""

    dtype: np.dtype = F32  # Packed weights have this type.
    row_type: np.dtype = F32  # Rows of any other type are encoded first.
    encodes: bool = False  # Even rows of that type are encoded.
    together: int = 1  # One instruction takes this many steps of depth.
    unroll: int = 4  # One trip of the loop has this many instructions for each sum.
    spare: int = 0  # It needs this many registers besides those for sums and operands.
    most_vectors: int = 8
    is_expanded: bool = False  # For many rows, a task turns its panels into floats first.
    needs_originals: bool = False  # Some rows are multiplied by the plain weights.
    skips_zeros: bool = False  # Rows mostly fail the test of their data for being sparse, so their fallback does this.
    chain: int = 0  # If set, sums begin afresh after so many steps, which keeps their rounding errors small.
    speed: float = 1  # It multiplies this many times as fast as plain float32.
    encoding_cycles: float = 0.07  # Encoding one value takes this long with vectors of 8 lanes.

    is_baseline: ClassVar[bool] = True  # Each product is offered one baseline, which suits any values.

    @classmethod
    def offers(cls, request: Request) -> Iterator[Microkernel]:
        """Yields the variants of this micro-kernel that can compute the product. The cost formula picks among them."""
        if request.kernel.runs[0].dtype == F32 and not isinstance(request.kernel.weights, BlockWeights):
            yield cls(request.storage_type)

    def depth(self, given: Index) -> Index:
        """Returns a tap's depth once it is encoded."""
        return given

    def row_length(self, depth: Index) -> Index:
        return depth

    def size(self, depth: Index, columns: int) -> Index:
        """Counts the elements of packed weights in so many steps of a panel."""
        return depth * columns

    def overhead(self, depth: int, columns: int, lanes: int) -> float:
        """Estimates the cycles for each row that go neither to encoding nor to multiplying."""
        return 0

    @property
    def tests_rows(self) -> bool:
        """Says whether a row that fails the test of its data changes how the rest of its tile is summed."""
        return False

    def row_scales(self, depth: int) -> int:
        """Counts the scales that encoding must find for a row."""
        return self.encodes

    def lanes(self, target: Target) -> int:
        """Counts the columns in a vector."""
        return target.lanes

    def widths(self, vectors: int) -> Sequence[int]:
        """Lists the widths, in vectors, of the tiles that suit a result so many `vectors` wide."""
        return (2, 4, 8) if self.dtype == BF16 else range(1, min(vectors, self.most_vectors) + 1)

    def registers(self, rows: int, vectors: int) -> int:
        return rows * vectors + (vectors if rows > 1 else 1) + 1 + self.spare

    def step_cycles(self, rows: int, vectors: int, costs: Costs) -> float:
        """Estimates a tile's cycles for one step of depth, before they are divided by `speed`."""
        loads = rows + vectors
        return max(rows * vectors / costs.fma_units, loads / 2, costs.fma_latency + 1) + 0.05 * loads

    def reads(self, dtype: np.dtype) -> bool:
        """Says whether it takes rows of that type as they are."""
        return dtype == self.row_type and not self.encodes

    def fitted(self, request: Request) -> Microkernel | None:
        """Returns the micro-kernel for these very weights, or None. It is asked only once it has won on cost."""
        return self

    def for_one_row(self) -> Microkernel:
        return self

    def adapted(self, kernel: Gemm) -> Gemm:
        """Returns the kernel with whatever must be added to its sums to undo the encoding."""
        return kernel

    def panels(self, source: np.ndarray | BlockWeights, width: int, lanes: int) -> Iterator[np.ndarray]:
        assert isinstance(source, np.ndarray)
        return (self.pack(panel, lanes) for panel in panels_of(source, width))

    def pack(self, panel: np.ndarray, lanes: int) -> np.ndarray:
        """Puts (..., depth, columns) weights in the order that they are read."""
        if self.dtype != BF16:
            return panel
        pairs = panel.reshape(-1, 2, lanes)  # Each word holds the same lane of two neighbouring vectors.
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
        """Returns the register in which sums begin. `closed` turns it into a result."""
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

    def accumulate(self, tile: Tile, given: Operands) -> None:
        """Adds the product of the `given` rows and weights to the tile."""

        def add(d: Index, way: int) -> None:
            rows = [row + d * given.step for row in given.rows]
            self.add_step(tile, rows, given.weights, d, way % len(tile.partials))

        k, depth = tile.k, given.depth
        if self.skips_zeros:
            for d in _steps_in_use(k, given.rows, depth, self.together):
                add(d, 0)
            return
        if self.chain:
            for start in k.loop(0, depth, self.chain):
                part = tile.product(replace(self, chain=0), given.part(start, self.chain, self, tile))
                for total, value in zip(itertools.chain(*tile.partials[0]), itertools.chain(*part), strict=True):
                    total.set(total.get() + value)
            return
        unroll = self.unroll
        if isinstance(depth, int) and tile.vectors == 1 and 0 < depth // self.together <= k.target.costs.unrolled_steps:
            unroll = depth // self.together  # A few trips would not repay stepping each row's pointer.
        stride = unroll * self.together
        unrolled = depth // stride * stride
        for d in k.loop(0, unrolled, stride):
            for prefetch in given.ahead:
                for line in range(0, prefetch.rate * stride, CACHE_LINE):
                    (prefetch.after(d).start + line).prefetch()
            for i in range(unroll):
                add(d + i * self.together, i)
        left = depth % stride // self.together
        for last in range(left) if isinstance(left, int) else k.loop(0, left):
            add(unrolled + last * self.together, 0)


def _steps_in_use(k: TaskFunction, rows: Sequence[Pointer], depth: Index, together: int) -> Iterator[Index]:
    """Loops over the steps of depth, one or two `together`, at which any of the rows is not zero."""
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
    """Packs two arrays of floats that fit bfloat16, with one of each in a word."""
    return (low.view(U32) >> 16 | high.view(U32) & 0xFFFF0000).view(BF16)


def bfloat_half(words: Value, half: int) -> Value:
    return (words & 0xFFFF0000 if half else words << 16).bitcast(F32)


def panels_of(matrix: np.ndarray, width: int) -> Iterator[np.ndarray]:
    """Yields `width` columns at a time, the last padded with zeros. Each is valid until the next is asked for."""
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

    @override
    def __str__(self) -> str:
        kind = type(self.microkernel)
        return f"{self.rows}x{self.columns} {self.microkernel.dtype if kind is Microkernel else kind.__name__}"


@dataclass(frozen=True)
class Prefetch:
    """Names memory to ask for while summing: `rate` bytes for each step of depth."""

    start: Pointer
    rate: int

    def after(self, steps: Index) -> Prefetch:
        return Prefetch(self.start + steps * self.rate, self.rate)


@dataclass(frozen=True)
class Operands:
    """A tile multiplies `rows[r][d * step]` by step `d` of a panel of `weights`, for each `d` below `depth`."""

    rows: Sequence[Pointer]
    weights: Pointer
    depth: Index
    step: Index = 1
    ahead: Sequence[Prefetch] = ()
    originals: Pointer | None = None  # These are the same steps of the plain weights, if the micro-kernel needs them.

    def part(self, start: Index, depth: Index, packing: Microkernel, tile: Tile) -> Operands:
        rows, ahead = [row + start * self.step for row in self.rows], [x.after(start) for x in self.ahead]
        return replace(
            self, rows=rows, weights=self.weights + packing.size(start, tile.shape.columns), depth=depth, ahead=ahead
        )


class Tile:
    """Holds sums in registers. A tile too small to keep the adders busy has several partial sums of each."""

    def __init__(self, k: TaskFunction, starts: Sequence[Sequence[Value]], shape: TileShape) -> None:
        self.k, self.shape, self.vectors = k, shape, len(starts[0])
        in_flight = k.target.costs.fma_latency * k.target.costs.fma_units
        ways = min(math.ceil(in_flight / (shape.rows * shape.vectors)), _MOST_PARTIALS)
        opened = [[shape.microkernel.opened(x, shape.lanes) for x in row] for row in starts]
        self.partials = [
            [[Variable(k.zeros(x.dtype, x.width) if way else x) for x in row] for row in opened] for way in range(ways)
        ]

    def product(self, microkernel: Microkernel, given: Operands, dtype: np.dtype = F32) -> list[list[Value]]:
        """Returns the sums of a fresh tile of the same shape."""
        zeros = [[self.k.const(0, dtype)] * self.vectors] * len(given.rows)
        microkernel.accumulate(fresh := Tile(self.k, zeros, replace(self.shape, microkernel=microkernel)), given)
        return fresh.totals()

    def add_scaled(
        self, sums: Sequence[Sequence[Value]], columns: Sequence[Value], rows: Sequence[Pointer] | None = None
    ) -> None:
        """Add `sums`, times a scale for each column and maybe one for each row."""
        for r, (totals, parts) in enumerate(zip(self.partials[0], sums, strict=True)):
            own = rows[r].load() if rows else None
            for total, part, scale in zip(totals, parts, columns[: self.vectors], strict=True):
                total.set(part.fma(scale, total.get()) if own is None else (part * scale).fma(own, total.get()))

    def take(self) -> list[list[Value]]:
        """Returns the sums so far, which then begin again from zero."""
        totals = self.totals()
        for part in (part for way in self.partials for row in way for part in row):
            part.set(self.k.zeros(part.dtype, part.width))
        return totals

    def totals(self) -> list[list[Value]]:
        rows = (zip(*ways, strict=True) for ways in zip(*self.partials, strict=True))
        sums = [[functools.reduce(Value.__add__, (part.get() for part in parts)) for parts in row] for row in rows]
        return [[self.shape.microkernel.closed(total, self.shape.lanes) for total in row] for row in sums]
