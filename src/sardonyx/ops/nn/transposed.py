"""ConvTranspose and Col2Im, which spread each input position over a window of the output.

Output positions that are a whole number of strides apart, a phase, receive the same taps. So each phase is an ordinary
sum over neighbouring inputs, and the phases are interleaved afterwards.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...symbolic import guards
from ...symbolic.dtypes import BOOL
from ...symbolic.expr import Expr, below, branch, const, require, within
from ...symbolic.index import Index, ceil_div, dense_strides, flatten, hint, product
from ...tensors.contraction import Window, convolve
from ...tensors.tensor import Tensor, reduce, tabulate
from ...tensors.views import concat, full, reshape
from ..operands import integers, require_shape
from ..registry import forwards, op
from .windows import Side, kernel_of, sides_of, sliding_window

_FEW_PHASES = 16
_MAX_STRIDE = 1 << 16
_MAX_CONVOLUTIONS = 1024  # each is compiled


def _rounds(side: Side, size: Index) -> Index:
    """How many strides an output of `size` touches, counting from the one that its first position is in."""
    return (side.before % side.stride + size - 1) // side.stride + 1


def _interleaved(phases: Tensor, sides: Sequence[Side], space: Sequence[Index]) -> Tensor:
    """From (batch, groups, *phases, filters, *rounds) to (batch, channels, *space)."""
    batch, groups, filters = *phases.shape[:2], phases.shape[2 + len(sides)]

    def element(n: Index, group: Index, column: Index, *position: Index) -> Expr:
        # Dividing the bare position lets the planner split its loop, which removes the division.
        shifted = [i % side.stride + side.before % side.stride for i, side in zip(position, sides, strict=True)]
        rows = list(zip(position, shifted, (side.stride for side in sides), strict=True))
        return phases[n, group, *(j % s for _, j, s in rows), column, *(i // s + j // s for i, j, s in rows)]

    return reshape(tabulate((batch, groups, filters, *space), element), (batch, groups * filters, *space))


class _Phases(NamedTuple):
    """Consecutive phases along one axis that read the same inputs. The first one's taps are `taps`."""

    length: int
    taps: range
    lag: int  # how many rounds back the first tap reads


def _phases(side: Side, apart: bool) -> list[_Phases]:
    require(side.stride <= _MAX_STRIDE, f"a stride of {side.stride} is past the limit of {_MAX_STRIDE}")
    spacing = side.stride // math.gcd(side.stride, side.dilation)
    firsts = {tap * side.dilation % side.stride: tap for tap in range(min(spacing, side.taps))}
    runs: list[_Phases] = []
    for phase in range(side.stride):
        taps = range(firsts.get(phase, side.taps), side.taps, spacing)
        if runs and len(runs[-1].taps) == len(taps) and (not taps or (side.dilation == 1 and not apart)):
            runs[-1] = runs[-1]._replace(length=runs[-1].length + 1)
        else:
            runs.append(_Phases(1, taps, taps.start * side.dilation // side.stride))
    return runs


def _convolved(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    groups: int,
    sides: Sequence[Side],
    runs: Sequence[_Phases],
    rounds: Sequence[Index],
) -> Tensor:
    """One run of phases along each axis, as one convolution: (batch, groups, *phases, filters, *rounds)."""
    rank, depth, filters = len(sides), hint(weights.shape[0]) // groups, hint(weights.shape[1])
    columns, kernel = (groups, *(run.length for run in runs), filters), tuple(len(run.taps) for run in runs)
    shape = (x.shape[0], *columns, *rounds)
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

    dilations = tuple(side.dilation // math.gcd(side.stride, side.dilation) for side in sides)
    before = tuple(
        run.lag + (len(run.taps) - 1) * dilation - side.before // side.stride
        for run, dilation, side in zip(runs, dilations, sides, strict=True)
    )
    stacked = reshape(tabulate((*columns, depth, *kernel), weight), (product(columns), depth, *kernel))
    shifts = None
    if bias is not None:
        shifts = reshape(tabulate(columns, lambda g, *i: bias[g * filters + i[-1]]), [product(columns)])
    window = Window(kernel, (1,) * rank, dilations, before, tuple(rounds))
    return reshape(convolve(x, stacked, shifts, window, groups), shape)


def _cropped(side: Side, size: Index, extra: int, wanted: Index | None, auto_pad: str) -> tuple[Side, Index]:
    """The side with the padding that gives the `wanted` size, if there is one, and the output's size."""
    require(0 <= extra < max(side.stride, side.dilation), "output_padding must be less than the stride or the dilation")
    whole = (size - 1) * side.stride + side.span + extra
    if wanted is None and not auto_pad.startswith("SAME"):
        return side, whole - side.before - side.after
    wanted = size * side.stride if wanted is None else wanted
    padding = guards.fixed(whole - wanted)
    require(padding > -side.stride, f"an output size of {hint(wanted)} is too large for an input size of {hint(size)}")
    return side._replace(before=(max(padding, 0) + (auto_pad != "SAME_UPPER")) // 2), wanted


@op("ConvTranspose", widen=True)
@forwards(sides_of)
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
    sides = sides_of(rank, kernel_of(weights, kernel_shape), auto_pad, **attributes)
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
    cropped = list(map(_cropped, sides, x.shape[2:], extras, wanted[-rank:], [auto_pad] * rank))
    sides, space = [side for side, _ in cropped], [size for _, size in cropped]
    require(all(guards.less(0, size) for size in space), f"its padding leaves an output of {guards.show(space)}")

    # A depthwise phase has a kernel of its own, which beats a product with only a few columns.
    apart = group > 1 and (channels, filters) == (group, 1) and math.prod(side.stride for side in sides) < _FEW_PHASES
    rounds, phases = list(map(_rounds, sides, space)), [_phases(side, apart) for side in sides]
    require(
        math.prod(map(len, phases)) <= _MAX_CONVOLUTIONS,
        f"its strides and dilations make a number of convolutions that is past the limit of {_MAX_CONVOLUTIONS}",
    )

    def joined(runs: list[_Phases]) -> Tensor:
        if len(runs) == rank:
            return _convolved(x, weights, bias, group, sides, runs, rounds)
        return concat([joined([*runs, run]) for run in phases[len(runs)]], 2 + len(runs))

    return _interleaved(joined([]), sides, space)


@op("Col2Im", since=18, widen=True)
@forwards(sides_of)
def col2im(x: Tensor, image_shape: Tensor, block_shape: Tensor, **attributes: Any) -> Tensor:
    space, kernel = image_shape.sizes(), integers(block_shape) or []
    sides = sides_of(len(space), kernel, **attributes)
    window, _ = sliding_window(space, kernel, **attributes)
    require(
        x.rank == 3 and guards.equal(x.shape[1] % window.taps, 0) and guards.equal(x.shape[2], product(window.output)),
        f"{guards.show(x.shape)} is not {hint(product(window.output))} blocks of shape {kernel} for each channel",
    )
    rank, leaps = len(sides), [side.dilation if side.stride == 1 else 1 for side in sides]

    def term(i: list[Index], steps: list[Index]) -> Expr:
        taps, blocks, hits = [], [], const(True, BOOL)
        for side, phase, turn, step, leap in zip(sides, i[2 : 2 + rank], i[-rank:], steps, leaps, strict=True):
            reach = phase + step * leap * side.stride
            hits &= below(reach % side.dilation, 1) & below(reach, side.span)
            taps.append(reach // side.dilation)
            blocks.append(turn + side.before // side.stride - step * leap)
        row = i[1] * window.taps + flatten(taps, dense_strides(kernel))
        return branch(
            hits & within(blocks, window.output), x[i[0], row, flatten(blocks, dense_strides(window.output))], 0
        )

    shape = (x.shape[0], x.shape[1] // window.taps, *window.strides, 1, *map(_rounds, sides, space))
    extents = [ceil_div(side.span, side.stride * leap) for side, leap in zip(sides, leaps, strict=True)]
    return _interleaved(reduce(shape, extents, "max" if x.dtype == BOOL else "add", term), sides, space)
