"""Emits the tasks of a matrix product or a direct convolution, in each order that a schedule can name."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from ...llvm.task_function import TaskFunction
from ...llvm.values import Value
from ...plan.kernels import Gemm, operations
from ...plan.memory import Buffer, allocate
from ...processors.target import Target
from ...symbolic.dtypes import F32
from ...symbolic.index import Index, ceil_div, dense_strides, maximum, minimum, product, unflatten
from ..schedules import GemmSchedule
from . import encoding
from .macrokernel import Macrokernel, PrefetchPlan
from .tile import Microkernel, TileShape


def emit(kernel: Gemm, schedule: GemmSchedule, target: Target) -> list[TaskFunction]:
    """The kernel's weights are packed."""
    k, microkernel = TaskFunction(target, schedule.label, operations(kernel)), schedule.tile.microkernel
    steps, given = [k], kernel
    if schedule.encoded_rows:
        steps.insert(0, TaskFunction(target, f"encode {schedule.sizes}"))
        kernel = encoding.encoded(given, microkernel)
        encoding.emit(steps[0], given, microkernel, kernel.runs[0], schedule.encoded_rows)
    _ORDERS[schedule.order](k, kernel, schedule)
    if not schedule.few_rows:
        return steps
    # The run's size decides which steps have any tasks.
    [few] = emit(given, schedule.few_rows, target)
    many = minimum(maximum(product(kernel.rows) - target.costs.streamed_rows, 0), 1)
    for step in few, *steps:
        is_used = 1 - many if step is few else many
        step.tasks, step.flops = step.tasks * is_used, step.flops * is_used
    return [few, *steps]


def _macrokernel(
    k: TaskFunction, kernel: Gemm, tile: TileShape, batch: Sequence[Index], plan: PrefetchPlan | None = None
) -> Macrokernel:
    assert isinstance(kernel.weights, Buffer)
    return Macrokernel(k, kernel, tile, batch, k.pointer(kernel.weights, [*batch, 0, 0]), plan or PrefetchPlan())


def by_blocks(
    k: TaskFunction,
    kernel: Gemm,
    schedule: GemmSchedule,
    is_wanted: Callable[[Sequence[Index], Index], Value] | None = None,
) -> None:
    tile, chunk, block, bands = schedule.tile, schedule.tiles, schedule.panels, schedule.bands or 1
    tiles, panels = ceil_div(product(kernel.rows), tile.rows), ceil_div(kernel.columns, tile.columns)
    band = ceil_div(ceil_div(tiles, chunk), bands)
    *batch, band_number, block_number, number = k.task([*kernel.batch, bands, ceil_div(panels, block), band])
    first_tile, first_panel = (band_number * band + number) * chunk, block_number * block
    plan = PrefetchPlan(
        panels_ahead=block if schedule.prefetches_weights else 0,
        band=(band_number * band * chunk, schedule.prefetches_weights or 1),
        block=(first_panel, block),
        runs=schedule.prefetches_rows,
        streaming=schedule.streams_weights,
        epilogue=schedule.prefetches_epilogue,
    )
    replace(_macrokernel(k, kernel, tile, batch, plan), is_wanted=is_wanted).multiply(
        (first_tile, minimum(first_tile + chunk, tiles)),
        (first_panel, first_panel + (block if panels % block == 0 else minimum(block, panels - first_panel))),
        block,
    )


def _by_rows(k: TaskFunction, kernel: Gemm, schedule: GemmSchedule) -> None:
    """With so few rows, the time goes in reading the weights."""
    tile, block, panels = schedule.tile, schedule.panels, ceil_div(kernel.columns, schedule.tile.columns)
    *batch, number = k.task([*kernel.batch, ceil_div(panels, block)])
    macrokernel = _macrokernel(k, kernel, tile, batch, PrefetchPlan(streaming=schedule.streams_weights))
    tiles = ceil_div(product(kernel.rows), tile.rows)
    macrokernel.multiply((0, tiles), (number * block, minimum(number * block + block, panels)), block)


def _expanded(k: TaskFunction, kernel: Gemm, schedule: GemmSchedule) -> None:
    assert isinstance(kernel.weights, Buffer)
    tile, chunk = schedule.tile, schedule.tiles
    tiles, size = ceil_div(product(kernel.rows), tile.rows), kernel.depth * tile.columns
    band, panel = k.task([ceil_div(tiles, chunk), ceil_div(kernel.columns, tile.columns)])
    floats = k.pointer(allocate([size], F32, scratch=True), [0])
    tile.microkernel.expand(k, tile, k.pointer(kernel.weights, [panel, 0]), kernel.depth, floats)
    macrokernel = Macrokernel(k, kernel, replace(tile, microkernel=Microkernel()), [], floats + -panel * size)
    macrokernel.multiply((band * chunk, minimum((band + 1) * chunk, tiles)), (panel, panel + 1))


def _by_groups(k: TaskFunction, kernel: Gemm, schedule: GemmSchedule) -> None:
    """Each pixel is then found and fetched once for all the groups of a task."""
    tile, groups, [count] = schedule.tile, schedule.groups or 1, kernel.batch
    blocks = ceil_div(count, groups)
    tiles = ceil_div(product(kernel.rows), tile.rows)
    panels = ceil_div(kernel.columns, tile.columns)
    number, block = k.task([tiles, blocks]) if schedule.keeps_rows else k.task([blocks, tiles])[::-1]
    macrokernel = _macrokernel(k, kernel, tile, [block * groups])
    macrokernel.multiply((number, number + 1), (0, panels), panels, minimum(groups, count - block * groups))


def _by_bands(k: TaskFunction, kernel: Gemm, schedule: GemmSchedule) -> None:
    """The encoded band stays in the task's cache while every block of panels goes by."""
    tile, band, block = schedule.tile, schedule.tiles, schedule.panels
    count, panels = product(kernel.rows), ceil_div(kernel.columns, tile.columns)
    tiles, height = ceil_div(count, tile.rows), band * tile.rows
    *batch, number = k.task([*kernel.batch, ceil_div(tiles, band)])
    first = minimum(number * height, count - tile.rows) if isinstance(count, int) else number * height
    rows = encoding.encoded_rows(tile.microkernel, (height,), kernel.depth, scratch=True)
    reader = _macrokernel(k, kernel, tile, batch)
    for r in k.loop(0, minimum(height, count - first)):
        reader.encode(unflatten(k.let(first + r, count), kernel.rows), 0, k.pointer(rows, (r, 0)))
    pitch = rows.strides[0]
    strides = (*[0] * kernel.batch_rank, *(step * pitch for step in dense_strides(kernel.rows)), 1)
    rows = replace(rows, shape=(*kernel.batch, *kernel.rows, rows.shape[-1]), strides=strides, offset=-first * pitch)
    encoded = replace(kernel, runs=(rows,), window=None, padded=False, is_encoded=True)
    macrokernel = _macrokernel(k, encoded, tile, batch, PrefetchPlan(epilogue=schedule.prefetches_epilogue))
    own = number * band, minimum(number * band + band, tiles)
    for panel in k.loop(0, panels, block):
        macrokernel.multiply(own, (panel, minimum(panel + block, panels)), block)


_ORDERS: dict[str, Callable[[TaskFunction, Gemm, GemmSchedule], None]] = {
    "blocks": by_blocks,
    "groups": _by_groups,
    "bands": _by_bands,
    "expanded": _expanded,
    "rows": _by_rows,
}
