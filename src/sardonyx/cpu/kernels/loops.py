"""Code for plain loop nests: elementwise work, copies, transpositions and reductions."""

from collections.abc import Iterator, Sequence

from ...llvm.builder import ONE, Lanes, Variable
from ...llvm.elements import Elements
from ...llvm.task_function import TaskFunction
from ...llvm.values import Value, transposed
from ...plan.kernels import LoopNest, Reduction, operations
from ...plan.memory import CACHE_LINE
from ...processors.target import Target
from ...symbolic.dtypes import F32, F64
from ...symbolic.expr import Expr, loads
from ...symbolic.index import Axis, Index, bounds, ceil_div, minimum, stride
from ...tensors.tensor import identity
from ..schedules import LoopSchedule

type Position = dict[Axis, Index]
type Ranges = dict[Axis, tuple[Index, Index]]

_LONGEST_CHAIN = 128  # At most this many float32 additions follow one another.


def emit(schedule: LoopSchedule, target: Target) -> TaskFunction:
    nest, is_copy = schedule.nest, schedule.algorithm in ("copy", "transpose")
    k = TaskFunction(target, schedule.label, 0 if is_copy else operations(nest))
    k.changing.add(nest.store.target.storage)
    blocks = {nest.axes[number]: size for number, size in schedule.blocks}
    corner = k.task([ceil_div(axis.extent, size) for axis, size in blocks.items()])
    emit_loops(k, schedule, {axis: _block_range(axis, blocks[axis], n) for axis, n in zip(blocks, corner, strict=True)})
    return k


def emit_loops(k: TaskFunction, schedule: LoopSchedule, ranges: Ranges) -> None:
    """The other axes go outermost, then the one `across` a transposition if there is one, then vectors `along`."""
    nest, width = schedule.nest, schedule.width
    axes = (*nest.axes, *nest.over)
    along, across = (None if n is None else axes[n] for n in (schedule.vector_axis, schedule.transposed_axis))
    ranges = {axis: (0, axis.extent) for axis in (*nest.axes, *nest.in_order)} | ranges
    stored_along = along if along in nest.axes else None
    # Ordered loops go outside a contiguous vector loop, and inside one that jumps.
    contiguous = along is not None and stride(nest.store.indices[0], along) == 1
    before, after = (nest.in_order, ()) if contiguous else ((), nest.in_order)
    for position in _points(k, [*(axis for axis in nest.axes if axis not in (along, across)), *before], ranges):
        if across is not None and along is not None:
            _transpose(k, nest, position, across, along, ranges)
            continue
        for at, lanes in _vectors(k, position, stored_along, ranges, width):
            total = _reduce(k, nest.reduction, at, along, lanes, width) if nest.reduction else None
            for step in _points(k, after, ranges):
                Elements(k, at | step, stored_along, lanes, total).store(nest.store)


def transposed_loads(nest: LoopNest, across: Axis, along: Axis) -> list[Expr]:
    """Lists the loads that run along `across` while the target runs along `along`."""
    contiguous = (node for node in loads(nest.store.value) if stride(node.indices[0], across) == 1)
    return [node for node in contiguous if stride(node.indices[0], along) not in (None, 0, 1)]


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
    """Combines the terms within `ranges` of some of a reduction's `axes`."""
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
        """Visits squares of whole cache lines, since rows a power of two apart would not stay for a second visit."""
        for y in k.loop(top, lower, span):
            for x in k.loop(left, edge, span):
                for row in k.loop(y, y + minimum(span, lower - y), side):
                    for column in k.loop(x, x + minimum(span, edge - x), side):
                        yield row, column

    for row, column in corners():
        rows = [Elements(k, {**position, across: row + i, along: column}, along, Lanes(side)) for i in range(side)]
        for node in transposed_loads(nest, across, along):
            starts = ({**position, across: row, along: column + j} for j in range(side))
            columns = [Elements(k, start, across, Lanes(side))(node) for start in starts]
            for elements, value in zip(rows, transposed(columns), strict=True):
                elements.provide(node, value)
        for elements in rows:
            elements.store(nest.store)
    for axis, rows_left, columns_left in (along, (top, lower), (edge, right)), (across, (lower, bottom), (left, right)):
        if axis.extent % side != 0:
            for row in k.loop(*rows_left):
                for at, lanes in _vectors(k, {**position, across: row}, along, {along: columns_left}, side):
                    Elements(k, at, along, lanes).store(nest.store)
