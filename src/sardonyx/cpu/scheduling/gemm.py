"""Schedules for matrix products and direct convolutions.

Weights are packed in panels as wide as the tile. A task keeps a block of panels in the second-level cache and sweeps
tiles of rows past it, reading the rows where they lie.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...plan.kernels import BlockWeights, Gemm
from ...plan.memory import CACHE_LINE
from ...processors.target import Target
from ...symbolic.index import Index, ceil_div, hint, product, typical
from ..gemm import encoding
from ..gemm import microkernels as _registered  # noqa: F401
from ..gemm.request import Request
from ..gemm.tile import MICROKERNELS, Microkernel, TileShape
from ..schedules import GemmSchedule
from . import denormals
from .tiles import best_height, choose_tile, encoding_cycles, overlapped, tile_cycles

# Weights keep one packed form whichever size comes first, so their format is chosen for fixed stand-ins of free sizes.
_FREE_ROWS, _ANY_LARGE_SIZE = 128, 2**10 * 3 * 5 * 7


def microkernels(request: Request) -> list[Microkernel]:
    """Lists those worth trying, the cheapest first. The last one suits any values."""
    offers = [offer for kind in MICROKERNELS for offer in kind.offers(request)]
    [baseline] = [offer for offer in offers if offer.is_baseline]
    if len(offers) == 1:
        return offers
    costs = {offer: cycles(request.kernel, offer, request.target) for offer in offers}
    limit = costs.pop(baseline) * (1 if request.floats is None else request.target.costs.microkernel_margin)
    return [*sorted((offer for offer in costs if costs[offer] < limit), key=costs.__getitem__), baseline]


def cycles(kernel: Gemm, microkernel: Microkernel, target: Target) -> float:
    """Estimates one matrix of the batch."""
    taps, depth, columns = map(hint, kernel.weights.shape[-3:])
    rows, source = product(kernel.rows), kernel.runs[0]
    pixels = hint(product(source.shape[kernel.batch_rank : -1]))
    if kernel.window is None and not isinstance(rows, int):
        rows = pixels = _FREE_ROWS
    rows = hint(rows)
    computing = taps * depth * tile_cycles(choose_tile(target, microkernel, rows, columns), target, rows, columns)
    computing += taps * rows * microkernel.overhead(depth, columns, target.lanes)
    if not microkernel.reads(source.dtype):
        computing += min(pixels, rows * taps) * encoding_cycles(microkernel, depth, target)
    weight_bytes = taps * hint(microkernel.size(microkernel.depth(depth), columns)) * microkernel.dtype.itemsize
    return overlapped(computing, weight_bytes / target.costs.memory_speed, target)


def tile_for(kernel: Gemm, microkernel: Microkernel, target: Target) -> TileShape:
    rows, columns = (n if isinstance(n, int) else _ANY_LARGE_SIZE for n in (product(kernel.rows), kernel.columns))
    tile = choose_tile(target, microkernel, rows, columns)
    heights = (tile.rows, tile.rows - 1, tile.rows + 1) if kernel.window else (tile.rows,)
    return best_height(tile, heights, hint(product(kernel.rows)), target)


def describe(kernel: Gemm) -> str:
    sides = "x".join(str(hint(size)) for size in (*kernel.batch, *kernel.rows) if hint(size) != 1) or "1"
    return f"{sides} {hint(kernel.depth)}>{hint(kernel.columns)}"


def ignores_denormals(request: Request) -> bool:
    weights, rows = request.floats, product(request.kernel.rows)
    return weights is not None and denormals.may_ignore(request.target, rows, weights.size, weights)


def choose(request: Request, candidates: Sequence[Microkernel]) -> GemmSchedule:
    kernel, target, weights, rows = request.kernel, request.target, request.kernel.weights, product(request.kernel.rows)
    microkernel = next(filter(None, (candidate.fitted(request) for candidate in candidates)))
    tile, is_constant = tile_for(kernel, microkernel, target), isinstance(weights, np.ndarray | BlockWeights)
    schedule = GemmSchedule(
        algorithm="conv" if kernel.window else "matmul",
        sizes=describe(kernel),
        cycles=hint(product(kernel.batch)) * cycles(kernel, microkernel, target),
        tile=tile,
        # An infinite weight would make NaN of the padding's zeros.
        skips_padding=kernel.padded and request.floats is not None and bool(np.isfinite(request.floats.sum())),
        ignores_denormals=ignores_denormals(request),
    )
    if kernel.window is None and is_constant and not isinstance(rows, int):
        one_row = replace(tile, rows=1, microkernel=microkernel.for_one_row())
        panels = math.ceil(target.costs.streamed_task_bytes / _panel_bytes(kernel, tile))
        sizes = f"{hint(kernel.depth)}>{hint(kernel.columns)}"
        few = replace(schedule, algorithm="matvec", sizes=sizes, cycles=0, tile=one_row, order="rows", panels=panels)
        schedule = replace(schedule, few_rows=replace(few, streams_weights=True))
    if microkernel.is_expanded and typical(rows) > tile.rows:
        return replace(schedule, order="expanded", tiles=target.costs.expanded_task_tiles)
    return blocked(kernel, schedule, target)


def _panel_bytes(kernel: Gemm, tile: TileShape) -> int:
    microkernel, depth = tile.microkernel, sum(run.shape[-1] for run in kernel.runs)
    size = kernel.taps * hint(microkernel.size(microkernel.depth(depth), tile.columns))
    return max(size, 1) * microkernel.dtype.itemsize


def blocked(kernel: Gemm, schedule: GemmSchedule, target: Target) -> GemmSchedule:
    """Cuts the product into tasks for the schedule's tile."""
    tile, costs, microkernel = schedule.tile, target.costs, schedule.tile.microkernel
    panel_count, panel_bytes = ceil_div(kernel.columns, tile.columns), _panel_bytes(kernel, tile)
    counts: list[Index] = [product(kernel.batch), math.ceil(typical(product(kernel.rows)) / tile.rows), panel_count]
    matrices, tiles, panels, depth = (max(hint(count), 1) for count in (*counts, kernel.depth))
    each = depth * tile_cycles(tile, target, tile.rows, tile.columns) + 50
    weight_bytes, encodes = panels * panel_bytes, encoding.is_needed(kernel, microkernel)

    if kernel.window and matrices > 1 and not encodes:
        groups = min(target.l2_bytes // 2 // weight_bytes, math.ceil(matrices * tiles / costs.enough_tasks))
        if groups > 1:
            groups, keeps_rows = _even(matrices, groups), matrices * weight_bytes <= target.l2_bytes // 2
            return replace(schedule, order="groups", panels=panels, groups=groups, keeps_rows=keeps_rows)

    # A block shares the cache with the next one while that is prefetched, and is cut smaller if tasks are few.
    # Nothing prefetches a thread's first block, so with very few rows it is smaller still.
    parts = 8 if tiles < costs.very_few_tiles else 4 if tiles < costs.few_tiles else 2
    block = max(1, target.l2_bytes // parts // panel_bytes)
    block = min(block, max(panels * tiles * matrices // costs.enough_tasks, math.ceil(costs.gemm_task_cycles / each)))
    block = _even(panels, block) if isinstance(panel_count, int) else block
    schedule = replace(schedule, panels=block, tiles=math.ceil(costs.gemm_task_cycles / (each * block)))
    if encodes and pays_to_encode_once(kernel, microkernel, math.ceil(panels / block), target):
        room = target.l2_bytes // 4 // (tile.rows * depth * microkernel.row_type.itemsize)
        room = min(room, tiles * matrices // costs.enough_tasks)
        if room >= costs.shortest_band and kernel.taps == 1 and weight_bytes <= 2 * costs.shared_cache_bytes:
            return replace(schedule, order="bands", tiles=room, panels=math.ceil(block / 2), prefetches_epilogue=True)
        value_cycles = microkernel.encoding_cycles * costs.encoding_scale + costs.copy_cycles
        row_cycles = depth // kernel.taps * value_cycles + 10
        schedule = replace(schedule, encoded_rows=math.ceil(costs.encoding_task_cycles / row_cycles))
        kernel, encodes = encoding.encoded(kernel, microkernel), False

    # Every block visits a band of rows before the next band, so the rows come from memory once.
    bands, sizes = 1, (kernel.runs[0].dtype.itemsize, kernel.store.target.dtype.itemsize)
    row_bytes = tiles * tile.rows * (depth * sizes[0] + panels * tile.columns * sizes[1])
    if block < panels and weight_bytes <= costs.shared_cache_bytes:
        bands = math.ceil(row_bytes / costs.shared_cache_bytes)
        if matrices == 1 and 3 * row_bytes > weight_bytes:  # With an even number, each thread keeps its rows.
            bands += bands % 2
    has_next_block = matrices * panels > block and 1 < tiles < costs.few_tiles * bands
    return replace(
        schedule,
        bands=bands,
        prefetches_weights=max(tiles // bands, 1) if has_next_block else None,
        streams_weights=tiles == 1,
        prefetches_rows=() if encodes else close_rows(kernel),
        prefetches_epilogue=matrices * row_bytes > 2 * target.l2_bytes and tiles >= 16,
    )


def _even(total: int, most: int) -> int:
    """Returns the size of the fewest equal parts that are no larger than `most`."""
    return math.ceil(total / math.ceil(total / most))


def close_rows(kernel: Gemm) -> tuple[bool, ...]:
    """Says for each run whether its rows lie close enough together to be prefetched as one stream."""
    step = kernel.window.strides[-1] if kernel.window else 1
    return tuple(
        run.strides[-1] == 1
        and CACHE_LINE / run.dtype.itemsize <= hint(run.strides[-2] * step) <= 3 * hint(run.shape[-1])
        for run in kernel.runs
    )


def pays_to_encode_once(kernel: Gemm, microkernel: Microkernel, blocks: int, target: Target) -> bool:
    """The alternative is that each task encodes the rows that it reads, once for each block of panels."""
    costs, once = target.costs, hint(product(kernel.runs[0].shape[:-1]) * sum(run.shape[-1] for run in kernel.runs))
    repeatedly = blocks * hint(product((*kernel.batch, *kernel.rows)) * kernel.depth)
    saved = (repeatedly - once) * microkernel.encoding_cycles * costs.encoding_scale
    return saved > costs.step_cycles + once * costs.copy_cycles
