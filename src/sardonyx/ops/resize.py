"""Resize, one axis at a time. Coordinates are computed in float32, as ONNX Runtime does, so that ties fall alike."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..errors import Unsupported
from ..plan import guards
from ..plan.dtypes import F32, I64, is_float
from ..plan.expr import Expr, as_index, const, from_index, require, select
from ..plan.index import Index, hint
from ..plan.substitute import as_size
from ..plan.tensor import Constant, Table, Tensor, tabulate
from ..plan.views import axes_of, replaced
from .registry import op


@dataclass(frozen=True)
class _Stretch:
    """How one axis changes."""

    axis: int
    old: Index
    new: Index
    scale: Expr

    def source(self, position: Index, transformation: str) -> Expr:
        """Where an output position falls in the input."""
        x, old, new = (from_index(size, F32) for size in (position, self.old, self.new))
        centred = (x + 0.5) / self.scale - 0.5
        match transformation:
            case "half_pixel":
                return centred
            case "half_pixel_symmetric":
                return old / 2 * (1 - new / (self.scale * old)) + centred
            case "pytorch_half_pixel":
                return select(new > 1, centred, 0)
            case "align_corners":
                return select(new > 1, x * (old - 1) / (new - 1), 0)
            case "asymmetric":
                return x / self.scale
            case "tf_half_pixel_for_nn":
                return (x + 0.5) / self.scale
        raise Unsupported(f"coordinate_transformation_mode {transformation!r} is not supported")

    def read(self, x: Tensor, indices: Sequence[Index], position: Expr) -> Expr:
        inside = position.min(from_index(self.old - 1)).max(0)
        return x[replaced(indices, self.axis, as_index(inside, self.old))]


_TIE = 1e-6  # a coordinate this near a half is taken to be one
_ROUNDINGS: dict[str, Callable[[Expr], Expr]] = {
    "round_prefer_floor": lambda x: (x - 0.5 - _TIE).apply("ceil"),
    "round_prefer_ceil": lambda x: (x + 0.5 + _TIE).apply("floor"),
    "floor": lambda x: x.apply("floor"),
    "ceil": lambda x: x.apply("ceil"),
}


def _nearest(x: Tensor, stretch: _Stretch, transformation: str, rounding: str) -> Tensor:
    if rounding not in _ROUNDINGS:
        raise Unsupported(f"nearest_mode {rounding!r} is not supported")
    shape, axis = replaced(x.shape, stretch.axis, stretch.new), stretch.axis
    factor = float(stretch.scale.detail) if stretch.scale.op == "const" else 0.5
    repeats = (transformation, rounding) == ("asymmetric", "floor") or (
        transformation == "half_pixel" and rounding.startswith("round")
    )
    if repeats and factor.is_integer() and stretch.new == stretch.old * int(factor):
        return tabulate(shape, lambda *i: x[replaced(i, axis, i[axis] // int(factor))])
    places = tabulate([stretch.new], lambda i: _ROUNDINGS[rounding](stretch.source(i, transformation)).cast(I64))
    return tabulate(shape, lambda *i: stretch.read(x, i, places[i[axis]]))


def _linear(x: Tensor, stretch: _Stretch, transformation: str) -> Tensor:
    sources = tabulate(
        [stretch.new], lambda i: stretch.source(i, transformation).min(from_index(stretch.old - 1, F32)).max(0)
    )
    lower = sources.apply("floor")
    places, shares = lower.cast(I64), (sources - lower).cast(x.dtype)

    def element(*i: Index) -> Expr:
        place, share = places[i[stretch.axis]], shares[i[stretch.axis]]
        return stretch.read(x, i, place) * (1 - share) + stretch.read(x, i, place + 1) * share

    return tabulate(replaced(x.shape, stretch.axis, stretch.new), element)


def _stretches(x: Tensor, scales: Tensor | None, sizes: Tensor | None, axes: Sequence[int]) -> list[_Stretch]:
    scales, sizes = (None if given is None or guards.equal(given.size, 0) else given for given in (scales, sizes))
    require((scales is None) != (sizes is None), "it needs either scales or sizes")
    require(
        guards.same_shape((sizes if scales is None else scales).shape, [len(axes)]),
        f"it needs one scale or size for each of {len(axes)} axes",
    )  # type: ignore[union-attr]
    stretches = []
    for n, axis in enumerate(axes):
        old = x.shape[axis]
        if sizes is not None:
            new = sizes.sizes()[n]
            scale = const(1, F32) if new == old else from_index(new, F32) / from_index(old, F32)
        else:
            assert scales is not None
            scale = (scales if isinstance(scales, Table) else Constant(scales.value()))[n].cast(F32)
            factor = float(scale.detail) if scale.op == "const" else 0.5
            require(0 < factor < 2**31, f"a scale must be positive, not {factor}")
            new = old * int(factor) if factor.is_integer() else as_size((from_index(old, F32) * scale).cast(I64))
        require(new == old or guards.less(0, old) or guards.equal(new, 0), "an empty axis cannot grow")
        stretches.append(_Stretch(axis, old, new, scale))
    return [s for s in stretches if not (s.scale.op == "const" and s.scale.detail == 1)]


@op("Resize", since=11, widen=True)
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
    if mode not in ("nearest", "linear") or (mode == "linear" and not is_float(x.dtype)):
        raise Unsupported(f"mode {mode!r} is not supported for {x.dtype}")
    if antialias or keep_aspect_ratio_policy != "stretch":
        raise Unsupported("antialias and keep_aspect_ratio_policy are not supported")
    step: Callable[..., Tensor] = _linear if mode == "linear" else functools.partial(_nearest, rounding=nearest_mode)
    # Reading along the last axis takes gathers, so that is done while the tensor is at its smallest.
    stretches = _stretches(x, scales, sizes, axes_of(axes or range(x.rank), x.rank))
    for stretch in sorted(stretches, key=lambda s: (True, -s.axis) if hint(s.new) >= hint(s.old) else (False, s.axis)):
        x = step(x, stretch, coordinate_transformation_mode)
    return x


@op("Resize", since=10, widen=True)
@op("Upsample", since=9, widen=True)
def upsample(x: Tensor, scales: Tensor, *, mode: str = "nearest") -> Tensor:
    return resize(x, None, scales, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode="floor")
