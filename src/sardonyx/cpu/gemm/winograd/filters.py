"""Transforms a convolution's weights while compiling."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ....codegen.weights import Weights
from ....plan.kernels import Gemm
from ....plan.memory import Buffer
from ....symbolic.dtypes import F32
from ....symbolic.index import static
from ...schedules import WinogradSchedule
from .. import packing
from ..tile import panels_of
from .layer import pieces


def packed(kernel: Gemm, schedule: WinogradSchedule, weights: Weights) -> Gemm:
    """Returns the kernel with its transformed weights, and its original ones for the tiles that must be direct."""
    originals = packing.pack_originals(kernel, schedule.tile, weights) if schedule.conditioning else None
    panels = originals if schedule.expands and originals else _transformed(kernel, schedule, weights)
    return replace(kernel, weights=panels, originals=originals)


def _transformed(kernel: Gemm, schedule: WinogradSchedule, weights: Weights) -> Buffer:
    """Packs the transformed weights as (bundles times planes, members, panels, the elements of a panel)."""
    assert kernel.window
    assert isinstance(kernel.weights, np.ndarray)
    taps, width, window = kernel.weights, schedule.tile.columns, kernel.window
    microkernel, lanes = schedule.tile.microkernel, schedule.tile.lanes
    counts, (channels, filters) = pieces(window, schedule.transforms), taps.shape[2:]
    matrix = functools.reduce(np.kron, (transform.for_weights for transform in schedule.transforms)).astype(F32)
    cut: list[int] = []
    padding, steps, corners = [], [], []
    for axis, (size, count, t) in enumerate(zip(window.kernel, counts, schedule.transforms, strict=True)):
        is_strided = t.phases > 1
        cut += (t.r, count) if is_strided else (count, t.r)
        padding.append((0, count * t.r - size))
        steps.append(2 * axis + (not is_strided))
        corners.append(2 * axis + is_strided)
    order = [*steps, *corners, len(cut)]

    # BLAS is faster, but rounds a column according to its place, and equal filters must give equal sums.
    has_twins = schedule.conditioning and schedule.conditioning.has_twins
    multiply: Callable[..., np.ndarray] = functools.partial(np.einsum, "pt,tn->pn") if has_twins else np.matmul

    def fill(out: np.ndarray) -> None:
        bundles = out.reshape(-1, len(matrix), *out.shape[1:])
        for group, own in enumerate(taps):
            for number, panel in enumerate(panels_of(own, width)):
                panel = schedule.conditioning.balanced(panel, group) if schedule.conditioning else panel
                if math.prod(counts) > 1:
                    panel = np.pad(panel.reshape(*window.kernel, -1), [*padding, (0, 0)]).reshape(*cut, -1)
                    panel = panel.transpose(order)
                factors = multiply(matrix, panel.reshape(matrix.shape[1], -1).astype(F32, copy=False))
                packed = microkernel.pack(factors.reshape(len(matrix), -1, width), lanes).reshape(len(matrix), -1)
                bundles[group // schedule.members, :, group % schedule.members, number] = packed

    size = static(microkernel.size(microkernel.depth(math.prod(counts) * channels), width))
    shape = len(taps) // schedule.members * len(matrix), schedule.members, math.ceil(filters / width), size
    form = window.kernel, schedule.transforms, repr(microkernel), width
    return weights.packed(taps, form, shape, fill, microkernel.dtype)
