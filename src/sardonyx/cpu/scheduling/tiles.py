"""The cost formula of the register tile, and the choice of its shape."""

import functools
import math
from collections.abc import Iterable
from dataclasses import replace

from ...plan.memory import CACHE_LINE
from ...processors.target import Target
from ..gemm.tile import Microkernel, TileShape


def tile_cycles(tile: TileShape, target: Target, rows: int, columns: int, whole_panels: bool = False) -> float:
    """Estimates one step of depth over a result of that size."""

    def step(vectors: int) -> float:
        return tile.microkernel.step_cycles(tile.rows, vectors, target.costs) if vectors else 0

    panels, rest = divmod(columns, tile.columns)
    last = tile.vectors if rest and whole_panels else math.ceil(rest / tile.lanes)
    split_lines = 1.04 if 4 * tile.columns % CACHE_LINE and columns > tile.columns > tile.lanes else 1
    each = (panels * step(tile.vectors) + step(last)) * split_lines / tile.microkernel.speed
    return math.ceil(rows / tile.rows) * each


def encoding_cycles(microkernel: Microkernel, depth: int, target: Target) -> float:
    """Estimates the encoding of one row."""
    each = microkernel.encoding_cycles * target.costs.encoding_scale * 8 / target.lanes
    return depth * each + microkernel.row_scales(depth) * target.costs.row_scale_cycles


def overlapped(computing: float, waiting: float, target: Target) -> float:
    return max(computing, waiting) + target.costs.overlap_loss * min(computing, waiting)


def _fits(tile: TileShape, target: Target) -> bool:
    has_room = tile.microkernel.registers(tile.rows, tile.vectors) <= target.registers
    return has_room and 0 < tile.rows <= target.costs.most_tile_rows


@functools.lru_cache(maxsize=1024)
def choose_tile(
    target: Target, microkernel: Microkernel, rows: int, columns: int, whole_panels: bool = False
) -> TileShape:
    """Returns the fastest shape that the registers can hold."""
    rows, columns, lanes = max(rows, 1), max(columns, 1), microkernel.lanes(target)
    shapes = [
        TileShape(height, vectors, lanes, microkernel)
        for height in range(1, min(rows, target.costs.most_tile_rows) + 1)
        for vectors in microkernel.widths(math.ceil(columns / lanes))
    ]
    fitting = (shape for shape in shapes if _fits(shape, target))
    return min(fitting, key=lambda shape: tile_cycles(shape, target, rows, columns, whole_panels))


def best_height(tile: TileShape, heights: Iterable[int], rows: int, target: Target) -> TileShape:
    """The height is no part of the packed weights, so it can be chosen apart from the width."""
    fitting = (shape for height in heights if _fits(shape := replace(tile, rows=height), target))
    return min(fitting, key=lambda shape: tile_cycles(shape, target, rows, shape.columns))
