"""Matrix products and convolutions on tensor cores. A convolution's left operand is gathered as it is loaded."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ...plan.kernels import Computation, Gemm, LoopNest, Reduction, Store, total
from ...plan.memory import Buffer, allocate
from ...symbolic.dtypes import BOOL, F16, F32, I32
from ...symbolic.expr import Expr, branch, const, within
from ...symbolic.index import Axis, Index, ceil_div, hint, round_up, typical, unflatten
from ...tensors.codes import BYTES
from ...tensors.tensor import piecewise
from .elements import Elements, spread
from .halves import is_half
from .loops import block_width, count
from .maths import literal
from .source import Function, Generated, NoDeviceForm, power_of_two
from .target import Target

SHALLOWEST = 16  # the least depth of a `tl.dot`
_GATHERED = 32  # neighbouring runs of channels that are together no deeper than this are loaded as one
_SHARE = 256  # terms for each program, at least, where a sum is split
_TF32_ROUNDER = 1 << 12  # added to a float32's bits: the tensor cores drop the last 13


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


class _Slab(NamedTuple):
    """Runs that share a loop, where they begin in the weights, and their depth together."""

    runs: Sequence[Buffer]
    start: Index
    depth: Index


@dataclass(frozen=True)
class Prepared:
    """`kernel` has its constant weights packed, as (*batch, columns, taps, depth). Its sums are cut into `shares`."""

    kernel: Gemm
    slabs: tuple[_Slab, ...]
    half: bool
    shares: Axis


def dot(k: Function, a: str, b: str, onto: str | None, half: bool, fast: bool, rounded: bool = False) -> str:
    """`a @ b + onto` in float32. With `half`, the tiles hold float16 values. `b` may be `rounded` to TF32 already."""
    if half:
        return f"tl.dot({a}.to(tl.float16), {b}.to(tl.float16), {onto})"
    if fast:
        a, b = _to_tf32(k, a), b if rounded else _to_tf32(k, b)
    return f'tl.dot({a}, {b}, {onto}, input_precision="{"tf32" if fast else "tf32x3"}")'


def _to_tf32(k: Function, x: str) -> str:
    """Left to the tensor cores, every operand would be cut towards zero, and the bias would grow with each layer."""
    nudged = f"({x}.to(tl.int32, bitcast=True) + {_TF32_ROUNDER}).to(tl.float32, bitcast=True)"
    return k.let(f"tl.where({x} == {x}, {nudged}, {x})")


def prepare(kernel: Gemm, target: Target) -> tuple[Prepared, list[LoopNest]]:
    """The product, and the loops that finish it if its sums are split to give every multiprocessor work."""
    weights = kernel.weights
    assert isinstance(weights, np.ndarray | Computation)
    values, dtype = weights if isinstance(weights, np.ndarray) else weights.element, kernel.start.dtype
    if dtype == I32 and kernel.runs[0].dtype in BYTES:
        half = True  # float16 holds codes exactly, and float32 the sum of a tile's depth of their products
    elif dtype == kernel.runs[0].dtype == F32:
        half = all(run.storage in target.halves for run in kernel.runs) and is_half(values, target.halves)
    else:
        raise NoDeviceForm
    slabs = tuple(_slabs(kernel.runs))
    if isinstance(weights, np.ndarray):
        kernel = replace(kernel, weights=_packed(weights, slabs, half, target))
    tiles = hint(count(kernel.axes[: kernel.batch_rank])) * math.prod(math.ceil(n / 64) for n in _typical(kernel))
    spare = target.multiprocessors // max(tiles, 1) if len(slabs) == 1 else 1
    shares = Axis(max(min(power_of_two(spare), power_of_two(hint(kernel.depth) // _SHARE + 1) // 2, 16), 1))
    if shares.extent == 1:
        return Prepared(kernel, slabs, half, shares), []
    axes = (shares, *kernel.axes)
    partial = allocate([axis.extent for axis in axes], dtype)
    epilogue = LoopNest(kernel.axes, kernel.store, Reduction((shares,), "add", kernel.start, partial[axes]))
    kernel = replace(kernel, store=Store(partial, axes, total(dtype)), start=const(0, dtype))
    return Prepared(kernel, slabs, half, shares), [replace(epilogue, origins=kernel.origins)]


def _slabs(runs: Sequence[Buffer]) -> Iterator[_Slab]:
    groups: list[list[Buffer]] = []
    for run in runs:
        if groups and sum(hint(x.shape[-1]) for x in (*groups[-1], run)) <= _GATHERED:
            groups[-1].append(run)
        else:
            groups.append([run])
    start: Index = 0
    for group in groups:
        depth = sum(run.shape[-1] for run in group)
        yield _Slab(group, start, depth)
        start += round_up(depth, SHALLOWEST)


def _packed(weights: np.ndarray, slabs: Sequence[_Slab], half: bool, target: Target) -> Buffer:
    """Depth is innermost, as the tensor cores need it for TF32, and each slab is filled up with zeros."""
    places = tuple((hint(slab.start), hint(slab.depth)) for slab in slabs)
    *batch, taps, _, columns = weights.shape
    rounding = target.fast and not half

    def fill(out: np.ndarray) -> None:
        rest = np.moveaxis(weights, -1, -3)
        for start, depth in places:
            out[..., start : start + depth], rest = rest[..., :depth], rest[..., depth:]
        if rounding:
            out.view(np.uint32)[np.isfinite(out)] += _TF32_ROUNDER

    shape = (*batch, columns, taps, hint(round_up(sum(places[-1]), SHALLOWEST)))
    return target.weights.packed(
        weights, ("depth innermost", places, half, rounding), shape, fill, F16 if half else F32
    )


def _typical(kernel: Gemm) -> tuple[int, int]:
    """Its rows and columns."""
    return max(typical(count(kernel.axes[kernel.batch_rank : -1])), 1), max(typical(kernel.columns), 1)


def choices(prepared: Prepared, target: Target) -> list[Tile]:
    """Tiles that are worth timing, the likeliest first."""
    kernel = prepared.kernel
    rows, columns = _typical(kernel)
    others = hint(count(kernel.axes[: kernel.batch_rank]) * prepared.shares.extent)
    deepest = max(typical(slab.depth) for slab in prepared.slabs)
    depth = max(block_width(deepest, 64 if prepared.half else 32), SHALLOWEST)
    tiles = []
    for height, width in (128, 128), (128, 64), (64, 64), (64, 32), (32, 32):
        height, width = min(height, max(power_of_two(rows), 16)), max(block_width(columns, width), 16)
        tiles.append(Tile(height, width, depth, 8 if height == 128 else 4 if height * width > 512 else 2, 3))
    tiles = list(dict.fromkeys(tiles))

    def programs(tile: Tile) -> Index:
        return others * ceil_div(rows, tile.rows) * ceil_div(columns, tile.columns)

    first = next((n for n, tile in enumerate(tiles) if hint(programs(tile)) >= target.multiprocessors), len(tiles) - 1)
    return list(dict.fromkeys([*tiles[first : first + 2], *tiles[max(first - 1, 0) : first + 1]]))


def generate(prepared: Prepared, tile: Tile, target: Target) -> Generated:
    kernel, shares = prepared.kernel, prepared.shares
    batch, row_axes = kernel.axes[: kernel.batch_rank], kernel.axes[kernel.batch_rank : -1]
    k = Function(target.halves)
    blocks = ceil_div(count(row_axes), tile.rows), ceil_div(kernel.columns, tile.columns)
    share, image, down, across = k.grid([shares.extent, count(batch), *blocks])
    rows, columns = k.lanes(count(row_axes), down, tile.rows, 0), k.lanes(kernel.columns, across, tile.columns, 1)
    position = spread(image, batch) | spread(rows, row_axes) | {kernel.axes[-1]: columns, shares: share}
    sums = k.accumulator(tile[:2], k.let(literal(0, kernel.start.dtype)), [rows, columns])

    taps, packed = kernel.taps, isinstance(kernel.weights, Buffer)
    for slab in prepared.slabs:
        depth = min(tile.depth, max(power_of_two(typical(slab.depth)), SHALLOWEST))
        stored_depth = round_up(slab.depth, SHALLOWEST) if packed else slab.depth
        slices = ceil_div(slab.depth, depth)
        steps = taps * slices
        with k.loop(ceil_div(steps - share, shares.extent), steps) as turn:
            step = turn if shares.extent == 1 else k.named(turn * shares.extent + share, steps)
            tap, part = unflatten(step, [taps, slices])
            left, right = k.lanes(slab.depth, part, depth, 1), k.lanes(stored_depth, part, depth, 0)
            elements = Elements(k, position)
            a = elements.operand(_left(kernel, slab, tap, left), [rows, left], (tile.rows, depth))
            b = elements.operand(_right(kernel, tap, slab.start + right), [right, columns], (depth, tile.columns))
            if kernel.start.dtype == I32:
                k.emit(f"{sums} = {sums} + {dot(k, a, b, None, half=True, fast=False)}.to(tl.int32)")
            else:
                k.emit(f"{sums} = {dot(k, a, b, sums, prepared.half, target.fast, rounded=packed)}")

    result = k.let(f"{sums} + {Elements(k, position)(kernel.start)}")
    Elements(k, position, {None: result}).store(kernel.store, [rows, columns])
    return k.finish(tile.warps, tile.stages)


def _left(kernel: Gemm, slab: _Slab, tap: Index, depth: Index) -> Expr:
    place: list[Index] = list(kernel.axes[:-1])
    inside = const(True, BOOL)
    if window := kernel.window:
        rank = len(window.kernel)
        place[-rank:] = window.source(place[-rank:], unflatten(tap, window.kernel))
        if kernel.padded:
            inside = within(place[-rank:], slab.runs[0].shape[-rank - 1 : -1])

    def channel(run: Buffer, number: Index) -> Expr:
        return run[*place, number]

    starts = list(itertools.accumulate((run.shape[-1] for run in slab.runs[:-1]), initial=0))
    return branch(inside, piecewise(depth, starts, [functools.partial(channel, run) for run in slab.runs]), kernel.fill)


def _right(kernel: Gemm, tap: Index, depth: Index) -> Expr:
    batch, weights = kernel.axes[: kernel.batch_rank], kernel.weights
    if isinstance(weights, Computation):
        return weights.at([*batch, tap, depth, kernel.axes[-1]])
    assert isinstance(weights, Buffer)
    return weights[*batch, kernel.axes[-1], tap, depth]
