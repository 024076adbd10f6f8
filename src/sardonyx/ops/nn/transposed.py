"""ConvTranspose and Col2Im, which spread each input position over a window of the output.

An output position is `period * stride + phase`. Positions of one phase receive the same taps, so each phase is an
ordinary convolution over the periods. The phases are interleaved afterwards.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...errors import require
from ...symbolic import guards
from ...symbolic.dtypes import BOOL
from ...symbolic.expr import Expr, below, branch, const, within
from ...symbolic.index import Index, ceil_div, dense_strides, flatten, hint, product
from ...tensors.contraction import Window, convolve
from ...tensors.tensor import Tensor, reduce, tabulate
from ...tensors.views import concat, full, reshape
from ..operands import integers, require_shape
from ..registry import forwards, op
from .windows import WindowAxis, kernel_of, sliding_window, window_axes

_FEW_PHASES = 16  # A depthwise layer with fewer phases than this gets a kernel for each.
_MAX_STRIDE = 1 << 16
_MAX_CONVOLUTIONS = 1024  # Each one is compiled separately, so this bounds compile time.


def _periods(axis: WindowAxis, size: Index) -> Index:
    """Returns how many periods an output of `size` touches, counting from the one that holds its first position."""
    return (axis.before % axis.stride + size - 1) // axis.stride + 1


def _interleaved(phases: Tensor, axes: Sequence[WindowAxis], space: Sequence[Index]) -> Tensor:
    """Turn (batch, groups, *phases, filters, *periods) into (batch, channels, *space)."""
    batch, groups, filters = *phases.shape[:2], phases.shape[2 + len(axes)]

    def element(n: Index, group: Index, column: Index, *position: Index) -> Expr:
        # Dividing the bare position lets the planner split its loop, which removes the division.
        shifted = [i % axis.stride + axis.before % axis.stride for i, axis in zip(position, axes, strict=True)]
        rows = list(zip(position, shifted, (axis.stride for axis in axes), strict=True))
        return phases[n, group, *(j % s for _, j, s in rows), column, *(i // s + j // s for i, j, s in rows)]

    return reshape(tabulate((batch, groups, filters, *space), element), (batch, groups * filters, *space))


class _Phases(NamedTuple):
    """A run of consecutive phases along one axis that read the same inputs. `taps` belong to the first of them."""

    length: int
    taps: range
    lag: int  # The first tap reads this many periods back.


def _phases(axis: WindowAxis, separate: bool) -> list[_Phases]:
    require(axis.stride <= _MAX_STRIDE, f"a stride of {axis.stride} is past the limit of {_MAX_STRIDE}")
    spacing = axis.stride // math.gcd(axis.stride, axis.dilation)
    firsts = {tap * axis.dilation % axis.stride: tap for tap in range(min(spacing, axis.taps))}
    runs: list[_Phases] = []
    for phase in range(axis.stride):
        taps = range(firsts.get(phase, axis.taps), axis.taps, spacing)
        if runs and len(runs[-1].taps) == len(taps) and (not taps or (axis.dilation == 1 and not separate)):
            runs[-1] = runs[-1]._replace(length=runs[-1].length + 1)
        else:
            runs.append(_Phases(1, taps, taps.start * axis.dilation // axis.stride))
    return runs


def _convolved(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    groups: int,
    axes: Sequence[WindowAxis],
    runs: Sequence[_Phases],
    periods: Sequence[Index],
) -> Tensor:
    """Compute one run of phases along each axis as one convolution: (batch, groups, *phases, filters, *periods)."""
    rank, depth, filters = len(axes), hint(weights.shape[0]) // groups, hint(weights.shape[1])
    columns, kernel = (groups, *(run.length for run in runs), filters), tuple(len(run.taps) for run in runs)
    shape = (x.shape[0], *columns, *periods)
    if 0 in kernel:
        if bias is None:
            return full(shape, 0, x.dtype)
        return tabulate(shape, lambda _, g, *i: bias[g * filters + i[rank]])

    def weight(group: Index, *i: Index) -> Expr:
        phases, (column, channel), taps = i[:rank], i[rank : rank + 2], i[rank + 2 :]
        flipped = (
            run.taps[-1] + phase - tap * run.taps.step for run, phase, tap in zip(runs, phases, taps, strict=True)
        )
        return weights[group * depth + channel, column, *flipped]

    dilations = tuple(axis.dilation // math.gcd(axis.stride, axis.dilation) for axis in axes)
    before = tuple(
        run.lag + (len(run.taps) - 1) * dilation - axis.before // axis.stride
        for run, dilation, axis in zip(runs, dilations, axes, strict=True)
    )
    stacked = reshape(tabulate((*columns, depth, *kernel), weight), (product(columns), depth, *kernel))
    shifts = None
    if bias is not None:
        shifts = reshape(tabulate(columns, lambda g, *i: bias[g * filters + i[-1]]), [product(columns)])
    window = Window(kernel, (1,) * rank, dilations, before, tuple(periods))
    return reshape(convolve(x, stacked, shifts, window, groups), shape)


def _cropped(
    axis: WindowAxis, size: Index, extra: int, wanted: Index | None, auto_pad: str
) -> tuple[WindowAxis, Index]:
    """Returns the axis with the padding that gives the `wanted` size, if there is one, and the output's size."""
    require(0 <= extra < max(axis.stride, axis.dilation), "output_padding must be less than the stride or the dilation")
    whole = (size - 1) * axis.stride + axis.span + extra
    if wanted is None and not auto_pad.startswith("SAME"):
        return axis, whole - axis.before - axis.after
    wanted = size * axis.stride if wanted is None else wanted
    padding = guards.fixed(whole - wanted)
    require(padding > -axis.stride, f"an output size of {hint(wanted)} is too large for an input size of {hint(size)}")
    return axis._replace(before=(max(padding, 0) + (auto_pad != "SAME_UPPER")) // 2), wanted


@op("ConvTranspose", widen=True)
@forwards(window_axes)
def conv_transpose(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    output_padding: Sequence[int] | None = None,
    output_shape: Sequence[int] | None = None,
    **attributes: Any,
) -> Tensor:
    rank = x.rank - 2
    axes = window_axes(rank, kernel_of(weights, kernel_shape), auto_pad, **attributes)
    channels, filters = map(guards.fixed, weights.shape[:2])
    require(
        group > 0 and channels % group == 0 and guards.equal(x.shape[1], channels),
        f"weights of shape {guards.show(weights.shape)} in {group} groups "
        f"do not fit an input of shape {guards.show(x.shape)}",
    )
    require_shape(bias, [filters * group], "the bias")
    extras = output_padding or [0] * rank
    wanted: Sequence[int | None] = output_shape or [None] * rank
    require(
        len(extras) == rank and len(wanted) in (rank, x.rank), f"output_padding and output_shape must have {rank} axes"
    )
    cropped = list(map(_cropped, axes, x.shape[2:], extras, wanted[-rank:], [auto_pad] * rank))
    axes, space = [axis for axis, _ in cropped], [size for _, size in cropped]
    require(all(guards.less(0, size) for size in space), f"its padding leaves an output of {guards.show(space)}")

    # A depthwise phase has a kernel of its own, which beats a product with only a few columns.
    separate = group > 1 and (channels, filters) == (group, 1) and math.prod(axis.stride for axis in axes) < _FEW_PHASES
    periods, phases = list(map(_periods, axes, space)), [_phases(axis, separate) for axis in axes]
    require(
        math.prod(map(len, phases)) <= _MAX_CONVOLUTIONS,
        f"its strides and dilations make a number of convolutions that is past the limit of {_MAX_CONVOLUTIONS}",
    )

    def joined(runs: list[_Phases]) -> Tensor:
        if len(runs) == rank:
            return _convolved(x, weights, bias, group, axes, runs, periods)
        return concat([joined([*runs, run]) for run in phases[len(runs)]], 2 + len(runs))

    return _interleaved(joined([]), axes, space)


@op("Col2Im", since=18, widen=True)
@forwards(window_axes)
def col2im(x: Tensor, image_shape: Tensor, block_shape: Tensor, **attributes: Any) -> Tensor:
    space, kernel = image_shape.sizes(), integers(block_shape) or []
    axes = window_axes(len(space), kernel, **attributes)
    window, _ = sliding_window(space, kernel, **attributes)
    require(
        x.rank == 3 and guards.equal(x.shape[1] % window.taps, 0) and guards.equal(x.shape[2], product(window.output)),
        f"{guards.show(x.shape)} is not {hint(product(window.output))} blocks of shape {kernel} for each channel",
    )
    rank, leaps = len(axes), [axis.dilation if axis.stride == 1 else 1 for axis in axes]

    def term(i: list[Index], steps: list[Index]) -> Expr:
        taps, blocks, hits = [], [], const(True, BOOL)
        for axis, phase, period, step, leap in zip(axes, i[2 : 2 + rank], i[-rank:], steps, leaps, strict=True):
            reach = phase + step * leap * axis.stride
            hits &= below(reach % axis.dilation, 1) & below(reach, axis.span)
            taps.append(reach // axis.dilation)
            blocks.append(period + axis.before // axis.stride - step * leap)
        row = i[1] * window.taps + flatten(taps, dense_strides(kernel))
        return branch(
            hits & within(blocks, window.output), x[i[0], row, flatten(blocks, dense_strides(window.output))], 0
        )

    shape = (x.shape[0], x.shape[1] // window.taps, *window.strides, 1, *map(_periods, axes, space))
    extents = [ceil_div(axis.span, axis.stride * leap) for axis, leap in zip(axes, leaps, strict=True)]
    return _interleaved(reduce(shape, extents, "max" if x.dtype == BOOL else "add", term), axes, space)
