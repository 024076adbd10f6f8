"""One kernel for a chain of loops over the same rows, such as Softmax or a normalisation.

What passes between its members stays in registers where a row fits in one tile, and else goes through memory.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ...plan.fingerprint import Fingerprint
from ...plan.kernels import Gemm, Kernel, LoopNest, RowFusion
from ...plan.row_fusion import tensor_axes
from ...symbolic.index import Axis, Index, ceil_div
from .elements import Elements, spread
from .loops import count, reduce_rows, row_lanes
from .source import Function, Generated, TileSchedule
from .target import Target


@dataclass(frozen=True)
class RowSchedule(TileSchedule):
    """For each member, `orders` has the axes that run across the tile, outermost first."""

    orders: tuple[tuple[Axis, ...], ...] = field(repr=False)


def generate(kernel: RowFusion, schedule: RowSchedule, target: Target) -> Generated:
    k, (height, width) = Function(target.halves, [buffer.storage for buffer in kernel.private]), schedule.tile
    rows = row_lanes(k, kernel.axes, height)
    place = list(spread(rows, kernel.axes).values())
    for member, order in zip(kernel.members, schedule.orders, strict=True):
        assert isinstance(member, LoopNest)
        axes = tensor_axes(member)
        position: dict[Axis, Index] = dict.fromkeys(axes, 0)
        position |= {axes[n]: i for n, i in zip(kernel.shared, place, strict=True)}
        if member.reduction:
            reduce_rows(k, replace(member.reduction, over=order), member.store, position, rows, schedule.tile)
        elif order:
            with k.loop(ceil_div(count(order), width)) as part:
                lanes = k.lanes(count(order), part, width, 1)
                Elements(k, position | spread(lanes, order)).store(member.store, [rows, lanes])
        else:
            Elements(k, position).store(member.store, [rows])
        k.barrier(member.store.target.storage)
    return k.finish(schedule)


def parts(chain: RowFusion) -> list[Kernel]:
    """Cut a chain before its first product and after its last, or into its members if that cuts nothing."""
    members = chain.members
    products = [n for n, member in enumerate(members) if isinstance(member, Gemm)]
    if not products or {0, len(members) - 1} <= set(products):
        return list(members)
    spans = itertools.pairwise([0, products[0], products[-1] + 1, len(members)])
    return [_part(chain, members[start:stop], members[stop:]) for start, stop in spans if stop > start]


def _part(chain: RowFusion, members: tuple[LoopNest | Gemm, ...], later: Sequence[Kernel]) -> Kernel:
    if len(members) == 1:
        return members[0]
    needed, axes = Fingerprint(tuple(later)).storages, tensor_axes(members[-1])
    private = tuple(
        x.store.target for x in members if x.store.target in chain.private and x.store.target.storage not in needed
    )
    origins = tuple(dict.fromkeys(origin for member in members for origin in member.origins))
    shared = tuple(axes[n] for n in chain.shared)
    return RowFusion(shared, members[-1].store, chain.shared, members, private, origins=origins)
