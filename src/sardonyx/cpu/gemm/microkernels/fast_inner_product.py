"""Float32 products with fewer multiplications, for processors whose adders work beside their multipliers.

Winograd's inner product takes two steps of depth at once: `x0 w0 + x1 w1 = (x0 + w1)(x1 + w0) - x0 x1 - w0 w1`. The
last two terms are summed once for each row and each column. In each pair of steps the first or the second vector of a
tile stays plain, by turns, which keeps both kinds of unit busy.

Its error is a share of the operands' norms, so they are first made alike by powers of two: each step of depth, each
column, and each row. That changes no digit, so a tile with a row that fails the test of `conditioning` can multiply the
same operands plainly.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, override

import numpy as np

from ....llvm import dots
from ....llvm.builder import Lanes, Pointer, Variable
from ....llvm.task_function import TaskFunction
from ....llvm.values import Value
from ....processors.costs import Costs
from ....symbolic.dtypes import BF16, BOOL, F16, F32, I32, U32
from ....symbolic.index import Index, round_up, static
from ..conditioning import Conditioning, Gauge, power_of_two, reciprocal
from ..request import Request
from ..tile import Microkernel, Operands, Run, Tile, TileShape, bfloat_half, bfloat_words, registered
from .scaled_int16 import joined

_ROW_NOTES = 3  # A row ends in minus the sums of its even and its odd pairs' products (NaN if it fails), and its scale.
_NOTES = 2  # Each column of a tap ends in minus the sum of its paired products, and its scale.
_DEEPEST = 1 << 14  # A longer sum would have to be taken in blocks.


@dataclass(frozen=True)
class _TwoSteps(Microkernel):
    """Adds two steps of depth at once. In bfloat16, one word holds a column's weights for both."""

    together: int = 2
    unroll: int = 2
    pairing: bool = True

    def weight_pair(self, weights: Pointer, d: Index, pitch: int, column: Index, lanes: int) -> list[Value]:
        if self.dtype == F32:
            return [(weights + (d + i) * pitch + column).load(Lanes(lanes)) for i in (0, 1)]
        words = ((weights + d * pitch).of(U32) + column).load(Lanes(lanes))
        return [bfloat_half(words, i) for i in (0, 1)]

    @override
    def add_step(self, tile: Tile, rows: Sequence[Pointer], weights: Pointer, d: Index, way: int) -> None:
        shape, plain = tile.shape, d // 2 % 2
        pairs = [self.weight_pair(weights, d, shape.columns, v * shape.lanes, shape.lanes) for v in range(tile.vectors)]
        for row, totals in zip(rows, tile.partials[way], strict=True):
            x0, x1 = ((row + i).load().spread(shape.lanes) for i in (0, 1))
            # The plain vector goes first, so that the last sums may overwrite x0 and x1.
            for v in sorted(range(tile.vectors), key=lambda v: v != plain):
                total, (w0, w1) = totals[v], pairs[v]
                for a, b in [(x0, w0), (x1, w1)] if v == plain or not self.pairing else [(x0 + w1, x1 + w0)]:
                    total.set(dots.add_product(total.get(), a, b))


@registered
@dataclass(frozen=True)
class FastInnerProduct(Microkernel):
    encodes: bool = True
    encoding_cycles: float = 0.7
    tap_depth: int = 0
    pairing: bool = True
    conditioning: Conditioning | None = field(default=None, repr=False)  # Winograd's convolution applies its own.
    is_baseline: ClassVar[bool] = False

    @classmethod
    @override
    def offers(cls, request: Request) -> Iterator[Microkernel]:
        if request.target.costs.spare_adders and request.is_one_matrix and request.storage_type != F16:
            yield fast_inner_product(static(request.kernel.weights.shape[-2]), request.storage_type)

    @property
    @override
    def tests_rows(self) -> bool:
        return self.conditioning is not None

    @override
    def depth(self, given: Index) -> Index:
        return round_up(given, 2)

    @override
    def row_length(self, depth: Index) -> Index:
        return depth + _ROW_NOTES

    @override
    def size(self, depth: Index, columns: int) -> Index:
        return depth // self.tap_depth * (self.tap_depth + _NOTES * 4 // self.dtype.itemsize) * columns

    @override
    def overhead(self, depth: int, columns: int, lanes: int) -> float:
        return 3 * columns / lanes

    @override
    def widths(self, vectors: int) -> Sequence[int]:
        return range(1, min(vectors, 3) + 1)

    @override
    def registers(self, rows: int, vectors: int) -> int:
        return rows * vectors + 2 * vectors + 2 + 2 * (vectors > 2)

    @override
    def step_cycles(self, rows: int, vectors: int, costs: Costs) -> float:
        unpacking = vectors if self.dtype == BF16 else 0
        return max((rows * (vectors + 1) + unpacking) / 4, (rows + vectors) / 2, 4) + 0.115 * (rows + vectors)

    @override
    def for_one_row(self) -> Microkernel:
        return replace(self, pairing=False)

    @override
    def pack(self, panel: np.ndarray, lanes: int) -> np.ndarray:
        *_, depth, columns = panel.shape
        packed = np.zeros((panel.size // (depth * columns), self.tap_depth + _NOTES, columns), F32)
        weights = packed[:, :depth]
        weights[:] = (self.conditioning.balanced(panel) if self.conditioning else panel).reshape(weights.shape)
        packed[:, -1] = scales = _norms(weights)
        weights *= reciprocal(scales)[:, None]
        for parity in 0, 1:
            sums = np.einsum("tdc,tdc->tc", packed[:, 2 * parity : -2 : 4], packed[:, 2 * parity + 1 : -2 : 4])
            packed[:, -2] -= sums * (np.arange(columns) // lanes != parity)
        if self.dtype == F32:
            return packed
        words = bfloat_words(packed[:, :-2:2], packed[:, 1:-2:2])  # Scaling by powers of two has added no bits.
        return np.hstack([words, packed[:, -2:].view(BF16)])

    def annotate(self, k: TaskFunction, shape: TileShape, weights: Pointer, norms: Pointer, factor: Value) -> None:
        """Add the notes to a panel that was made at run time, from columns divided by `factor` times their `norms`."""
        lanes, sums = Lanes(shape.lanes), [Variable(k.zeros(F32, shape.lanes)) for _ in range(shape.vectors)]
        for d in k.loop(0, self.tap_depth, 2):
            for v, total in enumerate(sums):
                w0, w1 = _TwoSteps().weight_pair(weights, d, shape.columns, v * shape.lanes, shape.lanes)
                total.set(k.index(d // 2 % 2).equals(v).choose(total.get(), w0.fma(w1, total.get())))
        for v, total in enumerate(sums):
            notes = weights + self.tap_depth * shape.columns + v * shape.lanes
            notes.store(-total.get())
            (notes + shape.columns).store((norms + v * shape.lanes).load(lanes) * factor)

    @override
    def encode(self, k: TaskFunction, runs: Sequence[Run], target: Pointer) -> None:
        depth, width = self.tap_depth, (4 if k.target.registers > 16 or not self.conditioning else 2) * k.target.lanes
        source, gauge = joined(k, runs, depth), self.conditioning and Gauge(k, self.conditioning, width)
        squares, products = gauge.squares[0] if gauge else Variable(k.zeros(F32, width)), Variable(k.zeros(F32, width))
        for i, lanes in k.vector_loop(0, depth, width):
            x = (source + i).load(lanes)
            if gauge:
                x = gauge.balanced(x, i, lanes)
                (target + i).store(x)
            else:
                squares.set(x.padded(width).fma(x.padded(width), squares.get()))
            x = x.padded(width)
            products.set(x.fma(x.shuffle([lane ^ 1 for lane in range(width)]), products.get()))
        if not self.pairing:
            (target + depth + 2).store(k.const(1, F32))
            return
        square, fails = squares.get().fold("add"), gauge.row_fails() if gauge else k.const(False, BOOL)
        exponent = fails.choose(127, (square.bitcast(I32) >> 24) + 64) << 23  # It is that of the norm.
        gain = ((254 << 23) - exponent).bitcast(F32)
        for i, lanes in k.vector_loop(0, depth, width):
            (target + i).store(((target if gauge else source) + i).load(lanes) * gain)
        sums = products.get().fold("add", 4)
        (target + depth).store(fails.choose(np.nan, sums.shuffle([0, 2]) * -gain * gain))
        (target + depth + 2).store((fails | (square > 0)).choose(exponent.bitcast(F32), 0))

    @override
    def accumulate(self, tile: Tile, given: Operands) -> None:
        k, shape, ends = tile.k, tile.shape, [row + given.depth for row in given.rows]

        def notes(note: int) -> list[Value]:
            start = (given.weights + self.tap_depth * shape.columns).of(F32) + note * shape.columns
            return [(start + v * shape.lanes).load(Lanes(shape.lanes)) for v in range(tile.vectors)]

        sums = Tile(k, [[k.const(0, F32)] * tile.vectors] * len(ends), shape)
        plain = _TwoSteps(self.dtype, pairing=False)
        if not self.pairing:
            plain.accumulate(sums, given)
        else:
            even, odd = ([(end + parity).load() for end in ends] for parity in (0, 1))
            for is_direct in k.either(sum(even[1:], even[0]).is_nan()) if self.conditioning else [False]:
                if is_direct:
                    replace(plain, skips_zeros=True).accumulate(sums, given)
                    continue
                columns = notes(0)
                for r, v in itertools.product(range(len(ends)), range(tile.vectors)):
                    sums.partials[0][r][v].set(columns[v] + (odd[r], even[r], odd[r] + even[r])[v])
                _TwoSteps(self.dtype, chain=self.chain).accumulate(sums, given)
        tile.add_scaled(sums.totals(), notes(1), [end + 2 for end in ends])

    @override
    def fitted(self, request: Request) -> Microkernel | None:
        # Equal columns must give equal sums, but one may be multiplied plainly where the other is not.
        found = request.row_conditioning if self.tap_depth <= _DEEPEST else None
        return replace(self, conditioning=found) if found and not found.has_twins else None


def _norms(x: np.ndarray) -> np.ndarray:
    """Returns the norm of each column of each tap, rounded to a power of two."""
    squares = np.einsum("tdc,tdc->tc", x, x)
    if not ((squares > 1e-30) & (squares < 1e30)).all():
        squares = np.einsum("tdc,tdc->tc", x, x, dtype=np.float64)
    return power_of_two(np.sqrt(squares)).clip(max=2.0**126)


def fast_inner_product(depth: int, dtype: np.dtype = F32) -> FastInnerProduct:
    return FastInnerProduct(dtype, tap_depth=static(round_up(depth, 2)))
