"""Give contractions their operands in the form that their kernels read, copying only where addressing cannot serve."""

from dataclasses import replace

import numpy as np

from ..symbolic.dtypes import F32, extremes
from ..symbolic.expr import Expr, const
from ..symbolic.index import Axis, Index, hint
from ..symbolic.substitute import Substitution
from ..tensors.contraction import Convolution, MatMul, Pooling
from ..tensors.tensor import Pattern, Tensor
from ..tensors.views import expand, reshape, transpose
from .builder import PlanBuilder
from .channels import Run, channel_runs, progressions
from .kernels import BlockWeights, Computation, Gemm, Kernel, LoopNest, Stencil, Store
from .memory import Buffer, allocate, channels_last, constant

_FEW_CHANNELS = 16  # Below this, finding each tap's pixel costs more than padding a copy of the input.


def contraction_kernel(
    plan: PlanBuilder, pattern: Pattern, axes: tuple[Axis, ...], store: Store, combine: str, start: Expr
) -> Kernel:
    if isinstance(pattern, MatMul):
        return _matmul(plan, pattern, axes, store, start)
    assert isinstance(pattern, Convolution | Pooling)
    if isinstance(pattern, Pooling):
        weights, fill = None, extremes(pattern.x.dtype)[0] if combine == "max" else 0
    elif pattern.is_stencil:
        weights, fill = _stencil_weights(plan, pattern), pattern.fill
    else:
        return _convolution(plan, pattern, axes, store, start)
    order = channels_last(pattern.x.rank)
    source = _single_run(plan, pattern.x).transposed(order)
    return Stencil(tuple(axes[i] for i in order), store, source, pattern.window, weights, combine, start, fill)


def strided(plan: PlanBuilder, x: Tensor, in_rows: bool = False) -> Buffer:
    """Returns `x` as a view of existing memory, or else as a copy. With `in_rows`, its last axis is contiguous."""
    axes = [Axis(size) for size in x.shape]
    element = plan.element(x, axes)
    view = element.detail.view(axes, element.detail.address(element.indices)) if element.op == "load" else None
    if view is None or (in_rows and view.strides[-1] != 1):
        view = plan.copy(x, allocate(x.shape, x.dtype))
        view.pinned = True
    return view


def _weights(plan: PlanBuilder, weights: Tensor) -> Computation | np.ndarray:
    axes = tuple(Axis(size) for size in weights.shape)
    return weights.value() if weights.is_constant else Computation(axes, plan.element(weights, axes))


def _matmul(plan: PlanBuilder, pattern: MatMul, axes: tuple[Axis, ...], store: Store, start: Expr) -> Gemm:
    shape = [axis.extent for axis in axes[:-2]]
    left, right = pattern.x, pattern.weights
    own = (1,) * (len(axes) - right.rank) + right.shape[:-2]
    # A batch axis that the right operand does not span is just more rows.
    batch = [i for i, size in enumerate(own) if size != 1]
    order = [*batch, *(i for i in range(len(axes)) if i not in batch)]
    run = strided(plan, expand(left, (*shape, 1, 1)), left.dtype != F32 or bool(pattern.blocks)).transposed(order)
    if pattern.blocks:
        tap, *place = map(Axis, (1, *right.shape))
        weights: Computation | np.ndarray = BlockWeights((tap, *place), plan.element(right, place), pattern.blocks)
    else:
        weights = _weights(plan, reshape(right, (*(own[i] for i in batch), 1, *right.shape[-2:])))
    if isinstance(right.shape[-2], int):
        run = replace(run, shape=(*run.shape[:-1], right.shape[-2]))
    return Gemm(tuple(axes[i] for i in order), store, len(batch), (run,), weights, start)


def _runs(plan: PlanBuilder, x: Tensor) -> list[Run]:
    axes = [Axis(size) for size in x.shape]
    return channel_runs(axes, plan.element(x, axes)) or [Run(plan.copy(x, _pixels(x)), np.arange(hint(x.shape[1])))]


def _pixels(x: Tensor, spaced: bool = True) -> Buffer:
    return allocate(x.shape, x.dtype, channels_last(x.rank), spaced)


def _single_run(plan: PlanBuilder, x: Tensor) -> Buffer:
    """Returns a buffer of `x` with all its channels adjacent and in order, copying if there is none."""
    runs = _runs(plan, x)
    if len(runs) == 1 and (np.diff(runs[0].channels) == 1).all():
        return runs[0].buffer
    target, copies = _pixels(x), []
    if len({run.buffer.storage for run in runs}) == 1:  # This is a shuffle, which one pass can make.
        return plan.copy(x, target)
    for buffer, channels in runs:
        for first, count, spacing in progressions(channels):
            n, c, *space = axes = tuple(Axis(size) for size in (x.shape[0], count, *x.shape[2:]))
            place = n, int(channels[first]) + c * spacing, *space
            copies.append(LoopNest(axes, Store(target, place, buffer[n, first + c, *space])))
    plan.add(*copies)
    return target


def _stencil_weights(plan: PlanBuilder, pattern: Convolution) -> Buffer:
    taps = transpose(reshape(pattern.weights, (*pattern.weights.shape[:2], pattern.window.taps)), (1, 2, 0))
    buffer = allocate(taps.shape, taps.dtype, spaced=True)
    if not taps.is_constant:
        return plan.copy(taps, buffer)
    gaps = [(0, 0), (0, 0), (0, hint(buffer.strides[1] - taps.shape[2]))]
    return replace(constant(np.pad(taps.value(), gaps)), shape=taps.shape)


def _convolution(plan: PlanBuilder, pattern: Convolution, axes: tuple[Axis, ...], store: Store, start: Expr) -> Gemm:
    x, window, groups = pattern.x, pattern.window, pattern.groups
    filters, depth = hint(pattern.weights.shape[0]) // groups, hint(pattern.weights.shape[1])
    taps = transpose(reshape(pattern.weights, (groups, filters, depth, window.taps)), (0, 3, 2, 1))
    weights = _weights(plan, taps)
    padded = not window.stays_inside(x.shape[2:])
    order = channels_last(x.rank)

    if hint(x.shape[1]) < _FEW_CHANNELS and window.taps > 1:
        (x, window), padded = window.padding(x, const(pattern.fill, x.dtype)), False
        buffers = [plan.copy(x, _pixels(x, spaced=False)).transposed(order)]
        if groups == 1 and window.dilations[-1] == 1:  # A row of taps is then one run of adjacent values.
            depth *= window.kernel[-1]
            window = replace(window, kernel=(*window.kernel[:-1], 1))
            weights = _weights(plan, reshape(taps, (1, window.taps, depth, filters)))
    elif groups == 1 and isinstance(weights, np.ndarray) and x.dtype == F32:
        runs = _runs(plan, x)
        buffers = [run.buffer.transposed(order) for run in runs]
        channels = np.concatenate([run.channels for run in runs])
        if (np.diff(channels) != 1).any():
            weights = weights[:, :, channels]
    else:
        buffers = [_single_run(plan, x).transposed(order)]

    def grouped(run: Buffer) -> Buffer:
        own: Index = depth if len(buffers) == 1 else run.shape[-1]
        return replace(run, shape=(groups, *run.shape[:-1], own), strides=(depth, *run.strides))

    group, column = Axis(groups), Axis(filters)
    change = Substitution({axes[1]: column + (group * filters if groups > 1 else 0)})
    axes, left = (group, axes[0], *axes[2:], column), tuple(map(grouped, buffers))
    return Gemm(axes, store.substituted(change), 1, left, weights, change(start), window, padded, pattern.fill)
