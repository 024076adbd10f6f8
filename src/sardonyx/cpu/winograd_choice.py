"""Whether a convolution should use Winograd's algorithm, in which form, and its weights in that form."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ..plan.contraction import Window
from ..plan.dtypes import F32
from ..plan.index import Index, hint, minimum, product
from ..plan.kernels import Product
from ..plan.memory import Buffer
from .packing import panels_of
from .target import SHARED_CACHE_BYTES, Target
from .tile import TileShape, choose_tile
from .toom_cook import PRODUCT_COUNTS, Transform
from .weights import Weights

_MIN_CHANNELS = 8  # with fewer, a pixel is too often small by chance, which the guard takes for an outlier's work
_MAX_TAPS = 5  # of one transform; a longer window is cut into pieces
_MAX_BLOCK = 48  # tiles

# Bytes that a core moves in a cycle.
_FROM_MEMORY, _FROM_SHARED_CACHE = 3, 16
_PASS_CYCLES = 1.75  # for each vector of each plane, in each pass of a transform
_PLANE_CYCLES, _PIXEL_CYCLES = 2, 8  # to find an input pixel, and to guard an output pixel


@dataclass(frozen=True)
class Choice:
    """A transform for each spatial axis, of which one or two do anything.

    Taps that a transform does not span count as more channels: the window is cut into pieces, which are stacked.
    """

    transforms: tuple[Transform, ...]
    tile: TileShape
    block: int | None  # tiles that a task takes through every stage, if it does


def pieces(window: Window, transforms: Sequence[Transform]) -> list[int]:
    return [math.ceil(taps / transform.r) for taps, transform in zip(window.kernel, transforms, strict=True)]


def tile_counts(window: Window, transforms: Sequence[Transform]) -> list[Index]:
    """A dilated convolution is several plain ones, interleaved."""
    axes = zip(window.output, window.dilations, transforms, strict=True)
    return [size if t.m == 1 else size // (t.m * d) * d + minimum(size % (t.m * d), d) for size, d, t in axes]


def forms(window: Window) -> Iterator[tuple[Transform, ...]]:
    """For each number of products, the best transform along the last axis that allows one, then along the last two."""
    axes = [axis for axis, taps in enumerate(window.kernel) if taps > 1 and window.strides[axis] == 1]
    for rank in range(1, min(len(axes), 2) + 1):
        for counts in itertools.product(PRODUCT_COUNTS, repeat=rank):
            best = {
                axis: _fewest_products(n, window.kernel[axis]) for axis, n in zip(axes[-rank:], counts, strict=True)
            }
            yield tuple(best.get(axis, Transform()) for axis in range(len(window.kernel)))


def _fewest_products(n: int, taps: int) -> Transform:
    # One tap of padding meets only the exact point at infinity. More would let in outliers that the guard cannot see.
    fitting = [Transform(n + 1 - r, r) for r in range(2, min(n - 1, _MAX_TAPS, taps) + 1) if -taps % r <= 1]
    return min(fitting, key=lambda transform: math.ceil(taps / transform.r) / transform.m)


def _overlapped(computing: float, waiting: float) -> float:
    return max(computing, waiting) + 0.3 * min(computing, waiting)


def _costs(
    kernel: Product, window: Window, form: tuple[Transform, ...], target: Target
) -> Iterator[tuple[float, Choice]]:
    """Cycles of one core, in separate stages and with each task doing all three."""
    stack, filters = math.prod(pieces(window, form)), hint(kernel.columns)
    depth, planes = stack * hint(kernel.weights.shape[-2]), math.prod(transform.n for transform in form)
    tiles = max(hint(kernel.rows[0] * product(tile_counts(window, form))), 1)
    passes = sum(transform.n > 1 for transform in form)
    vectors = math.ceil(depth / target.lanes) + math.ceil(filters / target.lanes)
    transforming = tiles * planes * (passes * _PASS_CYCLES * vectors + _PLANE_CYCLES * stack)
    transforming += _PIXEL_CYCLES * hint(product(kernel.rows))
    tile = choose_tile(target, tiles, filters, whole_panels=True)
    multiplying = planes * (depth + 6) * tile.cycles(tiles, filters, whole_panels=True)
    weight_bytes, tile_bytes = 4 * planes * depth * filters, 4 * planes * (depth + filters)

    speed = _FROM_SHARED_CACHE if tiles * tile_bytes < 4 * SHARED_CACHE_BYTES else _FROM_MEMORY
    between_stages = 2 * tiles * tile_bytes / speed
    yield (
        transforming + between_stages + _overlapped(multiplying, weight_bytes / _FROM_MEMORY),
        Choice(form, tile, None),
    )
    block = min(target.l2_bytes * 7 // 8 // tile_bytes, tiles // 8, _MAX_BLOCK) // tile.rows * tile.rows
    if block and weight_bytes <= SHARED_CACHE_BYTES:
        rereading = math.ceil(tiles / block) * weight_bytes / _FROM_SHARED_CACHE
        yield (
            transforming + _overlapped(multiplying, rereading) + weight_bytes / _FROM_MEMORY,
            Choice(form, tile, block),
        )


def choose(kernel: Product, target: Target) -> Choice | None:
    """The cheapest form, or None if the direct one is nearly as cheap."""
    window, source = kernel.window, kernel.weights
    if (
        not (window and kernel.batch == (1,) and isinstance(source, np.ndarray))
        or min(source.shape[-2:]) < _MIN_CHANNELS
    ):
        return None
    candidates = [candidate for form in forms(window) for candidate in _costs(kernel, window, form, target)]
    cycles, best = min(candidates, key=lambda candidate: candidate[0], default=(math.inf, None))
    pixels, filters = hint(product(kernel.rows)), source.shape[-1]
    direct = hint(kernel.depth) * choose_tile(target, pixels, filters).cycles(pixels, filters)
    pays = cycles < 0.9 * _overlapped(direct, source.nbytes / _FROM_MEMORY)
    return best if pays and np.isfinite(source.sum()) else None


def pack(kernel: Product, choice: Choice, weights: Weights) -> Buffer:
    """The transformed weights, as (planes, panels, 1, pieces * channels, tile columns)."""
    assert kernel.window
    assert isinstance(kernel.weights, np.ndarray)
    [taps], width, window = kernel.weights, choice.tile.columns, kernel.window
    counts, (channels, filters) = pieces(window, choice.transforms), taps.shape[1:]
    matrix = functools.reduce(np.kron, (transform.for_weights for transform in choice.transforms)).astype(F32)
    cut = [size for count, transform in zip(counts, choice.transforms, strict=True) for size in (count, transform.r)]
    padding = [(0, -size % transform.r) for size, transform in zip(window.kernel, choice.transforms, strict=True)]
    order = [*range(1, len(cut), 2), *range(0, len(cut), 2), len(cut)]

    def fill(out: np.ndarray) -> None:
        for number, panel in enumerate(panels_of(taps, width)):
            if math.prod(counts) > 1:
                panel = np.pad(panel.reshape(*window.kernel, -1), [*padding, (0, 0)]).reshape(*cut, -1).transpose(order)
            np.matmul(matrix, panel.reshape(matrix.shape[1], -1), out=out[:, number].reshape(len(matrix), -1))

    shape = len(matrix), math.ceil(filters / width), 1, math.prod(counts) * channels, width
    return weights.packed(taps, (window.kernel, choice.transforms), shape, fill)
