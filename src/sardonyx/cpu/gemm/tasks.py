"""How matrix products and direct convolutions are cut into tasks.

Weights are packed in panels as wide as the tile. A task keeps a block of panels in the second-level cache and sweeps
tiles of rows past it, reading the rows where they lie.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from ...codegen.weights import Weights
from ...llvm.task_function import TaskFunction
from ...llvm.values import Value
from ...plan.kernels import Gemm
from ...plan.memory import Buffer, allocate
from ...processors.target import SHARED_CACHE_BYTES, Target
from ...symbolic.dtypes import F32
from ...symbolic.index import Index, ceil_div, dense_strides, hint, maximum, minimum, product, typical, unflatten
from . import encoding
from .macrokernel import Macrokernel, PrefetchPlan
from .tile import Microkernel, TileShape

_TASK_CYCLES = 8_000
_ENOUGH_TASKS = 32
_FEW_ROWS = 3
_EXPANDED_TILES = 32
_SHORTEST_BAND = 3  # tiles
_STREAMED_BYTES = 32 << 10  # of weights in a task
_FEW_TILES = 64  # over more tiles of rows, the wait for a block's first use is lost in the rest
_VERY_FEW_TILES = 10


def generate(kernel: Gemm, tile: TileShape, target: Target, weights: Weights) -> Iterator[TaskFunction]:
    rows, flops = product(kernel.rows), 2 * product(axis.extent for axis in kernel.axes) * kernel.depth
    if tile.microkernel.is_expanded and typical(rows) > tile.rows:
        steps = [_expanding(kernel, tile, target, weights, flops)]
    else:
        steps = sweep(kernel, tile, target, weights, "conv" if kernel.window else "matmul", flops)
    assert isinstance(kernel.weights, Buffer)
    if kernel.window is None and not isinstance(rows, int) and kernel.weights.storage.place == "constant":
        # The run's size decides which steps have any tasks.
        many = minimum(maximum(rows - _FEW_ROWS, 0), 1)
        few = _stream(kernel, replace(tile, rows=1, microkernel=tile.microkernel.for_one_row()), target, weights)
        few.tasks, few.flops = few.tasks * (1 - many), flops * (1 - many)
        for k in steps:
            k.tasks, k.flops = k.tasks * many, k.flops * many
        yield few
    yield from steps


def _panel_bytes(kernel: Gemm) -> int:
    assert isinstance(kernel.weights, Buffer)
    return max(hint(kernel.weights.shape[-1]), 1) * kernel.weights.dtype.itemsize


def _stream(kernel: Gemm, tile: TileShape, target: Target, weights: Weights) -> TaskFunction:
    """Row by row, for so few rows that the time goes in reading the weights."""
    assert isinstance(kernel.weights, Buffer)
    k = TaskFunction(target, f"matvec {hint(kernel.depth)}>{hint(kernel.columns)}")
    panels = ceil_div(kernel.columns, tile.columns)
    block = math.ceil(_STREAMED_BYTES / _panel_bytes(kernel))
    *batch, number = k.task([*kernel.batch, ceil_div(panels, block)])
    start = k.pointer(kernel.weights, [*batch, 0, 0])
    macrokernel = Macrokernel(k, kernel, tile, batch, start, weights, PrefetchPlan(streaming=True))
    macrokernel.multiply((0, product(kernel.rows)), (number * block, minimum(number * block + block, panels)), block)
    return k


def _expanding(kernel: Gemm, tile: TileShape, target: Target, weights: Weights, flops: Index) -> TaskFunction:
    """Each task turns a panel into floats, for enough rows to repay that."""
    assert isinstance(kernel.weights, Buffer)
    k = TaskFunction(target, f"matmul {describe(kernel)}", flops)
    tiles, size = ceil_div(product(kernel.rows), tile.rows), kernel.depth * tile.columns
    band, panel = k.task([ceil_div(tiles, _EXPANDED_TILES), ceil_div(kernel.columns, tile.columns)])
    floats = k.pointer(allocate([size], F32, scratch=True), [0])
    tile.microkernel.expand(k, tile, k.pointer(kernel.weights, [panel, 0]), kernel.depth, floats)
    macrokernel = Macrokernel(k, kernel, replace(tile, microkernel=Microkernel()), [], floats + -panel * size, weights)
    macrokernel.multiply((band * _EXPANDED_TILES, minimum((band + 1) * _EXPANDED_TILES, tiles)), (panel, panel + 1))
    return k


def _by_groups(k: TaskFunction, kernel: Gemm, tile: TileShape, groups: int, weights: Weights) -> None:
    """Each task takes a tile through several `groups` of a convolution, to find and fetch each pixel once."""
    assert isinstance(kernel.weights, Buffer)
    [count], panels = kernel.batch, ceil_div(kernel.columns, tile.columns)
    blocks, tiles = ceil_div(count, groups), ceil_div(product(kernel.rows), tile.rows)
    if hint(count * panels) * _panel_bytes(kernel) <= k.target.l2_bytes // 2:  # a thread keeps its rows
        number, block = k.task([tiles, blocks])
    else:
        block, number = k.task([blocks, tiles])
    first = block * groups
    macrokernel = Macrokernel(k, kernel, tile, [first], k.pointer(kernel.weights, [first, 0, 0]), weights)
    macrokernel.multiply((number, number + 1), (0, panels), panels, minimum(groups, count - first))


def _by_bands(k: TaskFunction, kernel: Gemm, tile: TileShape, band: int, block: int, weights: Weights) -> None:
    """Each task encodes a `band` of tiles, which stays in its cache while every block of panels goes by."""
    assert isinstance(kernel.weights, Buffer)
    count, panels = product(kernel.rows), ceil_div(kernel.columns, tile.columns)
    tiles, height = ceil_div(count, tile.rows), band * tile.rows
    *batch, number = k.task([*kernel.batch, ceil_div(tiles, band)])
    start = k.pointer(kernel.weights, [*batch, 0, 0])
    first = minimum(number * height, count - tile.rows) if isinstance(count, int) else number * height
    rows = encoding.encoded_rows(tile.microkernel, (height,), kernel.depth, scratch=True)
    reader = Macrokernel(k, kernel, tile, batch, start, weights)
    for r in k.loop(0, minimum(height, count - first)):
        reader.encode(unflatten(k.let(first + r, count), kernel.rows), 0, k.pointer(rows, (r, 0)))
    pitch = rows.strides[0]
    strides = (*[0] * kernel.batch_rank, *(step * pitch for step in dense_strides(kernel.rows)), 1)
    rows = replace(rows, shape=(*kernel.batch, *kernel.rows, rows.shape[-1]), strides=strides, offset=-first * pitch)
    encoded = replace(kernel, runs=(rows,), window=None, padded=False, is_encoded=True)
    macrokernel = Macrokernel(k, encoded, tile, batch, start, weights, PrefetchPlan(epilogue=True))
    own = number * band, minimum(number * band + band, tiles)
    for panel in k.loop(0, panels, block):
        macrokernel.multiply(own, (panel, minimum(panel + block, panels)), block)


def describe(kernel: Gemm) -> str:
    sides = "x".join(str(hint(size)) for size in (*kernel.batch, *kernel.rows) if hint(size) != 1) or "1"
    return f"{sides} {hint(kernel.depth)}>{hint(kernel.columns)}"


def sweep(
    kernel: Gemm,
    tile: TileShape,
    target: Target,
    weights: Weights,
    label: str,
    flops: Index,
    is_wanted: Callable[[TaskFunction, Sequence[Index], Index], Value] | None = None,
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

    if kernel.window and matrices > 1 and not encoding.is_needed(kernel, tile.microkernel):
        groups = min(target.l2_bytes // 2 // (panels * panel_bytes), math.ceil(matrices * tiles / _ENOUGH_TASKS))
        if groups > 1:
            _by_groups(k, kernel, tile, math.ceil(matrices / math.ceil(matrices / groups)), weights)
            return steps

    # A block shares the cache with the next one while that is prefetched, and is cut smaller if tasks are few.
    # Nothing prefetches a thread's first block, so with very few rows it is smaller still.
    parts = 8 if tiles < _VERY_FEW_TILES else 4 if tiles < _FEW_TILES else 2
    block = max(1, target.l2_bytes // parts // panel_bytes)
    block = min(block, max(panels * tiles * matrices // _ENOUGH_TASKS, math.ceil(_TASK_CYCLES / tile_cycles)))
    if isinstance(panel_count, int):
        block = math.ceil(panels / math.ceil(panels / block))
    chunk = math.ceil(_TASK_CYCLES / (tile_cycles * block))
    if encoding.is_needed(kernel, tile.microkernel) and encoding.pays_apart(
        kernel, tile.microkernel, math.ceil(panels / block)
    ):
        room = target.l2_bytes // 4 // (tile.rows * depth * tile.microkernel.row_type.itemsize)
        room = min(room, tiles * matrices // _ENOUGH_TASKS)
        if room >= _SHORTEST_BAND and kernel.taps == 1 and panels * panel_bytes <= 2 * SHARED_CACHE_BYTES:
            _by_bands(k, kernel, tile, room, math.ceil(block / 2), weights)
            return steps
        encoder, kernel = encoding.generate(kernel, tile.microkernel, target)
        steps = [encoder, k]
    assert isinstance(kernel.weights, Buffer)

    # Every block visits a band of rows before the next band, so the rows come from memory once.
    chunks, bands = ceil_div(tile_count, chunk), 1
    sizes = kernel.runs[0].dtype.itemsize, kernel.store.target.dtype.itemsize
    row_bytes = tiles * tile.rows * (depth * sizes[0] + panels * tile.columns * sizes[1])
    if block < panels and panels * panel_bytes <= SHARED_CACHE_BYTES:
        bands = math.ceil(row_bytes / SHARED_CACHE_BYTES)
        if matrices == 1 and 3 * row_bytes > panels * panel_bytes:  # a thread keeps its rows from step to step
            bands += bands % 2
    band = ceil_div(chunks, bands)

    *batch, band_number, block_number, number = k.task([*kernel.batch, bands, ceil_div(panel_count, block), band])
    first_tile, first_panel = (band_number * band + number) * chunk, block_number * block
    is_large = matrices * row_bytes > 2 * target.l2_bytes and tiles >= 16
    prefetch = PrefetchPlan(
        panels_ahead=block if matrices * panels > block and 1 < tiles < _FEW_TILES * bands else 0,
        band=(band_number * band * chunk, max(tiles // bands, 1)),
        streaming=tiles == 1,
        block=(first_panel, block) if not encoding.is_needed(kernel, tile.microkernel) else None,
        epilogue=is_large,
    )
    start, wanted = k.pointer(kernel.weights, [*batch, 0, 0]), functools.partial(is_wanted, k) if is_wanted else None
    macrokernel = Macrokernel(k, kernel, tile, batch, start, weights, prefetch, wanted)
    macrokernel.multiply(
        (first_tile, minimum(first_tile + chunk, tile_count)),
        (first_panel, first_panel + (block if panel_count % block == 0 else minimum(block, panel_count - first_panel))),
        block,
    )
    return steps
