"""Whether a convolution should use Winograd's algorithm, in which form, and its weights in that form."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ....codegen.weights import Weights
from ....plan.kernels import Gemm
from ....plan.memory import Buffer, constant
from ....processors.target import SHARED_CACHE_BYTES, Target
from ....symbolic.dtypes import F32, I8
from ....symbolic.index import Index, hint, minimum, product, round_up
from ....tensors.contraction import Window
from .. import packing
from ..conditioning import Conditioning, power_of_two, reciprocal
from ..microkernels import choice as direct
from ..microkernels.choice import FROM_SHARED_CACHE, overlapped
from ..microkernels.fast_inner_product import fast_inner_product
from ..microkernels.integers import int16_dot_on
from ..microkernels.scaled_int16 import scaled_int16
from ..tile import Microkernel, TileShape, choose_tile, panels_of
from .toom_cook import PRODUCT_COUNTS, Transform

_MIN_CHANNELS = 8
_MOST_PLANES = 36  # With more, errors are several times a direct sum's.
_MAX_TAPS = 5  # of one transform; a longer window is cut into pieces
_MAX_BLOCK = 24  # tiles
_WIDEST_BUNDLE = 128  # channels, if it has several groups
_MOST_PRODUCTS_IN_INT16 = 6  # with more, the factors lose too many digits, or overflow
_LONGEST_CHAIN = 96
_LONGEST_CHUNK = 128  # shorter than a direct product's, since the transforms magnify errors

_RESIDENT_CYCLES = 0.1  # a price on each byte of weights, since memory counts besides time
_PASS_CYCLES = 1.75  # for each vector of each plane, in each pass of a transform
_PLANE_CYCLES, _GAUGE_CYCLES = 2, 2  # to find an input pixel, and to test it
_EXPANDING_CYCLES = 7  # to transform a vector of weights at run time
_MOST_EXPANDING = 0.1  # Memory is not worth a larger share of the products' time.


@dataclass(frozen=True)
class Choice:
    """A transform for each spatial axis, of which one or two do anything.

    Taps that a transform does not span count as more channels: the window is cut into pieces, which are stacked.
    """

    transforms: tuple[Transform, ...]
    tile: TileShape
    block: int | None  # tiles that a task takes through every stage, if it does
    members: int = 1  # groups in a bundle, whose channels are transformed together
    expands: bool = (
        False  # Whether weights are transformed as they are used, and so take no more memory than in the model.
    )
    conditioning: Conditioning | None = None  # Exact sums of codes need none.
    scales: tuple[Buffer, Buffer] | None = None  # Expanding multiplies by these, for each channel and each filter.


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
            if len(best) == count and all(best.values()) and math.prod(counts) <= _MOST_PLANES:
                yield tuple(best.get(axis) or Transform() for axis in range(len(window.kernel)))


def _fewest_products(window: Window, axis: int, n: int, whole: bool) -> Transform | None:
    # One tap of padding meets only the exact point at infinity. More would mix in pixels from outside the window.
    taps, stride, lengths = window.kernel[axis], window.strides[axis], range(2, min(n - 1, _MAX_TAPS) + 1)
    if stride > 1:
        r = math.ceil(taps / stride)
        return Transform(n + 1 - r, r, whole, stride) if r in lengths and window.dilations[axis] == 1 else None
    fitting = [Transform(n + 1 - r, r, whole) for r in lengths if r <= taps and -taps % r <= 1]
    return min(fitting, key=lambda transform: math.ceil(taps / transform.r) / transform.m, default=None)


def _costs(
    kernel: Gemm, window: Window, transforms: tuple[Transform, ...], microkernel: Microkernel, target: Target
) -> Iterator[tuple[float, Choice]]:
    """Cycles of one core for each group, in separate stages and with each task doing all three."""
    groups, (channels, filters) = hint(kernel.batch[0]), map(hint, kernel.weights.shape[-2:])
    stack, planes = math.prod(pieces(window, transforms)), math.prod(transform.n for transform in transforms)
    depth, tiles = stack * channels, max(hint(kernel.rows[0] * product(tile_counts(window, transforms))), 1)
    passes = sum(transform.n > 1 for transform in transforms)
    is_exact = kernel.runs[0].dtype != F32
    tile = choose_tile(target, microkernel, tiles, filters, whole_panels=True)
    multiplying = planes * (depth + 6 * microkernel.speed) * tile.cycles(tiles, filters, whole_panels=True)
    multiplying *= 1 + 0.05 * microkernel.encodes  # such a form must gain clearly, since it takes longer to compile
    weight_bytes = planes * hint(microkernel.size(microkernel.depth(depth), filters)) * microkernel.dtype.itemsize
    tile_bytes = planes * (depth * microkernel.row_type.itemsize + 4 * filters)
    loading = weight_bytes / target.memory_speed

    resident, besides = _RESIDENT_CYCLES * weight_bytes, 0.0
    if not (microkernel.reads(F32) or is_exact):
        row_cycles = direct.encoding_cycles(microkernel, depth, target) + microkernel.overhead(
            depth, filters, target.lanes
        )
        besides += tiles * planes * row_cycles

    def transforming(members: int) -> float:
        vectors = sum(math.ceil(members * size / target.lanes) for size in (depth / (1 + is_exact), filters))
        cycles = (passes * _PASS_CYCLES * vectors + _PLANE_CYCLES * stack) / members
        return tiles * planes * (cycles + _GAUGE_CYCLES * stack * (not is_exact)) + besides

    speed = FROM_SHARED_CACHE if groups * tiles * tile_bytes < 4 * SHARED_CACHE_BYTES else target.memory_speed
    between_stages = 2 * tiles * tile_bytes / speed
    if groups == 1 or weight_bytes > target.l2_bytes // 4:
        staged = transforming(1) + between_stages
        yield staged + resident + overlapped(multiplying, loading), Choice(transforms, tile, None)
        expanding = _EXPANDING_CYCLES * weight_bytes / (4 * target.lanes)
        is_simple = stack == 1 and microkernel.dtype == F32 and microkernel.depth(depth) == depth
        fits = weight_bytes / max(t.n for t in transforms) * tile.columns / filters <= target.l2_bytes * 5 // 8
        if is_simple and fits and weight_bytes > SHARED_CACHE_BYTES and expanding < _MOST_EXPANDING * multiplying:
            reading = loading * window.taps / planes
            yield staged + multiplying + expanding + reading, Choice(transforms, tile, None, expands=True)
    most = _WIDEST_BUNDLE // max(channels, filters) if stack == 1 and type(microkernel) is Microkernel else 1
    for members in (n for n in range(1, max(most, 1) + 1) if groups % n == 0):
        room = target.l2_bytes * 7 // 8 // (members * tile_bytes)
        block = min(room, tiles * groups // members // 8, _MAX_BLOCK, tiles + tile.rows - 1)
        if block >= tile.rows and weight_bytes <= SHARED_CACHE_BYTES:
            blocks = math.ceil(tiles / (block // tile.rows * tile.rows))
            multiplied = overlapped(multiplying, blocks * weight_bytes / FROM_SHARED_CACHE) + loading
            yield (
                transforming(members) + resident + multiplied,
                Choice(transforms, tile, hint(round_up(math.ceil(tiles / blocks), tile.rows)), members),
            )


def candidates(
    kernel: Gemm, window: Window, target: Target, fast: bool
) -> Iterator[tuple[tuple[Transform, ...], Microkernel]]:
    assert isinstance(kernel.weights, np.ndarray)
    if kernel.runs[0].dtype != F32:
        largest, total = _extremes(kernel.weights, kernel.runs[0].dtype)
        for transforms in algorithms(window, _MOST_PRODUCTS_IN_INT16, whole=True):
            growth = math.prod(np.abs(transform.for_weights).sum(1).max() for transform in transforms)
            gain = math.prod(transform.gain for transform in transforms)
            if largest * growth < 2**15 and total * (gain & -gain) < 2**31:  # an odd gain can be undone after overflow
                yield transforms, int16_dot_on(target)
    else:
        for transforms in algorithms(window):
            depth = math.prod(pieces(window, transforms)) * kernel.weights.shape[-2]
            yield transforms, Microkernel(chain=_chain(depth, _LONGEST_CHAIN))
            if target.spare_adders and kernel.batch == (1,):
                yield transforms, replace(fast_inner_product(depth), chain=_chain(depth, 2 * _LONGEST_CHAIN))
            if fast and target.pair_speed > 1 and max(t.n for t in transforms) <= _MOST_PRODUCTS_IN_INT16:
                yield transforms, scaled_int16(depth, target, _LONGEST_CHUNK)


def _chain(depth: int, longest: int) -> int:
    """The transforms magnify a plane's errors, so its sums are taken in equal parts if they are long."""
    return next((n for n in range(longest, longest // 3, -4) if depth % n == 0 and n < depth), 0)


def _extremes(weights: np.ndarray, codes: np.dtype) -> tuple[int, int]:
    """The largest magnitude of a weight, and of a sum."""
    sizes = np.abs(weights)
    total, net = (x.sum(axis=(0, 1, 2), dtype=np.int64) for x in (sizes, weights))
    return int(sizes.max()), int((128 * total if codes == I8 else 255 * (total + abs(net)) // 2).max())


def choose(
    kernel: Gemm,
    direct_microkernel: Microkernel,
    target: Target,
    fast: bool,
    examined: Callable[[], Conditioning | None],
) -> Choice | None:
    """The cheapest algorithm, or None if the direct one is nearly as cheap."""
    window, source = kernel.window, kernel.weights
    if not (window and isinstance(source, np.ndarray) and any(algorithms(window))):
        return None
    if min(source.shape[-2:]) < _MIN_CHANNELS or (len(source) > 1 and kernel.runs[0].dtype != F32):
        return None
    costs = (cost for x in candidates(kernel, window, target, fast) for cost in _costs(kernel, window, *x, target))
    limit = 0.9 * direct.cycles(kernel, direct_microkernel, target)
    for cycles, choice in sorted(costs, key=lambda cost: cost[0]):
        if cycles < limit and kernel.runs[0].dtype != F32:
            return choice
        conditioning = examined() if cycles < limit else None
        if not (conditioning and conditioning.suits(window.taps * source.shape[-2])):
            break
        if choice.tile.microkernel.fitted(examined):
            return conditioned(choice, conditioning)
    return None


def conditioned(choice: Choice, conditioning: Conditioning | None) -> Choice | None:
    """The choice with all that it needs to know of the weights, if they have passed their test."""
    if not (conditioning and choice.expands):
        return replace(choice, conditioning=conditioning) if conditioning else None
    norms = np.pad(power_of_two(conditioning.norms), [(0, 0), (0, -conditioning.norms.shape[1] % choice.tile.columns)])
    scales = constant(reciprocal(conditioning.gains)), constant(np.stack([norms, reciprocal(norms)], 1))
    return replace(choice, conditioning=conditioning, scales=scales)


def packed(kernel: Gemm, choice: Choice, weights: Weights) -> Gemm:
    """The kernel with its transformed weights, and its original ones for the tiles that must be direct."""
    originals = packing.pack_originals(kernel, choice.tile, weights) if choice.conditioning else None
    panels = originals if choice.expands and originals else _transformed(kernel, choice, weights)
    return replace(kernel, weights=panels, originals=originals)


def _transformed(kernel: Gemm, choice: Choice, weights: Weights) -> Buffer:
    """The transformed weights, as (bundles times planes, members, panels, the elements of a panel)."""
    assert kernel.window
    assert isinstance(kernel.weights, np.ndarray)
    taps, width, window = kernel.weights, choice.tile.columns, kernel.window
    microkernel, lanes = choice.tile.microkernel, choice.tile.lanes
    counts, (channels, filters) = pieces(window, choice.transforms), taps.shape[2:]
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

    # BLAS is faster, but rounds a column according to its place, and equal filters must give equal sums.
    has_twins = choice.conditioning and choice.conditioning.has_twins
    multiply: Callable[..., np.ndarray] = functools.partial(np.einsum, "pt,tn->pn") if has_twins else np.matmul

    def fill(out: np.ndarray) -> None:
        bundles = out.reshape(-1, len(matrix), *out.shape[1:])
        for group, own in enumerate(taps):
            for number, panel in enumerate(panels_of(own, width)):
                panel = choice.conditioning.balanced(panel, group) if choice.conditioning else panel
                if math.prod(counts) > 1:
                    panel = np.pad(panel.reshape(*window.kernel, -1), [*padding, (0, 0)]).reshape(*cut, -1)
                    panel = panel.transpose(order)
                factors = multiply(matrix, panel.reshape(matrix.shape[1], -1).astype(F32, copy=False))
                packed = microkernel.pack(factors.reshape(len(matrix), -1, width), lanes).reshape(len(matrix), -1)
                bundles[group // choice.members, :, group % choice.members, number] = packed

    size = hint(microkernel.size(microkernel.depth(math.prod(counts) * channels), width))
    shape = len(taps) // choice.members * len(matrix), choice.members, math.ceil(filters / width), size
    return weights.packed(
        taps, (window.kernel, choice.transforms, repr(microkernel), width), shape, fill, microkernel.dtype
    )
