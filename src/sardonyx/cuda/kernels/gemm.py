"""Matrix products and convolutions on tensor cores. A convolution's left operand is gathered as it is loaded."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from ...plan.kernels import Computation, Gemm, LoopNest, Reduction, Store, total
from ...plan.memory import Buffer, allocate
from ...symbolic.dtypes import BOOL, F16, F32, I32
from ...symbolic.expr import Expr, branch, const, within
from ...symbolic.index import Axis, Index, ceil_div, round_up, static, unflatten
from ...tensors.codes import BYTES
from ...tensors.tensor import piecewise
from .elements import Elements, spread
from .halves import is_half
from .loops import count
from .maths import literal
from .source import Function, Generated, NoDeviceForm, TileSchedule, power_of_two
from .target import Target

MIN_DOT = 16  # No side of a `tl.dot` may be shorter.
_TF32_ROUNDER = 1 << 12  # The tensor cores drop a float32's last 13 bits, so adding this first rounds it.


class Slab(NamedTuple):
    """These runs of channels share a loop. Their weights begin at `start` along the padded depth."""

    runs: Sequence[Buffer]
    start: Index

    @property
    def depth(self) -> Index:
        return sum(run.shape[-1] for run in self.runs)


@dataclass(frozen=True)
class GemmSchedule(TileSchedule):
    """Each slab's loop takes one of `depths` at a step, in a pipeline of `stages`. `splits` programs share each sum.

    Rivals for one step have the same slabs and splits, because they share packed weights and the step after.
    """

    stages: int
    slabs: tuple[Slab, ...] = field(repr=False)
    depths: tuple[int, ...]
    splits: int


def dot_size(size: int) -> int:
    """Round `size` up to a side that `tl.dot` accepts."""
    return max(power_of_two(size), MIN_DOT)


def dot(k: Function, a: str, b: str, onto: str | None, half: bool, fast: bool, rounded: bool = False) -> str:
    """Returns `a @ b + onto` in float32. With `half`, both hold float16 values. `b` may come `rounded` to TF32."""
    if half:
        return f"tl.dot({a}.to(tl.float16), {b}.to(tl.float16), {onto})"
    if fast:
        a, b = _to_tf32(k, a), b if rounded else _to_tf32(k, b)
    return f'tl.dot({a}, {b}, {onto}, input_precision="{"tf32" if fast else "tf32x3"}")'


def _to_tf32(k: Function, x: str) -> str:
    """Left to the tensor cores, every operand would be cut towards zero, and the bias would grow with each layer."""
    nudged = f"({x}.to(tl.int32, bitcast=True) + {_TF32_ROUNDER}).to(tl.float32, bitcast=True)"
    return k.let(f"tl.where({x} == {x}, {nudged}, {x})")


def fits_float16(kernel: Gemm, target: Target) -> bool:
    """Returns whether float16 holds both operands exactly, as it does 8-bit codes."""
    if kernel.start.dtype == I32 and kernel.runs[0].dtype in BYTES:
        return True
    if not kernel.start.dtype == kernel.runs[0].dtype == F32:
        raise NoDeviceForm
    assert isinstance(kernel.weights, np.ndarray | Computation)
    values = kernel.weights if isinstance(kernel.weights, np.ndarray) else kernel.weights.element
    return all(run.storage in target.halves for run in kernel.runs) and is_half(values, target.halves)


def prepare(kernel: Gemm, schedule: GemmSchedule, half: bool, target: Target) -> tuple[Gemm, list[LoopNest]]:
    """Pack constant weights. A split product stores partial sums along a new first axis, and a nest finishes them."""
    if isinstance(kernel.weights, np.ndarray):
        kernel = replace(kernel, weights=_packed(kernel.weights, schedule.slabs, half, target))
    if schedule.splits == 1:
        return kernel, []
    axes, dtype = (Axis(schedule.splits), *kernel.axes), kernel.start.dtype
    partial = allocate([axis.extent for axis in axes], dtype)
    reduction = Reduction(axes[:1], "add", kernel.start, partial[axes])
    epilogue = LoopNest(kernel.axes, kernel.store, reduction, origins=kernel.origins)
    return replace(kernel, store=Store(partial, axes, total(dtype)), start=const(0, dtype)), [epilogue]


def _packed(weights: np.ndarray, slabs: Sequence[Slab], half: bool, target: Target) -> Buffer:
    """Lay weights out as (*batch, columns, taps, depth), since TF32 needs depth innermost. Zeros pad each slab."""
    places = tuple((static(slab.start), static(slab.depth)) for slab in slabs)
    *batch, taps, _, columns = weights.shape
    rounding = target.fast and not half

    def fill(out: np.ndarray) -> None:
        rest = np.moveaxis(weights, -1, -3)
        for start, depth in places:
            out[..., start : start + depth], rest = rest[..., :depth], rest[..., depth:]
        if rounding:
            out.view(np.uint32)[np.isfinite(out)] += _TF32_ROUNDER

    form = "depth innermost", places, half, rounding
    shape = (*batch, columns, taps, static(round_up(sum(places[-1]), MIN_DOT)))
    return target.weights.packed(weights, form, shape, fill, F16 if half else F32)


def generate(kernel: Gemm, schedule: GemmSchedule, half: bool, target: Target) -> Generated:
    """Emit a product that `prepare` has returned."""
    k, splits, (height, width) = Function(target.halves), schedule.splits, schedule.tile
    batch, row_axes = kernel.axes[: kernel.batch_rank], kernel.axes[kernel.batch_rank : -1]
    blocks = ceil_div(count(row_axes), height), ceil_div(kernel.columns, width)
    split, image, down, across = k.grid([splits, count(batch), *blocks])
    rows, columns = k.lanes(count(row_axes), down, height, 0), k.lanes(kernel.columns, across, width, 1)
    position = spread(image, batch) | spread(rows, row_axes) | {kernel.axes[-1]: columns}
    sums = k.accumulator(schedule.tile, k.let(literal(0, kernel.start.dtype)), [rows, columns])

    packed = isinstance(kernel.weights, Buffer)
    for slab, depth in zip(schedule.slabs, schedule.depths, strict=True):
        stored_depth = round_up(slab.depth, MIN_DOT) if packed else slab.depth
        slices = ceil_div(slab.depth, depth)
        steps = kernel.taps * slices
        with k.loop(ceil_div(steps - split, splits), steps) as turn:
            step = turn if splits == 1 else k.named(turn * splits + split, steps)
            tap, part = unflatten(step, [kernel.taps, slices])
            left, right = k.lanes(slab.depth, part, depth, 1), k.lanes(stored_depth, part, depth, 0)
            elements = Elements(k, position)
            a = elements.operand(_left(kernel, slab, tap, left), [rows, left], (height, depth))
            b = elements.operand(_right(kernel, tap, slab.start + right), [right, columns], (depth, width))
            if kernel.start.dtype == I32:
                assert depth <= 256, "float32 must hold the sum of a step's products of codes exactly"
                k.emit(f"{sums} = {sums} + {dot(k, a, b, None, half=True, fast=False)}.to(tl.int32)")
            else:
                k.emit(f"{sums} = {dot(k, a, b, sums, half, target.fast, rounded=packed)}")

    result = k.let(f"{sums} + {Elements(k, position)(kernel.start)}")
    store = kernel.store if splits == 1 else replace(kernel.store, indices=(split, *kernel.axes))
    Elements(k, position, {None: result}).store(store, [rows, columns])
    return k.finish(schedule, schedule.stages)


def _left(kernel: Gemm, slab: Slab, tap: Index, depth: Index) -> Expr:
    place: list[Index] = list(kernel.axes[:-1])
    inside = const(True, BOOL)
    if window := kernel.window:
        rank = len(window.kernel)
        place[-rank:] = window.source(place[-rank:], unflatten(tap, window.kernel))
        if kernel.padded:
            inside = within(place[-rank:], slab.runs[0].shape[-rank - 1 : -1])
    starts = list(itertools.accumulate((run.shape[-1] for run in slab.runs[:-1]), initial=0))
    readers = [lambda channel, run=run: run[*place, channel] for run in slab.runs]
    return branch(inside, piecewise(depth, starts, readers), kernel.fill)


def _right(kernel: Gemm, tap: Index, depth: Index) -> Expr:
    batch, weights = kernel.axes[: kernel.batch_rank], kernel.weights
    if isinstance(weights, Computation):
        return weights.at([*batch, tap, depth, kernel.axes[-1]])
    assert isinstance(weights, Buffer)
    return weights[*batch, kernel.axes[-1], tap, depth]
