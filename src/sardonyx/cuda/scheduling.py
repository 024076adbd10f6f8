"""Choose each kernel's schedule from its typical sizes and the card's heuristics.

Where a chooser returns several, they are worth timing on the card, and the likeliest to be fastest is first.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ..plan.kernels import Gemm, Kernel, LoopNest, RowFusion
from ..plan.memory import Buffer
from ..plan.nests import simplified
from ..plan.row_fusion import tensor_axes
from ..symbolic.expr import loads, walk
from ..symbolic.index import Index, hint, hinted_stride, round_up, typical
from .kernels.attention import Attention, AttentionSchedule
from .kernels.gemm import MIN_DOT, GemmSchedule, Slab, dot_size
from .kernels.loops import LoopSchedule, count
from .kernels.row_fusion import RowSchedule
from .kernels.source import power_of_two
from .kernels.target import Target


class Heuristics(NamedTuple):
    """The constants that schedules are chosen by. They are estimates for an H100, and have not been measured."""

    tile_elements: int = 1024  # A program of plain loops takes this many elements, where there are enough.
    warp_elements: int = 128  # A tile gets one warp for this many elements, up to a limit.
    coalesced_lanes: int = 32  # This many adjacent elements make one full memory transaction.
    light_operations: int = 64  # A longer body needs more registers, so its tile is halved.
    most_padding: float = 1.2  # Whole blocks may cover this multiple of an axis.
    unrolled_terms: int = 25  # A reduction up to this long is unrolled.
    serial_terms: int = 64  # A reduction up to this long is not worth sharing among threads.
    widest_row: int = 4096  # A fused row up to this long stays in registers.
    gemm_tiles: tuple[tuple[int, int], ...] = (128, 128), (128, 64), (64, 64), (64, 32), (32, 32)
    gemm_stages: int = 3
    step_bytes: int = 128  # One step of a product loads this much of each row.
    gathered_channels: int = 32  # Neighbouring runs with at most this many channels in all share a loop.
    split_tile: tuple[int, int] = 64, 64  # Sums are split if tiles of this shape would leave multiprocessors idle.
    split_terms: int = 256  # Each part of a split sum has at least about this many terms.
    most_splits: int = 16
    # Each entry is a head size, and the tile for heads up to that size.
    attention_tiles: tuple[tuple[int, tuple[int, int]], ...] = (32, (64, 64)), (64, (64, 32)), (256, (32, 16))
    attention_stages: int = 2
    tf32_products_per_cycle: int = 1024  # This is the peak of one multiprocessor.


H100 = Heuristics()


def for_nest(nest: LoopNest, algorithm: str, target: Target) -> LoopSchedule:
    sizes, nest = _sizes(nest), simplified(nest)
    points, terms = max(typical(count(nest.axes)), 1), count(nest.over)
    reads = [node.indices[0] for node in loads(nest.reduction.term if nest.reduction else nest.store.value)]
    long = typical(terms) > H100.serial_terms
    contiguous = long and any(abs(hinted_stride(x, nest.over[-1])) == 1 for x in reads)
    if parallel := contiguous or (long and points < H100.tile_elements * target.multiprocessors):
        # Unless the terms are contiguous, it takes several rows for loads to coalesce.
        least = 1 if contiguous else min(power_of_two(points), H100.coalesced_lanes)
        width = min(power_of_two(typical(terms)), 2 * H100.tile_elements // least)
        tile = max(_rows_per_program(count(nest.axes), width, target), least), width
    else:
        # Smaller tiles give every multiprocessor work, and leave registers for a long body.
        heavy = nest.reduction or sum(1 for _ in walk(nest.store.value)) > H100.light_operations
        most = H100.tile_elements // 2 if heavy else H100.tile_elements
        size = min(max(power_of_two(points // (2 * target.multiprocessors)), H100.warp_elements), most)
        # A transposition gets a squarer tile, down which its source is contiguous, so that loads coalesce as stores do.
        outer, inner = nest.axes[:-1], nest.axes[-1:]
        down = [axis for axis in outer for x in reads if hinted_stride(x, axis) == 1 and hinted_stride(x, inner[0])]
        nest = replace(nest, axes=(*sorted(outer, key=lambda axis: axis in down[:1]), *inner))
        transposes = down and typical(down[0].extent) >= H100.coalesced_lanes // 4
        width = _block_width(count(inner), min(size, H100.coalesced_lanes) if transposes else size)
        tile = min(size // width, power_of_two(typical(count(outer)))), width
    unrolled = bool(nest.reduction) and not parallel and isinstance(terms, int) and terms <= H100.unrolled_terms
    return LoopSchedule(tile, _warps(tile), nest, parallel, unrolled, algorithm=algorithm, sizes=sizes)


def for_rows(kernel: RowFusion, target: Target) -> RowSchedule | None:
    """Returns None unless each member is either elementwise or reduces a row to one value."""
    orders = []
    for member in kernel.members:
        inner = [axis for n, axis in enumerate(tensor_axes(member)) if n not in kernel.shared and axis.extent != 1]
        if isinstance(member, Gemm) or (member.reduction and inner):
            return None
        reads = loads(member.reduction.term) if member.reduction else [member.store.target[member.store.indices]]
        address = reads[0].detail.address(reads[0].indices) if reads else 0
        orders.append(tuple(sorted(member.over or inner, key=lambda axis: -abs(hinted_stride(address, axis)))))
    width = min(power_of_two(max(typical(count(axes)) for axes in orders)), H100.widest_row)
    tile = _rows_per_program(count(kernel.axes), width, target), width
    return RowSchedule(tile, _warps(tile), tuple(orders), algorithm="rows", sizes=_sizes(kernel))


def for_gemm(kernel: Gemm, half: bool, target: Target) -> list[GemmSchedule]:
    """With `half`, the operands are multiplied as float16."""
    batch = hint(count(kernel.axes[: kernel.batch_rank]))
    rows, columns = max(typical(count(kernel.axes[kernel.batch_rank : -1])), 1), max(typical(kernel.columns), 1)

    def blocks(tile: tuple[int, int]) -> int:
        return batch * math.ceil(rows / tile[0]) * math.ceil(columns / tile[1])

    slabs, algorithm = _slabs(kernel.runs), "convolution" if kernel.window else "product"
    spare = target.multiprocessors // max(blocks(H100.split_tile), 1) if len(slabs) == 1 else 1
    parts = power_of_two(hint(kernel.depth) // H100.split_terms + 1) // 2
    splits = min(power_of_two(spare), max(parts, 1), H100.most_splits)
    deepest = _block_width(max(typical(x.depth) for x in slabs), H100.step_bytes // (2 if half else 4))
    depths = tuple(dot_size(min(deepest, typical(slab.depth))) for slab in slabs)
    terms = kernel.taps * sum(hint(round_up(slab.depth, depth)) for slab, depth in zip(slabs, depths, strict=True))

    def schedule(tile: tuple[int, int]) -> GemmSchedule:
        warps = 8 if tile[0] >= 128 else 4 if math.prod(tile) > 512 else 2
        cycles = _dot_cycles(blocks(tile) * math.prod(tile) * terms, half, target)
        fields = H100.gemm_stages, slabs, depths, splits
        return GemmSchedule(tile, warps, *fields, algorithm=algorithm, sizes=_sizes(kernel), cycles=cycles)

    fitted = ((dot_size(min(m, rows)), dot_size(_block_width(columns, n))) for m, n in H100.gemm_tiles)
    tiles = list(dict.fromkeys(fitted))
    # The largest tile that gives every multiprocessor work is first, and its neighbours are its rivals.
    best = next((n for n, x in enumerate(tiles) if blocks(x) * splits >= target.multiprocessors), len(tiles) - 1)
    return [schedule(tiles[n]) for n in (best, best + 1, best - 1) if 0 <= n < len(tiles)]


def for_attention(attention: Attention, target: Target) -> list[AttentionSchedule]:
    chain, keys = attention.chain, typical(attention.key.extent)
    rows, columns = next(tile for head, tile in H100.attention_tiles if max(attention.padded_heads) <= head)
    rows, columns = dot_size(min(rows, typical(chain.axes[-1].extent))), dot_size(min(columns, keys))
    tiles = [(rows, columns), (dot_size(rows // 2), min(columns, 32))]
    if hint(count(chain.axes)) < rows * target.multiprocessors // 2:
        tiles.reverse()
    cycles = _dot_cycles(typical(count(chain.axes)) * keys * sum(attention.padded_heads), attention.rounded, target)
    return [
        AttentionSchedule(tile, 4, H100.attention_stages, algorithm="attention", sizes=_sizes(chain), cycles=cycles)
        for tile in dict.fromkeys(tiles)
    ]


def _sizes(kernel: Kernel) -> str:
    return "x".join(str(hint(size)) for size in kernel.store.target.shape)


def _warps(tile: tuple[int, int]) -> int:
    elements = math.prod(tile)
    return min(max(elements // H100.warp_elements, 1), 4 if elements <= 2 * H100.tile_elements else 8)


def _block_width(extent: Index, most: int) -> int:
    """Returns the widest block that wastes few lanes past the end of `extent`."""
    size = max(typical(extent), 1)
    width = min(power_of_two(size), most)
    while width > MIN_DOT and math.ceil(size / width) * width > H100.most_padding * size:
        width //= 2
    return width


def _rows_per_program(rows: Index, width: int, target: Target) -> int:
    return min(power_of_two(hint(rows) // (4 * target.multiprocessors)), max(H100.tile_elements // width, 1))


def _slabs(runs: Sequence[Buffer]) -> tuple[Slab, ...]:
    slabs = [Slab(runs[:1], 0)]
    for run in runs[1:]:
        if hint((last := slabs[-1]).depth + run.shape[-1]) <= H100.gathered_channels:
            slabs[-1] = Slab((*last.runs, run), last.start)
        else:
            slabs.append(Slab((run,), last.start + round_up(last.depth, MIN_DOT)))
    return tuple(slabs)


def _dot_cycles(products: int, half: bool, target: Target) -> float:
    """Estimate the time on one multiprocessor's tensor cores. Exact float32 takes three TF32 products for each."""
    return products * (0.5 if half else 1 if target.fast else 3) / H100.tf32_products_per_cycle
