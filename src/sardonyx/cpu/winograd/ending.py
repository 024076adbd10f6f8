"""A tile's epilogue, and the guard that redoes it directly if the transforms may have smeared an outlier over it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from ...plan.contraction import Window
from ...plan.dtypes import BOOL, F32, I32
from ...plan.expr import const
from ...plan.index import Axis, Index, ceil_div, dense_strides, flatten, minimum, product
from ...plan.kernels import Product, Store, total
from ...plan.memory import Buffer, allocate
from ..builder import Lanes, Variable
from ..elements import Elements, cost
from ..kernel import TaskFunction
from ..multiplier import Multiplier
from ..tile import Form
from ..values import Value
from .layer import Corner, Layer

# A tile is redone directly if its largest pixel is this many times its smallest, since errors scale with that.
_CONTRAST = 256


def finish(k: TaskFunction, layer: Layer, corner: Corner, sums: Buffer) -> None:
    if layer.sum_type != F32:
        _finish_exactly(k, layer, corner, sums)
        return
    first_try = Variable(k.const(True, BOOL))
    with k.repeat() as go_on:
        doubtful = _finish_guarded(k, layer, corner, sums)
        go_on(doubtful & first_try.get())
        first_try.set(k.const(False, BOOL))
        _redo_directly(k, layer, corner, sums)


def _sides(layer: Layer, origin: Sequence[Index]) -> list[Index]:
    """Of the part of a tile that lies in the output."""
    extents = zip(layer.transforms, layer.window.output, origin, layer.window.dilations, strict=True)
    return [1 if t.m == 1 else minimum(t.m, ceil_div(size - start, d)) for t, size, start, d in extents]


def _store_pixel(
    k: TaskFunction, layer: Layer, corner: Corner, place: Sequence[Index], sums: Buffer, width: int
) -> Iterator[Value]:
    """Run the epilogue on a pixel of a tile. Yields each vector of sums."""
    axes, (bundle, image, *origin) = layer.kernel.axes, corner
    pixel = [start + step * d for start, step, d in zip(origin, place, layer.window.dilations, strict=True)]
    gain = math.prod(transform.gain for transform in layer.transforms)
    for f, lanes in k.vector_loop(0, layer.filters, width):
        position, value = (
            dict(zip(axes, (bundle, image, *pixel, f), strict=True)),
            k.pointer(sums, (*place, f)).load(lanes),
        )
        if gain > 1:  # an odd factor has an inverse modulo 2**32
            even = gain & -gain
            inverse = np.uint32(pow(gain // even, -1, 2**32)).view(I32)
            value = (value if gain == even else value * inverse) >> even.bit_length() - 1
        value += Elements(k, position, axes[-1], lanes)(layer.kernel.start)
        yield value
        if spacing := layer.spacing(k, layer.kernel.store.target):
            coming = position | {axes[-2]: pixel[-1] + spacing}
            Elements(k, coming).prefetch(layer.kernel.store, lanes.width)
        Elements(k, position, axes[-1], lanes, value).store(layer.kernel.store)


def _finish_exactly(k: TaskFunction, layer: Layer, corner: Corner, sums: Buffer) -> None:
    width = k.target.lanes * (4 if layer.filters >= 4 * k.target.lanes else 1)
    for place in k.grid([(0, side) for side in _sides(layer, corner[2:])]):
        list(_store_pixel(k, layer, corner, place, sums, width))


def _finish_guarded(k: TaskFunction, layer: Layer, corner: Corner, sums: Buffer) -> Value:
    """Run the epilogue on a tile. Returns whether an outlier, infinity or NaN may be smeared over it."""
    width = k.target.lanes * (2 if cost(layer.kernel.store.value) > 16 and layer.filters >= 2 * k.target.lanes else 1)
    sides = _sides(layer, corner[2:])
    # As integers, the magnitudes of floats keep their order, with infinity and NaN on top.
    peaks, highest = k.local(layer.down.m * layer.across.m * width, I32), Variable(k.const(0, I32, width))
    for place in k.grid([(0, side) for side in sides]):
        peak = Variable(k.const(0, I32, width))
        for value in _store_pixel(k, layer, corner, place, sums, width):
            peak.set(peak.get().max(abs(value).bitcast(I32).resized(width)))
        (peaks + flatten(place, dense_strides(sides)) * width).store(peak.get())
        highest.set(highest.get().max(peak.get()))
    largest = highest.get().fold("max")
    floor = (largest.bitcast(F32) * (1 / _CONTRAST)).bitcast(I32)
    doubtful = Variable(largest >= int(np.float32(np.inf).view(I32)))
    for number in k.loop(0, product(sides)):
        doubtful.set(doubtful.get() | ~((peaks + number * width).load(Lanes(width)) >= floor).any())
    return doubtful.get()


def _redo_directly(k: TaskFunction, layer: Layer, corner: Corner, sums: Buffer) -> None:
    (bundle, image, *origin), window = corner, layer.window
    channels, filters = layer.channels // layer.members, layer.filters // layer.members
    axes = list(zip(layer.transforms, window.strides, window.dilations, window.before, origin, strict=True))
    strides = tuple(d * stride if t.m > 1 else stride for t, stride, d, _, _ in axes)
    before = tuple(padding - start * stride for _, stride, _, padding, start in axes)
    window = Window(window.kernel, strides, window.dilations, before, sums.shape[:-1])
    taps = allocate((window.taps + 1, channels * layer.tile.columns), F32, scratch=True)
    shape = replace(layer.tile, rows=2, form=Form())  # this is rarely run, but always compiled

    images = [run.row(bundle).row(image) for run in layer.kernel.runs]
    for member in k.loop(0, layer.members):
        runs = tuple(_channels(x, member * channels, x.shape[-1] // layer.members) for x in images)
        own = sums if layer.members == 1 else _channels(sums, member * filters, filters)
        points = tuple(map(Axis, own.shape))
        direct = Product(points, Store(own, points, total(F32)), 0, runs, taps, const(0, F32), window, padded=True)
        for panel in k.loop(0, layer.panels.shape[2]):
            _recover_taps(k, layer, layer.planes_of(layer.panels, bundle), member, panel, taps)
            multiplier = Multiplier(k, direct, shape, [], k.pointer(taps, (-panel * window.taps, 0)), layer.weights)
            multiplier.multiply((0, ceil_div(layer.down.m * layer.across.m, shape.rows)), (panel, panel + 1))


def _channels(pixels: Buffer, start: Index, count: Index) -> Buffer:
    return replace(pixels, shape=(*pixels.shape[:-1], count), offset=pixels.offset + start)


def _recover_taps(k: TaskFunction, layer: Layer, panels: Buffer, member: Index, panel: Index, taps: Buffer) -> None:
    """The weights have no direct form in memory, so a panel's is worked out. Padding goes to a spare last row."""
    down, across, kernel, lanes = layer.down, layer.across, layer.window.kernel, k.target.lanes
    for piece in k.loop(0, math.prod(layer.pieces)):
        for channel, vector in k.grid([(0, layer.channels // layer.members), (0, layer.tile.vectors)]):
            place = piece * layer.channels + channel, layer.tile.columns, vector * lanes, lanes
            planes = [
                [k.pointer(panels, (i * across.n + j, member, panel, 0)) for i in down.telling] for j in across.telling
            ]
            columns = [down.taps([layer.form.weight_at(plane, *place) for plane in line]) for line in planes]
            for i, line in enumerate(zip(*columns, strict=True)):
                for j, value in enumerate(across.taps(line)):
                    tap = layer.tap(piece, i, j)
                    beyond = sum(step // size for step, size in zip(tap, kernel, strict=True))
                    number = minimum(
                        flatten(tap, dense_strides(kernel)) + beyond * layer.window.taps, layer.window.taps
                    )
                    k.pointer(taps, (number, channel * layer.tile.columns + vector * lanes)).store(value)
