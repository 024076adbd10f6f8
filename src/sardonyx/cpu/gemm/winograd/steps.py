"""How the three stages are cut into tasks.

With small weights one task takes a few tiles through all three inside the cache. With large ones each stage is a step,
so that the weights are read once.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace

from ....codegen.weights import Weights
from ....llvm.elements import Elements
from ....llvm.task_function import TaskFunction
from ....llvm.values import Value
from ....plan.kernels import Gemm
from ....plan.memory import Buffer, allocate
from ....processors.target import Target
from ....symbolic.dtypes import BOOL, U8
from ....symbolic.index import Index, ceil_div, dense_strides, flatten, hint, minimum, product, round_up
from ..macrokernel import Macrokernel, PrefetchPlan
from ..tasks import describe, sweep
from ..tile import Prefetch
from .choice import Choice
from .direct import Verdicts, sum_directly
from .epilogue import finish
from .expansion import expand
from .layer import Layer

_DIRECT_TILES = 32  # A task takes so many past one panel of weights.
_PREFETCHED = 1024  # weights


def generate(kernel: Gemm, choice: Choice, target: Target, weights: Weights) -> Iterator[TaskFunction]:
    layer = Layer(kernel, choice, weights)
    flops = 2 * product(axis.extent for axis in kernel.axes) * kernel.depth
    label = "winograd " + "x".join(f"F({t.m},{t.r})" for t in choice.transforms if t.n > 1)
    if choice.block:
        k = TaskFunction(target, f"{label} {describe(kernel)}", flops)
        _all_stages(k, layer, choice.block)
        yield k
        return

    factors, products = layer.stages(layer.bundles, layer.tiles, scratch=False)
    verdicts = Verdicts(allocate((layer.bundles, layer.tiles), BOOL), choice.tile.rows)
    k = TaskFunction(target, f"{label} in {describe(kernel)}")
    t, bundle = k.task([layer.tiles, layer.bundles])
    layer.transform_input(k, bundle, t, layer.planes_of(factors, bundle), t, k.pointer(verdicts.failed, (bundle, t)))
    yield k

    def is_wanted(k: TaskFunction, batch: Sequence[Index], number: Index) -> Value:
        return ~verdicts.is_crowded(k, batch[0] // layer.planes, number)

    planes = layer.plane_products(factors, products)
    if choice.expands:
        k = TaskFunction(target, f"{label} expanding {describe(planes)}", flops)
        _expand_and_multiply(k, layer, planes, functools.partial(is_wanted, k))
        yield k
    else:
        yield from sweep(planes, choice.tile, target, weights, label, flops, is_wanted if layer.conditioning else None)
    if layer.conditioning:
        k = TaskFunction(target, f"{label} direct {describe(kernel)}")
        _direct_tiles(k, layer, verdicts, products)
        yield k
    k = TaskFunction(target, f"{label} out {describe(kernel)}")
    t, bundle = k.task([layer.tiles, layer.bundles])
    is_direct = verdicts.is_direct(k, bundle, t) if layer.conditioning else None
    finish(k, layer, bundle, t, layer.planes_of(products, bundle), t, is_direct)
    yield k


def _panel_count(layer: Layer) -> Index:
    return ceil_div(layer.filters // layer.members, layer.tile.columns)


def _expand_and_multiply(
    k: TaskFunction, layer: Layer, planes: Gemm, is_wanted: Callable[[Sequence[Index], Index], Value]
) -> None:
    bundle, line, panel = k.task([layer.bundles, layer.down.n, _panel_count(layer)])
    expanded, prefetch = expand(k, layer, bundle, line, panel), PrefetchPlan(block=(panel, 1), epilogue=True)
    size = layer.microkernel.size(layer.channels, layer.tile.columns)
    for j in k.loop(0, layer.across.n):
        batch, start = [bundle * layer.planes + line * layer.across.n + j, 0], k.pointer(expanded, (j, -panel * size))
        macrokernel = Macrokernel(k, planes, layer.tile, batch, start, layer.weights, prefetch, is_wanted)
        macrokernel.multiply((0, ceil_div(layer.tiles, layer.tile.rows)), (panel, panel + 1))


def _direct_tiles(k: TaskFunction, layer: Layer, verdicts: Verdicts, products: Buffer) -> None:
    bundle, panel, number = k.task([layer.bundles, _panel_count(layer), ceil_div(layer.tiles, _DIRECT_TILES)])
    for t in k.loop(number * _DIRECT_TILES, minimum((number + 1) * _DIRECT_TILES, layer.tiles)):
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
    if layer.spacing(k, run):
        image, origin = layer.origin(k, minimum(first + block + minimum(t, block - 1), layer.tiles - 1))
        place = layer.window.source(origin, layer.tap(0, layer.down.r - 1 + line, layer.across.r - 1))
        rate = math.ceil(4 * width * hint(run.strides[-2]) / shares / depth)
        found.append(Prefetch(k.pointer(run, (bundle, image, *place, 0)).of(U8) + share * rate * depth, rate))
    if layer.spacing(k, store.target):
        image, origin = layer.origin(k, minimum(first + minimum(t, block - 1), layer.tiles - 1))
        origin[[t.n > 1 for t in layer.transforms].index(True)] += line
        start = Elements(k, dict(zip(layer.kernel.axes, (bundle, image, *origin, 0), strict=True))).place(store)
        rate = math.ceil(4 * width * layer.filters / shares / depth)
        found.append(Prefetch(start.of(U8) + share * rate * depth, rate))
    return found


def _multiply_block(
    k: TaskFunction, layer: Layer, bundle: Index, factors: Buffer, products: Buffer, first: Index, count: Index
) -> None:
    tile, block = layer.tile, hint(factors.shape[1])
    planes, panels = layer.plane_products(factors, products), layer.planes_of(layer.panels, bundle)
    step = layer.window.dilations[-1] * layer.window.strides[-1]
    is_contiguous = layer.bundles == layer.members == step == 1 and layer.transforms[-1].m > 1
    cached = panels.dtype.itemsize * hint(panels.storage.size) <= k.target.l2_bytes // 4
    ahead = 0 if cached else math.ceil(_PREFETCHED / (hint(planes.depth) * tile.columns))
    for batch in k.grid([(0, size) for size in planes.batch]):

        def images(number: Index, panel: Index, batch: Sequence[Index] = batch) -> list[Prefetch]:
            counts = (*planes.batch, panels.shape[2], block // tile.rows)
            call = flatten((*batch, panel, number), dense_strides(counts))
            return _images(k, layer, bundle, first, block, call, hint(product(counts)))

        prefetch = PrefetchPlan(ahead, (0, block // tile.rows), besides=images if is_contiguous else None)
        macrokernel = Macrokernel(k, planes, tile, batch, k.pointer(panels, [*batch, 0, 0]), layer.weights, prefetch)
        for panel in k.loop(0, panels.shape[2]):
            macrokernel.multiply((0, ceil_div(count, tile.rows)), (panel, panel + 1))
