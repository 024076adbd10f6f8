"""Code for matrix products and direct convolutions.

Weights are packed in panels as wide as the tile. A task keeps a block of panels in the second-level cache and sweeps
tiles of rows past it, reading the rows where they lie.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from ..plan.dtypes import F32, U8, U64
from ..plan.expr import loads
from ..plan.index import Index, ceil_div, hint, maximum, minimum, product, typical, unflatten
from ..plan.kernels import Product
from ..plan.memory import CACHE_LINE, Buffer, allocate
from . import encoding
from .builder import ONE, Lanes, Pointer
from .elements import Elements, cost
from .kernel import TaskFunction
from .target import SHARED_CACHE_BYTES, Target
from .tile import Form, Prefetch, Tile, TileShape
from .values import POINTER, Value
from .weights import Weights

_TASK_CYCLES = 8_000
_ENOUGH_TASKS = 32
_UNROLLED_EPILOGUE = 12  # instructions; a longer one waits for a whole block of panels
_INTERLEAVED = 4  # vectors
_FEW_ROWS = 3
_EXPANDED_TILES = 32
_STREAMED_BYTES = 32 << 10  # of weights in a task
_STREAM_LEAD = 2 << 10  # bytes
_FEW_TILES = 64  # over more tiles of rows, the wait for a block's first use is lost in the rest

Row = Sequence[Index]


@dataclass(frozen=True)
class _Source:
    """A run of a tile's rows. For a tap, `pointers` gives where each row's values start."""

    depth: Index
    step: Index
    pointers: Callable[[Index], list[Pointer]]
    run: Buffer  # where they came from
    first: Callable[[Index], Pointer]  # the first row's place there


def generate(kernel: Product, tile: TileShape, target: Target, weights: Weights) -> Iterator[TaskFunction]:
    rows, flops = product(kernel.rows), 2 * product(axis.extent for axis in kernel.axes) * kernel.depth
    if tile.form.is_expanded and typical(rows) > tile.rows:
        steps = [_expanding(kernel, tile, target, weights, flops)]
    else:
        steps = sweep(kernel, tile, target, weights, "conv" if kernel.window else "matmul", flops)
    assert isinstance(kernel.weights, Buffer)
    if kernel.window is None and not isinstance(rows, int) and kernel.weights.storage.place == "constant":
        # The run's size decides which steps have any tasks.
        many = minimum(maximum(rows - _FEW_ROWS, 0), 1)
        few = _stream(kernel, replace(tile, rows=1), target, weights)
        few.tasks, few.flops = few.tasks * (1 - many), flops * (1 - many)
        for k in steps:
            k.tasks, k.flops = k.tasks * many, k.flops * many
        yield few
    yield from steps


def _panel_bytes(kernel: Product) -> int:
    assert isinstance(kernel.weights, Buffer)
    return max(hint(kernel.weights.shape[-1]), 1) * kernel.weights.dtype.itemsize


def _stream(kernel: Product, tile: TileShape, target: Target, weights: Weights) -> TaskFunction:
    """Row by row, for so few rows that the time goes in reading the weights."""
    assert isinstance(kernel.weights, Buffer)
    k = TaskFunction(target, f"matvec {hint(kernel.depth)}>{hint(kernel.columns)}")
    panels = ceil_div(kernel.columns, tile.columns)
    block = math.ceil(_STREAMED_BYTES / _panel_bytes(kernel))
    *batch, number = k.task([*kernel.batch, ceil_div(panels, block)])
    start = k.pointer(kernel.weights, [*batch, 0, 0])
    multiplier = Multiplier(k, kernel, tile, batch, start, weights, Foresight(streaming=True))
    multiplier.multiply((0, product(kernel.rows)), (number * block, minimum(number * block + block, panels)), block)
    return k


def _expanding(kernel: Product, tile: TileShape, target: Target, weights: Weights, flops: Index) -> TaskFunction:
    """Each task turns a panel into floats, for enough rows to repay that."""
    assert isinstance(kernel.weights, Buffer)
    k = TaskFunction(target, f"matmul {describe(kernel)}", flops)
    tiles, size = ceil_div(product(kernel.rows), tile.rows), kernel.depth * tile.columns
    band, panel = k.task([ceil_div(tiles, _EXPANDED_TILES), ceil_div(kernel.columns, tile.columns)])
    floats = k.pointer(allocate([size], F32, scratch=True), [0])
    tile.form.expand(k, tile, k.pointer(kernel.weights, [panel, 0]), kernel.depth, floats)
    multiplier = Multiplier(k, kernel, replace(tile, form=Form()), [], floats + -panel * size, weights)
    multiplier.multiply((band * _EXPANDED_TILES, minimum((band + 1) * _EXPANDED_TILES, tiles)), (panel, panel + 1))
    return k


def describe(kernel: Product) -> str:
    sides = "x".join(str(hint(size)) for size in (*kernel.batch, *kernel.rows) if hint(size) != 1) or "1"
    return f"{sides} {hint(kernel.depth)}>{hint(kernel.columns)}"


def sweep(
    kernel: Product, tile: TileShape, target: Target, weights: Weights, label: str, flops: Index
) -> list[TaskFunction]:
    """The whole product, whose weights are packed, as one step. Another before it may encode its rows."""
    k = TaskFunction(target, f"{label} {describe(kernel)}", flops)
    steps = [k]
    tile_count, panel_count = ceil_div(product(kernel.rows), tile.rows), ceil_div(kernel.columns, tile.columns)
    matrices, tiles, panels, depth = (
        max(size, 1)
        for size in (
            hint(product(kernel.batch)),
            math.ceil(typical(product(kernel.rows)) / tile.rows),
            hint(panel_count),
            hint(kernel.depth),
        )
    )
    tile_cycles = depth * tile.cycles(tile.rows, tile.columns) + 50
    panel_bytes = _panel_bytes(kernel)

    # A block shares the cache with the next one while that is prefetched, and is cut smaller if tasks are few.
    block = max(1, target.l2_bytes // (4 if tiles < _FEW_TILES else 2) // panel_bytes)
    block = min(block, max(panels * tiles * matrices // _ENOUGH_TASKS, math.ceil(_TASK_CYCLES / tile_cycles)))
    if isinstance(panel_count, int):
        block = math.ceil(panels / math.ceil(panels / block))
    chunk = math.ceil(_TASK_CYCLES / (tile_cycles * block))
    if kernel.runs[0].dtype != tile.form.row_type and encoding.pays_apart(kernel, tile.form, math.ceil(panels / block)):
        encoder, kernel = encoding.generate(kernel, tile.form, target)
        steps = [encoder, k]
    assert isinstance(kernel.weights, Buffer)

    # Every block visits a band of rows before the next band, so the rows come from memory once.
    chunks, bands = ceil_div(tile_count, chunk), 1
    sizes = kernel.runs[0].dtype.itemsize, kernel.store.target.dtype.itemsize
    row_bytes = tiles * tile.rows * (depth * sizes[0] + panels * tile.columns * sizes[1])
    if block < panels and panels * panel_bytes <= SHARED_CACHE_BYTES:
        bands = math.ceil(row_bytes / SHARED_CACHE_BYTES)
    band = ceil_div(chunks, bands)

    *batch, band_number, block_number, number = k.task([*kernel.batch, bands, ceil_div(panel_count, block), band])
    first_tile, first_panel = (band_number * band + number) * chunk, block_number * block
    foresight = Foresight(
        panels_ahead=block if matrices * panels > block and 1 < tiles < _FEW_TILES else 0,
        streaming=tiles == 1,
        block=(first_panel, block) if matrices * row_bytes > 2 * target.l2_bytes and tiles >= 16 else None,
    )
    multiplier = Multiplier(k, kernel, tile, batch, k.pointer(kernel.weights, [*batch, 0, 0]), weights, foresight)
    multiplier.multiply(
        (first_tile, minimum(first_tile + chunk, tile_count)),
        (first_panel, first_panel + minimum(block, panel_count - first_panel)),
        block,
    )
    return steps


@dataclass(frozen=True)
class Foresight:
    """What to prefetch: the weights some panels on, and while in a `block` (first panel, count), the coming rows."""

    panels_ahead: int = 0
    block: tuple[Index, int] | None = None
    streaming: bool = False  # just ahead in the weights, which are read once


@dataclass(frozen=True)
class Multiplier:
    """Generates tiles of one matrix of a product's batch, whose packed weights are at `panels`."""

    k: TaskFunction
    kernel: Product
    tile: TileShape
    batch: Sequence[Index]
    panels: Pointer
    weights: Weights
    foresight: Foresight = Foresight()

    def multiply(self, tiles: tuple[Index, Index], panels: tuple[Index, Index], most: Index = 1) -> None:
        """Compute a range of tiles of rows by a range of at `most` so many panels."""
        k, width, lanes = self.k, self.tile.columns, self.tile.lanes
        whole, rest = self.kernel.columns // width, self.kernel.columns % width
        waiting = None
        if cost(self.kernel.store.value) > _UNROLLED_EPILOGUE:
            waiting = replace(
                allocate((self.tile.rows, most * width), self.kernel.start.dtype, scratch=True),
                offset=-panels[0] * width,
            )
        for number in k.loop(*tiles):
            rows = [self._row(number, r) for r in range(self.tile.rows)]
            sources = self._sources(number, rows)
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
                self._finish_rows(number, waiting, panels[0] * width, minimum(panels[1] * width, self.kernel.columns))

    def _row(self, number: Index, r: Index) -> Row:
        """The indices of a tile's row. The last tile repeats rows, so that it needs no code of its own."""
        count, height = product(self.kernel.rows), self.tile.rows
        if isinstance(count, int) and count >= height:
            row = self.k.let(minimum(number * height, count - height), count - height + 1) + r
        else:
            row = self.k.let(minimum(number * height + r, count - 1), count)
        return unflatten(row, self.kernel.rows)

    def _elements(self, row: Row, column: Index, lanes: Lanes, total: Value | None = None) -> Elements:
        axes = self.kernel.axes
        return Elements(self.k, dict(zip(axes, (*self.batch, *row, column), strict=True)), axes[-1], lanes, total)

    @property
    def _taps(self) -> int:
        return self.kernel.window.taps if self.kernel.window else 1

    def _pixel(self, run: Buffer, row: Row, tap: Index) -> Pointer:
        k, kernel = self.k, self.kernel
        if kernel.window is None:
            return k.pointer(run, [*self.batch, *row, 0])
        split = len(row) - len(kernel.window.kernel)
        outer = [*self.batch, *row[:split]]
        position = kernel.window.source(row[split:], unflatten(tap, kernel.window.kernel))
        if not kernel.padded:
            return k.pointer(run, [*outer, *position, 0])
        length = self.tile.form.row_length(run.shape[-1]) if run.dtype == self.tile.form.row_type else run.shape[-1]
        return pixel_or(k, run, outer, position, self.weights.filled(hint(length), kernel.fill, run.dtype))

    def _sources(self, number: Index, rows: Sequence[Row]) -> list[_Source]:
        k, runs, form = self.k, self.kernel.runs, self.tile.form
        if runs[0].dtype == form.row_type:
            return [self._in_place(run, rows) for run in runs]
        encoded = encoding.encoded_rows(form, (len(rows), self._taps), sum(run.shape[-1] for run in runs), scratch=True)
        for r in k.loop(0, len(rows)):
            row = self._row(number, r)
            for tap in k.loop(0, self._taps):
                pieces = [(self._pixel(run, row, tap), run.shape[-1]) for run in runs]
                form.encode(k, pieces, k.pointer(encoded, (r, tap, 0)))

        def pointers(tap: Index) -> list[Pointer]:
            return [k.pointer(encoded, (r, tap, 0)) for r in range(len(rows))]

        return [_Source(encoded.shape[-1], 1, pointers, runs[0], functools.partial(self._pixel, runs[0], rows[0]))]

    def _in_place(self, run: Buffer, rows: Sequence[Row]) -> _Source:
        k = self.k

        def pointers(tap: Index) -> list[Pointer]:
            if self.kernel.padded:
                return [Pointer((table + tap * len(rows) + r).load(), run.dtype) for r in range(len(rows))]
            return [self._pixel(run, row, tap) for row in rows]

        if self.kernel.padded:  # a table of pointers, filled once, serves every panel
            table = k.pointer(allocate([self._taps * len(rows)], POINTER, scratch=True), [0])
            for tap in k.loop(0, self._taps):
                for r, row in enumerate(rows):
                    (table + tap * len(rows) + r).store(self._pixel(run, row, tap).address())
        return _Source(run.shape[-1], run.strides[-1], pointers, run, lambda tap: pointers(tap)[0])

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
        if self.foresight.block:
            self._prefetch_epilogue(rows, panel)
        tap_depth = sum(source.depth for source in sources)
        panel_size = self._taps * shape.form.size(tap_depth, shape.columns)
        for tap in k.loop(0, self._taps):
            done = tap * tap_depth
            for source in sources:
                ahead = [
                    *(x.after(done) for x in self._coming_weights(number, panel, panel_size, self._taps * tap_depth)),
                    *self._coming_rows(source, panel, tap),
                ]
                weights = self.panels + panel * panel_size + shape.form.size(done, shape.columns)
                tile.accumulate(source.pointers(tap), source.step, weights, source.depth, ahead)
                done += source.depth
        for r, (row, totals) in enumerate(zip(rows, tile.totals(), strict=True)):
            for (column, lanes), total in zip(columns, totals, strict=True):
                if waiting:
                    k.pointer(waiting, (r, column)).store(total)
                else:
                    self._elements(row, column, lanes, total.resized(lanes.width)).store(kernel.store)

    def _finish_rows(self, number: Index, waiting: Buffer, start: Index, stop: Index) -> None:
        """Run a long epilogue on several vectors at once: each is a chain that would leave the processor waiting."""
        k, lanes, columns = self.k, self.tile.lanes, self.kernel.columns
        wide = lanes * (_INTERLEAVED if typical(columns) >= _INTERLEAVED * lanes else 1)
        middle = start + (stop - start) // wide * wide
        for r in k.loop(0, self.tile.rows):
            row = self._row(number, r)
            most = ((column, Lanes(wide)) for column in k.loop(start, middle, wide))
            rest = k.vector_loop(middle, stop, lanes, columns % lanes if isinstance(columns, int) else None)
            for column, part in itertools.chain(most, rest):
                self._elements(row, column, part, k.pointer(waiting, (r, column)).load(part)).store(self.kernel.store)

    def _coming_weights(self, number: Index, panel: Index, panel_size: Index, depth: Index) -> Iterator[Prefetch]:
        """Each tile of rows asks for its own share of a coming panel."""
        step_bytes = max(hint(panel_size), 1) * self.panels.dtype.itemsize / max(hint(depth), 1)
        if self.foresight.streaming:
            yield Prefetch((self.panels + panel * panel_size).of(U8) + _STREAM_LEAD, math.ceil(step_bytes))
        if self.foresight.panels_ahead:
            rate = math.ceil(step_bytes / math.ceil(max(typical(product(self.kernel.rows)), 1) / self.tile.rows))
            coming = self.panels + (panel + self.foresight.panels_ahead) * panel_size
            yield Prefetch(coming.of(U8) + number * rate * depth, rate)

    def _coming_rows(self, source: _Source, panel: Index, tap: Index) -> Iterator[Prefetch]:
        """Each panel of a block, and each tap of a line, asks for its own share of the next tile's rows."""
        window, run = self.kernel.window, source.run
        line, step = (window.kernel[-1], window.strides[-1]) if window else (1, 1)
        spacing, row_bytes = run.strides[-2] * step, hint(run.shape[-1]) * run.dtype.itemsize
        if (
            self.foresight.block
            and run.strides[-1] == 1
            and CACHE_LINE <= hint(spacing) * run.dtype.itemsize <= 3 * row_bytes
        ):
            first_panel, panels = self.foresight.block
            rate = math.ceil(self.tile.rows * step * row_bytes / (panels * line * max(hint(source.depth), 1)))
            share = (panel - first_panel) * line + tap % line
            yield Prefetch((source.first(tap) + self.tile.rows * spacing).of(U8) + share * rate * source.depth, rate)

    def _prefetch_epilogue(self, rows: Sequence[Row], panel: Index) -> None:
        store = self.kernel.store
        for node in loads(store.target[store.indices], store.value):
            if node.detail.storage.place != "constant" and len(node.axes) > 1 and len(loads(node)) == 1:
                for row in rows:
                    first = self._elements(row, panel * self.tile.columns, ONE).pointer(node)
                    for column in range(self.tile.columns - 1, -1, -CACHE_LINE // node.dtype.itemsize):
                        (first + column).prefetch()


def pixel_or(k: TaskFunction, source: Buffer, outer: Row, position: Row, padding: Buffer) -> Pointer:
    """The channels of `source` at a spatial position, or `padding` if that lies outside."""
    pairs = zip(position, source.shape[len(outer) : -1], strict=True)
    inside = functools.reduce(Value.__and__, (k.index(i).bitcast(U64) < k.index(n).bitcast(U64) for i, n in pairs))
    return k.pointer_or(inside, k.pointer(source, [*outer, *position, 0]), k.pointer(padding, [0]))
