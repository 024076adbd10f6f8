"""Code for depthwise convolution and pooling: vectors run along channels, and neighbouring pixels share loads."""

import math
from contextlib import nullcontext

import numpy as np

from ...llvm.builder import Lanes, Pointer, Variable
from ...llvm.elements import Elements, cost, interleaved
from ...llvm.task_function import TaskFunction
from ...llvm.values import Value, gather_lanes
from ...plan.kernels import Gemm, Stencil, operations
from ...plan.memory import allocate, constant
from ...processors.target import Target
from ...symbolic.dtypes import F32, I32
from ...symbolic.index import Index, ceil_div, minimum, product, static, unflatten
from ...symbolic.substitute import Substitution
from ...tensors.contraction import Window
from ..denormals import ignoring_denormals
from ..gemm.pixels import PixelTable, padding
from ..schedules import StencilSchedule

_LONGEST_LINE = 32
_UNROLLED_MEMBERS = 4  # With more, LLVM keeps the loads that they share on the stack.


def from_narrow_groups(kernel: Gemm, target: Target) -> Stencil | None:
    """Returns a stencil for a convolution whose groups would each fill only part of a vector."""
    weights = kernel.weights
    if not (kernel.window and isinstance(weights, np.ndarray) and kernel.runs[0].dtype == F32):
        return None
    groups, taps, members, filters = weights.shape
    if groups < 2 or not 0 < members <= filters < target.lanes or target.lanes % filters:
        return None
    whole, table = kernel.bundled(groups), constant(weights.transpose(2, 1, 0, 3).reshape(members, taps, -1).copy())
    change = Substitution({whole.axes[0]: 0})
    store, start = whole.store.substituted(change), change(whole.start)
    return Stencil(
        whole.axes[1:], store, whole.runs[0].row(0), kernel.window, table, "add", start, origins=kernel.origins
    )


def emit(kernel: Stencil, schedule: StencilSchedule, target: Target) -> TaskFunction:
    k = TaskFunction(target, schedule.label, operations(kernel))
    with ignoring_denormals(k, schedule.ignores_denormals):
        _emit(k, kernel, schedule)
    return k


def _emit(k: TaskFunction, kernel: Stencil, schedule: StencilSchedule) -> None:
    window, source, target = kernel.window, kernel.source, k.target
    *outer, breadth, channels = (axis.extent for axis in kernel.axes)
    # The window is lines of taps along the last axis. A very long line is itself cut into lines of one tap.
    line_taps = window.kernel[-1] if window.kernel[-1] <= _LONGEST_LINE else 1
    lines, members = window.taps // line_taps, static(kernel.weights.shape[0]) if kernel.weights else 1
    filters = members * static(channels) // max(static(source.shape[-1]), 1)  # Each group has this many.
    pixels, chunk, waiting = schedule.pixels, schedule.blocks_per_task, None
    if cost(kernel.store.value) > target.costs.unrolled_epilogue:
        waiting = allocate((pixels, channels), kernel.start.dtype, scratch=True)
    stride, dilation = window.strides[-1], window.dilations[-1]
    offsets = sorted({p * stride + t * dilation for p in range(pixels) for t in range(line_taps)})
    width = 4 * target.lanes // kernel.start.dtype.itemsize
    blocks = ceil_div(breadth, pixels)
    count = product(outer) * blocks
    [number] = k.task([ceil_div(count, chunk)])

    table = PixelTable(k, source, padding(static(channels), kernel.fill, source.dtype), lines, len(offsets))
    for block in k.loop(number * chunk, number * chunk + minimum(chunk, count - number * chunk)):
        image, *place, across = unflatten(block, [*outer, blocks])
        left = across * pixels
        if isinstance(breadth, int):
            left = minimum(left, breadth - pixels)  # The last block overlaps the one before.
        *above, first = window.source([*place, left], [0] * len(window.kernel))
        columns = [(image, *above, first + offset) for offset in offsets]
        for line in k.loop(0, lines):
            table.fill(line, columns, window.shift(unflatten(line * line_taps, window.kernel)))

        for c, lanes in k.vector_loop(0, channels, width):
            positions = [dict(zip(kernel.axes, (image, *place, left + p, c), strict=True)) for p in range(pixels)]
            start = Elements(k, positions[0], kernel.axes[-1], lanes)(kernel.start).spread(lanes.width)
            totals = [Variable(start) for _ in positions]
            for line in range(lines) if window.taps * members <= target.costs.unrolled_taps else k.loop(0, lines):
                for member in range(members) if members <= _UNROLLED_MEMBERS else k.loop(0, members):
                    places = [(member, line * line_taps + t, c) for t in range(line_taps)]
                    taps = [k.pointer(kernel.weights, tap).load(lanes) for tap in places] if kernel.weights else []
                    for column, offset in enumerate(offsets):
                        pixel = table.pixel(line, column) + c // filters * members
                        if schedule.prefetches and column < pixels * stride and _is_new(line, lines, window):
                            (pixel + pixels * stride * source.strides[-2]).prefetch()
                        x = _of_each_group(pixel, lanes, member, members, filters).cast(start.dtype)
                        for p, total in enumerate(totals):
                            t, between = divmod(offset - p * stride, dilation)
                            if 0 <= t < line_taps and not between:
                                total.set(x.fma(taps[t], total.get()) if taps else total.get().apply(kernel.combine, x))
            for p, (position, total) in enumerate(zip(positions, totals, strict=True)):
                if waiting:
                    k.pointer(waiting, (p, c)).store(total.get())
                    continue
                with k.when(k.below(left + p, breadth)) if p and not isinstance(breadth, int) else nullcontext():
                    Elements(k, position, kernel.axes[-1], lanes, total.get()).store(kernel.store)
        if waiting:
            for done in k.loop(0, pixels if isinstance(breadth, int) else minimum(pixels, breadth - left)):
                for c, lanes in interleaved(k, static(channels)):
                    position = dict(zip(kernel.axes, (image, *place, left + done, c), strict=True))
                    sums = k.pointer(waiting, (done, c)).load(lanes)
                    Elements(k, position, kernel.axes[-1], lanes, sums).store(kernel.store)


def _of_each_group(pixel: Pointer, lanes: Lanes, member: Index, members: int, filters: int) -> Value:
    """Loads, for each lane, that member of the lane's group of inputs."""
    if filters == 1:
        return pixel.load(lanes)
    k, x = pixel.function, pixel.load(Lanes(lanes.width // filters * members))
    if x.width == 1 or isinstance(member, int):
        return x if x.width == 1 else x.shuffle([i // filters * members + static(member) for i in range(lanes.width)])
    x, places = x.resized(lanes.width), k.ramp(lanes.width, I32) / filters * members + k.index(member).cast(I32)
    return gather_lanes([x.at(places.lane(lane)) for lane in range(x.width)])


def _is_new(line: Index, lines: int, window: Window) -> bool:
    """Says whether a line may not have been read already for the row of outputs above."""
    return not isinstance(line, int) or line >= lines - math.prod(window.strides[:-1])
