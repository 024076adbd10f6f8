"""Float32 products with fewer multiplications, for processors whose adders work beside their multipliers.

Winograd's inner product takes two steps of depth at once: `x0 w0 + x1 w1 = (x0 + w1)(x1 + w0) - x0 x1 - w0 w1`. The
last two terms are summed once for each row and each column. In each pair of steps the first or the second vector of a
tile stays plain, by turns, which keeps both kinds of unit busy.

Its error is a share of the operands' norms, so they are first made alike by powers of two: each step of depth (the
balance), each column, and each row. For dense weights the error is then that of a plain sum, within a small factor.
A row that is not finite, or too large or small to square, sends its tile through the plain loop.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import override

import numpy as np

from ...plan.dtypes import BF16, F32, I32, U32
from ...plan.index import Index, hint, round_up
from ...plan.memory import Buffer, constant
from .. import dots
from ..builder import Lanes, Pointer, Variable
from ..kernel import TaskFunction
from ..tile import Form, Prefetch, Run, Tile, bfloat_half, bfloat_words
from ..values import Value
from .scaled import joined

_ROW_NOTES = 3  # after a row: minus the sums of its even and its odd pairs' products, and its scale
_NOTES = 2  # after each column of a tap: minus the sum of its crossed pairs' products, and its scale
_SMALL, _FEW = 2.0**-8, 1 / 8  # in a dense column, few weights are that small beside the typical one


@dataclass(frozen=True)
class _TwoSteps(Form):
    """In BF16, a word holds a column's weights for both steps."""

    together: int = 2
    unroll: int = 2
    crossing: bool = True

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
            for v in sorted(range(tile.vectors), key=lambda v: v != plain):  # the last sums overwrite x0 and x1
                total, (w0, w1) = totals[v], pairs[v]
                for a, b in [(x0, w0), (x1, w1)] if v == plain or not self.crossing else [(x0 + w1, x1 + w0)]:
                    total.set(dots.add_product(total.get(), a, b))


@dataclass(frozen=True)
class Crossed(Form):
    encodes: bool = True
    encoding_cycles: float = 0.7
    tap_depth: int = 0
    crossing: bool = True
    balance: Buffer | None = field(default=None, repr=False)  # what each step of a row is multiplied by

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
    def step_cycles(self, rows: int, vectors: int) -> float:
        unpacking = vectors if self.dtype == BF16 else 0
        return max((rows * (vectors + 1) + unpacking) / 4, (rows + vectors) / 2, 4) + 0.115 * (rows + vectors)

    @override
    def for_one_row(self) -> Form:
        return replace(self, crossing=False)

    @override
    def pack(self, panel: np.ndarray, lanes: int) -> np.ndarray:
        assert self.balance is not None and self.balance.storage.array is not None
        *_, depth, columns = panel.shape
        taps, balance = panel.reshape(-1, depth, columns), self.balance.storage.array[:depth, None]
        packed = np.zeros((len(taps), self.tap_depth + _NOTES, columns), F32)
        weights = np.multiply(taps, _inverse(balance), out=packed[:, :depth])
        packed[:, -1] = scales = _norms(weights)
        weights *= _inverse(scales)[:, None]
        for parity in 0, 1:
            sums = np.einsum("tdc,tdc->tc", packed[:, 2 * parity : -2 : 4], packed[:, 2 * parity + 1 : -2 : 4])
            packed[:, -2] -= sums * (np.arange(columns) // lanes != parity)
        if self.dtype == F32:
            return packed
        words = bfloat_words(packed[:, :-2:2], packed[:, 1:-2:2])  # scaling by powers of two has kept them short
        return np.hstack([words, packed[:, -2:].view(BF16)])

    @override
    def encode(self, k: TaskFunction, runs: Sequence[Run], target: Pointer) -> None:
        assert self.balance is not None
        depth, width = self.tap_depth, 4 * k.target.lanes
        source, balance = joined(k, runs, depth), k.pointer(self.balance, [0])
        squares, products = Variable(k.zeros(F32, width)), Variable(k.zeros(F32, width))
        for i, lanes in k.vector_loop(0, depth, width):
            x = (source + i).load(lanes) * (balance + i).load(lanes)
            (target + i).store(x)
            if self.crossing:
                x = x.padded(width)
                squares.set(x.fma(x, squares.get()))
                products.set(x.fma(x.shuffle([lane ^ 1 for lane in range(width)]), products.get()))
        if not self.crossing:
            (target + depth + 2).store(k.const(1, F32))
            return
        square = squares.get().fold("add")
        in_range = (square > 1e-28) & (square < 1e37)
        half = in_range.choose((square.bitcast(I32) >> 24) + 64, 127) << 23  # the exponent of the norm
        gain = ((254 << 23) - half).bitcast(F32)
        for i, lanes in k.vector_loop(0, depth, width):
            (target + i).store((target + i).load(lanes) * gain)
        sums = products.get()
        while sums.width > 4:
            sums = sums.shuffle(range(sums.width // 2)) + sums.shuffle(range(sums.width // 2, sums.width))
        (target + depth).store(sums.shuffle([0, 2]) * -(gain * gain))
        (target + depth + 2).store(half.bitcast(F32))
        with k.when(~in_range):
            bits = Variable(k.zeros(I32, k.target.lanes))
            for i, lanes in k.vector_loop(0, depth, k.target.lanes):
                bits.set(bits.get() | (target + i).load(lanes).bitcast(I32).resized(bits.width))
            is_zero = (bits.get().fold("or") << 1).equals(0)
            (target + depth).store(is_zero.choose(k.const(0, F32), np.nan))
            (target + depth + 2).store((~is_zero).cast(F32))

    def _notes(self, weights: Pointer, pitch: int, note: int, column: Index, lanes: int) -> Value:
        return ((weights + self.tap_depth * pitch).of(F32) + note * pitch + column).load(Lanes(lanes))

    @override
    def accumulate(
        self,
        tile: Tile,
        rows: Sequence[Pointer],
        step: Index,
        weights: Pointer,
        depth: Index,
        ahead: Sequence[Prefetch],
    ) -> None:
        k, shape = tile.k, tile.shape

        def notes(note: int) -> list[Value]:
            return [
                self._notes(weights, shape.columns, note, v * shape.lanes, shape.lanes) for v in range(tile.vectors)
            ]

        sums = Tile(k, [[k.const(0, F32)] * tile.vectors] * len(rows), shape)
        if not self.crossing:
            _TwoSteps(self.dtype, crossing=False).accumulate(sums, rows, 1, weights, depth, ahead)
        else:
            even, odd = ([(row + depth + parity).load() for row in rows] for parity in (0, 1))
            is_doubtful = sum(even[1:], even[0]).is_nan()
            for branch in k.either(is_doubtful):
                if branch:
                    _TwoSteps(self.dtype, unroll=1, crossing=False).accumulate(sums, rows, 1, weights, depth, ())
                    continue
                columns = notes(0)
                for r, v in itertools.product(range(len(rows)), range(tile.vectors)):
                    sums.partials[0][r][v].set(columns[v] + (odd[r], even[r], odd[r] + even[r])[v])
                _TwoSteps(self.dtype).accumulate(sums, rows, 1, weights, depth, ahead)
        tile.add_scaled(sums.totals(), notes(1), [row + depth + 2 for row in rows])

    @override
    def weight_at(self, weights: Pointer, d: Index, pitch: int, column: Index, lanes: int) -> Value:
        assert self.balance is not None
        k = weights.base.function
        assert isinstance(k, TaskFunction)
        scale = self._notes(weights, pitch, 1, column, lanes) * k.pointer(self.balance, [d]).load()
        return super().weight_at(weights, d, pitch, column, lanes) * scale

    @override
    def fitted(self, weights: np.ndarray) -> Form | None:
        """With the balance for (taps, depth, columns) weights, unless they are sparse, whole, extreme or repeated."""
        matrix = weights.reshape(-1, *weights.shape[-2:])
        _, depth, columns = matrix.shape
        if not 1e-12 < max(matrix.max(), -matrix.min()) < 1e12 or not (matrix[0, :8, :8] % 1).any():
            return None
        sizes = np.square(matrix[0])
        for tap in matrix[1:]:  # NumPy sums slowly over a short axis that lies innermost
            sizes += np.square(tap)
        totals = sizes.sum(0)
        marks = (totals + 1j * matrix[0, 0])[totals > 0]
        if len(np.unique(marks)) < len(marks):  # equal columns must give equal sums, be they crossed or not
            return None
        # About 1, for a typical step. With `@`, BLAS would leave threads spinning on the cores that LLVM needs.
        along = np.einsum("dc,c->d", sizes, _inverse(totals)) * F32.type(depth / columns)
        balance = _power_of_two(np.sqrt(along))
        balance[along == 0] = F32.type(2.0**-40) * matrix[:, along == 0].any((0, 2))
        sizes *= _inverse(along)[:, None]
        typical = sizes.mean(0) * _SMALL**2
        if ((sizes < typical).sum(0) - (along == 0).sum() > _FEW * depth).any():
            return None
        signs = np.random.default_rng(0).choice(F32.type([-1, 1]), self.tap_depth)  # so that no pairs' sum grows
        return replace(self, balance=constant(np.resize(balance, self.tap_depth).astype(F32) * signs))


def _inverse(x: np.ndarray) -> np.ndarray:
    """Of what is not zero, or next to it."""
    return np.divide(1, x, out=np.zeros_like(x), where=np.abs(x) >= np.finfo(F32).tiny)


def _power_of_two(x: np.ndarray) -> np.ndarray:
    """The nearest."""
    return np.where(x > 0, np.ldexp(F32.type(1), np.frexp(x * F32.type(2**0.5))[1] - 1), 0).astype(F32)


def _norms(x: np.ndarray) -> np.ndarray:
    """Of the columns of each tap, as powers of two."""
    squares = np.einsum("tdc,tdc->tc", x, x)
    if not ((squares > 1e-30) & (squares < 1e30)).all():
        squares = np.einsum("tdc,tdc->tc", x, x, dtype=np.float64)
    return _power_of_two(np.sqrt(squares)).clip(max=2.0**126)


def crossed(depth: int, dtype: np.dtype = F32) -> Crossed:
    return Crossed(dtype, tap_depth=hint(round_up(depth, 2)))
