"""Resize, one axis at a time. Coordinates are computed in float32, as ONNX Runtime does, so that ties fall alike."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ...errors import Unsupported, require
from ...symbolic import guards
from ...symbolic.dtypes import BOOL, F32, F64, I64, STRING, is_integer
from ...symbolic.expr import Expr, as_index, const, from_index, select
from ...symbolic.index import Index, hint
from ...symbolic.substitute import as_size
from ...tensors.reductions import reduce_axes
from ...tensors.tensor import Constant, Table, Tensor, elementwise, reduce, tabulate
from ...tensors.views import axes_of, full, replaced
from ..registry import op
from .interpolation import as_real, clamped, cubic, from_real, tabulate_taps, triangle, weighted

_CROP = "tf_crop_and_resize"


def _known(x: Expr) -> float | None:
    return float(x.detail) if x.op == "const" else None


@dataclass(frozen=True)
class _Scaling:
    """How one axis is resized. `region` is the start and the end of a crop, as fractions of the axis."""

    axis: int
    old: Index
    new: Index
    scale: Expr
    transformation: str
    region: tuple[Expr, Expr]

    @property
    def is_identity(self) -> bool:
        return [_known(x) for x in (self.scale, *self.region)] == [1, 0, 1]

    def source(self, position: Index) -> Expr:
        """Returns the input coordinate of an output position."""
        x, old, new = (from_index(size, F32) for size in (position, self.old, self.new))
        centred = (x + 0.5) / self.scale - 0.5
        match self.transformation:
            case "half_pixel":
                return centred
            case "half_pixel_symmetric":  # ONNX Runtime finishes this mode in float64.
                offset = old / 2 * (1 - new / (self.scale * old))
                return (offset.cast(F64) + (x.cast(F64) + 0.5) / self.scale.cast(F64) - 0.5).cast(F32)
            case "pytorch_half_pixel":
                return select(new > 1, centred, 0)
            case "align_corners":
                return select(new > 1, x * (old - 1) / (new - 1), 0)
            case "asymmetric":
                return x / self.scale
            case "tf_half_pixel_for_nn":
                return (x + 0.5) / self.scale
            case "tf_crop_and_resize":
                (start, end), last = self.region, old - 1
                return select(new > 1, start * last + x * (end - start) * last / (new - 1), (start + end) * 0.5 * last)
        raise Unsupported(f"coordinate_transformation_mode {self.transformation!r} is not supported")

    def shape(self, x: Tensor) -> tuple[Index, ...]:
        return replaced(x.shape, self.axis, self.new)


def _rounded(x: Expr, threshold: float) -> Expr:
    lower = x.apply("floor")
    return select(x - lower > threshold, lower + 1, lower)


_TIE = 1e-6  # a coordinate this near a half is taken to be one
_ROUNDINGS: dict[str, Callable[[Expr, Expr], Expr]] = {
    "round_prefer_floor": lambda x, _: _rounded(x, 0.5 + _TIE),
    "round_prefer_ceil": lambda x, _: _rounded(x, 0.5 - _TIE),
    "floor": lambda x, _: x.apply("floor"),
    "ceil": lambda x, _: x.apply("ceil"),
    "simple": lambda x, scale: select(scale < 1, x.apply("ceil"), x.apply("floor")),  # before opset 11
}


def _nearest(x: Tensor, scaling: _Scaling, rounding: str) -> Tensor:
    if rounding not in _ROUNDINGS:
        raise Unsupported(f"nearest_mode {rounding!r} is not supported")
    axis, old, factor = scaling.axis, scaling.old, _known(scaling.scale)
    repeats = (scaling.transformation == "asymmetric" and rounding in ("floor", "simple")) or (
        scaling.transformation == "half_pixel" and rounding.startswith("round")
    )
    if repeats and factor and factor.is_integer() and scaling.new == old * int(factor):
        return tabulate(scaling.shape(x), lambda *i: x[replaced(i, axis, i[axis] // int(factor))])
    places = tabulate([scaling.new], lambda i: _ROUNDINGS[rounding](scaling.source(i), scaling.scale).cast(I64))
    return tabulate(scaling.shape(x), lambda *i: x[replaced(i, axis, as_index(clamped(places[i[axis]], old), old))])


def _linear(x: Tensor, scaling: _Scaling) -> Tensor:
    def tap(number: Index, position: Index) -> tuple[Expr, Expr]:
        source = scaling.source(position).min(from_index(scaling.old - 1, F32)).max(0)
        return source.apply("floor").cast(I64) + number, source - source.apply("floor")

    taps = tabulate_taps([2, scaling.new], scaling.old, tap)

    def element(*i: Index) -> Expr:
        (lower, _), (upper, share) = taps.around([i[scaling.axis]])
        first, second = (x[replaced(i, scaling.axis, place)] for place in (lower, upper))
        return first * (1 - share.cast(x.dtype)) + weighted(second, share)

    return tabulate(scaling.shape(x), element)


def _filtered(
    x: Tensor, scaling: _Scaling, kernel: Callable[[Expr], Expr], radius: int, antialias: int, exclude_outside: int
) -> Tensor:
    """Interpolate with a `kernel` that is 0 from `radius` on. Antialiasing widens it as the axis shrinks."""
    axis, narrowing = scaling.axis, scaling.scale.min(1) if antialias else const(1, F32)
    count = as_size((2 * radius / narrowing).apply("ceil").cast(I64))

    def tap(number: Index, position: Index) -> tuple[Expr, Expr]:
        source = scaling.source(position)
        place = (source - radius / narrowing).apply("floor") + (number + 1)
        weight = kernel(((place - source) * narrowing).cast(F64 if x.dtype == F64 else F32))
        return place, select((place >= 0) & (place < scaling.old), weight, 0) if exclude_outside else weight

    taps = tabulate_taps([count, scaling.new], scaling.old, tap)
    if antialias or exclude_outside:
        totals = reduce_axes(taps.weights, "add", [0])
        taps = taps._replace(weights=elementwise(lambda w, t: select(t.equals(0), 0, w / t), taps.weights, totals))

    def term(i: Sequence[Index], number: Sequence[Index]) -> Expr:
        place, weight = taps.at(number[0], [i[axis]])
        return weighted(x[replaced(i, axis, place)], weight)

    if isinstance(count, int) and count <= 8:
        return tabulate(scaling.shape(x), lambda *i: sum((term(i, [n]) for n in range(1, count)), term(i, [0])))
    return reduce(scaling.shape(x), [count], "add", term)


def _extrapolated(y: Tensor, scalings: Sequence[_Scaling], fill: float) -> Tensor:
    """Put `fill` wherever a crop reaches outside its input."""

    def element(*i: Index) -> Expr:
        outside = const(False, BOOL)
        for scaling in scalings:
            source = scaling.source(i[scaling.axis])
            outside |= (source < 0) | (source > scaling.old - 1)
        return select(outside, "" if y.dtype == STRING else const(fill, F32).cast(y.dtype), y[i])

    return tabulate(y.shape, element)


def _by_scales(olds: Sequence[Index], scales: Tensor) -> list[tuple[Index, Expr]]:
    scales = scales if isinstance(scales, Table) else Constant(scales.value())
    targets = []
    for n, old in enumerate(olds):
        scale = scales[n].cast(F32)
        factor = _known(scale)
        require(factor is None or 0 < factor < 2**31, f"a scale must be positive, not {factor}")
        new = old * int(factor) if factor and factor.is_integer() else as_size((scale * old).cast(I64))
        targets.append((new, scale))
    return targets


def _by_sizes(olds: Sequence[Index], sizes: Sequence[Index], policy: str) -> list[tuple[Index, Expr]]:
    def target(old: Index, new: Index) -> tuple[Index, Expr]:
        if guards.equal(new, old):
            return old, const(1, F32)
        factor = hint(new) // max(hint(old), 1)
        return new, const(factor, F32) if new == old * factor else from_index(new, F32) / from_index(old, F32)

    require(not any(guards.less(size, 0) for size in sizes), f"the sizes {guards.show(sizes)} cannot be negative")
    targets = list(map(target, olds, sizes))
    if policy == "stretch":
        return targets
    if policy not in ("not_larger", "not_smaller"):
        raise Unsupported(f"keep_aspect_ratio_policy {policy!r} is not supported")
    require(all(guards.less(0, old) for old in olds), "an empty input has no aspect ratio")
    scale = functools.reduce(Expr.min if policy == "not_larger" else Expr.max, (scale for _, scale in targets))
    return [(as_size((scale * old + 0.5).cast(I64)), scale) for old in olds]


def _targets(
    olds: Sequence[Index], scales: Tensor | None, sizes: Tensor | None, policy: str
) -> list[tuple[Index, Expr]]:
    """Returns the new size and the scale of each axis."""
    given = [x for x in (scales, sizes) if x is not None and not guards.equal(x.size, 0)]
    require(len(given) == 1, "it needs either scales or sizes")
    require(guards.same_shape(given[0].shape, [len(olds)]), f"it needs one scale or size for each of {len(olds)} axes")
    targets = _by_scales(olds, given[0]) if given[0] is scales else _by_sizes(olds, given[0].sizes(), policy)
    for old, (new, _) in zip(olds, targets, strict=True):
        require(new == old or guards.less(0, old) or guards.equal(new, 0), "an empty axis cannot grow")
    return targets


def _regions(roi: Tensor | None, count: int) -> list[tuple[Expr, Expr]]:
    if roi is None or guards.equal(roi.size, 0):
        return [(const(0, F32), const(1, F32))] * count
    require(guards.same_shape(roi.shape, [2 * count]), f"roi needs a start and an end for each of {count} axes")
    return [(roi[n].cast(F32), roi[count + n].cast(F32)) for n in range(count)]


@op("Resize", since=11)
def resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    antialias: int = 0,
    keep_aspect_ratio_policy: str = "stretch",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
) -> Tensor:
    axes, crops = axes_of(axes or range(x.rank), x.rank), coordinate_transformation_mode == _CROP
    targets = _targets([x.shape[axis] for axis in axes], scales, sizes, keep_aspect_ratio_policy)
    scalings = [
        _Scaling(axis, x.shape[axis], *target, coordinate_transformation_mode, region)
        for axis, target, region in zip(axes, targets, _regions(roi if crops else None, len(axes)), strict=True)
    ]
    scalings = [scaling for scaling in scalings if not scaling.is_identity]
    if not scalings:
        return x

    def step(y: Tensor, scaling: _Scaling) -> Tensor:
        if guards.equal(scaling.new, 0):
            return full(scaling.shape(y), 0, y.dtype)
        match mode:
            case "nearest":
                return _nearest(y, scaling, nearest_mode)
            case "linear" | "bilinear" if not antialias:
                return _linear(y, scaling)
            case "linear":
                return _filtered(y, scaling, triangle, 1, antialias, exclude_outside)
            case "cubic":
                return _filtered(y, scaling, lambda t: cubic(t, cubic_coeff_a), 2, antialias, exclude_outside)
        raise Unsupported(f"mode {mode!r} is not supported")

    # Reading along the last axis takes gathers, so that is done while the tensor is at its smallest.
    scalings.sort(key=lambda s: (True, -s.axis) if hint(s.new) >= hint(s.old) else (False, s.axis))
    y = functools.reduce(step, scalings, x if mode == "nearest" else as_real(x))
    if mode != "nearest":
        # The spec leaves the rounding of integers open. These are ONNX Runtime's choices.
        rounds = is_integer(x.dtype) and (antialias or mode == "cubic")
        y = from_real(y.apply("round") if rounds else y, x.dtype)
    return _extrapolated(y, scalings, extrapolation_value) if crops else y


@op("Resize", since=10)
@op("Upsample", since=9)
def upsample(x: Tensor, scales: Tensor, *, mode: str = "nearest") -> Tensor:
    return resize(x, None, scales, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode="simple")


@op("Upsample")
def upsample_by_attributes(
    x: Tensor,
    *,
    mode: str = "nearest",
    scales: Sequence[float] | None = None,
    height_scale: float = 1,
    width_scale: float = 1,
) -> Tensor:
    return upsample(x, Constant(scales or [1, 1, height_scale, width_scale], F32), mode=mode)
