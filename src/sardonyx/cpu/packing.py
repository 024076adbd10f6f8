"""A product's right operand, laid out in panels as wide as the tile: (*batch, panels, taps, depth, tile columns)."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ..plan.dtypes import BF16, F16, F32, I16
from ..plan.expr import below, branch
from ..plan.index import Axis, Index, ceil_div, hint, minimum
from ..plan.kernels import Computation, Nest, Product, Store
from ..plan.memory import Buffer, allocate
from .tile import TileShape
from .weights import Weights

_WORTH_NARROWING = 1 << 16  # elements; fewer stay in the cache anyway


def exact_type(weights: np.ndarray) -> np.dtype:
    """The narrowest type that loses nothing. Most language models were trained in 16 bits and exported in 32."""
    if weights.size < _WORTH_NARROWING:
        return F32
    bits, sample = weights.view(np.uint32), weights[..., :8, :8]
    if not (sample.view(np.uint32) & 0xFFFF).any() and not np.bitwise_or.reduce(bits, axis=None) & 0xFFFF:
        return BF16
    with np.errstate(over="ignore"):
        return F16 if all((part.astype(F16) == part).all() for part in (sample, weights)) else F32


def pack(kernel: Product, tile: TileShape, dtype: np.dtype, weights: Weights) -> tuple[Buffer, list[Nest]]:
    """The panels, and the loops that fill them unless they are constant."""
    source = kernel.weights
    shape = (*kernel.batch, ceil_div(kernel.columns, tile.columns), *source.shape[-3:-1], tile.columns)
    if isinstance(source, Computation):
        panels = allocate(shape, F32)
        return panels, [Nest(axes, store, origins=kernel.origins) for axes, store in _packing(source, panels)]
    assert isinstance(source, np.ndarray)

    def fill(out: np.ndarray) -> None:
        for number, panel in enumerate(panels_of(source, tile.columns)):
            if dtype == BF16:  # each 32-bit lane holds that lane of two neighbouring vectors
                pairs = panel.reshape(*panel.shape[:-1], -1, 2, tile.lanes).view(np.uint32)
                panel = (pairs[..., 0, :] >> 16 | pairs[..., 1, :]).view(BF16).reshape(panel.shape)
            elif dtype == I16:  # each 32-bit lane holds two neighbouring steps of depth
                panel = panel.reshape(-1, 2, tile.columns).swapaxes(1, 2).reshape(panel.shape)
            out[..., number, :, :, :] = panel

    return weights.packed(source, "panels", [hint(size) for size in shape], fill, dtype), []


def panels_of(matrix: np.ndarray, width: int) -> Iterator[np.ndarray]:
    """Its columns, `width` at a time, the last filled up with zeros. Each is valid until the next is asked for."""
    panel = np.empty((*matrix.shape[:-1], width), matrix.dtype)
    for start in range(0, matrix.shape[-1], width):
        part = matrix[..., start : start + width]
        panel[..., : part.shape[-1]], panel[..., part.shape[-1] :] = part, 0
        yield panel


def _packing(source: Computation, panels: Buffer) -> Iterator[tuple[tuple[Axis, ...], Store]]:
    """The whole panels need no condition, so that they can be transposed in registers."""
    columns, width = source.shape[-1], hint(panels.shape[-1])
    pieces: list[tuple[Index, Index, Index]] = [(0, columns // width, width)]
    pieces += [(columns // width, minimum(columns % width, 1), columns % width)]
    for first, count, present in pieces:
        if count != 0:
            *batch, panel, tap, depth, lane = axes = tuple(map(Axis, (*panels.shape[:-4], count, *panels.shape[-3:])))
            value = branch(below(lane, present), source.at((*batch, tap, depth, (first + panel) * width + lane)), 0)
            yield axes, Store(panels, (*batch, first + panel, tap, depth, lane), value)
