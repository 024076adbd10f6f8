"""Code for convolution by Winograd's algorithm: transform tiles of pixels, multiply plane by plane, transform back.

With small weights one task takes a few tiles through all three stages inside the cache. With large ones each stage is a
step, so that the weights are read once. Groups are taken in bundles, each like a layer of its own whose planes are
block-diagonal, so that the transforms have whole vectors.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..plan.contraction import Window
from ..plan.dtypes import BOOL, F32, I32
from ..plan.expr import const
from ..plan.index import (
    Axis,
    Index,
    ceil_div,
    dense_strides,
    flatten,
    hint,
    minimum,
    opaque,
    product,
    round_up,
    unflatten,
)
from ..plan.kernels import Product, Store, total
from ..plan.memory import CACHE_LINE, Buffer, Storage, allocate, pitch
from .builder import Lanes, Pointer, Variable
from .elements import Elements, cost
from .kernel import TaskFunction
from .multiplier import Foresight, Multiplier
from .pixels import pixel_or
from .product import describe, sweep
from .target import Target
from .tile import Form
from .toom_cook import Transform
from .values import Value
from .weights import Weights
from .winograd_choice import Choice, pieces, tile_counts

# A tile is redone directly if its largest pixel is this many times its smallest, since errors scale with that.
_CONTRAST = 256
_PREFETCHED = 1024  # weights
_WORTH_DIVIDING = 1 << 14  # weights in a plane, beside which a tile's few divisions cost nothing


def generate(kernel: Product, choice: Choice, target: Target, weights: Weights) -> Iterator[TaskFunction]:
    layer = _Layer(kernel, choice, weights)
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
    layer.transform_output(k, bundle, t, layer.planes_of(products, bundle), t)
    yield k


def _all_stages(k: TaskFunction, layer: _Layer, block: int) -> None:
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
        layer.transform_output(k, bundle, first + t, products, t)


def _staggered(shape: Sequence[Index], dtype: np.dtype, scratch: bool = True) -> Buffer:
    """A (planes, rows, channels) buffer whose planes start in different cache sets."""
    planes, rows, channels = shape
    row, line = pitch(hint(channels), dtype), CACHE_LINE // dtype.itemsize
    plane = round_up(rows * row, 2 * line) + line
    return Buffer(Storage("scratch" if scratch else "arena", dtype, planes * plane), tuple(shape), (plane, row, 1))


def _within_reach(run: Buffer, window: Window) -> Buffer:
    """A stride may leave pixels that no output reads. The guard could not see an outlier there."""
    sides = map(minimum, run.shape[2:-1], window.reach())
    return replace(run, shape=(*run.shape[:2], *sides, run.shape[-1]))


def _pass(
    k: TaskFunction,
    change: Callable[[Sequence[Value]], list[Value]],
    sources: Sequence[Pointer],
    targets: Sequence[Pointer],
    count: Index,
    lead: Index = 0,
) -> None:
    """Transform along one line of a tile, for `count` channels. It prefetches the sources that lie `lead` on."""
    dtype = targets[0].dtype
    for c, lanes in k.vector_loop(0, count, 4 * k.target.lanes // dtype.itemsize):
        for source in sources if lead != 0 else ():
            (source + c + lead).prefetch()
        for target, value in zip(targets, change([(x + c).load(lanes).cast(dtype) for x in sources]), strict=True):
            (target + c).store(value)


class _Layer:
    """A tile is transformed `down` its first transformed axis, and then `across` the second if there is one."""

    def __init__(self, kernel: Product, choice: Choice, weights: Weights) -> None:
        kernel = kernel.bundled(choice.members)
        assert kernel.window
        assert isinstance(kernel.weights, Buffer)
        self.kernel, self.window, self.panels = kernel, kernel.window, kernel.weights
        if any(t.phases > 1 for t in choice.transforms):
            self.kernel = replace(kernel, runs=tuple(_within_reach(run, self.window) for run in kernel.runs))
        self.tile, self.transforms, self.weights = choice.tile, choice.transforms, weights
        self.down, self.across, *_ = [*(t for t in self.transforms if t.n > 1), Transform()]
        self.planes, self.bundles, self.members = self.down.n * self.across.n, kernel.batch[0], choice.members
        self.pieces, self.grid = pieces(self.window, self.transforms), tile_counts(self.window, self.transforms)
        self.channels, self.filters = hint(sum(run.shape[-1] for run in kernel.runs)), hint(kernel.columns)
        self.depth, self.form = self.channels * math.prod(self.pieces), self.tile.form
        self.sum_type = kernel.start.dtype
        self.factor_type = F32 if self.sum_type == F32 else self.form.row_type
        if self.depth * self.filters // self.members >= _WORTH_DIVIDING:
            self._share_with_other_dilations()
        self.tiles = kernel.rows[0] * product(self.grid)
        self.padded_filters = hint(round_up(self.filters, self.tile.columns))

    def _share_with_other_dilations(self) -> None:
        """Along a free axis, pass them as arguments, so that layers which differ in nothing else are one function."""
        free = [t.m > 1 and not isinstance(size, int) for t, size in zip(self.transforms, self.grid, strict=True)]

        def passed(sizes: Sequence[Index]) -> Any:
            return tuple(opaque(size) if is_free else size for size, is_free in zip(sizes, free, strict=True))

        self.grid = passed(self.grid)
        self.window = replace(self.window, dilations=passed(self.window.dilations), before=passed(self.window.before))

    def stages(self, bundles: Index, tiles: Index, scratch: bool) -> tuple[Buffer, Buffer]:
        planes, depth = bundles * self.planes, self.form.depth(self.depth)
        factors = _staggered((planes, tiles, self.form.row_length(depth)), self.form.row_type, scratch)
        products = _staggered((planes, tiles, self.padded_filters), self.sum_type, scratch)
        return replace(factors, shape=(planes, tiles, depth)), products

    def planes_of(self, buffer: Buffer, bundle: Index) -> Buffer:
        return replace(buffer, offset=buffer.offset + bundle * self.planes * buffer.strides[0])

    def plane_products(self, factors: Buffer, products: Buffer) -> Product:
        def by_group(stage: Buffer, width: Index) -> Buffer:
            (planes, tiles, _), (plane, row, _), own = stage.shape, stage.strides, width // self.members
            return replace(stage, shape=(planes, self.members, tiles, own), strides=(plane, own, row, 1))

        factors = by_group(factors, factors.shape[-1])
        products = by_group(products, self.padded_filters if self.members == 1 else self.filters)
        axes = tuple(Axis(size) for size in products.shape)
        store = Store(products, axes, total(self.sum_type))
        return Product(axes, store, 2, (factors,), self.panels, const(0, self.sum_type), is_encoded=True)

    def _origin(self, k: TaskFunction, tile: Index) -> tuple[Index, list[Index]]:
        """A tile's image and its first output pixel."""
        image, *place = unflatten(k.let(tile, self.tiles), [self.kernel.rows[0], *self.grid])
        axes = zip(place, self.window.dilations, self.window.output, self.transforms, strict=True)
        return image, [k.let(i // d * (t.m * d) + i % d if t.m > 1 else i, size) for i, d, size, t in axes]

    def _spacing(self, k: TaskFunction, image: Buffer) -> int:
        """Of outputs from a tile to the next, or 0 if an image is too small to need prefetching."""
        if hint(product(image.shape)) * image.dtype.itemsize <= k.target.l2_bytes:
            return 0
        return self.transforms[-1].m if self.window.dilations[-1] == 1 else 1

    def _tap(self, piece: Index, i: Index, j: Index) -> list[Index]:
        """Where in the window a piece's step `i` down and `j` across lies."""
        steps, corners = iter((i, j)), zip(unflatten(piece, self.pieces), self.transforms, strict=True)
        along = [(corner, next(steps) if t.n > 1 else 0, t) for corner, t in corners]
        return [corner + step * t.phases if t.phases > 1 else corner * t.r + step for corner, step, t in along]

    def transform_input(self, k: TaskFunction, bundle: Index, tile: Index, factors: Buffer, row: Index) -> None:
        if self.form.reads(self.factor_type):
            self._transform_input(k, bundle, tile, factors, row)
            return
        floats = _staggered((self.planes, 1, self.depth), F32)
        self._transform_input(k, bundle, tile, floats, 0)
        for plane in k.loop(0, self.planes):
            self.form.encode(k, [(k.pointer(floats, (plane, 0, 0)), self.depth)], k.pointer(factors, (plane, row, 0)))

    def _transform_input(self, k: TaskFunction, bundle: Index, tile: Index, factors: Buffer, row: Index) -> None:
        down, across = self.down, self.across
        image, origin = self._origin(k, tile)
        halfway = _staggered((down.n, across.n, self.channels), self.factor_type)
        zeros = self.weights.filled(self.channels, self.kernel.fill, self.kernel.runs[0].dtype)
        for piece in k.loop(0, math.prod(self.pieces)):
            start = piece * self.channels
            for j in k.loop(0, across.n):
                places = [self.window.source(origin, self._tap(piece, i, j)) for i in range(down.n)]
                done: Index = 0
                for run in self.kernel.runs:
                    targets = [
                        k.pointer(halfway, (i, j, done)) if across.n > 1 else k.pointer(factors, (i, row, start + done))
                        for i in range(down.n)
                    ]
                    pixels = [pixel_or(k, run, [bundle, image], place, zeros) for place in places]
                    lead = self._spacing(k, run) * self.window.strides[-1] * run.strides[-2]
                    _pass(k, down.forward, pixels, targets, run.shape[-1], lead)
                    done += run.shape[-1]
            for line in k.loop(0, down.n if across.n > 1 else 0):
                sources = [k.pointer(halfway, (line, j, 0)) for j in range(across.n)]
                targets = [k.pointer(factors, (line * across.n + j, row, start)) for j in range(across.n)]
                _pass(k, across.forward, sources, targets, self.channels)

    def transform_output(self, k: TaskFunction, bundle: Index, tile: Index, products: Buffer, row: Index) -> None:
        down, across, count = self.down, self.across, round_up(self.filters, k.target.lanes)
        image, origin = self._origin(k, tile)
        sums = halfway = _staggered((down.m, across.n, self.padded_filters), self.sum_type)
        for j in k.loop(0, across.n):
            sources = [k.pointer(products, (i * across.n + j, row, 0)) for i in range(down.n)]
            _pass(k, down.backward, sources, [k.pointer(halfway, (i, j, 0)) for i in range(down.m)], count)
        if across.n > 1:
            sums = _staggered((down.m, across.m, self.padded_filters), self.sum_type)
            for line in k.loop(0, down.m):
                sources = [k.pointer(halfway, (line, j, 0)) for j in range(across.n)]
                _pass(k, across.backward, sources, [k.pointer(sums, (line, j, 0)) for j in range(across.m)], count)

        steps = iter(sums.strides)
        strides = (*(next(steps) if t.n > 1 else 0 for t in self.transforms), 1)
        sums = replace(sums, shape=(*(t.m for t in self.transforms), self.padded_filters), strides=strides)
        if self.sum_type != F32:
            self._finish_exactly(k, (bundle, image, *origin), sums)
            return
        first_try = Variable(k.const(True, BOOL))
        with k.repeat() as go_on:
            doubtful = self._finish(k, (bundle, image, *origin), sums)
            go_on(doubtful & first_try.get())
            first_try.set(k.const(False, BOOL))
            self._redo_directly(k, (bundle, image, *origin), sums)

    def _sides(self, origin: Sequence[Index]) -> list[Index]:
        """Of the part of a tile that lies in the output."""
        extents = zip(self.transforms, self.window.output, origin, self.window.dilations, strict=True)
        return [1 if t.m == 1 else minimum(t.m, ceil_div(size - start, d)) for t, size, start, d in extents]

    def _store_pixel(
        self, k: TaskFunction, corner: Sequence[Index], place: Sequence[Index], sums: Buffer, width: int
    ) -> Iterator[Value]:
        """Run the epilogue on a pixel of the tile at (bundle, image, *origin). Yields each vector of sums."""
        axes, (bundle, image, *origin) = self.kernel.axes, corner
        pixel = [start + step * d for start, step, d in zip(origin, place, self.window.dilations, strict=True)]
        gain = math.prod(transform.gain for transform in self.transforms)
        for f, lanes in k.vector_loop(0, self.filters, width):
            position, value = (
                dict(zip(axes, (bundle, image, *pixel, f), strict=True)),
                k.pointer(sums, (*place, f)).load(lanes),
            )
            if gain > 1:  # an odd factor has an inverse modulo 2**32
                even = gain & -gain
                inverse = np.uint32(pow(gain // even, -1, 2**32)).view(I32)
                value = (value if gain == even else value * inverse) >> even.bit_length() - 1
            value += Elements(k, position, axes[-1], lanes)(self.kernel.start)
            yield value
            if spacing := self._spacing(k, self.kernel.store.target):
                coming = position | {axes[-2]: pixel[-1] + spacing}
                Elements(k, coming).prefetch(self.kernel.store, lanes.width)
            Elements(k, position, axes[-1], lanes, value).store(self.kernel.store)

    def _finish_exactly(self, k: TaskFunction, corner: Sequence[Index], sums: Buffer) -> None:
        width = k.target.lanes * (4 if self.filters >= 4 * k.target.lanes else 1)
        for place in k.grid([(0, side) for side in self._sides(corner[2:])]):
            list(self._store_pixel(k, corner, place, sums, width))

    def _finish(self, k: TaskFunction, corner: Sequence[Index], sums: Buffer) -> Value:
        """Run the epilogue on a tile. Returns whether an outlier, infinity or NaN may be smeared over it."""
        width = k.target.lanes * (2 if cost(self.kernel.store.value) > 16 and self.filters >= 2 * k.target.lanes else 1)
        sides = self._sides(corner[2:])
        # As integers, the magnitudes of floats keep their order, with infinity and NaN on top.
        peaks, highest = k.local(self.down.m * self.across.m * width, I32), Variable(k.const(0, I32, width))
        for place in k.grid([(0, side) for side in sides]):
            peak = Variable(k.const(0, I32, width))
            for value in self._store_pixel(k, corner, place, sums, width):
                peak.set(peak.get().max(abs(value).bitcast(I32).resized(width)))
            (peaks + flatten(place, dense_strides(sides)) * width).store(peak.get())
            highest.set(highest.get().max(peak.get()))
        largest = highest.get().fold("max")
        floor = (largest.bitcast(F32) * (1 / _CONTRAST)).bitcast(I32)
        doubtful = Variable(largest >= int(np.float32(np.inf).view(I32)))
        for number in k.loop(0, product(sides)):
            doubtful.set(doubtful.get() | ~((peaks + number * width).load(Lanes(width)) >= floor).any())
        return doubtful.get()

    def _redo_directly(self, k: TaskFunction, corner: Sequence[Index], sums: Buffer) -> None:
        (bundle, image, *origin), window = corner, self.window
        channels, filters = self.channels // self.members, self.filters // self.members
        axes = list(zip(self.transforms, window.strides, window.dilations, window.before, origin, strict=True))
        strides = tuple(d * stride if t.m > 1 else stride for t, stride, d, _, _ in axes)
        before = tuple(padding - start * stride for _, stride, _, padding, start in axes)
        window = Window(window.kernel, strides, window.dilations, before, sums.shape[:-1])
        taps = allocate((window.taps + 1, channels * self.tile.columns), F32, scratch=True)
        shape = replace(self.tile, rows=2, form=Form())  # this is rarely run, but always compiled

        def part(pixels: Buffer, outer: Sequence[Index], start: Index, count: Index) -> Buffer:
            """Some channels of one image."""
            skipped = len(outer)
            offset = pixels.address([*outer, *[0] * len(origin), start])
            return replace(
                pixels, shape=(*pixels.shape[skipped:-1], count), strides=pixels.strides[skipped:], offset=offset
            )

        for member in k.loop(0, self.members):
            runs = tuple(
                part(run, (bundle, image), member * channels, run.shape[-1] // self.members) for run in self.kernel.runs
            )
            own = sums if self.members == 1 else part(sums, (), member * filters, filters)
            points = tuple(map(Axis, own.shape))
            direct = Product(points, Store(own, points, total(F32)), 0, runs, taps, const(0, F32), window, padded=True)
            for panel in k.loop(0, self.panels.shape[2]):
                self._recover_taps(k, self.planes_of(self.panels, bundle), member, panel, taps)
                multiplier = Multiplier(k, direct, shape, [], k.pointer(taps, (-panel * window.taps, 0)), self.weights)
                multiplier.multiply((0, ceil_div(self.down.m * self.across.m, shape.rows)), (panel, panel + 1))

    def _recover_taps(self, k: TaskFunction, panels: Buffer, member: Index, panel: Index, taps: Buffer) -> None:
        """The weights have no direct form in memory, so a panel's is worked out. Padding goes to a spare last row."""
        down, across, kernel, lanes = self.down, self.across, self.window.kernel, k.target.lanes
        for piece in k.loop(0, math.prod(self.pieces)):
            for channel, vector in k.grid([(0, self.channels // self.members), (0, self.tile.vectors)]):
                place = piece * self.channels + channel, self.tile.columns, vector * lanes, lanes
                planes = [
                    [k.pointer(panels, (i * across.n + j, member, panel, 0)) for i in down.telling]
                    for j in across.telling
                ]
                columns = [down.taps([self.form.weight_at(plane, *place) for plane in line]) for line in planes]
                for i, line in enumerate(zip(*columns, strict=True)):
                    for j, value in enumerate(across.taps(line)):
                        tap = self._tap(piece, i, j)
                        beyond = sum(step // size for step, size in zip(tap, kernel, strict=True))
                        number = minimum(
                            flatten(tap, dense_strides(kernel)) + beyond * self.window.taps, self.window.taps
                        )
                        k.pointer(taps, (number, channel * self.tile.columns + vector * lanes)).store(value)
