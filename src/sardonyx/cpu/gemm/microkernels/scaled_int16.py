"""Float32 products as integer ones: rows and weights are cut into chunks of depth, each with a scale of its own."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, override

import numpy as np

from ....llvm.builder import Lanes, Pointer, Variable
from ....llvm.task_function import TaskFunction
from ....llvm.values import Value
from ....plan.memory import allocate, constant
from ....processors.target import Target
from ....symbolic.dtypes import F32, I16, I32
from ....symbolic.index import Index, static
from ..conditioning import Conditioning, Gauge
from ..request import Request
from ..tile import Microkernel, Operands, Run, Tile, registered
from .int16_dot import Int16Dot, words_of

# By Cauchy and Schwarz a sum is at most the product of these norms, which leaves room for rounding below 2**31.
_ROW_NORM, _COLUMN_NORM = 32_750, 65_500
_LONGEST_CHUNK = 256
_LEAST_NORM = 2.0**-110  # Its reciprocal must stay finite.


@registered
@dataclass(frozen=True)
class ScaledInt16(Microkernel):
    """Fast precision. A row is its int16 codes and then its scales; in a panel each chunk's scales follow it.

    A row that fails the test of `conditioning` has scales of zero, and then a flag and its own floats.
    """

    dtype: np.dtype = I32
    row_type: np.dtype = I16
    spare: int = 1
    encoding_cycles: float = 0.25
    chunk: int = 2
    conditioning: Conditioning | None = field(default=None, repr=False)  # Winograd's convolution applies its own.
    is_baseline: ClassVar[bool] = False

    @classmethod
    @override
    def offers(cls, request: Request) -> Iterator[Microkernel]:
        if request.fast and request.target.pair_speed > 1 and request.is_one_matrix:
            yield scaled_int16(static(request.kernel.weights.shape[-2]), request.target, _LONGEST_CHUNK)

    @override
    def depth(self, given: Index) -> Index:
        return math.ceil(static(given) / self.chunk) * self.chunk

    @override
    def row_length(self, depth: Index) -> Index:
        return depth + 2 * (depth // self.chunk) + (2 + 2 * depth) * self.needs_originals

    def _flag(self, row: Pointer, depth: Index) -> Pointer:
        return (row + depth).of(F32) + depth // self.chunk

    @override
    def size(self, depth: Index, columns: int) -> Index:
        return depth // self.chunk * (self.chunk // 2 + 1) * columns

    @override
    def pack(self, panel: np.ndarray, lanes: int) -> np.ndarray:
        *outer, depth, columns = panel.shape
        panel = self.conditioning.balanced(panel) if self.conditioning else panel
        if missing := -depth % self.chunk:
            panel = np.concatenate([panel, np.zeros((*outer, missing, columns), F32)], axis=-2)
        parts = panel.reshape(-1, self.chunk, columns)
        peak = np.maximum(np.maximum(parts.max(1), -parts.min(1)), F32.type(_LEAST_NORM))
        unit = parts * (1 / peak)[:, None]
        gain = _COLUMN_NORM / np.maximum(np.sqrt(np.einsum("sdc,sdc->sc", unit, unit)), _COLUMN_NORM / _ROW_NORM)
        unit *= gain[:, None]
        return np.concatenate([words_of(np.rint(unit, out=unit), I16), (peak / gain).view(I32)[:, None]], axis=1)

    @override
    def encode(self, k: TaskFunction, runs: Sequence[Run], target: Pointer) -> None:
        depth = self.depth(sum(count for _, count in runs))
        source = joined(k, runs, depth)
        if not self.conditioning:
            self._quantize(k, source, depth, target)
            return
        gauge, flag = Gauge(k, self.conditioning, 2 * k.target.lanes), self._flag(target, depth)
        balanced = k.pointer(allocate([depth], F32, scratch=True), [0])
        for i, lanes in k.vector_loop(0, depth, 2 * k.target.lanes):
            (balanced + i).store(gauge.balanced((source + i).load(lanes), i, lanes))
        flag.store((fails := gauge.row_fails()).cast(F32))
        for is_direct in k.either(fails):
            if not is_direct:
                self._quantize(k, balanced, depth, target)
                continue
            for number in k.loop(0, depth // self.chunk):
                ((target + depth).of(F32) + number).store(k.const(0, F32))
            for i, lanes in k.vector_loop(0, depth, k.target.lanes):
                (flag + 1 + i).store((source + i).load(lanes))

    def _quantize(self, k: TaskFunction, source: Pointer, depth: Index, target: Pointer) -> None:
        for number in k.loop(0, depth // self.chunk):
            start = number * self.chunk
            norm = self._norm(k, source + start)
            gain = k.const(_ROW_NORM, F32) / norm
            for i, lanes in k.vector_loop(0, self.chunk, 2 * k.target.lanes):
                codes = ((source + start + i).load(lanes) * gain).nearest()
                (target + start + i).store(codes.max(-(2**15)).min(2**15 - 1).cast(I16), lanes)
            ((target + depth).of(F32) + number).store(norm * (1 / _ROW_NORM))

    def _norm(self, k: TaskFunction, source: Pointer) -> Value:
        """Returns a chunk's norm. Where the squares leave float32's range, the largest magnitude gives a bound."""

        def total(count: int, add: Callable[[Value, Value], Value]) -> Value:
            result = Variable(k.zeros(F32, count * k.target.lanes))
            for i, lanes in k.vector_loop(0, self.chunk, result.width):
                result.set(add((source + i).load(lanes).padded(result.width), result.get()))
            return result.get()

        squares = total(4 if self.chunk >= 16 * k.target.lanes else 2, lambda x, sums: x.fma(x, sums)).fold("add")
        norm = Variable(squares.apply("sqrt"))
        with k.when(~((squares > 1e-28) & (squares < 1e38))):
            peak = total(1, lambda x, peaks: abs(x).max(peaks)).fold("max")
            norm.set((peak * math.sqrt(self.chunk)).max(_LEAST_NORM))
        return norm.get()

    @override
    def accumulate(self, tile: Tile, given: Operands) -> None:
        if given.originals is None:
            self._accumulate_codes(tile, given)
            return
        k, flags = tile.k, [self._flag(row, given.depth) for row in given.rows]
        failed = functools.reduce(Value.__add__, (flag.load() for flag in flags))
        with k.when(failed < len(flags)):
            self._accumulate_codes(tile, given)
        with k.when(failed > 0):
            zeros = k.pointer(constant(np.zeros(static(given.depth), F32)), [0])
            floats = [k.pointer_or(flag.load() > 0, flag + 1, zeros) for flag in flags]
            Microkernel(skips_zeros=True).accumulate(tile, Operands(floats, given.originals, given.depth))

    def _accumulate_codes(self, tile: Tile, given: Operands) -> None:
        shape = tile.shape
        for number in tile.k.loop(0, given.depth // self.chunk):
            chunk = given.part(number * self.chunk, self.chunk, self, tile)
            sums, scales = tile.product(Int16Dot(), chunk, I32), chunk.weights + self.chunk // 2 * shape.columns
            tile.add_scaled(
                [[total.cast(F32) for total in totals] for totals in sums],
                [(scales.of(F32) + v * shape.lanes).load(Lanes(shape.lanes)) for v in range(tile.vectors)],
                [(row + given.depth).of(F32) + number for row in given.rows],
            )

    @override
    def fitted(self, request: Request) -> Microkernel | None:
        found = request.row_conditioning
        return replace(self, conditioning=found, needs_originals=True) if found else None

    @override
    def row_scales(self, depth: int) -> int:
        return math.ceil(depth / self.chunk)

    @override
    def overhead(self, depth: int, columns: int, lanes: int) -> float:
        return math.ceil(depth / self.chunk) * columns / lanes


def scaled_int16(depth: int, target: Target, longest: int) -> ScaledInt16:
    """Cuts the depth into equal chunks of even length. The error grows with the square root of that length."""
    count = math.ceil(depth / longest)
    return ScaledInt16(speed=target.pair_speed, chunk=math.ceil(depth / count / 2) * 2)


def joined(k: TaskFunction, runs: Sequence[Run], depth: Index) -> Pointer:
    """Returns a row that has the runs one after another and zeros up to `depth`. It copies only if it must."""
    if [count for _, count in runs] == [depth]:
        return runs[0][0]
    row, done = k.pointer(allocate([depth], F32, scratch=True), [0]), 0
    for source, count in runs:
        for i, lanes in k.vector_loop(0, count, k.target.lanes):
            (row + done + i).store((source + i).load(lanes), lanes)
        done += static(count)
    for i, lanes in k.vector_loop(done, depth, k.target.lanes):
        (row + i).store(k.const(0, F32), lanes)
    return row
