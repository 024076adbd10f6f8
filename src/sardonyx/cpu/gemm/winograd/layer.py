"""A convolution cut into tiles, and the transforms of a tile to planes and back.

Groups are taken in bundles, each like a layer of its own whose planes are block-diagonal, so that the transforms have
whole vectors.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ....llvm.builder import Pointer
from ....llvm.task_function import TaskFunction
from ....llvm.values import Value
from ....plan.kernels import Gemm, Store, total
from ....plan.memory import CACHE_LINE, Buffer, Storage, pitch
from ....symbolic.dtypes import F32
from ....symbolic.expr import const
from ....symbolic.index import Axis, Index, ceil_div, minimum, opaque, product, round_up, static, unflatten
from ....tensors.contraction import Window
from ...schedules import WinogradSchedule
from ..conditioning import Gauge
from ..pixels import padding, pixel_or
from .toom_cook import Transform
from .windows import WindowSums

_WORTH_DIVIDING = 1 << 14  # Beside this many weights in a plane, a tile's few divisions cost nothing.


def _staggered(shape: Sequence[Index], dtype: np.dtype, scratch: bool = True) -> Buffer:
    """Allocates a (planes, rows, channels) buffer whose planes start in different cache sets."""
    planes, rows, channels = shape
    row, line = pitch(static(channels), dtype), CACHE_LINE // dtype.itemsize
    plane = round_up(rows * row, 2 * line) + line
    return Buffer(Storage("scratch" if scratch else "arena", dtype, planes * plane), tuple(shape), (plane, row, 1))


def _within_reach(run: Buffer, window: Window) -> Buffer:
    """A stride may leave pixels that no output reads. They must not reach the transforms."""
    sides = map(minimum, run.shape[2:-1], window.reach())
    return replace(run, shape=(*run.shape[:2], *sides, run.shape[-1]))


def _pass(
    k: TaskFunction,
    change: Callable[[Sequence[Value]], list[Value]],
    sources: Sequence[Pointer],
    targets: Sequence[Pointer],
    count: Index,
    lead: Index = 0,
    gauge: tuple[Gauge, Index] | None = None,
) -> None:
    """Transform along one line of a tile, for `count` channels. It prefetches the sources that lie `lead` on.

    A `gauge` comes with the number of the first channel.
    """
    dtype = targets[0].dtype
    for c, lanes in k.vector_loop(0, count, 4 * k.target.lanes // dtype.itemsize):
        for source in sources if lead != 0 else ():
            (source + c + lead).prefetch()
        values = [(x + c).load(lanes).cast(dtype) for x in sources]
        if gauge:
            values = [gauge[0].balanced(x, gauge[1] + c, lanes, i) for i, x in enumerate(values)]
        for target, value in zip(targets, change(values), strict=True):
            (target + c).store(value)


def pieces(window: Window, transforms: Sequence[Transform]) -> list[int]:
    return [max(math.ceil(taps / t.r), t.phases) for taps, t in zip(window.kernel, transforms, strict=True)]


def tile_counts(window: Window, transforms: Sequence[Transform]) -> list[Index]:
    """Counts the tiles along each axis. A dilated convolution is several plain ones, interleaved."""
    axes = zip(window.output, window.dilations, transforms, strict=True)
    return [size if t.m == 1 else size // (t.m * d) * d + minimum(size % (t.m * d), d) for size, d, t in axes]


class Layer:
    """A tile is transformed `down` its first transformed axis, and then `across` the second if there is one."""

    def __init__(self, kernel: Gemm, schedule: WinogradSchedule) -> None:
        kernel = kernel.bundled(schedule.members)
        assert kernel.window
        self.kernel, self.window, self.schedule = kernel, kernel.window, schedule
        if any(t.phases > 1 for t in schedule.transforms):
            self.kernel = replace(kernel, runs=tuple(_within_reach(run, self.window) for run in kernel.runs))
        self.tile, self.transforms = schedule.tile, schedule.transforms
        self.conditioning, self.scales = schedule.conditioning, schedule.scales
        self.down, self.across, *_ = [*(t for t in self.transforms if t.n > 1), Transform()]
        self.planes, self.bundles, self.members = self.down.n * self.across.n, kernel.batch[0], schedule.members
        self.pieces, self.grid = pieces(self.window, self.transforms), tile_counts(self.window, self.transforms)
        self.channels, self.filters = static(sum(run.shape[-1] for run in kernel.runs)), static(kernel.columns)
        self.depth, self.microkernel = self.channels * math.prod(self.pieces), self.tile.microkernel
        self.sum_type = kernel.start.dtype
        self.factor_type = F32 if self.sum_type == F32 else self.microkernel.row_type
        if self.depth * self.filters // self.members >= _WORTH_DIVIDING:
            self._share_with_other_dilations()
        self.tiles = kernel.rows[0] * product(self.grid)
        self.padded_filters = static(round_up(self.filters, self.tile.columns))

    def _share_with_other_dilations(self) -> None:
        """Passes dilations along free axes as arguments, so that layers which differ in nothing else share code."""
        free = [t.m > 1 and not isinstance(size, int) for t, size in zip(self.transforms, self.grid, strict=True)]

        def passed(sizes: Sequence[Index]) -> Any:
            return tuple(opaque(size) if is_free else size for size, is_free in zip(sizes, free, strict=True))

        self.grid = passed(self.grid)
        self.window = replace(self.window, dilations=passed(self.window.dilations), before=passed(self.window.before))

    def stages(self, bundles: Index, tiles: Index, scratch: bool) -> tuple[Buffer, Buffer]:
        planes, depth = bundles * self.planes, self.microkernel.depth(self.depth)
        factors = _staggered((planes, tiles, self.microkernel.row_length(depth)), self.microkernel.row_type, scratch)
        products = _staggered((planes, tiles, self.padded_filters), self.sum_type, scratch)
        return replace(factors, shape=(planes, tiles, depth)), products

    def planes_of(self, buffer: Buffer, bundle: Index) -> Buffer:
        return replace(buffer, offset=buffer.offset + bundle * self.planes * buffer.strides[0])

    def plane_products(self, factors: Buffer, products: Buffer) -> Gemm:
        def by_group(stage: Buffer, width: Index) -> Buffer:
            (planes, tiles, _), (plane, row, _), own = stage.shape, stage.strides, width // self.members
            return replace(stage, shape=(planes, self.members, tiles, own), strides=(plane, own, row, 1))

        factors = by_group(factors, factors.shape[-1])
        products = by_group(products, self.padded_filters if self.members == 1 else self.filters)
        axes = tuple(Axis(size) for size in products.shape)
        store = Store(products, axes, total(self.sum_type))
        planes = Gemm(axes, store, 2, (factors,), self.kernel.weights, const(0, self.sum_type), is_encoded=True)
        return replace(planes, ignores_denormals=self.schedule.ignores_denormals)

    def origin(self, k: TaskFunction, tile: Index) -> tuple[Index, list[Index]]:
        """Returns a tile's image and its first output pixel."""
        image, *place = unflatten(k.let(tile, self.tiles), [self.kernel.rows[0], *self.grid])
        axes = zip(place, self.window.dilations, self.window.output, self.transforms, strict=True)
        return image, [k.let(i // d * (t.m * d) + i % d if t.m > 1 else i, size) for i, d, size, t in axes]

    @property
    def spacing(self) -> int:
        """Counts the outputs from one tile to the next."""
        return self.transforms[-1].m if self.window.dilations[-1] == 1 else 1

    def sides(self, origin: Sequence[Index]) -> list[Index]:
        """Returns the sides of the part of a tile that lies in the output."""
        extents = zip(self.transforms, self.window.output, origin, self.window.dilations, strict=True)
        return [1 if t.m == 1 else minimum(t.m, ceil_div(size - start, d)) for t, size, start, d in extents]

    def transformed_axes(self, values: Sequence[Index], otherwise: Index) -> tuple[Index, Index]:
        """Picks those for `down` and `across` from `values` for each spatial axis."""
        down, across, *_ = [*(x for x, t in zip(values, self.transforms, strict=True) if t.n > 1), otherwise]
        return down, across

    def tap(self, piece: Index, i: Index, j: Index) -> list[Index]:
        """Returns where in the window a piece's step `i` down and `j` across lies."""
        steps, corners = iter((i, j)), zip(unflatten(piece, self.pieces), self.transforms, strict=True)
        along = [(corner, next(steps) if t.n > 1 else 0, t) for corner, t in corners]
        return [corner + step * t.phases if t.phases > 1 else corner * t.r + step for corner, step, t in along]

    def transform_input(
        self, k: TaskFunction, bundle: Index, tile: Index, factors: Buffer, row: Index, verdict: Pointer
    ) -> None:
        """Fills a `row` of each plane of `factors`, and stores as the `verdict` whether the tile must be direct."""
        if self.microkernel.reads(self.factor_type):
            self._transform_input(k, bundle, tile, factors, row, verdict)
            return
        floats = _staggered((self.planes, 1, self.depth), F32)
        self._transform_input(k, bundle, tile, floats, 0, verdict)
        for plane in k.loop(0, self.planes):
            run = k.pointer(floats, (plane, 0, 0)), self.depth
            self.microkernel.encode(k, [run], k.pointer(factors, (plane, row, 0)))

    def _transform_input(
        self, k: TaskFunction, bundle: Index, tile: Index, factors: Buffer, row: Index, verdict: Pointer
    ) -> None:
        down, across, runs = self.down, self.across, self.kernel.runs
        image, origin = self.origin(k, tile)
        halfway = _staggered((down.n, across.n, self.channels), self.factor_type)
        zeros = padding(self.channels, self.kernel.fill, runs[0].dtype)
        windows = WindowSums(k, self.conditioning, down, across, self.members) if self.conditioning else None
        for piece in k.loop(0, math.prod(self.pieces)):
            start = piece * self.channels
            for j in k.loop(0, across.n):
                places = [self.window.source(origin, self.tap(piece, i, j)) for i in range(down.n)]
                columns = [[pixel_or(k, run, [bundle, image], place, zeros) for place in places] for run in runs]
                for member in k.loop(0, self.members):
                    gauge, done = windows.gauge() if windows else None, member * (self.channels // self.members)
                    for run, pixels, is_large in zip(runs, columns, self.schedule.prefetches_inputs, strict=True):
                        count = run.shape[-1] // self.members
                        targets = [
                            k.pointer(halfway, (i, j, done))
                            if across.n > 1
                            else k.pointer(factors, (i, row, start + done))
                            for i in range(down.n)
                        ]
                        lead = is_large * self.spacing * self.window.strides[-1] * run.strides[-2]
                        sources, channel = [pixel + member * count for pixel in pixels], bundle * self.channels + done
                        _pass(k, down.forward, sources, targets, count, lead, (gauge, channel) if gauge else None)
                        done += count
                    if windows and gauge:
                        windows.add_column(member, j, gauge)
            if windows:
                last = self.tap(piece, down.r - 1, across.r - 1)
                beyond = [step - size for step, size in zip(last, self.window.kernel, strict=True)]
                windows.add_piece(*(k.below(excess, 0) for excess in self.transformed_axes(beyond, -1)))
            for line in k.loop(0, down.n if across.n > 1 else 0):
                sources = [k.pointer(halfway, (line, j, 0)) for j in range(across.n)]
                targets = [k.pointer(factors, (line * across.n + j, row, start)) for j in range(across.n)]
                _pass(k, across.forward, sources, targets, self.channels)
        if windows:
            verdict.store(windows.fail(*self.transformed_axes(self.sides(origin), 1)))

    def output_room(self) -> Buffer:
        """Allocates a tile's sums, as (down, across, filters)."""
        return _staggered((self.down.m, self.across.m, self.padded_filters), self.sum_type)

    def as_pixels(self, sums: Buffer) -> Buffer:
        """Returns a view of (down, across, filters) that has an axis for each of the image's."""
        steps = iter(sums.strides)
        strides = (*(next(steps) if t.n > 1 else 0 for t in self.transforms), 1)
        return replace(sums, shape=(*(t.m for t in self.transforms), self.padded_filters), strides=strides)

    def transform_output(self, k: TaskFunction, products: Buffer, row: Index, sums: Buffer) -> None:
        down, across, count = self.down, self.across, round_up(self.filters, k.target.lanes)
        halfway = _staggered((down.m, across.n, self.padded_filters), self.sum_type) if across.n > 1 else sums
        for j in k.loop(0, across.n):
            sources = [k.pointer(products, (i * across.n + j, row, 0)) for i in range(down.n)]
            _pass(k, down.backward, sources, [k.pointer(halfway, (i, j, 0)) for i in range(down.m)], count)
        for line in k.loop(0, down.m if across.n > 1 else 0):
            sources = [k.pointer(halfway, (line, j, 0)) for j in range(across.n)]
            _pass(k, across.backward, sources, [k.pointer(sums, (line, j, 0)) for j in range(across.m)], count)
