"""Tiles that fail the test of their data are summed directly, from the original weights."""

from dataclasses import dataclass, replace

from ....llvm.task_function import TaskFunction
from ....llvm.values import Value
from ....plan.kernels import Gemm, Store, total
from ....plan.memory import Buffer
from ....symbolic.dtypes import BOOL, F32, I32
from ....symbolic.expr import const
from ....symbolic.index import Axis, Index, ceil_div, minimum, round_up
from ....tensors.contraction import Window
from ..macrokernel import Macrokernel
from .layer import Layer


@dataclass(frozen=True)
class Verdicts:
    """Holds a flag for each bundle and tile that `failed`. Tiles are multiplied in groups of `crowd`."""

    failed: Buffer
    crowd: int

    def is_crowded(self, k: TaskFunction, bundle: Index, number: Index) -> Value:
        """Says whether so many tiles of a crowd failed that all are summed directly, and it needs no products."""
        count = minimum(self.crowd, self.failed.shape[1] - number * self.crowd)
        lanes = k.first_lanes(count, 1 << self.crowd.bit_length())
        failures = k.pointer(self.failed, (bundle, number * self.crowd)).load(lanes).cast(I32).fold("add")
        return failures.cast(F32) > k.index(count).cast(F32) * k.target.costs.crowded_share

    def is_direct(self, k: TaskFunction, bundle: Index, tile: Index) -> Value:
        return k.pointer(self.failed, (bundle, tile)).load().cast(BOOL) | self.is_crowded(k, bundle, tile // self.crowd)


def _in_planes(layer: Layer, products: Buffer, row: Index) -> Buffer:
    """Returns a direct tile's sums as (down, across, filters). Each pixel borrows a plane of `products`."""
    plane, pitch, _ = products.strides
    shape = layer.down.m, layer.across.m, layer.padded_filters
    strides = layer.across.m * plane, plane, 1
    return replace(products, shape=shape, strides=strides, offset=products.offset + row * pitch)


def sum_directly(
    k: TaskFunction, layer: Layer, bundle: Index, tile: Index, panels: tuple[Index, Index], products: Buffer, row: Index
) -> None:
    """Leave a tile's sums for some panels of filters in a row of `products`."""
    (image, origin), window, originals = layer.origin(k, tile), layer.window, layer.kernel.originals
    shape = layer.schedule.direct_tile
    assert originals and shape
    sums, filters = layer.as_pixels(_in_planes(layer, products, row)), layer.filters // layer.members
    axes = list(zip(layer.transforms, window.strides, window.dilations, window.before, origin, strict=True))
    strides = tuple(d * stride if t.m > 1 else stride for t, stride, d, _, _ in axes)
    before = tuple(padding - start * stride for _, stride, _, padding, start in axes)
    window = Window(window.kernel, strides, window.dilations, before, sums.shape[:-1])
    pixels = layer.down.m * layer.across.m

    images = [run.row(bundle).row(image) for run in layer.kernel.runs]
    for member in k.loop(0, layer.members):
        runs = tuple(_channels(x, member, x.shape[-1] // layer.members) for x in images)
        own = _channels(sums, member, filters)
        points = tuple(map(Axis, own.shape))
        direct = Gemm(points, Store(own, points, total(F32)), 0, runs, originals, const(0, F32), window, padded=True)
        direct = replace(direct, skips_padding=True, ignores_denormals=layer.schedule.ignores_denormals)
        start = k.pointer(originals, (bundle * layer.members + member, 0, 0))
        Macrokernel(k, direct, shape, [], start).multiply((0, ceil_div(pixels, shape.rows)), panels)


def _channels(pixels: Buffer, member: Index, count: Index) -> Buffer:
    return replace(pixels, shape=(*pixels.shape[:-1], count), offset=pixels.offset + member * count)


def copy_out(k: TaskFunction, layer: Layer, products: Buffer, row: Index, sums: Buffer) -> None:
    source = _in_planes(layer, products, row)
    for i, j in k.grid([(0, layer.down.m), (0, layer.across.m)]):
        for f, lanes in k.vector_loop(0, round_up(layer.filters, k.target.lanes), k.target.lanes):
            k.pointer(sums, (i, j, f)).store(k.pointer(source, (i, j, f)).load(lanes))
