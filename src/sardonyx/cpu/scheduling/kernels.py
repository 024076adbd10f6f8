"""Schedules for stencils, fused rows, TopK and tree walks."""

import math

from ...plan.kernels import Gemm, RowFusion, Stencil, TopKKernel, TreeWalkKernel, operations
from ...plan.row_fusion import members_at
from ...processors.target import Target
from ...symbolic.index import Axis, Index, LocalSize, ceil_div, hint, product, typical, unflatten
from ..denormals import is_blind
from ..gemm.request import Request
from ..schedules import GemmSchedule, RowFusionSchedule, StencilSchedule, TopKSchedule, TreeWalkSchedule
from . import denormals, gemm, loops


def stencil(kernel: Stencil, target: Target, optimizing: bool) -> StencilSchedule:
    window, source, weights = kernel.window, kernel.source, kernel.weights
    *_, breadth, channels = shape = [axis.extent for axis in kernel.axes]
    terms = window.taps * (hint(weights.shape[0]) if weights else 1)
    width = 4 * target.lanes // kernel.start.dtype.itemsize
    # Wide blocks share more loads, but the last one repeats work.
    row, vectors = max(hint(breadth), 1), math.ceil(hint(channels) / width)
    pixels = min(range(1, min(row, target.registers // 2) + 1), key=lambda n: math.ceil(row / n) * (n + 2))
    # Its sums are too short to change the floating-point mode for each, so the mode must not matter to the epilogue.
    taps = weights.storage.array if optimizing and weights and is_blind(kernel.store.value) else None
    return StencilSchedule(
        algorithm="depthwise" if weights else "pool",
        sizes=f"{'x'.join(str(hint(size)) for size in shape if size != 1)} by {'x'.join(map(str, window.kernel))}",
        cycles=hint(product(shape[:-1])) * vectors * terms,
        pixels=pixels,
        blocks_per_task=math.ceil(target.costs.stencil_task_cycles / (pixels * terms * vectors)),
        prefetches=hint(product(source.shape)) * source.dtype.itemsize > target.costs.shared_cache_bytes,
        ignores_denormals=taps is not None and denormals.may_ignore(target, product(shape), terms, taps),
    )


def row_fusion(kernel: RowFusion, target: Target, optimizing: bool) -> RowFusionSchedule:
    *outer, length = (axis.extent for axis in kernel.axes)
    costs, products = target.costs, [member for member in kernel.members if isinstance(member, Gemm)]
    tiles = {id(x): gemm.tile_for(x, gemm.microkernels(Request(x, target, False, False))[0], target) for x in products}

    # Loops want their rows in the first-level cache. Products want more rows, to use each load of weights well.
    row_sizes = (product(n for axis, n in enumerate(x.shape) if axis not in kernel.shared) for x in kernel.targets)
    room = (target.l2_bytes // 2 if tiles else costs.first_level_bytes) // (4 * sum(map(typical, row_sizes)))
    multiple = max((tile.rows for tile in tiles.values()), default=1)
    rows = max(min(room, costs.fused_rows) // multiple, 2 if tiles else 1) * multiple
    if isinstance(length, int):
        rows = min(math.ceil(length / math.ceil(length / rows) / multiple) * multiple, length)
    work = max(hint(operations(kernel)) * rows, 1)

    def loop_index(extent: Index) -> Index:
        return 0 if extent == 1 else Axis(extent)

    turn = loop_index(product(outer) * ceil_div(length, rows))
    *place, band = unflatten(turn, [*outer, ceil_div(length, rows)])
    # Where the length is fixed, the last block overlaps the one before, so that all have the same count.
    first, count = (loop_index(length - rows + 1), rows) if isinstance(length, int) else (band * rows, LocalSize(rows))
    parts = members_at(kernel, [*place, first], count, rows)

    def multiplied(member: Gemm) -> GemmSchedule:
        # In attention, a peaked softmax leaves denormal shares beside one that is near 1.
        is_second = optimizing and len(products) > 1 and member is kernel.members[-1]
        ignoring = is_second and denormals.may_ignore(target, operations(member) // 2, 1)
        return GemmSchedule(algorithm="matmul", tile=tiles[id(member)], ignores_denormals=ignoring)

    return RowFusionSchedule(
        algorithm="attention" if len(products) > 1 else "rows",
        sizes="x".join(str(hint(size)) for size in kernel.store.target.shape),
        cycles=hint(operations(kernel)) / target.lanes / (2 * costs.fma_units if products else 1),
        rows=rows,
        blocks_per_task=max(1, costs.loop_task_work // 4 * hint(product(outer) * length) // work),
        members=tuple(
            multiplied(member) if isinstance(member, Gemm) else loops.vectorized(part, target)  # type: ignore[arg-type]
            for member, part in zip(kernel.members, parts, strict=True)
        ),
        parts=tuple(parts),
        turn=turn,
        first=first,
        count=count,
    )


def top_k(kernel: TopKKernel, target: Target) -> TopKSchedule:
    count, length = hint(kernel.axes[-1].extent), hint(kernel.over.extent)
    return TopKSchedule(
        algorithm="select",
        sizes=f"{count} of {length}",
        cycles=hint(operations(kernel)),
        rows_per_task=math.ceil(target.costs.top_k_task_elements / max(length, 1)),
    )


def tree_walk(kernel: TreeWalkKernel, target: Target) -> TreeWalkSchedule:
    trees = hint(kernel.axes[1].extent)
    return TreeWalkSchedule(
        algorithm="walk",
        sizes=f"{trees} trees",
        trees_together=min(target.costs.trees_together, trees),
        rows_per_task=target.costs.tree_task_rows,
    )
