"""Schedules for plain loop nests: which axis the vectors run along, and how much of each axis a task covers."""

import math
from collections.abc import Sequence
from dataclasses import replace

from ...llvm.elements import cost
from ...plan.kernels import LoopNest, operations
from ...plan.memory import CACHE_LINE
from ...plan.nests import expressions, simplified
from ...processors.target import Target
from ...symbolic.expr import loads, walk
from ...symbolic.index import Axis, hint, hinted_stride, product, stride, typical
from ..kernels.loops import transposed_loads
from ..schedules import LoopSchedule


def vectorized(nest: LoopNest, target: Target) -> LoopSchedule:
    """Returns a schedule that is not yet cut into tasks."""
    nest = simplified(nest)
    along, axes = _vector_axis(nest, target.lanes), (*nest.axes, *nest.over)
    across = None if nest.reduction or nest.in_order else _transposing_axis(nest, along, target.lanes)
    moving = "transpose" if across is not None else "copy" if nest.store.value.op == "load" else "map"
    return LoopSchedule(
        algorithm="reduce" if nest.reduction else "update" if nest.in_order else moving,
        nest=nest,
        extents=tuple(hint(axis.extent) for axis in axes),
        vector_axis=None if along is None else axes.index(along),
        transposed_axis=None if across is None else axes.index(across),
        width=target.lanes * _interleaving(nest, along, target),
    )


def choose(nest: LoopNest, target: Target) -> LoopSchedule:
    schedule = vectorized(nest, target)
    nest, is_transposed = schedule.nest, schedule.transposed_axis is not None
    numbers = (n for n in (schedule.transposed_axis, schedule.vector_axis) if n is not None)
    inner = [nest.axes[n] for n in numbers if n < len(nest.axes)]
    axes = [*(axis for axis in nest.axes if axis not in inner), *inner]
    if inner and not is_transposed and not nest.in_order:  # Two tasks must not write the same cache lines.
        steps = {axis: abs(hinted_stride(nest.store.indices[0], axis)) for axis in axes}
        axes.sort(key=lambda axis: 0 < steps[axis] < steps[inner[0]] < CACHE_LINE)
    terms, each = hint(product(axis.extent for axis in (*nest.over, *nest.in_order))), cost(*expressions(nest))
    multiples = dict.fromkeys(inner, schedule.width * (4 if nest.in_order else 1))
    budget = target.costs.loop_task_work // (max(terms, 1) * each)
    blocks = _blocks(axes, budget, multiples, target.costs.transposed_side * is_transposed)
    cycles = hint(operations(nest)) * each / target.lanes
    return replace(schedule, cycles=cycles, blocks=tuple((nest.axes.index(axis), blocks[axis]) for axis in axes))


def _interleaving(nest: LoopNest, along: Axis | None, target: Target) -> int:
    """Counts the vectors to work on at once. One long chain of instructions would leave the processor waiting."""
    hot = cost(nest.reduction.term if nest.reduction else nest.store.value)
    if nest.reduction and hot < 16:
        return target.costs.reduction_vectors
    contiguous = along is not None and all(stride(x.indices[0], along) in (0, 1) for x in loads(*expressions(nest)))
    if along is None or hot < 16 or not contiguous or nest.in_order:
        return 1
    return 1 if typical(along.extent) < 4 * target.lanes else 4 if hot < 64 else 2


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


def _transposing_axis(nest: LoopNest, along: Axis | None, lanes: int) -> Axis | None:
    conditional = any(node.op == "branch" for node in walk(nest.store.value))
    if along is None or stride(nest.store.indices[0], along) != 1 or conditional:
        return None
    long_enough = [axis for axis in nest.axes if typical(axis.extent) >= lanes]
    return next((axis for axis in long_enough if along in long_enough and transposed_loads(nest, axis, along)), None)


def _blocks(axes: Sequence[Axis], budget: int, multiples: dict[Axis, int], side: int) -> dict[Axis, int]:
    """How much of each axis a task covers, filling its budget from the innermost axis outwards."""
    blocks = {}
    for axis in reversed(axes):
        multiple, extent = multiples.get(axis, 1), max(hint(axis.extent), 1)
        room = max(budget, multiple)
        if side and axis in multiples:
            room = side * 4 if axis is axes[-1] else max(room, side)
        even = math.ceil(extent / math.ceil(extent / room)) if isinstance(axis.extent, int) or extent > room else room
        blocks[axis] = math.ceil(even / multiple) * multiple
        budget //= min(blocks[axis], extent)
    return blocks
