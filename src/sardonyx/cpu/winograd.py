"""Code for 3x3 convolutions of stride 1 by Winograd's F(m x m, 3 x 3): transform, multiply, transform back.

With small weights one task takes a few tiles through all three stages inside the cache. With large ones each stage is a
step, so that the weights are read once.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..plan.contraction import Window
from ..plan.dtypes import BOOL, F32, I32
from ..plan.expr import const
from ..plan.index import Axis, Index, ceil_div, hint, minimum, product, round_up, unflatten
from ..plan.kernels import Product, Store, total
from ..plan.memory import Buffer, Storage, allocate, pitch
from .builder import Lanes, Variable
from .elements import Elements
from .kernel import TaskFunction
from .packing import panels_of
from .product import Foresight, Multiplier, describe, pixel_or, sweep
from .target import SHARED_CACHE_BYTES, Target
from .tile import TileShape, choose_tile
from .toom_cook import SIZES, Transforms
from .values import Value
from .weights import Weights

# A tile is redone directly if its largest pixel is this many times its smallest, since errors scale with that.
_CONTRAST = 256
_MIN_CHANNELS = 8  # with fewer, a pixel is too often small by chance

# Bytes that a core moves in a cycle.
_FROM_MEMORY, _FROM_SHARED_CACHE = 5, 16
_TRANSFORM_CYCLES = 3.5  # for each vector of each plane


@dataclass(frozen=True)
class Choice:
    m: int
    tile: TileShape
    block: int | None  # tiles that a task takes through every stage, if it does
    cycles: float


def _tile_counts(window: Window, m: int) -> list[Index]:
    """A dilated convolution is several plain ones, interleaved."""
    return [
        size // (m * d) * d + minimum(size % (m * d), d)
        for size, d in zip(window.output, window.dilations, strict=True)
    ]


def choose(kernel: Product, target: Target) -> Choice | None:
    """The cheapest form, or None if that is the direct one."""
    window, source = kernel.window, kernel.weights
    if not (
        window
        and window.kernel == (3, 3)
        and window.strides == (1, 1)
        and kernel.batch == (1,)
        and isinstance(source, np.ndarray)
    ):
        return None
    channels, filters = source.shape[-2:]
    if min(channels, filters) < _MIN_CHANNELS or not np.isfinite(source.sum()):
        return None

    def overlapped(computing: float, waiting: float) -> float:
        return max(computing, waiting) + 0.3 * min(computing, waiting)

    choices = []
    for m in SIZES:
        planes, tiles = (m + 2) ** 2, max(hint(kernel.rows[0] * product(_tile_counts(window, m))), 1)
        weight_bytes = 4 * planes * channels * filters
        transforms = tiles * planes * _TRANSFORM_CYCLES * (channels + filters) / target.lanes
        tile = choose_tile(target, tiles, filters, whole_panels=True)
        products = planes * (channels + 6) * tile.cycles(tiles, filters, whole_panels=True)
        tile_bytes = 4 * planes * (channels + filters)
        between_stages = (
            2
            * tiles
            * tile_bytes
            / (_FROM_SHARED_CACHE if tiles * tile_bytes < 4 * SHARED_CACHE_BYTES else _FROM_MEMORY)
        )
        choices.append(
            Choice(m, tile, None, transforms + between_stages + overlapped(products, weight_bytes / _FROM_MEMORY))
        )
        block = min(target.l2_bytes * 7 // 8 // tile_bytes, tiles // 8) // tile.rows * tile.rows
        if block and weight_bytes <= SHARED_CACHE_BYTES:
            rereading = math.ceil(tiles / block) * weight_bytes / _FROM_SHARED_CACHE
            choices.append(
                Choice(m, tile, block, transforms + overlapped(products, rereading) + weight_bytes / _FROM_MEMORY)
            )
    best = min(choices, key=lambda choice: choice.cycles)
    pixels = hint(product(kernel.rows))
    direct = 9 * channels * choose_tile(target, pixels, filters).cycles(pixels, filters)
    return best if best.cycles < overlapped(direct, source.nbytes / _FROM_MEMORY) else None


def pack(source: np.ndarray, choice: Choice, weights: Weights) -> Buffer:
    """The transformed weights, as (planes, panels, 1, channels, tile columns)."""
    [taps], width, one_side = source, choice.tile.columns, Transforms(choice.m).weights
    both_sides = np.kron(one_side, one_side).astype(F32)
    planes, (channels, filters) = len(both_sides), taps.shape[1:]

    def fill(out: np.ndarray) -> None:
        for number, panel in enumerate(panels_of(taps, width)):
            np.matmul(both_sides, panel.reshape(9, -1), out=out[:, number].reshape(planes, -1))

    return weights.packed(taps, "winograd", (planes, math.ceil(filters / width), 1, channels, width), fill)


def generate(kernel: Product, choice: Choice, target: Target, weights: Weights) -> Iterator[TaskFunction]:
    layer = _Layer(kernel, choice, weights)
    flops = 2 * product(kernel.rows) * kernel.depth * kernel.columns
    label = f"winograd F{choice.m}"
    if choice.block:
        k = TaskFunction(target, f"{label} {describe(kernel)}", flops)
        [number] = k.task([ceil_div(layer.tiles, choice.block)])
        first = number * choice.block
        factors, products = layer.stages(choice.block, scratch=True)
        for t in k.loop(0, choice.block):
            layer.transform_input(k, minimum(first + t, layer.tiles - 1), factors, t)
        planes = layer.plane_products(factors, products)
        cached = 4 * hint(layer.panels.storage.size) <= target.l2_bytes // 4
        foresight = Foresight(0 if cached else math.ceil(1024 / (layer.channels * choice.tile.columns)))
        for plane in k.loop(0, layer.n**2):
            panels = k.pointer(layer.panels, [plane, 0, 0, 0, 0])
            multiplier = Multiplier(k, planes, choice.tile, [plane], panels, weights, foresight)
            for panel in k.loop(0, layer.panels.shape[1]):
                multiplier.multiply((0, choice.block // choice.tile.rows), (panel, panel + 1))
        for t in k.loop(0, minimum(choice.block, layer.tiles - first)):
            layer.transform_output(k, first + t, products, t)
        yield k
        return

    factors, products = layer.stages(layer.tiles, scratch=False)
    k = TaskFunction(target, f"{label} in {describe(kernel)}")
    [t] = k.task([layer.tiles])
    layer.transform_input(k, t, factors, t)
    yield k
    yield sweep(layer.plane_products(factors, products), choice.tile, target, weights, label, flops)
    k = TaskFunction(target, f"{label} out {describe(kernel)}")
    [t] = k.task([layer.tiles])
    layer.transform_output(k, t, products, t)
    yield k


def _staggered(shape: Sequence[Index], scratch: bool) -> Buffer:
    """A (planes, rows, channels) buffer whose planes start in different cache sets."""
    planes, rows, channels = shape
    row = pitch(hint(channels), F32)
    plane = round_up(rows * row, 32) + 16
    return Buffer(Storage("scratch" if scratch else "arena", F32, planes * plane), tuple(shape), (plane, row, 1))


class _Layer:
    def __init__(self, kernel: Product, choice: Choice, weights: Weights) -> None:
        assert kernel.window
        assert isinstance(kernel.weights, Buffer)
        self.kernel, self.window, self.tile, self.weights = kernel, kernel.window, choice.tile, weights
        self.transforms = Transforms(choice.m)
        self.m, self.n = choice.m, choice.m + 2
        self.grid = [kernel.rows[0], *_tile_counts(self.window, self.m)]
        self.tiles = product(self.grid)
        self.channels, self.filters = hint(kernel.weights.shape[-2]), hint(kernel.columns)
        self.padded_filters = hint(round_up(self.filters, self.tile.columns))
        self.panels = kernel.weights

    def stages(self, tiles: Index, scratch: bool) -> tuple[Buffer, Buffer]:
        return _staggered((self.n**2, tiles, self.channels), scratch), _staggered(
            (self.n**2, tiles, self.padded_filters), scratch
        )

    def plane_products(self, factors: Buffer, products: Buffer) -> Product:
        axes = tuple(Axis(size) for size in products.shape)
        return Product(axes, Store(products, axes, total(F32)), 1, (factors,), self.panels, const(0, F32))

    def _origin(self, k: TaskFunction, tile: Index) -> tuple[Index, list[Index]]:
        """A tile's image and its first output pixel."""
        image, *place = unflatten(k.let(tile, self.tiles), self.grid)
        axes = zip(place, self.window.dilations, self.window.output, strict=True)
        return image, [k.let(t // d * (self.m * d) + t % d, size) for t, d, size in axes]

    def transform_input(self, k: TaskFunction, tile: Index, factors: Buffer, row: Index) -> None:
        n, width = self.n, k.target.lanes
        image, origin = self._origin(k, tile)
        halfway = _staggered((n, n, self.channels), scratch=True)
        zeros = self.weights.filled(self.channels, 0)
        for j in k.loop(0, n):
            done: Index = 0
            for run in self.kernel.runs:
                pixels = [pixel_or(k, run, [0, image], self.window.source(origin, (i, j)), zeros) for i in range(n)]
                for c, lanes in k.vector_loop(0, run.shape[-1], width):
                    for i, value in enumerate(self.transforms.forward([(pixel + c).load(lanes) for pixel in pixels])):
                        k.pointer(halfway, (i, j, done + c)).store(value)
                done += run.shape[-1]
        for line in k.loop(0, n):
            for c, lanes in k.vector_loop(0, self.channels, width):
                for place, value in enumerate(
                    self.transforms.forward([k.pointer(halfway, (line, j, c)).load(lanes) for j in range(n)])
                ):
                    k.pointer(factors, (line * n + place, row, c)).store(value)

    def transform_output(self, k: TaskFunction, tile: Index, products: Buffer, row: Index) -> None:
        m, n, lanes = self.m, self.n, Lanes(k.target.lanes)
        image, origin = self._origin(k, tile)
        halfway, sums = (
            _staggered((m, n, self.padded_filters), scratch=True),
            _staggered((m, m, self.padded_filters), scratch=True),
        )
        for j in k.loop(0, n):
            for f in k.loop(0, self.filters, lanes.width):
                for i, value in enumerate(
                    self.transforms.backward([k.pointer(products, (i * n + j, row, f)).load(lanes) for i in range(n)])
                ):
                    k.pointer(halfway, (i, j, f)).store(value)
        for line in k.loop(0, m):
            for f in k.loop(0, self.filters, lanes.width):
                for place, value in enumerate(
                    self.transforms.backward([k.pointer(halfway, (line, j, f)).load(lanes) for j in range(n)])
                ):
                    k.pointer(sums, (line, place, f)).store(value)

        first_try = Variable(k.const(True, BOOL))
        with k.repeat() as go_on:
            doubtful = self._finish(k, image, origin, sums)
            go_on(doubtful & first_try.get())
            first_try.set(k.const(False, BOOL))
            self._redo_directly(k, image, origin, sums)

    def _finish(self, k: TaskFunction, image: Index, origin: Sequence[Index], sums: Buffer) -> Value:
        """Run the epilogue on a tile. Returns whether an outlier, infinity or NaN may be smeared over it."""
        axes, width = self.kernel.axes, k.target.lanes
        extents = zip(self.window.output, origin, self.window.dilations, strict=True)
        height, breadth = (minimum(self.m, ceil_div(size - start, d)) for size, start, d in extents)
        # As integers, the magnitudes of floats keep their order, with infinity and NaN on top.
        peaks, highest = k.local(self.m**2 * width, I32), Variable(k.const(0, I32, width))
        for i in k.loop(0, height):
            for j in k.loop(0, breadth):
                pixel = [start + step * d for start, step, d in zip(origin, (i, j), self.window.dilations, strict=True)]
                peak = Variable(k.const(0, I32, width))
                for f, lanes in k.vector_loop(0, self.filters, width):
                    position = dict(zip(axes, (0, image, *pixel, f), strict=True))
                    value = k.pointer(sums, (i, j, f)).load(lanes) + Elements(k, position, axes[-1], lanes)(
                        self.kernel.start
                    )
                    peak.set(peak.get().max(abs(value).bitcast(I32).resized(width)))
                    Elements(k, position, axes[-1], lanes, value).store(self.kernel.store)
                (peaks + (i * breadth + j) * width).store(peak.get())
                highest.set(highest.get().max(peak.get()))
        largest = highest.get().fold("max")
        floor = (largest.bitcast(F32) * (1 / _CONTRAST)).bitcast(I32)
        doubtful = Variable(largest >= int(np.float32(np.inf).view(I32)))
        for number in k.loop(0, height * breadth):
            doubtful.set(doubtful.get() | ~((peaks + number * width).load(Lanes(width)) >= floor).any())
        return doubtful.get()

    def _redo_directly(self, k: TaskFunction, image: Index, origin: Sequence[Index], sums: Buffer) -> None:
        """The weights have no direct form in memory, so each panel's is recovered from the transformed one."""
        m, size, lanes = self.m, self.channels * self.tile.columns, Lanes(k.target.lanes)
        taps, telling = allocate((3, 3, size), F32, scratch=True), self.transforms.telling
        before = tuple(padding - start for padding, start in zip(self.window.before, origin, strict=True))
        window = Window((3, 3), self.window.dilations, self.window.dilations, before, (m, m))
        runs = tuple(
            replace(run, shape=run.shape[2:], strides=run.strides[2:], offset=run.address([0, image, 0, 0, 0]))
            for run in self.kernel.runs
        )
        axes = tuple(Axis(extent) for extent in sums.shape)
        direct = Product(axes, Store(sums, axes, total(F32)), 0, runs, taps, const(0, F32), window, padded=True)
        shape = replace(self.tile, rows=m if m <= self.tile.rows else m // 2)
        for panel in k.loop(0, self.panels.shape[1]):
            for e in k.loop(0, size, lanes.width):
                grid = [
                    [(k.pointer(self.panels, (i * self.n + j, panel, 0, 0, 0)) + e).load(lanes) for i in telling]
                    for j in telling
                ]
                for i, line in enumerate(zip(*map(self.transforms.taps, grid), strict=True)):
                    for j, value in enumerate(self.transforms.taps(line)):
                        k.pointer(taps, (i, j, e)).store(value)
            multiplier = Multiplier(k, direct, shape, [], k.pointer(taps, (0, 0, 0)) + -panel * 9 * size, self.weights)
            multiplier.multiply((0, m * m // shape.rows), (panel, panel + 1))
