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

from ..plan.dtypes import F32, U64
from ..plan.expr import loads
from ..plan.index import Index, ceil_div, hint, maximum, minimum, product, typical, unflatten
from ..plan.kernels import Product
from ..plan.memory import CACHE_LINE, Buffer, allocate
from .builder import ONE, Lanes, Pointer
from .elements import Elements, cost
from .kernel import TaskFunction
from .target import SHARED_CACHE_BYTES, Target
from .tile import Prefetch, Tile, TileShape
from .values import POINTER, Value
from .weights import Weights

_TASK_CYCLES = 8_000
_ENOUGH_TASKS = 32
_UNROLLED_EPILOGUE = 12  # instructions; a longer one waits for a whole block of panels
_INTERLEAVED = 4  # vectors
_FEW_ROWS = 3
_STREAMED_BYTES = 32 << 10  # of weights in a task
_STREAM_LEAD = 2 << 10  # bytes
_FEW_TILES = 64  # over more tiles of rows, the wait for a block's first use is lost in the rest

Row = Sequence[Index]
RowPointers = Callable[[Index], list[Pointer]]


def generate(kernel: Product, tile: TileShape, target: Target, weights: Weights) -> Iterator[TaskFunction]:
    rows, flops = product(kernel.rows), 2 * product(axis.extent for axis in kernel.axes) * kernel.depth
    k = sweep(kernel, tile, target, weights, "conv" if kernel.window else "matmul", flops)
    assert isinstance(kernel.weights, Buffer)
    if kernel.window is None and not isinstance(rows, int) and kernel.weights.storage.place == "constant":
        # The run's size decides which of two steps has any tasks.
        many = minimum(maximum(rows - _FEW_ROWS, 0), 1)
        few = _stream(kernel, replace(tile, rows=1), target, weights)
        k.tasks, k.flops, few.tasks, few.flops = (
            k.tasks * many,
            flops * many,
            few.tasks * (1 - many),
            flops * (1 - many),
        )
        yield few
    yield k


def _stream(kernel: Product, tile: TileShape, target: Target, weights: Weights) -> TaskFunction:
    """Row by row, for so few rows that the time goes in reading the weights."""
    assert isinstance(kernel.weights, Buffer)
    k = TaskFunction(target, f"matvec {hint(kernel.depth)}>{hint(kernel.columns)}")
    panels = ceil_div(kernel.columns, tile.columns)
    block = math.ceil(_STREAMED_BYTES / (max(hint(kernel.depth), 1) * tile.columns * kernel.weights.dtype.itemsize))
    *batch, number = k.task([*kernel.batch, ceil_div(panels, block)])
    start = k.pointer(kernel.weights, [*batch, 0, 0, 0, 0])
    multiplier = Multiplier(k, kernel, tile, batch, start, weights, Foresight(streaming=True))
    multiplier.multiply((0, product(kernel.rows)), (number * block, minimum(number * block + block, panels)), block)
    return k


def describe(kernel: Product) -> str:
    sides = "x".join(str(hint(size)) for size in (*kernel.batch, *kernel.rows) if hint(size) != 1) or "1"
    return f"{sides} {hint(kernel.depth)}>{hint(kernel.columns)}"


def sweep(kernel: Product, tile: TileShape, target: Target, weights: Weights, label: str, flops: Index) -> TaskFunction:
    """The whole product, whose weights are packed, as one step."""
    assert isinstance(kernel.weights, Buffer)
    k = TaskFunction(target, f"{label} {describe(kernel)}", flops)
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
    panel_bytes = depth * tile.columns * kernel.weights.dtype.itemsize

    # A block shares the cache with the next one while that is prefetched, and is cut smaller if tasks are few.
    block = max(1, target.l2_bytes // (4 if tiles < _FEW_TILES else 2) // panel_bytes)
    block = min(block, max(panels * tiles * matrices // _ENOUGH_TASKS, math.ceil(_TASK_CYCLES / tile_cycles)))
    if isinstance(panel_count, int):
        block = math.ceil(panels / math.ceil(panels / block))
    chunk = math.ceil(_TASK_CYCLES / (tile_cycles * block))

    # Every block visits a band of rows before the next band, so the rows come from memory once.
    chunks, bands = ceil_div(tile_count, chunk), 1
    row_bytes = 4 * tiles * tile.rows * (depth + panels * tile.columns)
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
    multiplier = Multiplier(k, kernel, tile, batch, k.pointer(kernel.weights, [*batch, 0, 0, 0, 0]), weights, foresight)
    multiplier.multiply(
        (first_tile, minimum(first_tile + chunk, tile_count)),
        (first_panel, first_panel + minimum(block, panel_count - first_panel)),
        block,
    )
    return k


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
            sources = [self._row_pointers(run, rows) for run in self.kernel.runs]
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

    def _row_pointers(self, run: Buffer, rows: Sequence[Row]) -> RowPointers:
        """For a tap, where each row's values start."""
        k, window = self.k, self.kernel.window
        if window is None:
            return lambda _: [k.pointer(run, [*self.batch, *row, 0]) for row in rows]
        split = len(rows[0]) - len(window.kernel)

        def places(tap: Index) -> list[tuple[Row, Row]]:
            return [([*self.batch, *r[:split]], window.source(r[split:], unflatten(tap, window.kernel))) for r in rows]

        if not self.kernel.padded:
            return lambda tap: [k.pointer(run, [*outer, *position, 0]) for outer, position in places(tap)]
        # A table of pointers, filled once, serves every panel.
        table = k.pointer(allocate([window.taps * len(rows)], POINTER, scratch=True), [0])
        zeros = self.weights.filled(hint(run.shape[-1]), 0)
        for tap in k.loop(0, window.taps):
            for r, (outer, position) in enumerate(places(tap)):
                (table + tap * len(rows) + r).store(pixel_or(k, run, outer, position, zeros).address())
        return lambda tap: [Pointer((table + tap * len(rows) + r).load(), run.dtype) for r in range(len(rows))]

    def _compute(
        self,
        number: Index,
        rows: Sequence[Row],
        panel: Index,
        vectors: Sequence[Lanes],
        sources: Sequence[RowPointers],
        waiting: Buffer | None,
    ) -> None:
        k, kernel, shape = self.k, self.kernel, self.tile
        columns = [(panel * shape.columns + v * shape.lanes, lanes) for v, lanes in enumerate(vectors)]
        tile = Tile(k, [[self._elements(row, *column)(kernel.start) for column in columns] for row in rows], shape)
        if self.foresight.block:
            self._prefetch_epilogue(rows, panel)
        for tap in k.loop(0, kernel.window.taps if kernel.window else 1):
            done = tap * sum(run.shape[-1] for run in kernel.runs)
            for run, source in zip(kernel.runs, sources, strict=True):
                pointers, weights = source(tap), self.panels + (panel * kernel.depth + done) * shape.columns
                prefetches = [
                    *self._coming_weights(number, panel, done),
                    *self._coming_rows(run, pointers[0], panel, tap),
                ]
                tile.accumulate(pointers, run.strides[-1], weights, shape.columns, run.shape[-1], prefetches)
                done += run.shape[-1]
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

    def _coming_weights(self, number: Index, panel: Index, done: Index) -> Iterator[Prefetch]:
        """Each tile of rows asks for its own share of a coming panel."""
        if self.foresight.streaming:
            here = self.panels + (panel * self.kernel.depth + done) * self.tile.columns
            yield Prefetch(here + _STREAM_LEAD // here.dtype.itemsize, self.tile.columns)
        if self.foresight.panels_ahead:
            rate = math.ceil(self.tile.columns / math.ceil(max(typical(product(self.kernel.rows)), 1) / self.tile.rows))
            share = (panel + self.foresight.panels_ahead) * self.tile.columns + number * rate
            yield Prefetch(self.panels + share * self.kernel.depth + done * rate, rate)

    def _coming_rows(self, run: Buffer, first_row: Pointer, panel: Index, tap: Index) -> Iterator[Prefetch]:
        """Each panel of a block, and each tap of a line, asks for its own share of the next tile's rows."""
        window = self.kernel.window
        line, step = (window.kernel[-1], window.strides[-1]) if window else (1, 1)
        spacing = run.strides[-2] * step
        if self.foresight.block and run.strides[-1] == 1 and 16 <= hint(spacing) <= 3 * hint(run.shape[-1]):
            first_panel, panels = self.foresight.block
            rate = math.ceil(self.tile.rows * step / (panels * line))
            share = (panel - first_panel) * line + tap % line
            yield Prefetch(first_row + self.tile.rows * spacing + share * rate * run.shape[-1], rate)

    def _prefetch_epilogue(self, rows: Sequence[Row], panel: Index) -> None:
        store, line = self.kernel.store, CACHE_LINE // F32.itemsize
        for node in loads(store.target[store.indices], store.value):
            if node.detail.storage.place != "constant" and len(node.axes) > 1 and len(loads(node)) == 1:
                for row in rows:
                    first = self._elements(row, panel * self.tile.columns, ONE).pointer(node)
                    for column in range(self.tile.columns - 1, -1, -line):
                        (first + column).prefetch()


def pixel_or(k: TaskFunction, source: Buffer, outer: Row, position: Row, padding: Buffer) -> Pointer:
    """The channels of `source` at a spatial position, or `padding` if that lies outside."""
    pairs = zip(position, source.shape[len(outer) : -1], strict=True)
    inside = functools.reduce(Value.__and__, (k.index(i).bitcast(U64) < k.index(n).bitcast(U64) for i, n in pairs))
    return k.pointer_or(inside, k.pointer(source, [*outer, *position, 0]), k.pointer(padding, [0]))
