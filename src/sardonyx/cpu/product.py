"""Code for matrix products and direct convolutions.

Weights are packed in panels as wide as the tile. A task keeps a block of panels in the second-level cache and sweeps
tiles of rows past it, reading the rows where they lie.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ..plan.dtypes import F32, U64
from ..plan.expr import below, branch
from ..plan.index import Axis, Index, ceil_div, hint, minimum, product, unflatten
from ..plan.kernels import Nest, Product, Store
from ..plan.memory import Buffer, allocate
from . import loops
from .builder import Lanes, Pointer
from .elements import Elements, cost
from .kernel import TaskFunction
from .target import Target
from .tile import Prefetch, Tile, TileShape, choose_tile
from .values import POINTER, Value
from .weights import Weights, into_panels

_TASK_CYCLES = 8_000
_ENOUGH_TASKS = 32
_UNROLLED_EPILOGUE = 12  # instructions; a longer one loops over the tile's rows
_PREFETCH_BELOW = 64  # tiles of rows; over more, the wait for a block's first use is lost in the rest


def generate(kernel: Product, target: Target, weights: Weights) -> Iterator[TaskFunction]:
    tile = choose_tile(target, hint(product(kernel.rows)), hint(kernel.columns))
    source = kernel.weights
    shape = (*kernel.batch, ceil_div(kernel.columns, tile.columns), *source.shape[-3:-1], tile.columns)
    if isinstance(source, np.ndarray):
        panels = weights.packed(source, "panels", [hint(size) for size in shape], lambda out: into_panels(source, np.moveaxis(out, -4, 0)))
    else:
        panels = allocate(shape, F32)
        yield loops.generate(_packing(source, panels), target)
    window = kernel.window
    label = "matmul" if window is None else "conv"
    yield sweep(kernel, tile, panels, target, weights, label, 2 * product(axis.extent for axis in kernel.axes) * kernel.depth)


def _packing(source: Buffer, panels: Buffer) -> Nest:
    *batch, panel, tap, depth, lane = axes = tuple(Axis(size) for size in panels.shape)
    column = panel * lane.extent + lane
    return Nest(axes, Store(panels, axes, branch(below(column, source.shape[-1]), source[*batch, tap, depth, column], 0)))


def sweep(kernel: Product, tile: TileShape, panels: Buffer, target: Target, weights: Weights, label: str, flops: Index) -> TaskFunction:
    """The whole product as one step. `panels` is (*batch, panels, taps, depth, tile columns)."""
    k = TaskFunction(target, f"{label} {describe(kernel)}", flops)
    tile_count, panel_count = ceil_div(product(kernel.rows), tile.rows), ceil_div(kernel.columns, tile.columns)
    tiles, depth = max(hint(tile_count), 1), max(hint(kernel.depth), 1)
    tile_cycles = depth * tile.cycles(tile.rows, tile.columns) + 50

    block = max(1, target.l2_bytes // 4 // (4 * depth * tile.columns))
    wanted = math.ceil(_ENOUGH_TASKS / (tiles * max(hint(product(kernel.batch)), 1)))
    block = min(block, max(hint(panel_count) // wanted, math.ceil(_TASK_CYCLES / tile_cycles)))
    if isinstance(panel_count, int):
        block = math.ceil(panel_count / math.ceil(panel_count / block))
    chunk = math.ceil(_TASK_CYCLES / (tile_cycles * block))

    *batch, block_number, chunk_number = k.task([*kernel.batch, ceil_div(panel_count, block), ceil_div(tile_count, chunk)])
    first_tile, first_panel = chunk_number * chunk, block_number * block
    several_blocks = hint(product(kernel.batch) * panel_count) > block
    ahead = block if several_blocks and tiles < _PREFETCH_BELOW else 0
    multiply(
        Operands(k, kernel, tile, batch, k.pointer(panels, [*batch, 0, 0, 0, 0]), weights),
        (first_tile, first_tile + minimum(chunk, tile_count - first_tile)),
        (first_panel, first_panel + minimum(block, panel_count - first_panel)),
        ahead,
    )
    return k


def describe(kernel: Product) -> str:
    sides = "x".join(str(hint(size)) for size in (*kernel.batch, *kernel.rows) if size != 1) or "1"
    return f"{sides} {hint(kernel.depth)}>{hint(kernel.columns)}"


@dataclass(frozen=True)
class Operands:
    """One matrix of a product's batch, and its packed weights."""

    k: TaskFunction
    kernel: Product
    tile: TileShape
    batch: Sequence[Index]
    panels: Pointer
    weights: Weights

    def row(self, tile_number: Index, r: Index) -> tuple[Index, ...]:
        """The indices of a tile's row. The last tile repeats rows, so that it needs no code of its own."""
        count, height = product(self.kernel.rows), self.tile.rows
        if isinstance(count, int) and count >= height:
            return unflatten(minimum(tile_number * height, count - height) + r, self.kernel.rows)
        return unflatten(minimum(tile_number * height + r, count - 1), self.kernel.rows)

    def elements(self, row: Sequence[Index], column: Index, lanes: Lanes, total: Value | None = None) -> Elements:
        axes = self.kernel.axes
        return Elements(self.k, dict(zip(axes, (*self.batch, *row, column), strict=True)), axes[-1], lanes, total)


def multiply(operands: Operands, tiles: tuple[Index, Index], panels: tuple[Index, Index], ahead: int = 0) -> None:
    """Compute a range of tiles of rows by a range of panels, prefetching the weights that are `ahead` panels on."""
    k, kernel, width = operands.k, operands.kernel, operands.tile.columns
    whole, rest = kernel.columns // width, kernel.columns % width
    lanes = k.target.lanes
    for tile_number in k.loop(*tiles):
        rows = [operands.row(tile_number, r) for r in range(operands.tile.rows)]
        sources = [_row_pointers(operands, run, rows) for run in kernel.runs]
        for panel in k.loop(panels[0], panels[1] if rest == 0 else minimum(panels[1], whole)):
            _compute_tile(operands, tile_number, panel, [Lanes(lanes)] * operands.tile.vectors, sources, ahead)
        if rest != 0:
            with k.when(k.below(whole, panels[1])):
                if isinstance(rest, int):
                    vectors = [Lanes(min(lanes, rest - start)) for start in range(0, rest, lanes)]
                else:
                    vectors = [k.first_lanes(rest - start, lanes) for start in range(0, width, lanes)]
                _compute_tile(operands, tile_number, whole, vectors, sources, ahead)


RowPointers = Callable[[Index], list[Pointer]]


def pixel_or(k: TaskFunction, source: Buffer, outer: Sequence[Index], position: Sequence[Index], padding: Buffer) -> Pointer:
    """The channels of `source` at a spatial position, or `padding` if that lies outside."""
    extents = source.shape[len(outer) : -1]
    checks = [k.index(i).bitcast(U64) < k.index(size).bitcast(U64) for i, size in zip(position, extents, strict=True)]
    inside = checks[0]
    for check in checks[1:]:
        inside &= check
    return k.pointer_or(inside, k.pointer(source, [*outer, *position, 0]), k.pointer(padding, [0]))


def _row_pointers(operands: Operands, run: Buffer, rows: Sequence[Sequence[Index]]) -> RowPointers:
    """For a tap, where each row's values start."""
    k, window, batch = operands.k, operands.kernel.window, operands.batch
    if window is None:
        return lambda _: [k.pointer(run, [*batch, *row, 0]) for row in rows]
    split = len(rows[0]) - len(window.kernel)

    def places(tap: Index) -> list[tuple[list[Index], list[Index]]]:
        return [([*batch, *row[:split]], window.source(row[split:], unflatten(tap, window.kernel))) for row in rows]

    if not operands.kernel.padded:
        return lambda tap: [k.pointer(run, [*outer, *position, 0]) for outer, position in places(tap)]
    # A table of pointers, filled once, serves every panel.
    table = k.pointer(allocate([window.taps * len(rows)], POINTER, scratch=True), [0])
    zeros = operands.weights.filled(hint(run.shape[-1]), 0)
    for tap in k.loop(0, window.taps):
        for r, (outer, position) in enumerate(places(tap)):
            (table + tap * len(rows) + r).store(pixel_or(k, run, outer, position, zeros).address())
    return lambda tap: [Pointer((table + tap * len(rows) + r).load(), F32) for r in range(len(rows))]


def _compute_tile(operands: Operands, number: Index, panel: Index, vectors: Sequence[Lanes], sources: Sequence[RowPointers], ahead: int) -> None:
    k, kernel, shape = operands.k, operands.kernel, operands.tile
    rows = [operands.row(number, r) for r in range(shape.rows)]
    columns = [(panel * shape.columns + v * shape.lanes, lanes) for v, lanes in enumerate(vectors)]
    tile = Tile(k, [[operands.elements(row, column, lanes)(kernel.start) for column, lanes in columns] for row in rows])

    # Each tile of rows asks for its own share of the coming panel.
    rate = math.ceil(shape.columns / max(hint(ceil_div(product(kernel.rows), shape.rows)), 1))
    coming = operands.panels + ((panel + ahead) * shape.columns + number * rate) * kernel.depth
    tap_depth = sum(run.shape[-1] for run in kernel.runs)
    for tap in k.loop(0, kernel.window.taps if kernel.window else 1):
        done = tap * tap_depth
        for run, source in zip(kernel.runs, sources, strict=True):
            weights = operands.panels + (panel * kernel.depth + done) * shape.columns
            prefetch = Prefetch(coming + done * rate, rate) if ahead else None
            tile.accumulate(source(tap), run.strides[-1], weights, shape.columns, run.shape[-1], prefetch)
            done += run.shape[-1]

    def finish(row: Sequence[Index], totals: Sequence[Value]) -> None:
        for (column, lanes), total in zip(columns, totals, strict=True):
            operands.elements(row, column, lanes, total.resized(lanes.width)).store(kernel.store)

    if cost(kernel.store.value) <= _UNROLLED_EPILOGUE:
        for row, totals in zip(rows, tile.totals(), strict=True):
            finish(row, totals)
        return
    spilled = k.local(shape.rows * shape.columns, F32)
    for r, totals in enumerate(tile.totals()):
        for v, total in enumerate(totals):
            (spilled + r * shape.columns + v * shape.lanes).store(total)
    for i in k.loop(0, shape.rows):
        finish(operands.row(number, i), [(spilled + i * shape.columns + v * shape.lanes).load(Lanes(shape.lanes)) for v in range(len(vectors))])
