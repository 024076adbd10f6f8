"""The format in which a product is computed directly."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from ...plan.dtypes import F16, F32, I8, U8
from ...plan.index import hint, product
from ...plan.kernels import BlockWeights, Product
from ..conditioning import Conditioning
from ..packing import exact_type
from ..target import Target
from ..tile import Form, choose_tile
from . import blocks, saturating
from .crossed import crossed
from .folded import foldings
from .integers import Quads, pairs_on
from .scaled import ScaledPairs, scaled_pairs

FROM_SHARED_CACHE = 16  # bytes that a core moves in a cycle
_LONGEST_SEGMENT = 256
_FOLDED_VECTORS = 3  # with more columns, little of the last vector is wasted
_WORTHWHILE = 0.95  # of the plain time
_FREE_ROWS = 128  # taken whatever comes first, so that all variants share one packed form
_ROW_CYCLES = 25  # to find the scale of a segment


def candidates(kernel: Product, target: Target, optimizing: bool, fast: bool) -> list[Form]:
    """The cheapest first. The last suits any weights."""
    weights = kernel.weights
    if isinstance(weights, BlockWeights):
        return [blocks.choose(weights.codes, target)]
    if kernel.runs[0].dtype != F32:
        return [_for_codes(kernel, target)]
    if not (optimizing and isinstance(weights, np.ndarray)):
        return [Form()]
    exact = Form() if kernel.window else Form(exact_type(weights))
    if not (weights.size and all(run.strides[-1] == 1 for run in kernel.runs)):
        return [exact]
    others: list[Form] = []
    if weights.shape[-1] < _FOLDED_VECTORS * target.lanes:
        others += foldings([hint(run.shape[-1]) for run in kernel.runs], kernel.taps, target)
    if fast and target.pair_speed > 1 and hint(product(kernel.batch)) == 1:
        others.append(scaled_pairs(weights.shape[-2], target, _LONGEST_SEGMENT))
    if target.spare_adders and exact.dtype != F16 and hint(product(kernel.batch)) == 1:
        others.append(crossed(weights.shape[-2], exact.dtype))
    limit = _WORTHWHILE * cycles(kernel, exact, target)
    costs = {form: cycles(kernel, form, target) for form in others}
    return [*sorted((form for form in others if costs[form] < limit), key=costs.__getitem__), exact]


def first_fitted(forms: Sequence[Form], kernel: Product, examined: Callable[[], Conditioning | None]) -> Form:
    def conditioning() -> Conditioning | None:
        found = examined()
        return found if found and found.suits(hint(kernel.weights.shape[-2])) else None  # Each tap is tested alone.

    return next(filter(None, (form.fitted(conditioning) for form in forms)))


def _for_codes(kernel: Product, target: Target) -> Form:
    """Bytes where they are no slower than int16, since they are half the memory."""
    weights, pairs = kernel.weights, pairs_on(target)
    if not isinstance(weights, np.ndarray) or not weights.size or weights.min() < -128 or weights.max() > 127:
        return pairs
    row_type = I8 if target.byte_dot == "signed" else U8
    shift = 0 if kernel.runs[0].dtype == row_type else 128 if row_type == U8 else -128
    quads = Quads(row_type=row_type, shift=shift, speed=4, spare=0)
    if target.byte_dot or target.architecture != "x86_64":
        return quads if target.byte_dot else pairs
    return min(saturating.cheapest(weights, quads, target), pairs, key=lambda form: cycles(kernel, form, target))


def overlapped(computing: float, waiting: float) -> float:
    return max(computing, waiting) + 0.3 * min(computing, waiting)


def encoding_cycles(form: Form, depth: int, target: Target) -> float:
    """For a row."""
    segments = math.ceil(depth / form.segment) if isinstance(form, ScaledPairs) else form.encodes
    return depth * form.encoding_cycles * 8 / target.lanes + segments * _ROW_CYCLES


def cycles(kernel: Product, form: Form, target: Target) -> float:
    """Of one core, for one matrix of the batch."""
    taps, depth, columns = map(hint, kernel.weights.shape[-3:])
    rows, source = product(kernel.rows), kernel.runs[0]
    pixels = hint(product(source.shape[kernel.batch_rank : -1]))
    if kernel.window is None and not isinstance(rows, int):
        rows = pixels = _FREE_ROWS
    rows = hint(rows)
    computing = taps * depth * choose_tile(target, form, rows, columns).cycles(rows, columns)
    computing += taps * rows * form.overhead(depth, columns, target.lanes)
    if not form.reads(source.dtype):
        computing += min(pixels, rows * taps) * encoding_cycles(form, depth, target)
    weight_bytes = taps * hint(form.size(form.depth(depth), columns)) * form.dtype.itemsize
    return overlapped(computing, weight_bytes / target.memory_speed)
