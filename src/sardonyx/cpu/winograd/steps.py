"""How the three stages are cut into tasks.

With small weights one task takes a few tiles through all three inside the cache. With large ones each stage is a step,
so that the weights are read once.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from ...plan.index import ceil_div, hint, minimum, product, round_up
from ...plan.kernels import Product
from ..kernel import TaskFunction
from ..multiplier import Foresight, Multiplier
from ..product import describe, sweep
from ..target import Target
from ..weights import Weights
from .choice import Choice
from .ending import finish
from .layer import Layer

_PREFETCHED = 1024  # weights


def generate(kernel: Product, choice: Choice, target: Target, weights: Weights) -> Iterator[TaskFunction]:
    layer = Layer(kernel, choice, weights)
    flops = 2 * product(axis.extent for axis in kernel.axes) * kernel.depth
    label = "winograd " + "x".join(f"F({t.m},{t.r})" for t in choice.transforms if t.n > 1)
    if choice.block:
        k = TaskFunction(target, f"{label} {describe(kernel)}", flops)
        _all_stages(k, layer, choice.block)
        yield k
        return

    factors, products = layer.stages(layer.bundles, layer.tiles, scratch=False)
    k = TaskFunction(target, f"{label} in {describe(kernel)}")
    t, bundle = k.task([layer.tiles, layer.bundles])
    layer.transform_input(k, bundle, t, layer.planes_of(factors, bundle), t)
    yield k
    yield from sweep(layer.plane_products(factors, products), choice.tile, target, weights, label, flops)
    k = TaskFunction(target, f"{label} out {describe(kernel)}")
    t, bundle = k.task([layer.tiles, layer.bundles])
    finish(k, layer, *layer.transform_output(k, bundle, t, layer.planes_of(products, bundle), t))
    yield k


def _all_stages(k: TaskFunction, layer: Layer, block: int) -> None:
    number, bundle = k.task([ceil_div(layer.tiles, block), layer.bundles])
    first, tile = number * block, layer.tile
    count = k.size(minimum(block, layer.tiles - first), block)
    factors, products = layer.stages(1, block, scratch=True)
    for t in k.loop(0, round_up(count, tile.rows)):
        layer.transform_input(k, bundle, minimum(first + t, layer.tiles - 1), factors, t)
    planes, panels = layer.plane_products(factors, products), layer.planes_of(layer.panels, bundle)
    cached = panels.dtype.itemsize * hint(panels.storage.size) <= k.target.l2_bytes // 4
    ahead = 0 if cached else math.ceil(_PREFETCHED / (hint(planes.depth) * tile.columns))
    foresight = Foresight(ahead, (0, block // tile.rows))
    for batch in k.grid([(0, size) for size in planes.batch]):
        multiplier = Multiplier(k, planes, tile, batch, k.pointer(panels, [*batch, 0, 0]), layer.weights, foresight)
        for panel in k.loop(0, panels.shape[2]):
            multiplier.multiply((0, ceil_div(count, tile.rows)), (panel, panel + 1))
    for t in k.loop(0, count):
        finish(k, layer, *layer.transform_output(k, bundle, first + t, products, t))
