"""Lays a product's right operand out in panels as wide as the tile: (*batch, panels, the elements of a panel)."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import override

import numpy as np

from ...codegen.weights import Weights
from ...plan.kernels import BlockWeights, Computation, Gemm, LoopNest, Store
from ...plan.memory import Buffer, allocate
from ...symbolic.dtypes import I32
from ...symbolic.expr import Expr, below, branch
from ...symbolic.index import Axis, Index, ceil_div, minimum, static
from .tile import Microkernel, TileShape


def pack(kernel: Gemm, tile: TileShape, weights: Weights) -> tuple[Buffer, list[LoopNest]]:
    """Returns the panels, and the loops that fill them unless they are constant."""
    source, microkernel = kernel.weights, tile.microkernel
    taps, depth = source.shape[-3:-1]
    size = taps * microkernel.size(microkernel.depth(depth), tile.columns)
    shape = (*kernel.batch, ceil_div(kernel.columns, tile.columns), size)
    if isinstance(source, Computation) and not isinstance(source, BlockWeights):
        panels = allocate(shape, microkernel.dtype)
        stores = _packing(source, panels, tile)
        return panels, [LoopNest(axes, store, origins=kernel.origins) for axes, store in stores]
    assert not isinstance(source, Buffer)

    def fill(out: np.ndarray) -> None:
        for number, panel in enumerate(microkernel.panels(source, tile.columns, tile.lanes)):
            out[..., number, :] = panel.reshape(*out.shape[:-2], out.shape[-1])

    given = source if isinstance(source, np.ndarray) else (source.codes.codes, source.codes.scales, source.codes.zeros)
    form = repr(microkernel), tile.columns
    return weights.packed(given, form, list(map(static, shape)), fill, microkernel.dtype), []


def pack_originals(kernel: Gemm, tile: TileShape, weights: Weights) -> Buffer:
    """Packs the unchanged weights in panels of the same width and depth as the tile's own."""
    given = kernel.weights.shape[-2]
    depth = tile.microkernel.depth(given) if tile.microkernel.needs_originals else given
    return pack(kernel, replace(tile, microkernel=_Padded(padded_depth=static(depth))), weights)[0]


@dataclass(frozen=True)
class _Padded(Microkernel):
    padded_depth: int = 0

    @override
    def depth(self, given: Index) -> Index:
        return self.padded_depth

    @override
    def pack(self, panel: np.ndarray, lanes: int) -> np.ndarray:
        missing = self.padded_depth - panel.shape[-2]
        return np.pad(panel, [*[(0, 0)] * (panel.ndim - 2), (0, missing), (0, 0)]) if missing else panel


def _packing(source: Computation, panels: Buffer, tile: TileShape) -> Iterator[tuple[tuple[Axis, ...], Store]]:
    """Yields stores for the whole panels, which need no condition and so transpose in registers, and for the last."""
    (*_, taps, depth, columns), width, together = source.shape, tile.columns, tile.microkernel.together
    pieces: list[tuple[Index, Index, Index]] = [(0, columns // width, width)]
    pieces += [(columns // width, minimum(columns % width, 1), columns % width)]
    for first, count, present in pieces:
        if count != 0:
            axes = tuple(map(Axis, (*panels.shape[:-2], count, taps, depth // together, width)))
            *batch, panel, tap, step, lane = axes
            column = (first + panel) * width + lane
            steps = (source.at((*batch, tap, step * together + i, column)) for i in range(together))
            word = functools.reduce(_pair, steps)
            place = (*batch, first + panel, (tap * step.extent + step) * width + lane)
            yield axes, Store(panels, place, branch(below(lane, present), word, 0))


def _pair(low: Expr, high: Expr) -> Expr:
    return low.cast(I32) & 0xFFFF | high.cast(I32) << 16
