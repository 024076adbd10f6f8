"""Code for a chain of kernels that runs a few rows at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from ...codegen.weights import Weights
from ...llvm.task_function import TaskFunction
from ...plan.kernels import Gemm, LoopNest, RowFusion
from ...plan.memory import Buffer
from ...plan.row_fusion import members_at
from ...processors.target import Target
from ...symbolic.index import Index, ceil_div, hint, minimum, product, typical, unflatten
from ..gemm.macrokernel import Macrokernel
from ..gemm.tile import TileShape
from .loops import TASK_WORK, Loops

_FIRST_LEVEL_BYTES = 12 << 10
_MOST_ROWS = 24


def generate(kernel: RowFusion, tiles: Sequence[TileShape], target: Target, weights: Weights) -> TaskFunction:
    """`tiles` has the shape for each product among the members, whose weights are packed."""
    *outer, length = (axis.extent for axis in kernel.axes)
    operations = sum(_operations(member) for member in kernel.members)
    sizes = "x".join(str(hint(size)) for size in kernel.store.target.shape)
    k = TaskFunction(target, f"{'attention' if len(tiles) > 1 else 'rows'} {sizes}", operations)

    # Loops want their rows in the first-level cache. Products want more rows, to use each load of weights well.
    row_sizes = (product(n for axis, n in enumerate(x.shape) if axis not in kernel.shared) for x in kernel.targets)
    room = (target.l2_bytes // 2 if tiles else _FIRST_LEVEL_BYTES) // (4 * sum(map(typical, row_sizes)))
    multiple = max((tile.rows for tile in tiles), default=1)
    block = max(min(room, _MOST_ROWS) // multiple, 2 if tiles else 1) * multiple
    if isinstance(length, int):
        block = min(math.ceil(length / math.ceil(length / block) / multiple) * multiple, length)
    blocks = ceil_div(length, block)
    count = product(outer) * blocks
    chunk = max(1, TASK_WORK // 4 * hint(product(outer) * length) // max(hint(operations) * block, 1))

    [number] = k.task([ceil_div(count, chunk)])
    for turn in k.loop(number * chunk, minimum(number * chunk + chunk, count)):
        *place, band = unflatten(k.let(turn, count), [*outer, blocks])
        rows: Index = block
        if isinstance(length, int):  # the last block overlaps the one before
            first = k.let(minimum(band * block, length - block), length - block + 1)
        else:
            first, rows = band * block, k.size(minimum(block, length - band * block), block)
        members, shapes = members_at(kernel, [*place, first], rows, block), iter(tiles)
        k.changing.update(member.store.target.storage for member in members)
        for member in members:
            if isinstance(member, LoopNest):
                Loops(member, target.lanes).emit(k, {})
            else:
                ignoring = kernel.ignores_denormals and member is members[-1]
                _multiply(k, replace(member, ignores_denormals=ignoring), next(shapes), weights)
    return k


def _operations(member: LoopNest | Gemm) -> Index:
    if isinstance(member, Gemm):
        terms = 2 * member.depth
    else:
        terms = product(axis.extent for axis in member.reduction.over) if member.reduction else 1
    return product(axis.extent for axis in member.axes) * terms


def _multiply(k: TaskFunction, member: Gemm, tile: TileShape, weights: Weights) -> None:
    assert isinstance(member.weights, Buffer)
    batch = [0] * member.batch_rank
    macrokernel = Macrokernel(k, member, tile, batch, k.pointer(member.weights, [*batch, 0, 0]), weights)
    panels = ceil_div(member.columns, tile.columns)
    macrokernel.multiply((0, ceil_div(product(member.rows), tile.rows)), (0, panels), panels)
