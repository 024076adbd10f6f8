"""Reading an image at coordinates that are data: GridSample and deformable convolution."""

from collections.abc import Callable, Sequence
from typing import Any

from ...errors import Unsupported, require
from ...symbolic import guards
from ...symbolic.dtypes import F32, F64, STRING, is_float
from ...symbolic.expr import Expr, const, from_index, select
from ...symbolic.index import Index, dense_strides, flatten, product
from ...tensors.contraction import matmul
from ...tensors.pixels import as_pixels
from ...tensors.tensor import Tensor, tabulate
from ...tensors.views import move_axis, reshape, transpose
from ..nn.normalization import per_channel
from ..nn.windows import kernel_of, sliding_window, window_axes
from ..operands import require_shape
from ..registry import forwards, op
from .interpolation import Taps, as_real, blend, cubic, from_real, tabulate_taps, triangle

_KERNELS: dict[str, tuple[int, Callable[[Expr], Expr]]] = {
    "nearest": (1, lambda distance: const(1, distance.dtype)),
    "linear": (2, triangle),
    "cubic": (4, cubic),
}
_FAR = 2.0**40  # This is outside any image, and still inside int64.


def _reflected(place: Expr, size: Index, align_corners: int) -> Expr:
    """Mirror an integer position into an axis, at the centres of the end pixels if aligned, or else at their edges."""
    mirror = from_index(2 * size - 1 - bool(align_corners), place.dtype)
    period = from_index(2 * size - 2 * bool(align_corners), place.dtype).max(1)
    place = place - (place / period).apply("floor") * period
    return select(place < size, place, mirror - place)


def _taps(coordinates: Tensor, size: Index, mode: str, padding: str = "zeros", align_corners: int = 0) -> Taps:
    """Returns the taps along an axis of `size` for each of `coordinates`, which are in pixels."""
    count, kernel = _KERNELS[mode]

    def tap(number: Index, *point: Index) -> tuple[Expr, Expr]:
        source = coordinates[point].max(-_FAR).min(_FAR)
        base = source.apply("round" if mode == "nearest" else "floor")
        step = from_index(number - (count - 1) // 2, source.dtype)
        place, weight = base + step, kernel(source - base - step)
        if padding == "zeros":
            weight = select((place >= 0) & (place < size), weight, 0)
        return _reflected(place, size, align_corners) if padding == "reflection" else place, weight

    return tabulate_taps([count, *coordinates.shape], size, tap)


def _require_pixels(x: Tensor) -> None:
    require(all(guards.less(0, n) for n in x.shape[2:]), f"an image of shape {guards.show(x.shape)} has no pixels")


@op("GridSample", since=16)
def grid_sample(
    x: Tensor, grid: Tensor, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Tensor:
    mode, rank = mode.removeprefix("bi"), x.rank - 2
    if mode not in _KERNELS or padding_mode not in ("zeros", "border", "reflection"):
        raise Unsupported(f"mode {mode!r} with padding_mode {padding_mode!r} is not supported")
    require(
        rank > 0 and grid.rank == x.rank and guards.same_shape([grid.shape[0], grid.shape[-1]], [x.shape[0], rank]),
        f"a grid of shape {guards.show(grid.shape)} does not fit an input of shape {guards.show(x.shape)}",
    )
    require(is_float(grid.dtype), f"the grid must be floating point, not {grid.dtype}")
    _require_pixels(x)

    def along(axis: int) -> Taps:
        size = x.shape[2 + axis]

        def coordinate(*point: Index) -> Expr:
            unit = grid[*point, rank - 1 - axis].cast(F64 if F64 in (x.dtype, grid.dtype) else F32) + 1
            unit = select(unit.is_nan(), 0, unit)
            return unit * 0.5 * (size - 1) if align_corners else (unit * size - 1) * 0.5

        return _taps(tabulate(grid.shape[:-1], coordinate), size, mode, padding_mode, align_corners)

    tables, shape = [along(axis) for axis in range(rank)], (*x.shape[:2], *grid.shape[1:-1])

    def nearest(n: Index, c: Index, *position: Index) -> Expr:
        places, weights = zip(*(table.at(0, [n, *position]) for table in tables), strict=True)
        value = x[n, c, *places]
        for weight in weights if padding_mode == "zeros" else ():
            value = select(weight.equals(0), "" if x.dtype == STRING else 0, value)
        return value

    if mode == "nearest":
        return tabulate(shape, nearest)
    real = as_pixels(as_real(x))
    y = tabulate(shape, lambda n, c, *position: blend(real, [n, c], [t.around([n, *position]) for t in tables]))
    return from_real(as_pixels(y), x.dtype)


@op("AffineGrid", since=20, widen=True)
def affine_grid(theta: Tensor, size: Tensor, *, align_corners: int = 0) -> Tensor:
    sizes = size.sizes()
    space, rank = sizes[2:], len(sizes) - 2
    require(
        rank > 0 and guards.same_shape(theta.shape, [sizes[0], rank, rank + 1]),
        f"matrices of shape {guards.show(theta.shape)} do not fit the size {guards.show(sizes)}",
    )

    def line(count: Index) -> Tensor:
        """Count from the far end, which is where ONNX Runtime puts a single aligned point."""
        steps = from_index(count - bool(align_corners), theta.dtype).max(1)
        return tabulate(
            [count], lambda i: 1 - from_index(2 * (count - i) - 1 - bool(align_corners), theta.dtype) / steps
        )

    lines = [line(count) for count in space]

    def element(n: Index, *i: Index) -> Expr:
        terms = (theta[n, i[-1], rank - 1 - axis] * lines[axis][i[axis]] for axis in range(rank))
        return sum(terms, theta[n, i[-1], rank])

    return tabulate((theta.shape[0], *space, rank), element)


@op("DeformConv", since=19, widen=True)
@forwards(window_axes)
def deform_conv(
    x: Tensor,
    weights: Tensor,
    offset: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    offset_group: int = 1,
    **attributes: Any,
) -> Tensor:
    window, _ = sliding_window(x.shape[2:], kernel_of(weights, kernel_shape), **attributes)
    filters, depth = map(guards.fixed, weights.shape[:2])
    batch, rank, channels = x.shape[0], x.rank - 2, depth * group
    require(
        min(group, offset_group) > 0
        and guards.equal(x.shape[1], channels)
        and filters % group == channels % offset_group == 0,
        f"weights of shape {guards.show(weights.shape)}, group {group} and offset_group {offset_group} "
        f"do not fit an input of shape {guards.show(x.shape)}",
    )
    require_shape(offset, [batch, offset_group * window.taps * rank, *window.output], "offset")
    require_shape(mask, [batch, offset_group * window.taps, *window.output], "mask")
    _require_pixels(x)
    x = as_pixels(x)
    points = (batch, offset_group, *window.kernel, *window.output)

    def row(part: Index, i: Sequence[Index]) -> Index:
        return part * window.taps + flatten(i[:rank], dense_strides(window.kernel))

    def along(axis: int) -> Taps:
        def coordinate(n: Index, part: Index, *i: Index) -> Expr:
            return offset[n, row(part, i) * rank + axis, *i[rank:]] + window.source(i[rank:], i[:rank])[axis]

        return _taps(tabulate(points, coordinate), x.shape[2 + axis], "linear")

    tables = [along(axis) for axis in range(rank)]

    def sample(n: Index, g: Index, *i: Index) -> Expr:
        position, tap, channel = i[:rank], i[rank:-1], g * depth + i[-1]
        part = channel // max(channels // offset_group, 1)
        value = blend(x, [n, channel], [table.around([n, part, *tap, *position]) for table in tables])
        return value if mask is None else value * mask[n, row(part, tap), *position]

    # Channels come last, so that a sample reads and writes whole vectors.
    samples = tabulate((batch, group, *window.output, *window.kernel, depth), sample)
    rows = reshape(samples, (batch, group, product(window.output), window.taps * depth))
    columns = transpose(reshape(weights, (group, filters // group, depth, window.taps)), (0, 3, 2, 1))
    y = matmul(rows, reshape(columns, (group, window.taps * depth, filters // group)))
    y = reshape(move_axis(y, -1, 2), (batch, filters, *window.output))
    return y if bias is None else y + per_channel(bias, y)
