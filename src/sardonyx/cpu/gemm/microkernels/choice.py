"""The format in which a product is computed directly."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from ....plan.kernels import BlockWeights, Gemm
from ....processors.target import Target
from ....symbolic.dtypes import F16, F32, I8, U8
from ....symbolic.index import hint, product
from ..conditioning import Conditioning
from ..packing import exact_type
from ..tile import Microkernel, choose_tile
from . import block_quantized as blocks
from . import saturating
from .fast_inner_product import fast_inner_product
from .integers import Int8Dot, int16_dot_on
from .scaled_int16 import ScaledInt16, scaled_int16
from .split_depth import depth_splits

FROM_SHARED_CACHE = 16  # bytes that a core moves in a cycle
_LONGEST_CHUNK = 256
_FOLDED_VECTORS = 3  # with more columns, little of the last vector is wasted
_WORTHWHILE = 0.95  # of the plain time
_FREE_ROWS = 128  # taken whatever comes first, so that all variants share one packed form
_ROW_CYCLES = 25  # to find the scale of a chunk


def candidates(kernel: Gemm, target: Target, optimizing: bool, fast: bool) -> list[Microkernel]:
    """The cheapest first. The last suits any weights."""
    weights = kernel.weights
    if isinstance(weights, BlockWeights):
        return [blocks.choose(weights.codes, target)]
    if kernel.runs[0].dtype != F32:
        return [_for_codes(kernel, target)]
    if not (optimizing and isinstance(weights, np.ndarray)):
        return [Microkernel()]
    exact = Microkernel() if kernel.window else Microkernel(exact_type(weights))
    if not (weights.size and all(run.strides[-1] == 1 for run in kernel.runs)):
        return [exact]
    others: list[Microkernel] = []
    if weights.shape[-1] < _FOLDED_VECTORS * target.lanes:
        others += depth_splits([hint(run.shape[-1]) for run in kernel.runs], kernel.taps, target)
    if fast and target.pair_speed > 1 and hint(product(kernel.batch)) == 1:
        others.append(scaled_int16(weights.shape[-2], target, _LONGEST_CHUNK))
    if target.spare_adders and exact.dtype != F16 and hint(product(kernel.batch)) == 1:
        others.append(fast_inner_product(weights.shape[-2], exact.dtype))
    limit = _WORTHWHILE * cycles(kernel, exact, target)
    costs = {microkernel: cycles(kernel, microkernel, target) for microkernel in others}
    return [
        *sorted((microkernel for microkernel in others if costs[microkernel] < limit), key=costs.__getitem__),
        exact,
    ]


def first_fitted(
    microkernels: Sequence[Microkernel], kernel: Gemm, examined: Callable[[], Conditioning | None]
) -> Microkernel:
    def conditioning() -> Conditioning | None:
        found = examined()
        return found if found and found.suits(hint(kernel.weights.shape[-2])) else None  # Each tap is tested alone.

    return next(filter(None, (microkernel.fitted(conditioning) for microkernel in microkernels)))


def _for_codes(kernel: Gemm, target: Target) -> Microkernel:
    """Bytes where they are no slower than int16, since they are half the memory."""
    weights, pairs = kernel.weights, int16_dot_on(target)
    if not isinstance(weights, np.ndarray) or not weights.size or weights.min() < -128 or weights.max() > 127:
        return pairs
    row_type = I8 if target.byte_dot == "signed" else U8
    shift = 0 if kernel.runs[0].dtype == row_type else 128 if row_type == U8 else -128
    quads = Int8Dot(row_type=row_type, shift=shift, speed=4, spare=0)
    if target.byte_dot or target.architecture != "x86_64":
        return quads if target.byte_dot else pairs
    return min(
        saturating.cheapest(weights, quads, target), pairs, key=lambda microkernel: cycles(kernel, microkernel, target)
    )


def overlapped(computing: float, waiting: float) -> float:
    return max(computing, waiting) + 0.3 * min(computing, waiting)


def encoding_cycles(microkernel: Microkernel, depth: int, target: Target) -> float:
    """For a row."""
    chunks = math.ceil(depth / microkernel.chunk) if isinstance(microkernel, ScaledInt16) else microkernel.encodes
    return depth * microkernel.encoding_cycles * 8 / target.lanes + chunks * _ROW_CYCLES


def cycles(kernel: Gemm, microkernel: Microkernel, target: Target) -> float:
    """Of one core, for one matrix of the batch."""
    taps, depth, columns = map(hint, kernel.weights.shape[-3:])
    rows, source = product(kernel.rows), kernel.runs[0]
    pixels = hint(product(source.shape[kernel.batch_rank : -1]))
    if kernel.window is None and not isinstance(rows, int):
        rows = pixels = _FREE_ROWS
    rows = hint(rows)
    computing = taps * depth * choose_tile(target, microkernel, rows, columns).cycles(rows, columns)
    computing += taps * rows * microkernel.overhead(depth, columns, target.lanes)
    if not microkernel.reads(source.dtype):
        computing += min(pixels, rows * taps) * encoding_cycles(microkernel, depth, target)
    weight_bytes = taps * hint(microkernel.size(microkernel.depth(depth), columns)) * microkernel.dtype.itemsize
    return overlapped(computing, weight_bytes / target.memory_speed)
