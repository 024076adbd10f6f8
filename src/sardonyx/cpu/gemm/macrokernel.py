"""The loops around the micro-kernel: it finds each tile's rows, prefetches, and runs the epilogue."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace

from ...llvm.builder import ONE, Lanes, Pointer
from ...llvm.elements import Elements, cost, interleaved
from ...llvm.task_function import TaskFunction
from ...llvm.values import Value
from ...plan.kernels import Gemm
from ...plan.memory import Buffer, allocate
from ...symbolic.dtypes import I64, U8
from ...symbolic.index import Index, dense_strides, flatten, minimum, product, static, unflatten
from ..denormals import fenced, ignoring_denormals, is_blind
from . import encoding
from .long_sums import LongSums
from .pixels import PixelTable, padding, pixel_or
from .tile import Operands, Prefetch, Tile, TileShape

_INTERLEAVED = 4  # A long epilogue works on this many vectors at once.

type Row = Sequence[Index]


@dataclass(frozen=True)
class _Source:
    """Says where one run of a tile's rows lies. Given a tap, `pointers` returns where each row's values start."""

    depth: Index
    step: Index
    pointers: Callable[[Index], list[Pointer]]
    run: Buffer  # The rows come from here, whether or not they were encoded since.
    first: Callable[[Index], Pointer]  # It returns the first row's place in `run`.
    table: PixelTable | None = None

    def of_group(self, group: Index) -> _Source:
        offset = group * self.run.strides[0]
        return replace(self, pointers=lambda tap: [pointer + offset for pointer in self.pointers(tap)])


@dataclass(frozen=True)
class PrefetchPlan:
    """Says what to prefetch while summing. The panels of a `block` (first, count) ask for the next rows of `runs`."""

    panels_ahead: int = 0
    band: tuple[Index, int] = 0, 1  # These tiles (first, count) share the asking for the panel `panels_ahead`.
    block: tuple[Index, int] = 0, 1
    runs: tuple[bool, ...] = ()
    streaming: bool = False  # Weights are read only once, so they are asked for just ahead of their use.
    epilogue: bool = False  # What a tile's epilogue reads and writes is asked for.
    besides: Callable[[Index, Index], Sequence[Prefetch]] | None = None  # Given a tile and a panel, it adds more.


@dataclass(frozen=True)
class Macrokernel:
    """Emits tiles of one matrix of a product's batch, whose packed weights are at `panels`."""

    k: TaskFunction
    kernel: Gemm
    tile: TileShape
    batch: Sequence[Index]
    panels: Pointer
    prefetch: PrefetchPlan = PrefetchPlan()
    is_wanted: Callable[[Sequence[Index], Index], Value] | None = None  # Given a matrix and a tile, it may skip that.

    def multiply(
        self, tiles: tuple[Index, Index], panels: tuple[Index, Index], most: Index = 1, groups: Index = 1
    ) -> None:
        """Computes a range of `tiles` by a range of at `most` so many `panels`, for so many `groups` from this one."""
        if self.kernel.ignores_denormals and is_blind(self.kernel.store.value):  # Then the mode changes only once.
            with ignoring_denormals(self.k, True):
                unmarked = replace(self, kernel=replace(self.kernel, ignores_denormals=False))
                unmarked.multiply(tiles, panels, most, groups)
            return
        for number in self.k.loop(*tiles):
            with self.k.when(self.is_wanted(self.batch, number)) if self.is_wanted else nullcontext():
                rows = self._rows(number)
                sources = self._sources(number, rows)
                for group in self.k.loop(0, groups):
                    self._later(group)._sweep(number, rows, [x.of_group(group) for x in sources], panels, most)

    def _later(self, group: Index) -> Macrokernel:
        if group == 0:
            return self
        assert isinstance(self.kernel.weights, Buffer)
        return replace(self, batch=[self.batch[0] + group], panels=self.panels + group * self.kernel.weights.strides[0])

    def _sweep(
        self, number: Index, rows: Sequence[Row], sources: Sequence[_Source], panels: tuple[Index, Index], most: Index
    ) -> None:
        k, width, lanes = self.k, self.tile.columns, self.tile.lanes
        whole, rest = self.kernel.columns // width, self.kernel.columns % width
        waiting = None
        if cost(self.kernel.store.value) > k.target.costs.unrolled_epilogue:
            waiting = allocate((self.tile.rows, most * width), self.kernel.start.dtype, scratch=True)
            waiting = replace(waiting, offset=-panels[0] * width)
        for panel in k.loop(panels[0], panels[1] if rest == 0 else minimum(panels[1], whole)):
            self._compute(number, rows, panel, [Lanes(lanes)] * self.tile.vectors, sources, waiting)
        if rest != 0:
            with k.when(k.below(whole, panels[1])):
                if isinstance(rest, int):
                    vectors = [Lanes(min(lanes, rest - start)) for start in range(0, rest, lanes)]
                else:
                    vectors = [k.first_lanes(rest - start, lanes) for start in range(0, width, lanes)]
                self._compute(number, rows, whole, vectors, sources, waiting)
        if waiting:
            stop = panels[1] * width if rest == 0 else minimum(panels[1] * width, self.kernel.columns)
            self._finish_rows(number, waiting, panels[0] * width, stop)

    def _row(self, number: Index, r: Index) -> Row:
        """Returns the indices of a tile's row. The last tile repeats rows, so that it needs no code of its own."""
        count, height = product(self.kernel.rows), self.tile.rows
        # Where a row's bits depend on the tile that it is in, two tiles must not both write it.
        may_overlap = not self.tile.microkernel.tests_rows
        if isinstance(count, int) and count >= height and (may_overlap or count % height == 0):
            row = self.k.let(minimum(number * height, count - height), count - height + 1) + r
        else:
            row = self.k.let(minimum(number * height + r, count - 1), count)
        return unflatten(row, self.kernel.rows)

    def _rows(self, number: Index) -> list[Row]:
        """Returns the indices of each row. Counting on from the first is cheaper than dividing by a free size."""
        k, sizes, height, window = self.k, self.kernel.rows, self.tile.rows, self.kernel.window
        if not window or window.taps * math.prod(window.strides) == 1 or all(isinstance(n, int) for n in sizes[1:]):
            return [self._row(number, r) for r in range(height)]
        rows = [self._row(number, 0)]
        for r in range(1, height):
            row, carry = list(rows[-1]), k.below(number * height + r, product(sizes))
            for axis in (axis for axis in reversed(range(len(sizes))) if sizes[axis] != 1):
                place = k.index(row[axis]) + carry.cast(I64)
                carry = place.equals(k.index(sizes[axis]))
                row[axis] = k.bind(carry.choose(0, place), sizes[axis])
            rows.append(row)
        return rows

    def _elements(self, row: Row, column: Index, lanes: Lanes, total: Value | None = None) -> Elements:
        axes = self.kernel.axes
        return Elements(self.k, dict(zip(axes, (*self.batch, *row, column), strict=True)), axes[-1], lanes, total)

    def _pixel(self, run: Buffer, row: Row, tap: Index) -> Pointer:
        k, kernel = self.k, self.kernel
        if kernel.window is None:
            return k.pointer(run, [*self.batch, *row, 0])
        split = len(row) - len(kernel.window.kernel)
        outer = [*self.batch, *row[:split]]
        position = kernel.window.source(row[split:], unflatten(tap, kernel.window.kernel))
        if not kernel.padded:
            return k.pointer(run, [*outer, *position, 0])
        return pixel_or(k, run, outer, position, self._padding(run))

    def _padding(self, run: Buffer) -> Buffer:
        kernel = self.kernel
        length = self.tile.microkernel.row_length(run.shape[-1]) if kernel.is_encoded else run.shape[-1]
        length *= product(kernel.batch)  # Groups that share a table of pointers read on from there.
        return padding(static(length), kernel.fill, run.dtype)

    def encode(self, row: Row, tap: Index, target: Pointer) -> None:
        runs = [(self._pixel(run, row, tap), run.shape[-1]) for run in self.kernel.runs]
        self.tile.microkernel.encode(self.k, runs, target)

    def _sources(self, number: Index, rows: Sequence[Row]) -> list[_Source]:
        k, runs, microkernel = self.k, self.kernel.runs, self.tile.microkernel
        if not encoding.is_needed(self.kernel, microkernel):
            return [self._in_place(run, rows) for run in runs]
        depth = sum(run.shape[-1] for run in runs)
        encoded = encoding.encoded_rows(microkernel, (len(rows), self.kernel.taps), depth, scratch=True)
        for r in k.loop(0, len(rows)):
            row = self._row(number, r)
            for tap in k.loop(0, self.kernel.taps):
                self.encode(row, tap, k.pointer(encoded, (r, tap, 0)))

        def pointers(tap: Index) -> list[Pointer]:
            return [k.pointer(encoded, (r, tap, 0)) for r in range(len(rows))]

        return [_Source(encoded.shape[-1], 1, pointers, runs[0], functools.partial(self._pixel, runs[0], rows[0]))]

    def _in_place(self, run: Buffer, rows: Sequence[Row]) -> _Source:
        k, window, table = self.k, self.kernel.window, None

        def pointers(tap: Index) -> list[Pointer]:
            if table:
                return [table.pixel(tap, r) for r in range(len(rows))]
            return [self._pixel(run, row, tap) for row in rows]

        if window and self.kernel.padded:  # A table of pointers, filled once, serves every panel.
            table, rank = PixelTable(k, run, self._padding(run), window.taps, len(rows)), len(window.kernel)
            places = [(*self.batch, *row[:-rank], *window.source(row[-rank:], [0] * rank)) for row in rows]
            for tap in k.grid([(0, size) for size in window.kernel]):
                table.fill(flatten(tap, dense_strides(window.kernel)), places, window.shift(tap))
        return _Source(run.shape[-1], run.strides[-1], pointers, run, lambda tap: pointers(tap)[0], table)

    def _compute(
        self,
        number: Index,
        rows: Sequence[Row],
        panel: Index,
        vectors: Sequence[Lanes],
        sources: Sequence[_Source],
        waiting: Buffer | None,
    ) -> None:
        k, kernel, shape = self.k, self.kernel, self.tile
        columns = [(panel * shape.columns + v * shape.lanes, lanes) for v, lanes in enumerate(vectors)]
        tile = Tile(k, [[self._elements(row, *column)(kernel.start) for column in columns] for row in rows], shape)
        for row in rows if self.prefetch.epilogue else ():
            self._elements(row, panel * shape.columns, ONE).prefetch(kernel.store, shape.columns)
        long_sums = LongSums(tile, kernel.depth)
        with ignoring_denormals(k, kernel.ignores_denormals):
            self._accumulate(long_sums, number, panel, sources)
        sums = long_sums.totals()
        if kernel.ignores_denormals and not waiting:
            sums = [list(map(fenced, totals)) for totals in sums]
        for r, (row, totals) in enumerate(zip(rows, sums, strict=True)):
            for (column, lanes), total in zip(columns, totals, strict=True):
                if waiting:
                    k.pointer(waiting, (r, column)).store(total)
                else:
                    self._elements(row, column, lanes, total.resized(lanes.width)).store(kernel.store)

    def _accumulate(self, sums: LongSums, number: Index, panel: Index, sources: Sequence[_Source]) -> None:
        k, kernel, shape = self.k, self.kernel, self.tile
        tap_depth = sum(source.depth for source in sources)
        panel_size = kernel.taps * shape.microkernel.size(tap_depth, shape.columns)
        for tap in k.loop(0, kernel.taps):
            done = tap * tap_depth
            for source, is_close in itertools.zip_longest(sources, self.prefetch.runs):
                coming = self._coming_weights(number, panel, panel_size, kernel.taps * tap_depth)
                ahead = [x.after(done) for x in coming]
                ahead += [self._coming_rows(source, panel, tap)] if is_close else ()
                ahead += self.prefetch.besides(number, panel) if self.prefetch.besides else ()
                weights = self.panels + panel * panel_size + shape.microkernel.size(done, shape.columns)
                place = [*self.batch, panel, done * shape.columns]
                originals = k.pointer(kernel.originals, place) if kernel.originals else None
                may_skip = kernel.skips_padding and static(source.depth) >= k.target.costs.skipped_depth
                with k.when(source.table.reads_image(tap)) if source.table and may_skip else nullcontext():
                    rows = source.pointers(tap)
                    sums.accumulate(Operands(rows, weights, source.depth, source.step, ahead, originals))
                done += source.depth

    def _finish_rows(self, number: Index, waiting: Buffer, start: Index, stop: Index) -> None:
        """Run a long epilogue on several vectors at once."""
        k, lanes, columns = self.k, self.tile.lanes, self.kernel.columns
        if isinstance(stop - start, int):
            for r in k.loop(0, self.tile.rows):
                for column, part in interleaved(k, static(stop - start)):
                    self._finish(self._row(number, r), waiting, r, start + column, part)
            return
        wide = lanes * (1 if isinstance(columns, int) and columns < _INTERLEAVED * lanes else _INTERLEAVED)
        middle = start + (stop - start) // wide * wide
        for r in k.loop(0, self.tile.rows):
            row = self._row(number, r)
            most = ((column, Lanes(wide)) for column in k.loop(start, middle, wide))
            rest = k.vector_loop(middle, stop, lanes, columns % lanes if isinstance(columns, int) else None)
            for column, part in itertools.chain(most, rest):
                self._finish(row, waiting, r, column, part)

    def _finish(self, row: Row, waiting: Buffer, r: Index, column: Index, lanes: Lanes) -> None:
        self._elements(row, column, lanes, self.k.pointer(waiting, (r, column)).load(lanes)).store(self.kernel.store)

    def _coming_weights(self, number: Index, panel: Index, panel_size: Index, depth: Index) -> Iterator[Prefetch]:
        """Each tile of rows asks for its own share of a coming panel."""
        steps = max(depth, 1) if isinstance(depth, int) else self.tile.microkernel.together
        size = max(static(self.tile.microkernel.size(steps, self.tile.columns)), 1)
        step_bytes, lead = size * self.panels.dtype.itemsize / steps, self.k.target.costs.stream_lead_bytes
        if self.prefetch.streaming:
            yield Prefetch((self.panels + panel * panel_size).of(U8) + lead, math.ceil(step_bytes))
        if self.prefetch.panels_ahead:
            first, tiles = self.prefetch.band
            rate = math.ceil(step_bytes / tiles)
            coming = self.panels + (panel + self.prefetch.panels_ahead) * panel_size
            yield Prefetch(coming.of(U8) + (number - first) * rate * depth, rate)

    def _coming_rows(self, source: _Source, panel: Index, tap: Index) -> Prefetch:
        """Each panel of a block, and each tap of a line, asks for its own share of the next tile's rows."""
        window, run, (first_panel, panels) = self.kernel.window, source.run, self.prefetch.block
        line, step = (window.kernel[-1], window.strides[-1]) if window else (1, 1)
        rate = math.ceil(self.tile.rows * step * run.dtype.itemsize / (panels * line))
        share = (panel - first_panel) * line + tap % line
        coming = source.first(tap) + self.tile.rows * step * run.strides[-2]
        return Prefetch(coming.of(U8) + share * rate * source.depth, rate)
