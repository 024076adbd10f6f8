"""Decides whether a convolution uses Winograd's algorithm, and in which form."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ...plan.kernels import Gemm
from ...plan.memory import Buffer, constant
from ...processors.target import Target
from ...symbolic.dtypes import F32, I8
from ...symbolic.index import hint, product, round_up
from ...tensors.contraction import Window
from ..gemm.conditioning import power_of_two, reciprocal
from ..gemm.microkernels.fast_inner_product import FastInnerProduct, fast_inner_product
from ..gemm.microkernels.int16_dot import int16_dot_on
from ..gemm.microkernels.scaled_int16 import scaled_int16
from ..gemm.request import Request
from ..gemm.tile import Microkernel
from ..gemm.winograd.layer import Layer, pieces, tile_counts
from ..gemm.winograd.toom_cook import PRODUCT_COUNTS, Transform
from ..schedules import GemmSchedule, WinogradSchedule
from . import gemm
from .tiles import best_height, choose_tile, encoding_cycles, overlapped, tile_cycles

# These limits keep errors small, since the transforms magnify them.
_MIN_CHANNELS = 8
_MOST_PLANES = 36
_MAX_TAPS = 5  # A longer window is cut into pieces.
_MOST_PRODUCTS_IN_INT16 = 6
_LONGEST_CHAIN, _LONGEST_CHUNK = 96, 128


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


def variants(
    kernel: Gemm, window: Window, transforms: tuple[Transform, ...], microkernel: Microkernel, target: Target
) -> Iterator[WinogradSchedule]:
    """Yields the ways to cut one algorithm into tasks: in separate stages, or with each task doing all three."""
    costs, groups, (channels, filters) = target.costs, hint(kernel.batch[0]), map(hint, kernel.weights.shape[-2:])
    stack, planes = math.prod(pieces(window, transforms)), math.prod(transform.n for transform in transforms)
    depth, tiles = stack * channels, max(hint(kernel.rows[0] * product(tile_counts(window, transforms))), 1)
    passes, is_exact = sum(transform.n > 1 for transform in transforms), kernel.runs[0].dtype != F32
    tile = choose_tile(target, microkernel, tiles, filters, whole_panels=True)
    multiplying = planes * (depth + 6 * microkernel.speed) * tile_cycles(tile, target, tiles, filters, True)
    multiplying *= 1 + 0.05 * microkernel.encodes  # Such a one must gain clearly, since it takes longer to compile.
    weight_bytes = planes * hint(microkernel.size(microkernel.depth(depth), filters)) * microkernel.dtype.itemsize
    tile_bytes = planes * (depth * microkernel.row_type.itemsize + 4 * filters)
    loading, resident, encoding = weight_bytes / costs.memory_speed, costs.resident_cycles * weight_bytes, 0.0
    if not (microkernel.reads(F32) or is_exact):
        encoding = encoding_cycles(microkernel, depth, target) + microkernel.overhead(depth, filters, target.lanes)
    schedule = WinogradSchedule(algorithm="winograd", transforms=transforms, tile=tile)

    def transforming(members: int) -> float:
        vectors = sum(math.ceil(members * size / target.lanes) for size in (depth / (1 + is_exact), filters))
        cycles = (passes * costs.transform_cycles * vectors + costs.pixel_cycles * stack) / members
        return tiles * planes * (cycles + costs.gauge_cycles * stack * (not is_exact) + encoding)

    if groups == 1 or weight_bytes > target.l2_bytes // 4:
        is_cached = groups * tiles * tile_bytes < 4 * costs.shared_cache_bytes
        speed = costs.shared_cache_speed if is_cached else costs.memory_speed
        staged = transforming(1) + 2 * tiles * tile_bytes / speed
        yield replace(schedule, cycles=groups * (staged + resident + overlapped(multiplying, loading, target)))
        expanding = costs.expanding_cycles * weight_bytes / (4 * target.lanes)
        is_simple = stack == 1 and microkernel.dtype == F32 and microkernel.depth(depth) == depth
        fits = weight_bytes / max(t.n for t in transforms) * tile.columns / filters <= target.l2_bytes * 5 // 8
        pays = weight_bytes > costs.shared_cache_bytes and expanding < costs.most_expanding * multiplying
        if is_simple and fits and pays:
            cycles = staged + multiplying + expanding + loading * window.taps / planes
            yield replace(schedule, cycles=groups * cycles, expands=True)
    most = costs.bundle_channels // max(channels, filters) if stack == 1 and type(microkernel) is Microkernel else 1
    for members in (n for n in range(1, max(most, 1) + 1) if groups % n == 0):
        room = target.l2_bytes * 7 // 8 // (members * tile_bytes)
        block = min(room, tiles * groups // members // 8, costs.fused_tiles, tiles + tile.rows - 1)
        if block >= tile.rows and weight_bytes <= costs.shared_cache_bytes:
            blocks = math.ceil(tiles / (block // tile.rows * tile.rows))
            multiplied = overlapped(multiplying, blocks * weight_bytes / costs.shared_cache_speed, target) + loading
            cycles = transforming(members) + resident + multiplied
            block = hint(round_up(math.ceil(tiles / blocks), tile.rows))
            yield replace(schedule, cycles=groups * cycles, block=block, members=members)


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
            if target.costs.spare_adders and kernel.batch == (1,):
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


def choose(request: Request, direct: Microkernel) -> WinogradSchedule | None:
    """Returns the cheapest algorithm that is right for the weights, or None if the direct one is nearly as cheap."""
    kernel, target, window, source = request.kernel, request.target, request.kernel.window, request.kernel.weights
    if not (request.optimizing and window and isinstance(source, np.ndarray) and any(algorithms(window))):
        return None
    if min(source.shape[-2:]) < _MIN_CHANNELS or (len(source) > 1 and kernel.runs[0].dtype != F32):
        return None
    pairs = candidates(kernel, window, target, request.fast)
    found = (schedule for pair in pairs for schedule in variants(kernel, window, *pair, target))
    limit = target.costs.winograd_margin * len(source) * gemm.cycles(kernel, direct, target)
    cheaper = sorted((schedule for schedule in found if schedule.cycles < limit), key=lambda schedule: schedule.cycles)
    return next(filter(None, (completed(request, schedule) for schedule in cheaper)), None)


def completed(request: Request, schedule: WinogradSchedule) -> WinogradSchedule | None:
    """Fills in what follows from the algorithm. It returns None if the weights fail their test."""
    kernel, target, tile, transforms = request.kernel, request.target, schedule.tile, schedule.transforms

    def is_large(image: Buffer) -> bool:
        return hint(product(image.shape)) * image.dtype.itemsize > target.l2_bytes

    schedule = replace(
        schedule,
        algorithm="winograd " + "x".join(f"F({t.m},{t.r})" for t in transforms if t.n > 1),
        sizes=gemm.describe(kernel),
        prefetches_inputs=tuple(map(is_large, kernel.runs)),
        prefetches_outputs=is_large(kernel.store.target),
    )
    if kernel.runs[0].dtype == F32:
        found = request.conditioning
        is_paired = isinstance(tile.microkernel, FastInnerProduct)
        if not (found and found.suits(hint(kernel.depth))) or (found.has_twins and is_paired):
            return None
        plain, heights = replace(tile, microkernel=Microkernel(skips_zeros=True)), range(1, target.registers)
        direct_tile = best_height(plain, heights, math.prod(t.m for t in transforms), target)
        schedule = replace(
            schedule, conditioning=found, direct_tile=direct_tile, ignores_denormals=gemm.ignores_denormals(request)
        )
        if schedule.expands:
            norms = np.pad(power_of_two(found.norms), [(0, 0), (0, -found.norms.shape[1] % tile.columns)])
            scales = constant(reciprocal(found.gains)), constant(np.stack([norms, reciprocal(norms)], 1))
            schedule = replace(schedule, scales=scales)
    if schedule.block:
        return schedule
    layer = Layer(kernel, schedule)
    planes = layer.plane_products(*layer.stages(layer.bundles, layer.tiles, scratch=False))
    algorithm = schedule.algorithm + " expanding" * schedule.expands
    own = GemmSchedule(algorithm=algorithm, sizes=gemm.describe(planes), tile=tile)
    if schedule.expands:
        own = replace(own, prefetches_rows=gemm.close_rows(planes), prefetches_epilogue=True)
    return replace(schedule, products=own if schedule.expands else gemm.blocked(planes, own, target))
