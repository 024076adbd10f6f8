"""Pooling over regions of interest. Results are computed channels-last, so that a sample reads whole vectors."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ...errors import Unsupported, require
from ...symbolic import guards
from ...symbolic.dtypes import I64
from ...symbolic.expr import Expr, as_index, below, check, from_index, select
from ...symbolic.index import Index
from ...tensors.tensor import Tensor, elementwise, identity, reduce, tabulate
from ...tensors.views import full, move_axis
from ..array.indexing import locate
from ..registry import op
from ..tracer import Tracer
from .interpolation import Taps, blend, clamped, tabulate_taps

_Term = Callable[[list[Index], Index, list[Index], list[Index]], Expr]


def shaped_by_largest(*counts: np.ndarray) -> np.ndarray:
    return np.empty((*(int(count.max(initial=1)) for count in counts), 0), np.int8)


def _largest(tracer: Tracer, counts: Sequence[Tensor]) -> Sequence[Index]:
    """Returns the largest element of each tensor in this run, as a size that can bound a loop."""
    [marker] = tracer.call(shaped_by_largest, counts, 1)
    return tuple(marker.shape[:-1])


def _check(x: Tensor, rois: Tensor, columns: int, output: Sequence[int]) -> None:
    require(x.rank == 4, f"its input must be a batch of images, not of shape {guards.show(x.shape)}")
    require(
        rois.rank == 2 and guards.equal(rois.shape[1], columns),
        f"each region must be a row of {columns} numbers, but their shape is {guards.show(rois.shape)}",
    )
    require(len(output) == 2 and min(output) > 0, "its output must have a positive height and width")
    require(
        all(guards.less(0, x.shape[axis]) for axis in (0, 2, 3)) or guards.equal(rois.shape[0], 0),
        f"an input of shape {guards.show(x.shape)} has no pixels",
    )


def _pooled(
    x: Tensor, images: Tensor, output: Sequence[int], extents: Sequence[Index], combine: str, term: _Term
) -> Tensor:
    """Combine `term(plane, region, bin, step)` over `extents`. `plane` is the region's image and a channel."""

    def image(region: Index) -> tuple[Index, Expr]:
        [number], valid = locate([images[region]], x.shape[:1])
        return number, valid & (images[region] >= 0)

    y = reduce(
        (images.shape[0], *output, x.shape[1]),
        extents,
        combine,
        lambda i, step: term([image(i[0])[0], i[3]], i[0], i[1:3], step),
        lambda i: check(identity(combine, x.dtype), image(i[0])[1], "a region's batch index is out of range"),
    )
    return move_axis(y, -1, 1)


@dataclass(frozen=True)
class _Bins:
    """How RoiAlign cuts one axis, of `size`, into `parts`. The tensors have an entry for each region."""

    size: Index
    parts: int
    starts: Tensor
    widths: Tensor
    counts: Tensor  # the number of samples in each bin
    adaptive: bool

    def visited(self) -> Tensor:
        """Returns how many samples to visit. Adaptive ones lie over half a pixel apart, so few can be in the image."""
        return elementwise(lambda count: select(count > 0, count.min(2 * self.size + 8), 0).cast(I64), self.counts)

    def taps(self, samples: Index, averaging: bool) -> Taps:
        """Tabulate taps by region, bin and sample. A region with fewer samples repeats its last, unless averaging."""

        def tap(upper: Index, region: Index, part: Index, sample: Index) -> tuple[Expr, Expr]:
            width, count = self.widths[region], self.counts[region]
            start, number = self.starts[region] + width * part, from_index(sample, width.dtype)
            if self.adaptive:  # Samples that lie well before the image are skipped.
                number += ((-1 - start) / width * count - 2).apply("floor").max(0).min(count - 1)
            source = start + (number.min(count - 1) + 0.5) * width / count
            counted = (count > 0) & (source >= -1) & (source <= self.size)
            counted = counted & (number < count) if averaging else counted
            source = source.max(0).min(self.size - 1)
            lower = source.apply("floor")
            weight = select(below(upper, 1), 1 - (source - lower), source - lower)
            return lower + upper, select(counted, weight / count if averaging else weight, 0)

        return tabulate_taps([2, self.starts.shape[0], self.parts, samples], self.size, tap)


@op("RoiAlign", since=16, widen=True)
def roi_align(
    x: Tensor,
    rois: Tensor,
    batch_indices: Tensor,
    *,
    tracer: Tracer,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Tensor:
    if mode not in ("avg", "max") or coordinate_transformation_mode not in ("half_pixel", "output_half_pixel"):
        raise Unsupported(f"mode {mode!r} with {coordinate_transformation_mode!r} coordinates is not supported")
    _check(x, rois, 4, (output_height, output_width))
    require(guards.same_shape(batch_indices.shape, rois.shape[:1]), "it needs one batch index for each region")
    require(sampling_ratio >= 0, "sampling_ratio cannot be negative")
    shift = 0.5 if coordinate_transformation_mode == "half_pixel" else 0

    def edge(column: int) -> Tensor:
        return tabulate(rois.shape[:1], lambda region: rois[region, column] * spatial_scale - shift)

    def cut(size: Index, parts: int, column: int) -> _Bins:
        lengths = edge(column + 2) - edge(column)
        widths = (lengths if shift else lengths.max(1)) / parts
        counts = full(widths.shape, sampling_ratio, widths.dtype) if sampling_ratio else widths.apply("ceil")
        return _Bins(size, parts, edge(column), widths, counts, adaptive=not sampling_ratio)

    axes = cut(x.shape[2], output_height, 1), cut(x.shape[3], output_width, 0)
    samples = [sampling_ratio] * 2 if sampling_ratio else _largest(tracer, [bins.visited() for bins in axes])
    tables = [bins.taps(count, mode == "avg") for bins, count in zip(axes, samples, strict=True)]

    def term(plane: list[Index], region: Index, part: list[Index], sample: list[Index]) -> Expr:
        rows, columns = (tables[axis].around([region, part[axis], sample[axis]]) for axis in range(2))
        if mode == "avg":
            return blend(x, plane, [rows, columns])
        # The standard's cases, like ONNX Runtime, take the largest weighted corner and not the largest sample.
        return functools.reduce(Expr.max, (blend(x, plane, [[row], [column]]) for row in rows for column in columns))

    return _pooled(x, batch_indices, (output_height, output_width), samples, "add" if mode == "avg" else "max", term)


op("RoiAlign", since=10, widen=True)(functools.partial(roi_align, coordinate_transformation_mode="output_half_pixel"))


@op("MaxRoiPool", widen=True)
def max_roi_pool(
    x: Tensor, rois: Tensor, *, tracer: Tracer, pooled_shape: Sequence[int], spatial_scale: float = 1.0
) -> Tensor:
    _check(x, rois, 5, pooled_shape)

    def pixel(region: Index, column: int) -> Expr:
        place = rois[region, column] * spatial_scale
        return select(place < 0, (place - 0.5).apply("ceil"), (place + 0.5).apply("floor"))

    def edges(axis: int, side: int) -> Tensor:
        """Returns where each bin of each region starts or, if `side` is 1, ends."""

        def edge(region: Index, part: Index) -> Expr:
            start = pixel(region, 2 - axis)
            width = (pixel(region, 4 - axis) - start + 1).max(1) / pooled_shape[axis]
            place = start + (width * (part + side)).apply("ceil" if side else "floor")
            return clamped(place.min(x.shape[2 + axis]), x.shape[2 + axis] + 1)

        return tabulate((rois.shape[0], pooled_shape[axis]), edge)

    extents = _largest(tracer, [edges(axis, 1) - edges(axis, 0) for axis in range(2)])
    bounds = [(edges(axis, 0), edges(axis, 1)) for axis in range(2)]
    images = tabulate(rois.shape[:1], lambda region: rois[region, 0].cast(I64))

    def term(plane: list[Index], region: Index, part: list[Index], step: list[Index]) -> Expr:
        (top, bottom), (left, right) = ([edge[region, part[axis]] for edge in bounds[axis]] for axis in range(2))
        row = as_index((top + step[0]).min(bottom - 1).max(0), x.shape[2])
        column = as_index((left + step[1]).min(right - 1).max(0), x.shape[3])
        return select((top < bottom) & (left < right), x[*plane, row, column], 0)

    return _pooled(x, images, pooled_shape, extents, "max", term)
