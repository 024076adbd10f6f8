"""How the three stages are cut into tasks.

With small weights one task takes a few tiles through all three inside the cache. With large ones each stage is a step,
so that the weights are read once.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace

from ....llvm.elements import Elements
from ....llvm.task_function import TaskFunction
from ....llvm.values import Value
from ....plan.kernels import Gemm, operations
from ....plan.memory import Buffer, allocate
from ....processors.target import Target
from ....symbolic.dtypes import BOOL, U8
from ....symbolic.index import Index, ceil_div, dense_strides, flatten, minimum, product, round_up, static
from ...schedules import GemmSchedule, WinogradSchedule
from ..macrokernel import Macrokernel, PrefetchPlan
from ..tasks import by_blocks
from ..tile import Prefetch
from .direct import Verdicts, sum_directly
from .epilogue import finish
from .expansion import expand
from .layer import Layer


def emit(kernel: Gemm, schedule: WinogradSchedule, target: Target) -> Iterator[TaskFunction]:
    layer = Layer(kernel, schedule)
    if schedule.block:
        k = TaskFunction(target, schedule.label, operations(kernel))
        _all_stages(k, layer, schedule.block)
        yield k
        return

    def stage(name: str) -> TaskFunction:
        return TaskFunction(target, f"{schedule.algorithm} {name} {schedule.sizes}")

    factors, products = layer.stages(layer.bundles, layer.tiles, scratch=False)
    verdicts = Verdicts(allocate((layer.bundles, layer.tiles), BOOL), schedule.tile.rows)
    k = stage("in")
    t, bundle = k.task([layer.tiles, layer.bundles])
    layer.transform_input(k, bundle, t, layer.planes_of(factors, bundle), t, k.pointer(verdicts.failed, (bundle, t)))
    yield k

    assert schedule.products
    k = TaskFunction(target, schedule.products.label, operations(kernel))
    planes = layer.plane_products(factors, products)

    def is_wanted(batch: Sequence[Index], number: Index, k: TaskFunction = k) -> Value:
        return ~verdicts.is_crowded(k, batch[0] // layer.planes, number)

    if schedule.expands:
        _expand_and_multiply(k, layer, planes, schedule.products, is_wanted)
    else:
        by_blocks(k, planes, schedule.products, is_wanted if layer.conditioning else None)
    yield k
    if layer.conditioning:
        k = stage("direct")
        _direct_tiles(k, layer, verdicts, products)
        yield k
    k = stage("out")
    t, bundle = k.task([layer.tiles, layer.bundles])
    is_direct = verdicts.is_direct(k, bundle, t) if layer.conditioning else None
    finish(k, layer, bundle, t, layer.planes_of(products, bundle), t, is_direct)
    yield k


def _panel_count(layer: Layer) -> Index:
    return ceil_div(layer.filters // layer.members, layer.tile.columns)


def _expand_and_multiply(
    k: TaskFunction, layer: Layer, planes: Gemm, own: GemmSchedule, is_wanted: Callable[[Sequence[Index], Index], Value]
) -> None:
    bundle, line, panel = k.task([layer.bundles, layer.down.n, _panel_count(layer)])
    expanded = expand(k, layer, bundle, line, panel)
    prefetch = PrefetchPlan(block=(panel, 1), runs=own.prefetches_rows, epilogue=own.prefetches_epilogue)
    size = layer.microkernel.size(layer.channels, layer.tile.columns)
    for j in k.loop(0, layer.across.n):
        batch, start = [bundle * layer.planes + line * layer.across.n + j, 0], k.pointer(expanded, (j, -panel * size))
        macrokernel = Macrokernel(k, planes, layer.tile, batch, start, prefetch, is_wanted)
        macrokernel.multiply((0, ceil_div(layer.tiles, layer.tile.rows)), (panel, panel + 1))


def _direct_tiles(k: TaskFunction, layer: Layer, verdicts: Verdicts, products: Buffer) -> None:
    chunk = k.target.costs.expanded_task_tiles
    bundle, panel, number = k.task([layer.bundles, _panel_count(layer), ceil_div(layer.tiles, chunk)])
    for t in k.loop(number * chunk, minimum((number + 1) * chunk, layer.tiles)):
        with k.when(verdicts.is_direct(k, bundle, t)):
            sum_directly(k, layer, bundle, t, (panel, panel + 1), layer.planes_of(products, bundle), t)


def _all_stages(k: TaskFunction, layer: Layer, block: int) -> None:
    number, bundle = k.task([ceil_div(layer.tiles, block), layer.bundles])
    first = number * block
    count = k.size(minimum(block, layer.tiles - first), block)
    factors, products = layer.stages(1, block, scratch=True)
    failed = allocate((1, block), BOOL, scratch=True)
    for t in k.loop(0, round_up(count, layer.tile.rows)):
        layer.transform_input(k, bundle, minimum(first + t, layer.tiles - 1), factors, t, k.pointer(failed, (0, t)))
    is_crowded = Verdicts(replace(failed, shape=(1, count)), block).is_crowded(k, 0, 0) if layer.conditioning else None
    with nullcontext() if is_crowded is None else k.when(~is_crowded):
        _multiply_block(k, layer, bundle, factors, products, first, count)
    for t in k.loop(0, count):
        is_direct = None if is_crowded is None else is_crowded | k.pointer(failed, (0, t)).load()
        if is_direct is not None:
            with k.when(is_direct):
                sum_directly(k, layer, bundle, first + t, (0, _panel_count(layer)), products, t)
        finish(k, layer, bundle, first + t, products, t, is_direct)


def _images(
    k: TaskFunction, layer: Layer, bundle: Index, first: Index, block: int, call: Index, calls: int
) -> list[Prefetch]:
    """Each of so many `calls` of the tile asks for a share of this block's outputs, and of the next block's inputs."""
    lines, width = (layer.down.m, layer.across.m) if layer.across.n > 1 else (1, layer.down.m)
    shares = max(calls // (block * lines), 1)
    t, line, share = call // (shares * lines), call // shares % lines, call % shares
    found, [run, *_], store = [], layer.kernel.runs, layer.kernel.store
    depth = layer.depth // layer.members
    if layer.schedule.prefetches_inputs[0]:
        image, origin = layer.origin(k, minimum(first + block + minimum(t, block - 1), layer.tiles - 1))
        place = layer.window.source(origin, layer.tap(0, layer.down.r - 1 + line, layer.across.r - 1))
        rate = math.ceil(4 * width * static(run.shape[-1]) / shares / depth)
        found.append(Prefetch(k.pointer(run, (bundle, image, *place, 0)).of(U8) + share * rate * depth, rate))
    if layer.schedule.prefetches_outputs:
        image, origin = layer.origin(k, minimum(first + minimum(t, block - 1), layer.tiles - 1))
        origin[[t.n > 1 for t in layer.transforms].index(True)] += line
        start = Elements(k, dict(zip(layer.kernel.axes, (bundle, image, *origin, 0), strict=True))).place(store)
        rate = math.ceil(4 * width * layer.filters / shares / depth)
        found.append(Prefetch(start.of(U8) + share * rate * depth, rate))
    return found


def _multiply_block(
    k: TaskFunction, layer: Layer, bundle: Index, factors: Buffer, products: Buffer, first: Index, count: Index
) -> None:
    tile, block = layer.tile, static(factors.shape[1])
    assert isinstance(layer.kernel.weights, Buffer)
    planes, panels = layer.plane_products(factors, products), layer.planes_of(layer.kernel.weights, bundle)
    step = layer.window.dilations[-1] * layer.window.strides[-1]
    is_contiguous = layer.bundles == layer.members == step == 1 and layer.transforms[-1].m > 1
    cached = panels.dtype.itemsize * static(panels.storage.size) <= k.target.l2_bytes // 4
    ahead = 0 if cached else math.ceil(k.target.costs.prefetched_weights / (static(planes.depth) * tile.columns))
    for batch in k.grid([(0, size) for size in planes.batch]):

        def images(number: Index, panel: Index, batch: Sequence[Index] = batch) -> list[Prefetch]:
            counts = (*planes.batch, panels.shape[2], block // tile.rows)
            call = flatten((*batch, panel, number), dense_strides(counts))
            return _images(k, layer, bundle, first, block, call, static(product(counts)))

        prefetch = PrefetchPlan(ahead, (0, block // tile.rows), besides=images if is_contiguous else None)
        macrokernel = Macrokernel(k, planes, tile, batch, k.pointer(panels, [*batch, 0, 0]), prefetch)
        for panel in k.loop(0, panels.shape[2]):
            macrokernel.multiply((0, ceil_div(count, tile.rows)), (panel, panel + 1))
