"""One kernel for a chain of loops over the same rows, such as Softmax or a normalisation.

What passes between its members stays in registers where a row fits in one tile, and else goes through memory.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ...plan.fingerprint import Fingerprint
from ...plan.kernels import Gemm, Kernel, LoopNest, Reduction, RowFusion
from ...plan.row_fusion import tensor_axes
from ...symbolic.expr import loads
from ...symbolic.index import Axis, Index, ceil_div, hinted_stride, typical
from .elements import Elements, spread
from .loops import across_lanes, count, rows_per_program, warps_for
from .source import Function, Generated, power_of_two
from .target import Target

_WIDEST = 4096


def generate(kernel: RowFusion, target: Target) -> Generated | None:
    """None if it is better run in `parts`."""
    members = [member for member in kernel.members if isinstance(member, LoopNest)]
    if len(members) < len(kernel.members) or any(x.reduction and _inner(x, kernel) for x in members):
        return None
    longest = max(typical(count(x.reduction.over if x.reduction else _inner(x, kernel))) for x in members)
    width, points = min(power_of_two(longest), _WIDEST), count(kernel.axes)
    height = rows_per_program(points, width, target)

    k = Function(target.halves, [buffer.storage for buffer in kernel.private])
    [block] = k.grid([ceil_div(points, height)])
    rows = k.lanes(points, block, height, 0)
    place = list(spread(rows, kernel.axes).values())
    for member in members:
        axes, inner = tensor_axes(member), _inner(member, kernel)
        position: dict[Axis, Index] = dict.fromkeys(axes, 0)
        position |= {axes[n]: i for n, i in zip(kernel.shared, place, strict=True)}
        if inner:
            with k.loop(ceil_div(count(inner), width)) as part:
                lanes = k.lanes(count(inner), part, width, 1)
                Elements(k, position | spread(lanes, inner)).store(member.store, [rows, lanes])
        else:
            totals = (
                {None: across_lanes(k, _in_order(member), position, rows, (height, width))} if member.reduction else {}
            )
            Elements(k, position, totals).store(member.store, [rows])
        k.barrier(member.store.target.storage)
    return k.finish(warps_for(height * width))


def parts(chain: RowFusion) -> list[Kernel]:
    """Smaller kernels that do the same: the loops before its products, what those span, and the loops after."""
    members = chain.members
    products = [n for n, member in enumerate(members) if isinstance(member, Gemm)] or [0]
    first, end = products[0], products[-1] + 1
    if (first, end) == (0, len(members)) or not isinstance(members[first], Gemm):
        return list(members)
    spans = [(0, first), (first, end), (end, len(members))]
    return [_part(chain, members[start:stop], members[stop:]) for start, stop in spans if stop > start]


def _part(chain: RowFusion, members: tuple[LoopNest | Gemm, ...], later: Sequence[Kernel]) -> Kernel:
    if len(members) == 1:
        return members[0]
    needed, axes = Fingerprint(tuple(later)).storages, tensor_axes(members[-1])
    private = tuple(
        x.store.target for x in members if x.store.target in chain.private and x.store.target.storage not in needed
    )
    origins = tuple(dict.fromkeys(origin for member in members for origin in member.origins))
    return RowFusion(
        tuple(axes[n] for n in chain.shared), members[-1].store, chain.shared, members, private, origins=origins
    )


def _inner(member: LoopNest, kernel: RowFusion) -> list[Axis]:
    """The axes within a row, outermost first."""
    inner = [axis for n, axis in enumerate(tensor_axes(member)) if n not in kernel.shared and axis.extent != 1]
    return _by_stride(inner, member.store.target.address(member.store.indices))


def _in_order(member: LoopNest) -> Reduction:
    assert member.reduction
    reads = [node.detail.address(node.indices) for node in loads(member.reduction.term)]
    return replace(member.reduction, over=tuple(_by_stride(member.reduction.over, reads[0] if reads else 0)))


def _by_stride(axes: Sequence[Axis], address: Index) -> list[Axis]:
    return sorted(axes, key=lambda axis: -abs(hinted_stride(address, axis)))
