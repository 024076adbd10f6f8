"""Weights of 2, 4 or 8 bits with a scale for each block of depth, which stay that small in memory.

A panel has, for each block, its words of codes, its scales, and its zero points unless one serves all. Field `f` of
byte `j` of a word is step `4 * f + j`, so that a shift and a mask leave four neighbouring steps.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import override

import numpy as np

from ....llvm import dots
from ....llvm.builder import Lanes, Pointer
from ....llvm.task_function import TaskFunction
from ....llvm.values import Value
from ....plan.kernels import BlockWeights
from ....processors.target import Target
from ....symbolic.dtypes import F16, F32, I8, I16, I32
from ....symbolic.index import Index
from ....tensors.contraction import BlockCodes
from ..request import Request, exact_type
from ..tile import Microkernel, Operands, Run, Tile, TileShape, registered

_CHUNK = 32  # So many activations share a scale. Their products with 4-bit codes sum within int16.


@dataclass(frozen=True)
class _Fields(Microkernel):
    """Multiplies float rows by one block's codes less their `zeros`, of which each vector has its own."""

    bits: int = 4
    zeros: tuple[Value, ...] = ()

    def field(self, weights: Pointer, d: Index, pitch: int, column: int, lanes: int, mask: int) -> Value:
        steps = 32 // self.bits
        word = (weights + d // steps * pitch + column).load(Lanes(lanes), invariant=True)
        shift = d % 4 * 8 + d % steps // 4 * self.bits
        return word if mask == -1 else (word >> shift) & mask

    @override
    def weight_vector(self, weights: Pointer, d: Index, pitch: int, number: int, lanes: int) -> Value:
        return self.field(weights, d, pitch, number * lanes, lanes, (1 << self.bits) - 1).cast(F32) - self.zeros[number]


@dataclass(frozen=True)
class _FieldBytes(_Fields):
    """Multiplies int8 rows by one chunk's codes."""

    together: int = 4

    @override
    def row_value(self, row: Pointer) -> Value:
        return row.of(I32).load()

    @override
    def weight_vector(self, weights: Pointer, d: Index, pitch: int, number: int, lanes: int) -> Value:
        mask = -1 if self.bits == 8 else 0x01010101 * ((1 << self.bits) - 1)
        return self.field(weights, d, pitch, number * lanes, lanes, mask)

    @override
    def dot(self, total: Value, x: Value, weights: Value) -> Value:
        if total.dtype == I16:
            return dots.added(total, dots.byte_pairs(weights, x))
        return dots.add_quads(total, weights, x)


@registered
@dataclass(frozen=True)
class BlockQuantized(Microkernel):
    """Takes float32 rows. For few rows it unpacks the weights in registers, and for many it expands each panel."""

    dtype: np.dtype = I32
    most_vectors: int = 4
    is_expanded: bool = True
    bits: int = 4
    block: int = 32
    scale_type: np.dtype = F32
    zero: np.dtype | float = 8  # This is the type of the zero points, or else the one value that all have.
    shift: int = 0  # It is subtracted from codes and zero points where the processor's bytes are signed.

    @classmethod
    @override
    def offers(cls, request: Request) -> Iterator[Microkernel]:
        weights = request.kernel.weights
        if isinstance(weights, BlockWeights) and type(offer := _for_codes(weights.codes, request.target)) is cls:
            yield offer

    @property
    def _tables(self) -> list[np.dtype]:
        return [self.scale_type, self.zero] if isinstance(self.zero, np.dtype) else [self.scale_type]

    @override
    def size(self, depth: Index, columns: int) -> Index:
        block_bytes = self.block * self.bits // 8 + sum(dtype.itemsize for dtype in self._tables)
        return depth // self.block * (block_bytes * columns // 4)

    @override
    def panels(self, source: np.ndarray | BlockWeights, width: int, lanes: int) -> Iterator[np.ndarray]:
        assert isinstance(source, BlockWeights)
        return (self._panel(source.codes, first, width) for first in range(0, len(source.codes.codes), width))

    def _panel(self, source: BlockCodes, first: int, width: int) -> np.ndarray:
        def part(table: np.ndarray) -> np.ndarray:
            rows = table[first : first + width]
            return np.pad(rows, [(0, width - len(rows)), (0, 0)])

        count, fields, mask = source.scales.shape[1], 8 // self.bits, (1 << self.bits) - 1
        given = part(source.codes).view(np.uint32)
        words = np.zeros_like(given)
        for step in range(4 * fields):
            words |= (given >> step * self.bits & mask) << (step % 4 * 8 + step // 4 * self.bits)
        words ^= np.uint32(self.shift * 0x01010101)
        tables = part(source.scales), part(source.zeros) - self.shift
        pieces = [words.T, *(table.T.astype(dtype) for table, dtype in zip(tables, self._tables, strict=False))]
        return np.hstack([np.ascontiguousarray(piece).reshape(count, -1).view(I32) for piece in pieces])

    def _columns(self, shape: TileShape, block: Pointer, table: int) -> list[Value]:
        """Loads a block's scales (table 0) or its zero points (table 1)."""
        if table == len(self._tables):
            return [block.base.function.const(self.zero, F32)] * shape.vectors
        start = (block + self.block * self.bits // 32 * shape.columns).of(self.scale_type) + table * shape.columns
        start = start.of(self._tables[table])
        return [(start + v * shape.lanes).load(Lanes(shape.lanes)).cast(F32) for v in range(shape.vectors)]

    @override
    def expand(self, k: TaskFunction, shape: TileShape, weights: Pointer, depth: Index, floats: Pointer) -> None:
        for start in k.loop(0, depth, self.block):
            block = weights + self.size(start, shape.columns)
            microkernel, scales = self._fields(shape, block), self._columns(shape, block, 0)
            for first in k.loop(0, self.block, microkernel.unroll):
                for d, v in itertools.product((first + i for i in range(microkernel.unroll)), range(shape.vectors)):
                    vector = microkernel.weight_vector(block, d, shape.columns, v, shape.lanes) * scales[v]
                    (floats + (start + d) * shape.columns + v * shape.lanes).store(vector)

    def _fields(self, shape: TileShape, block: Pointer) -> _Fields:
        return _Fields(unroll=32 // self.bits, bits=self.bits, zeros=tuple(self._columns(shape, block, 1)))

    @override
    def accumulate(self, tile: Tile, given: Operands) -> None:
        for start in tile.k.loop(0, given.depth, self.block):
            block = given.part(start, self.block, self, tile)
            sums = tile.product(self._fields(tile.shape, block.weights), block)
            tile.add_scaled(sums, self._columns(tile.shape, block.weights, 0))


@registered
@dataclass(frozen=True)
class BlockQuantizedInt8(BlockQuantized):
    """Rounds rows to int8. After a row come each chunk's scale and the sum of its codes, for the zero points."""

    row_type: np.dtype = I8
    is_expanded: bool = False
    encoding_cycles: float = 0.4
    sum_type: np.dtype = I32  # With int16, two sums share a word and are widened once for each chunk.

    @property
    def _chunk(self) -> int:
        return min(self.block, _CHUNK)

    @override
    def row_length(self, depth: Index) -> Index:
        return depth + 8 * (depth // self._chunk)

    @override
    def encode(self, k: TaskFunction, runs: Sequence[Run], target: Pointer) -> None:
        [(source, depth)], lanes = runs, Lanes(self._chunk)
        for number in k.loop(0, depth // lanes.width):
            x = (source + number * lanes.width).load(lanes)
            peak = abs(x).bitcast(I32).fold("max").bitcast(F32).max(2.0**-110)  # As an integer, NaN is the largest.
            codes = (x * (k.const(127, F32) / peak)).nearest().max(-128).min(127).cast(I8)
            (target + number * lanes.width).store(codes)
            halves = dots.byte_pairs(k.const(0x01010101, I32, lanes.width // 4), codes.regrouped(I32)).fold("add", 2)
            sums = -halves if self.sum_type == I16 else -halves.cast(I32).fold("add")
            notes = (target + depth).of(F32) + 2 * number
            notes.store(peak * (1 / 127))
            (notes + 1).of(self.sum_type).store(sums if isinstance(self.zero, np.dtype) else sums * int(self.zero))

    @override
    def accumulate(self, tile: Tile, given: Operands) -> None:
        k, chunk, rows, weights, depth = tile.k, self._chunk, given.rows, given.weights, given.depth
        shape = replace(tile.shape, microkernel=_FieldBytes(unroll=chunk // 4, bits=self.bits))
        for first in k.loop(0, depth, self.block):
            block = weights + self.size(first, shape.columns)
            for within in k.loop(0, self.block, chunk):
                start, codes = first + within, block + within * self.bits // 32 * shape.columns
                notes = [(row + depth).of(F32) + start // chunk * 2 for row in rows]
                sums = Tile(k, self._starts(tile, block, notes), shape)
                shape.microkernel.accumulate(sums, replace(given.part(start, chunk, self, tile), weights=codes))
                wide = [[dots.widened(x) if x.dtype == I16 else x for x in totals] for totals in sums.totals()]
                floats = [[x.cast(F32) for x in row] for row in wide]
                tile.add_scaled(floats, self._columns(tile.shape, block, 0), notes)

    def _starts(self, tile: Tile, block: Pointer, notes: Sequence[Pointer]) -> list[list[Value]]:
        sums = [(note + 1).of(I32).load().spread(tile.shape.lanes).regrouped(self.sum_type) for note in notes]
        if not isinstance(self.zero, np.dtype):
            return [[total] * tile.vectors for total in sums]
        zeros = [zero.cast(I32) for zero in self._columns(tile.shape, block, 1)[: tile.vectors]]
        zeros = [(zero | zero << 16).regrouped(I16) if self.sum_type == I16 else zero for zero in zeros]
        return [[total * zero for zero in zeros] for total in sums]


def _for_codes(source: BlockCodes, target: Target) -> BlockQuantized:
    zeros = source.zeros
    in_bytes = source.coarse and bool(((zeros >= 0) & (zeros < 1 << source.bits) & (zeros % 1 == 0)).all())
    shift = 128 if in_bytes and source.bits == 8 and target.byte_dot == "signed" else 0
    uniform = (zeros == zeros.flat[0]).all()
    zero = float(zeros.flat[0]) - shift if uniform else F16 if in_bytes else exact_type(zeros)
    kind = BlockQuantizedInt8 if in_bytes else BlockQuantized
    scale_type = exact_type(source.scales)
    microkernel = kind(bits=source.bits, block=source.block, scale_type=scale_type, zero=zero, shift=shift)
    if not isinstance(microkernel, BlockQuantizedInt8):
        return microkernel
    if target.byte_dot:
        return replace(microkernel, speed=3, spare=target.registers // 4)
    microkernel = replace(microkernel, spare=target.registers - 16)  # With only 16 registers, none can be spared.
    return replace(microkernel, sum_type=I16, speed=1.7) if source.bits < 8 else replace(microkernel, speed=1.2)
