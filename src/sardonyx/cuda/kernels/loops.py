"""Kernels for plain loop nests: elementwise work, copies, reductions, pooling and depthwise convolution."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ...plan.kernels import LoopNest, Reduction, Stencil, Store
from ...symbolic.expr import branch, within
from ...symbolic.index import Axis, Index, ceil_div, product, static, unflatten
from ...tensors.tensor import identity
from . import maths
from .elements import Elements, Position, spread
from .source import Function, Generated, TileSchedule
from .target import Target


@dataclass(frozen=True)
class LoopSchedule(TileSchedule):
    """`nest` has its loops merged and ordered. Its last axis runs across the tile, and the others down it.

    In a `parallel_reduction` all of its axes run down the tile, and the terms run across.
    """

    nest: LoopNest = field(repr=False)
    parallel_reduction: bool
    unrolled: bool


def as_nest(kernel: Stencil) -> LoopNest:
    image, *place, channel = kernel.axes
    window, source, weights = kernel.window, kernel.source, kernel.weights
    member, tap = Axis(weights.shape[0] if weights else 1), Axis(window.taps)
    pixel = window.source(place, unflatten(tap, window.kernel))
    value = source[image, *pixel, channel - channel % member.extent + member]
    term = branch(within(pixel, source.shape[1:-1]), value, kernel.fill).cast(kernel.start.dtype)
    term = term * weights[member, tap, channel] if weights else term
    reduction = Reduction((member, tap), kernel.combine, kernel.start, term)
    return LoopNest(kernel.axes, kernel.store, reduction, origins=kernel.origins)


def count(axes: Sequence[Axis]) -> Index:
    return product(axis.extent for axis in axes)


def generate(schedule: LoopSchedule, target: Target) -> Generated:
    k, nest, (height, width) = Function(target.halves), schedule.nest, schedule.tile
    if nest.reduction and schedule.parallel_reduction:
        rows = row_lanes(k, nest.axes, height)
        reduce_rows(k, nest.reduction, nest.store, spread(rows, nest.axes), rows, schedule.tile)
        return k.finish(schedule)

    outer, inner = nest.axes[:-1], nest.axes[-1:]
    down, across = k.grid([ceil_div(count(outer), height), ceil_div(count(inner), width)])
    lanes = k.lanes(count(outer), down, height, 0), k.lanes(count(inner), across, width, 1)
    position = spread(lanes[0], outer) | spread(lanes[1], inner)
    if nest.in_order:
        with k.loop(count(nest.in_order)) as step:
            Elements(k, position | spread(step, nest.in_order)).store(nest.store, lanes, after_reading=True)
            k.loaded.add(nest.store.target.storage)  # This keeps the barrier, which two stores to one place need too.
            k.barrier(nest.store.target.storage)
    else:
        totals = {None: _serially(k, nest.reduction, position, lanes, schedule)} if nest.reduction else {}
        Elements(k, position, totals).store(nest.store, lanes)
    return k.finish(schedule)


def row_lanes(k: Function, axes: Sequence[Axis], height: int) -> Axis:
    """Give each program `height` points of `axes`, which run down its tile."""
    [block] = k.grid([ceil_div(count(axes), height)])
    return k.lanes(count(axes), block, height, 0)


def _serially(k: Function, reduction: Reduction, at: Position, lanes: Sequence[Axis], schedule: LoopSchedule) -> str:
    """Reduce for each lane on its own, one term after another."""
    terms = count(reduction.over)
    total = k.accumulator(schedule.tile, Elements(k, at)(reduction.start), lanes)

    def add(step: Index) -> None:
        term = Elements(k, at | spread(step, reduction.over))(reduction.term)
        k.emit(f"{total} = {maths.apply(reduction.combine, reduction.term.dtype, total, term)}")

    if schedule.unrolled:
        for number in range(static(terms)):
            add(number)
    else:
        with k.loop(terms) as step:
            add(step)
    return k.let(total)


def reduce_rows(k: Function, reduction: Reduction, store: Store, at: Position, rows: Axis, tile: Sequence[int]) -> None:
    """Reduce for each of the `rows`, with the terms spread across the tile, and store the results."""
    combine, dtype, terms = reduction.combine, reduction.term.dtype, count(reduction.over)
    neutral = Elements(k, {})(identity(combine, dtype))
    partial = k.accumulator(tile, neutral, [rows])
    with k.loop(ceil_div(terms, tile[1])) as block:
        lanes = k.lanes(terms, block, tile[1], 1)
        term = Elements(k, at | spread(lanes, reduction.over))(reduction.term)
        if present := k.mask([lanes]):
            term = k.let(f"tl.where({present}, {term}, {neutral})")
        k.emit(f"{partial} = {maths.apply(combine, dtype, partial, term)}")
    folded = k.let(maths.fold(combine, dtype, partial))
    total = k.let(maths.apply(combine, dtype, Elements(k, at)(reduction.start), folded))
    Elements(k, at, {None: total}).store(store, [rows])
