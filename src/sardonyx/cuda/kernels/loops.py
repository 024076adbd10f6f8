"""Kernels for plain loop nests: elementwise work, copies, reductions, pooling and depthwise convolution."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...plan.kernels import LoopNest, Reduction, Stencil
from ...plan.nests import simplified
from ...symbolic.expr import branch, loads, walk, within
from ...symbolic.index import Axis, Index, ceil_div, hint, hinted_stride, product, typical, unflatten
from ...tensors.tensor import identity
from . import maths
from .elements import Elements, Position, spread
from .source import Function, Generated, power_of_two
from .target import Target

_TILE = 1024  # elements for each program, where there are enough
_UNROLLED = 25  # terms
_SHORT = 64  # so many terms are not worth sharing among threads
_SQUARE = 32  # the side of a tile that is transposed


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


def warps_for(elements: int) -> int:
    return min(max(elements // 128, 1), 4 if elements <= 2 * _TILE else 8)


def block_width(extent: Index, most: int) -> int:
    """The widest block that wastes few lanes past the end."""
    size = max(typical(extent), 1)
    width = min(power_of_two(size), most)
    while width > 16 and math.ceil(size / width) * width > 1.2 * size:
        width //= 2
    return width


def generate(nest: LoopNest, target: Target) -> Generated:
    nest = simplified(nest)
    points, reduction = max(typical(count(nest.axes)), 1), nest.reduction
    if reduction and typical(count(reduction.over)) > _SHORT:
        along_terms = any(abs(hinted_stride(x.indices[0], reduction.over[-1])) == 1 for x in loads(reduction.term))
        if along_terms or points < _TILE * target.multiprocessors:
            return _shared_terms(nest, reduction, along_terms, target)
    # Smaller tiles give every multiprocessor work, and leave registers for a long body.
    heavy = reduction is not None or sum(1 for _ in walk(nest.store.value)) > 64
    size = min(max(power_of_two(points // (2 * target.multiprocessors)), 128), _TILE // 2 if heavy else _TILE)
    return _tiles(nest, size, target)


def _tiles(nest: LoopNest, size: int, target: Target) -> Generated:
    """Each lane has an element of its own. The target's innermost axis runs across the tile."""
    outer, inner = list(nest.axes[:-1]), nest.axes[-1:]
    reads = [node.indices[0] for node in loads(nest.reduction.term if nest.reduction else nest.store.value)]
    crossing = [axis for axis in outer for x in reads if hinted_stride(x, axis) == 1 and hinted_stride(x, inner[0])]
    outer.sort(key=lambda axis: axis in crossing[:1])
    width = block_width(count(inner), min(size, _SQUARE) if crossing and typical(crossing[0].extent) >= 8 else size)
    height = min(size // width, power_of_two(typical(count(outer))))

    k = Function(target.halves)
    down, across = k.grid([ceil_div(count(outer), height), ceil_div(count(inner), width)])
    lanes = k.lanes(count(outer), down, height, 0), k.lanes(count(inner), across, width, 1)
    position = spread(lanes[0], outer) | spread(lanes[1], inner)
    if nest.in_order:
        with k.loop(count(nest.in_order)) as step:
            Elements(k, position | spread(step, nest.in_order)).store(nest.store, lanes, after_reading=True)
            k.loaded.add(nest.store.target.storage)  # two stores to one place need ordering too
            k.barrier(nest.store.target.storage)
    else:
        totals = {None: _in_turn(k, nest.reduction, position, lanes, (height, width))} if nest.reduction else {}
        Elements(k, position, totals).store(nest.store, lanes)
    return k.finish(warps_for(height * width))


def _in_turn(k: Function, reduction: Reduction, position: Position, lanes: Sequence[Axis], shape: Sequence[int]) -> str:
    terms = count(reduction.over)
    total = k.accumulator(shape, Elements(k, position)(reduction.start), lanes)

    def add(step: Index) -> None:
        term = Elements(k, position | spread(step, reduction.over))(reduction.term)
        k.emit(f"{total} = {maths.apply(reduction.combine, reduction.term.dtype, total, term)}")

    if isinstance(terms, int) and terms <= _UNROLLED:
        for number in range(terms):
            add(number)
    else:
        with k.loop(terms) as step:
            add(step)
    return k.let(total)


def _shared_terms(nest: LoopNest, reduction: Reduction, along_terms: bool, target: Target) -> Generated:
    """Each row of the tile has an element, and its terms run across."""
    points = count(nest.axes)
    least = 1 if along_terms else min(power_of_two(typical(points)), _SQUARE)
    width = min(power_of_two(typical(count(reduction.over))), 2 * _TILE // least)
    height = max(rows_per_program(points, width, target), least)
    k = Function(target.halves)
    [block] = k.grid([ceil_div(points, height)])
    rows = k.lanes(points, block, height, 0)
    position = spread(rows, nest.axes)
    total = across_lanes(k, reduction, position, rows, (height, width))
    Elements(k, position, {None: total}).store(nest.store, [rows])
    return k.finish(warps_for(height * width))


def rows_per_program(rows: Index, width: int, target: Target) -> int:
    return max(min(_TILE // width, power_of_two(hint(rows) // (4 * target.multiprocessors))), 1)


def across_lanes(k: Function, reduction: Reduction, position: Position, rows: Axis, shape: Sequence[int]) -> str:
    """A reduction for each of the `rows`, whose terms are taken a tile at a time."""
    combine, dtype, terms = reduction.combine, reduction.term.dtype, count(reduction.over)
    neutral = Elements(k, {})(identity(combine, dtype))
    partial = k.accumulator(shape, neutral, [rows])
    with k.loop(ceil_div(terms, shape[1])) as block:
        lanes = k.lanes(terms, block, shape[1], 1)
        term = Elements(k, position | spread(lanes, reduction.over))(reduction.term)
        if present := k.mask([lanes]):
            term = k.let(f"tl.where({present}, {term}, {neutral})")
        k.emit(f"{partial} = {maths.apply(combine, dtype, partial, term)}")
    folded = k.let(maths.fold(combine, dtype, partial))
    return k.let(maths.apply(combine, dtype, Elements(k, position)(reduction.start), folded))
