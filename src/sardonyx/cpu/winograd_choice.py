"""Whether a convolution should use Winograd's algorithm, in which form, and its weights in that form."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..plan.contraction import Window
from ..plan.dtypes import F32, I8
from ..plan.index import Index, hint, minimum, product
from ..plan.kernels import Product
from ..plan.memory import Buffer
from .forms import choice as direct
from .forms.choice import FROM_MEMORY, FROM_SHARED_CACHE, overlapped
from .forms.crossed import crossed
from .forms.integers import pairs_on
from .forms.scaled import scaled_pairs
from .target import SHARED_CACHE_BYTES, Target
from .tile import Form, TileShape, choose_tile, panels_of
from .toom_cook import PRODUCT_COUNTS, Transform
from .weights import Weights

_MIN_CHANNELS = 8  # with fewer, a pixel is too often small by chance, which the guard takes for an outlier's work
_MAX_TAPS = 5  # of one transform; a longer window is cut into pieces
_MAX_BLOCK = 48  # tiles
_MOST_PRODUCTS_IN_INT16 = 6  # with more, the factors lose too many digits, or overflow
_LONGEST_SEGMENT = 128  # shorter than a direct product's, since the transforms magnify errors

_RESIDENT_CYCLES = 0.1  # a price on each byte of weights, since memory counts besides time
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
    return [max(math.ceil(taps / t.r), t.phases) for taps, t in zip(window.kernel, transforms, strict=True)]


def tile_counts(window: Window, transforms: Sequence[Transform]) -> list[Index]:
    """A dilated convolution is several plain ones, interleaved."""
    axes = zip(window.output, window.dilations, transforms, strict=True)
    return [size if t.m == 1 else size // (t.m * d) * d + minimum(size % (t.m * d), d) for size, d, t in axes]


def algorithms(window: Window, most: int = max(PRODUCT_COUNTS), whole: bool = False) -> Iterator[tuple[Transform, ...]]:
    """For each number of products, the best transform along the last axis that allows one, then along the last two."""
    for count in 1, 2:
        for counts in itertools.product([n for n in PRODUCT_COUNTS if n <= most], repeat=count):
            axes = [axis for axis in range(len(window.kernel)) if _fewest_products(window, axis, most, whole)]
            best = {
                axis: _fewest_products(window, axis, n, whole) for axis, n in zip(axes[-count:], counts, strict=False)
            }
            if len(best) == count and all(best.values()):
                yield tuple(best.get(axis) or Transform() for axis in range(len(window.kernel)))


def _fewest_products(window: Window, axis: int, n: int, whole: bool) -> Transform | None:
    # One tap of padding meets only the exact point at infinity. More would let in outliers that the guard cannot see.
    taps, stride, lengths = window.kernel[axis], window.strides[axis], range(2, min(n - 1, _MAX_TAPS) + 1)
    if stride > 1:
        r = math.ceil(taps / stride)
        return Transform(n + 1 - r, r, whole, stride) if r in lengths and window.dilations[axis] == 1 else None
    fitting = [Transform(n + 1 - r, r, whole) for r in lengths if r <= taps and -taps % r <= 1]
    return min(fitting, key=lambda transform: math.ceil(taps / transform.r) / transform.m, default=None)


def _costs(
    kernel: Product, window: Window, transforms: tuple[Transform, ...], form: Form, target: Target
) -> Iterator[tuple[float, Choice]]:
    """Cycles of one core, in separate stages and with each task doing all three."""
    stack, filters = math.prod(pieces(window, transforms)), hint(kernel.columns)
    depth, planes = stack * hint(kernel.weights.shape[-2]), math.prod(transform.n for transform in transforms)
    tiles = max(hint(kernel.rows[0] * product(tile_counts(window, transforms))), 1)
    passes = sum(transform.n > 1 for transform in transforms)
    is_exact = kernel.runs[0].dtype != F32
    vectors = math.ceil(depth / target.lanes / (1 + is_exact)) + math.ceil(filters / target.lanes)
    transforming = tiles * planes * (passes * _PASS_CYCLES * vectors + _PLANE_CYCLES * stack)
    transforming += _PIXEL_CYCLES * hint(product(kernel.rows)) * (not is_exact)
    if not (form.reads(F32) or is_exact):
        row_cycles = direct.encoding_cycles(form, depth, target) + form.overhead(depth, filters, target.lanes)
        transforming += tiles * planes * row_cycles
    tile = choose_tile(target, form, tiles, filters, whole_panels=True)
    # A form that encodes must gain clearly, since it takes longer to compile.
    multiplying = (
        (1 + 0.05 * form.encodes) * planes * (depth + 6 * form.speed) * tile.cycles(tiles, filters, whole_panels=True)
    )
    weight_bytes = planes * hint(form.size(form.depth(depth), filters)) * form.dtype.itemsize
    tile_bytes = planes * (depth * form.row_type.itemsize + 4 * filters)

    transforming += _RESIDENT_CYCLES * weight_bytes
    speed = FROM_SHARED_CACHE if tiles * tile_bytes < 4 * SHARED_CACHE_BYTES else FROM_MEMORY
    between_stages = 2 * tiles * tile_bytes / speed
    yield (
        transforming + between_stages + overlapped(multiplying, weight_bytes / FROM_MEMORY),
        Choice(transforms, tile, None),
    )
    block = min(target.l2_bytes * 7 // 8 // tile_bytes, tiles // 8, _MAX_BLOCK) // tile.rows * tile.rows
    if block and weight_bytes <= SHARED_CACHE_BYTES:
        rereading = math.ceil(tiles / block) * weight_bytes / FROM_SHARED_CACHE
        yield (
            transforming + overlapped(multiplying, rereading) + weight_bytes / FROM_MEMORY,
            Choice(transforms, tile, block),
        )


def candidates(
    kernel: Product, window: Window, target: Target, fast: bool
) -> Iterator[tuple[tuple[Transform, ...], Form]]:
    assert isinstance(kernel.weights, np.ndarray)
    if kernel.runs[0].dtype != F32:
        largest, total = _extremes(kernel.weights, kernel.runs[0].dtype)
        for transforms in algorithms(window, _MOST_PRODUCTS_IN_INT16, whole=True):
            growth = math.prod(np.abs(transform.for_weights).sum(1).max() for transform in transforms)
            gain = math.prod(transform.gain for transform in transforms)
            if largest * growth < 2**15 and total * (gain & -gain) < 2**31:  # an odd gain can be undone after overflow
                yield transforms, pairs_on(target)
    elif np.isfinite(kernel.weights.sum()):
        for transforms in algorithms(window):
            depth = math.prod(pieces(window, transforms)) * kernel.weights.shape[-2]
            yield transforms, Form()
            if target.spare_adders:
                yield transforms, crossed(depth)
            if fast and target.pair_speed > 1 and max(t.n for t in transforms) <= _MOST_PRODUCTS_IN_INT16:
                yield transforms, scaled_pairs(depth, target, _LONGEST_SEGMENT)


def _extremes(weights: np.ndarray, codes: np.dtype) -> tuple[int, int]:
    """The largest magnitude of a weight, and of a sum."""
    sizes = np.abs(weights)
    total, net = (x.sum(axis=(0, 1, 2), dtype=np.int64) for x in (sizes, weights))
    return int(sizes.max()), int((128 * total if codes == I8 else 255 * (total + abs(net)) // 2).max())


def choose(kernel: Product, direct_form: Form, target: Target, fast: bool) -> Choice | None:
    """The cheapest algorithm, or None if the direct one is nearly as cheap."""
    window, source = kernel.window, kernel.weights
    if not (window and kernel.batch == (1,) and isinstance(source, np.ndarray) and any(algorithms(window))):
        return None
    if min(source.shape[-2:]) < _MIN_CHANNELS:
        return None
    costs = (cost for x in candidates(kernel, window, target, fast) for cost in _costs(kernel, window, *x, target))
    limit, refused = 0.9 * direct.cycles(kernel, direct_form, target), set[type]()
    for cycles, choice in sorted(costs, key=lambda cost: cost[0]):
        if cycles < limit and type(choice.tile.form) not in refused:
            if form := choice.tile.form.fitted(source):
                return replace(choice, tile=replace(choice.tile, form=form))
            refused.add(type(choice.tile.form))
    return None


def pack(kernel: Product, choice: Choice, weights: Weights) -> Buffer:
    """The transformed weights, as (planes, panels, the elements of a panel)."""
    assert kernel.window
    assert isinstance(kernel.weights, np.ndarray)
    [taps], width, window = kernel.weights, choice.tile.columns, kernel.window
    form, lanes = choice.tile.form, choice.tile.lanes
    counts, (channels, filters) = pieces(window, choice.transforms), taps.shape[1:]
    matrix = functools.reduce(np.kron, (transform.for_weights for transform in choice.transforms)).astype(F32)
    cut: list[int] = []
    padding, steps, corners = [], [], []
    for axis, (size, count, t) in enumerate(zip(window.kernel, counts, choice.transforms, strict=True)):
        is_strided = t.phases > 1
        cut += (t.r, count) if is_strided else (count, t.r)
        padding.append((0, count * t.r - size))
        steps.append(2 * axis + (not is_strided))
        corners.append(2 * axis + is_strided)
    order = [*steps, *corners, len(cut)]

    def fill(out: np.ndarray) -> None:
        for number, panel in enumerate(panels_of(taps, width)):
            if math.prod(counts) > 1:
                panel = np.pad(panel.reshape(*window.kernel, -1), [*padding, (0, 0)]).reshape(*cut, -1).transpose(order)
            factors = matrix @ panel.reshape(matrix.shape[1], -1).astype(F32, copy=False)
            out[:, number] = form.pack(factors.reshape(len(matrix), -1, width), lanes).reshape(len(matrix), -1)

    shape = len(matrix), math.ceil(filters / width), hint(form.size(form.depth(math.prod(counts) * channels), width))
    return weights.packed(taps, (window.kernel, choice.transforms, repr(form), width), shape, fill, form.dtype)
