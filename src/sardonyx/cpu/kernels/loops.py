"""Code for plain loop nests: elementwise work, copies, transpositions and reductions."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from ...llvm.builder import ONE, Lanes, Variable
from ...llvm.elements import Elements, cost
from ...llvm.task_function import TaskFunction
from ...llvm.values import Value, transposed
from ...plan.kernels import LoopNest, Reduction
from ...plan.memory import CACHE_LINE
from ...plan.nests import expressions, simplified
from ...processors.target import Target
from ...symbolic.dtypes import F32, F64
from ...symbolic.expr import Expr, loads, walk
from ...symbolic.index import Axis, Index, bounds, ceil_div, hint, hinted_stride, minimum, product, stride, typical
from ...tensors.tensor import identity

type Position = dict[Axis, Index]
type Ranges = dict[Axis, tuple[Index, Index]]

TASK_WORK = 1 << 16  # elements times instructions: a few microseconds
_TRANSPOSED_SIDE = 64  # of a block whose lines, read and written, stay in the first-level cache
_LONGEST_CHAIN = 128  # additions in float32, one after another
_ACCUMULATORS = 4  # vectors summed at once, to hide the latency of each addition


class Loops:
    """A nest in the order that it runs: `outer` axes, then maybe `across` a transposition, then vectors `along`."""

    def __init__(self, nest: LoopNest, lanes: int) -> None:
        self.nest = nest = simplified(nest)
        self.along = _vector_axis(nest, lanes)
        self.across = None if nest.reduction or nest.in_order else _transposing_axis(nest, self.along, lanes)
        self.width = lanes * self._interleaving(lanes)
        self.inner = [axis for axis in (self.across, self.along) if axis is not None and axis in nest.axes]
        self.outer = [axis for axis in nest.axes if axis not in self.inner]
        self.terms = product(axis.extent for axis in (nest.reduction.over if nest.reduction else nest.in_order))
        self.points = product(axis.extent for axis in nest.axes)
        self.point_cost = max(hint(self.terms), 1) * cost(*expressions(nest))

    def _interleaving(self, lanes: int) -> int:
        """How many vectors to work on at once. One long chain of instructions would leave the processor waiting."""
        nest, along = self.nest, self.along
        hot = cost(nest.reduction.term if nest.reduction else nest.store.value)
        if nest.reduction and hot < 16:
            return _ACCUMULATORS
        contiguous = along is not None and all(stride(x.indices[0], along) in (0, 1) for x in loads(*expressions(nest)))
        if along is None or hot < 16 or not contiguous or nest.in_order:
            return 1
        return 1 if typical(along.extent) < 4 * lanes else 4 if hot < 64 else 2

    @property
    def kind(self) -> str:
        if self.nest.reduction or self.nest.in_order:
            return "reduce" if self.nest.reduction else "update"
        return "transpose" if self.across is not None else "copy" if self.nest.store.value.op == "load" else "map"

    def emit(self, k: TaskFunction, ranges: Ranges) -> None:
        nest, along = self.nest, self.along
        ranges = {axis: (0, axis.extent) for axis in (*nest.axes, *nest.in_order)} | ranges
        stored_along = along if along in nest.axes else None
        # Ordered loops go outside a contiguous vector loop, and inside one that jumps.
        contiguous = along is not None and stride(nest.store.indices[0], along) == 1
        before, after = (nest.in_order, ()) if contiguous else ((), nest.in_order)
        for position in _points(k, [*self.outer, *before], ranges):
            if self.across is not None and along is not None:
                _transpose(k, nest, position, self.across, along, ranges)
                continue
            for at, lanes in _vectors(k, position, stored_along, ranges, self.width):
                total = _reduce(k, nest.reduction, at, along, lanes, self.width) if nest.reduction else None
                for step in _points(k, after, ranges):
                    Elements(k, at | step, stored_along, lanes, total).store(nest.store)


def generate(nest: LoopNest, target: Target) -> TaskFunction:
    loops = Loops(nest, target.lanes)
    k = TaskFunction(target, loops.kind, 0 if loops.kind in ("copy", "transpose") else loops.points * loops.terms)
    k.changing.add(nest.store.target.storage)
    axes = loops.outer + loops.inner
    if loops.across is None and loops.inner and not nest.in_order:  # two tasks must not write the same lines
        steps = {axis: abs(hinted_stride(nest.store.indices[0], axis)) for axis in axes}
        axes.sort(key=lambda axis: 0 < steps[axis] < steps[loops.inner[0]] < CACHE_LINE)
    multiples = dict.fromkeys(loops.inner, loops.width * (4 if nest.in_order else 1))
    blocks = _blocks(axes, TASK_WORK // loops.point_cost, multiples, loops.across is not None)
    corner = k.task([ceil_div(axis.extent, blocks[axis]) for axis in axes])
    loops.emit(k, {axis: _block_range(axis, blocks[axis], n) for axis, n in zip(axes, corner, strict=True)})
    return k


def _vector_axis(nest: LoopNest, lanes: int) -> Axis | None:
    """The axis along which vectors cost least for each element."""
    reduction = nest.reduction
    hot = [reduction.term] if reduction else expressions(nest)
    addresses = [node.indices[0] for node in loads(*hot)]
    steady = cost(*hot)

    def price(axis: Axis) -> float:
        extent = max(typical(axis.extent), 1)
        vectors = math.ceil(extent / lanes)
        steps = [stride(address, axis) for address in addresses]
        scattered = sum(
            1.5 if step is None else 0 if step in (0, 1) else 0.5 if step in (-1, 2) else 1 for step in steps
        )
        # Lines are written whole only along the target's innermost axes.
        jump = 0 if reduction or abs(hinted_stride(addresses[0], axis)) <= 16 else 2
        folding = 2 * lanes if reduction and axis in reduction.over else 0
        return (steady * vectors + folding + 2) / extent + scattered + jump

    return min(reversed((*nest.axes, *(reduction.over if reduction else ()))), key=price, default=None)


def _transposed_loads(nest: LoopNest, across: Axis, along: Axis) -> list[Expr]:
    """The loads that run along `across` while the target runs along `along`."""
    nodes = loads(nest.store.value)
    return [
        node
        for node in nodes
        if stride(node.indices[0], across) == 1 and stride(node.indices[0], along) not in (None, 0, 1)
    ]


def _transposing_axis(nest: LoopNest, along: Axis | None, lanes: int) -> Axis | None:
    conditional = any(node.op == "branch" for node in walk(nest.store.value))
    if along is None or stride(nest.store.indices[0], along) != 1 or conditional:
        return None
    long_enough = [axis for axis in nest.axes if typical(axis.extent) >= lanes]
    return next((axis for axis in long_enough if along in long_enough and _transposed_loads(nest, axis, along)), None)


def _blocks(axes: Sequence[Axis], budget: int, multiples: dict[Axis, int], square: bool) -> dict[Axis, int]:
    """How much of each axis a task covers, filling its budget from the innermost axis outwards."""
    blocks = {}
    for axis in reversed(axes):
        multiple, extent = multiples.get(axis, 1), max(hint(axis.extent), 1)
        room = max(budget, multiple)
        if square and axis in multiples:
            room = _TRANSPOSED_SIDE * 4 if axis is axes[-1] else max(room, _TRANSPOSED_SIDE)
        even = math.ceil(extent / math.ceil(extent / room)) if isinstance(axis.extent, int) or extent > room else room
        blocks[axis] = math.ceil(even / multiple) * multiple
        budget //= min(blocks[axis], extent)
    return blocks


def _block_range(axis: Axis, block: int, number: Index) -> tuple[Index, Index]:
    start = number * block
    return start, start + (1 if block == 1 else minimum(block, axis.extent - start))


def _points(k: TaskFunction, axes: Sequence[Axis], ranges: Ranges) -> Iterator[Position]:
    return (dict(zip(axes, point, strict=True)) for point in k.grid([ranges[axis] for axis in axes]))


def _vectors(
    k: TaskFunction, position: Position, axis: Axis | None, ranges: Ranges, width: int
) -> Iterator[tuple[Position, Lanes]]:
    if axis is None:
        yield position, ONE
        return
    remainder = axis.extent % width if isinstance(axis.extent, int) else None
    for i, lanes in k.vector_loop(*ranges[axis], width, remainder):
        yield {**position, axis: i}, lanes


def _reduce(
    k: TaskFunction, reduction: Reduction, position: Position, along: Axis | None, lanes: Lanes, width: int
) -> Value:
    inner = along if along in reduction.over else None
    start = Elements(k, position, along if inner is None else None, lanes)(reduction.start)
    if inner is not None and isinstance(inner.extent, int):
        width = min(width, 1 << inner.extent.bit_length() - 1)
    axes = sorted(reduction.over, key=lambda axis: axis is inner)
    ranges: Ranges = {axis: (0, axis.extent) for axis in axes}

    # A float32 sum stops growing once its terms are small beside it, so a long one moves on to float64 block by block.
    room = _LONGEST_CHAIN * (1 if inner is None else width)
    for axis in reversed(axes) if reduction.combine == "add" and reduction.term.dtype == F32 else ():
        if bounds(axis.extent)[1] <= room:
            room //= max(int(bounds(axis.extent)[1]), 1)
            continue
        outer, within = axes[: axes.index(axis)], axes[axes.index(axis) :]
        total = Variable(start.cast(F64).spread(lanes.width if inner is None else 1))
        for point in _points(k, outer, ranges):
            for number in k.loop(0, ceil_div(axis.extent, room)):
                block = ranges | {axis: _block_range(axis, room, number)}
                part = _combine(k, reduction, k.const(0, F32), position | point, within, block, along, lanes, width)
                total.set(total.get() + part.cast(F64))
        return total.get().cast(F32)
    return _combine(k, reduction, start, position, axes, ranges, along, lanes, width)


def _combine(
    k: TaskFunction,
    reduction: Reduction,
    start: Value,
    position: Position,
    axes: Sequence[Axis],
    ranges: Ranges,
    along: Axis | None,
    lanes: Lanes,
    width: int,
) -> Value:
    """The terms within `ranges` of some of a reduction's `axes`."""
    inner = along if along in axes else None
    neutral = Elements(k, {})(identity(reduction.combine, reduction.term.dtype))
    total = Variable(start.spread(lanes.width) if inner is None else neutral.spread(width))
    for point in _points(k, [axis for axis in axes if axis is not inner], ranges):
        for at, part in _vectors(k, position | point, inner, ranges, width):
            elements = Elements(k, at, along, lanes if inner is None else part)
            if reduction.combine == "add" and reduction.term.op == "mul" and (inner is None or part == Lanes(width)):
                left, right = map(elements, reduction.term.operands)
                total.set(left.fma(right, total.get()))
                continue
            term = elements(reduction.term)
            if inner is not None and part != Lanes(width):
                present = k.first_lanes(part.width, width).mask if part.mask is None else part.mask
                assert present is not None
                term = present.choose(term.resized(width), neutral)
            total.set(total.get().apply(reduction.combine, term))
    return total.get() if inner is None else start.apply(reduction.combine, total.get().fold(reduction.combine))


def _transpose(k: TaskFunction, nest: LoopNest, position: Position, across: Axis, along: Axis, ranges: Ranges) -> None:
    """Squares of vectors are turned in registers. The ragged edges go row by row."""
    side = k.target.lanes
    (top, bottom), (left, right) = ranges[across], ranges[along]
    lower, edge = top + (bottom - top) // side * side, left + (right - left) // side * side
    span = max(CACHE_LINE // nest.store.target.dtype.itemsize, side)

    def corners() -> Iterator[tuple[Index, Index]]:
        """In squares of whole cache lines: rows a power of two apart would not stay in the cache for a second visit."""
        for y in k.loop(top, lower, span):
            for x in k.loop(left, edge, span):
                for row in k.loop(y, y + minimum(span, lower - y), side):
                    for column in k.loop(x, x + minimum(span, edge - x), side):
                        yield row, column

    for row, column in corners():
        rows = [Elements(k, {**position, across: row + i, along: column}, along, Lanes(side)) for i in range(side)]
        for node in _transposed_loads(nest, across, along):
            columns = [
                Elements(k, {**position, across: row, along: column + j}, across, Lanes(side))(node)
                for j in range(side)
            ]
            for elements, value in zip(rows, transposed(columns), strict=True):
                elements.provide(node, value)
        for elements in rows:
            elements.store(nest.store)
    for axis, rows_left, columns_left in (along, (top, lower), (edge, right)), (across, (lower, bottom), (left, right)):
        if axis.extent % side != 0:
            for row in k.loop(*rows_left):
                for at, lanes in _vectors(k, {**position, across: row}, along, {along: columns_left}, side):
                    Elements(k, at, along, lanes).store(nest.store)
