"""Between real numbers and their quantised codes."""

from ..graph.tensors import dtype_of
from ..plan import guards
from ..plan.codes import BYTES, Coded, coded
from ..plan.conversions import converted, widened
from ..plan.dtypes import F32, F64, I32, SMALL_FLOATS, SMALL_INTEGERS, U8, integer_range, is_float, is_integer
from ..plan.expr import Expr, require, select
from ..plan.index import ceil_div
from ..plan.reductions import reduce_axes
from ..plan.tensor import Constant, Tensor, elementwise, tabulate
from ..plan.views import axis_of, replaced, reshape
from .casts import convert
from .movement import scalar
from .registry import op

_FAR = 2**20  # from any code of 16 bits or fewer


def per_tensor(parameter: Tensor) -> Tensor:
    """A scale or zero point that serves a whole tensor."""
    return tabulate((), lambda: scalar(parameter, "this scale or zero point"))


def spread(parameter: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """Scales or zero points, for all of `x`, each slice along `axis` or each block along it, ready to broadcast."""
    require(block_size >= 0, f"block_size must not be negative, but is {block_size}")
    if guards.equal(parameter.size, 1):
        return per_tensor(parameter)
    axis = axis_of(axis, x.rank) if x.rank != 1 else 0
    wanted = replaced(x.shape, axis, ceil_div(x.shape[axis], block_size)) if block_size else (x.shape[axis],)
    require(
        guards.same_shape(parameter.shape, wanted),
        f"scales and zero points must have one element or the shape {guards.show(wanted)}, "
        f"not {guards.show(parameter.shape)}",
    )
    if block_size:
        return tabulate(x.shape, lambda *i: parameter[replaced(i, axis, i[axis] // block_size)])
    return reshape(parameter, wanted + (1,) * (x.rank - axis - 1))


def centred(codes: Tensor, zero_point: Tensor | None) -> Tensor:
    """The codes less their zero point, exactly: as int32, or as float32 if they are floats."""
    wide = F32 if codes.dtype in SMALL_FLOATS or is_float(codes.dtype) else I32
    return convert(codes, wide) if zero_point is None else convert(codes, wide) - convert(zero_point, wide)


def encoded(steps: Tensor, zero_point: Tensor, saturate: int = 1, near: bool = False) -> Tensor:
    """The codes, of the zero point's type, nearest to `steps` past it. `near` says that those are well within int32."""
    dtype = zero_point.dtype
    require(
        dtype in SMALL_FLOATS or dtype in SMALL_INTEGERS or (is_integer(dtype) and dtype.itemsize <= 4),
        f"{dtype} is not a quantised type",
    )
    wide = F64 if steps.dtype == F64 or dtype.itemsize == 4 else F32

    def code(step: Expr, zero: Expr) -> Expr:
        step, zero = step.cast(wide), widened(zero).cast(wide)
        if dtype in SMALL_FLOATS:
            return converted(select(zero.equals(0), step, step + zero), dtype, bool(saturate))
        low, high = integer_range(dtype)
        if wide == F32:  # in this order it is a few instructions
            bounded = step if near else select(step > -_FAR, step, -_FAR).min(_FAR)  # NaN becomes the lowest code
            return converted((bounded.apply("round").cast(I32) + zero.cast(I32)).max(low).min(high), dtype)
        level = step.apply("round") + zero
        return converted(select(level > low, level, low).min(high).cast(I32), dtype)

    return elementwise(code, steps, zero_point)


def requantized(sums: Tensor, scale: Tensor, y_scale: Tensor, y_zero: Tensor) -> Tensor:
    """One float32 multiplication, as in ONNX Runtime, so that ties fall the same way."""
    factor = scale / per_tensor(y_scale).cast(F32)
    near = sums.dtype == I32 and factor.is_constant and bool((abs(factor.value()) <= 0.5).all())
    return encoded(sums.cast(F32) * factor, per_tensor(y_zero), near=near)


def keeps_order(x: Coded) -> bool:
    """Whether distinct codes stand for distinct numbers, in the same order."""
    return x.is_uniform_bytes and x.scale.is_constant and bool(1e-30 < x.scale.value() < 1e30)


def _is_coded_so(x: Coded, scale: Tensor, zero: Tensor) -> bool:
    pairs = (x.scale, scale), (x.zero, zero)
    known = keeps_order(x) and all(a is not None and a.is_constant and b.is_constant for a, b in pairs)
    same_type = x.codes.dtype == zero.dtype
    return known and same_type and all(a is not None and b.value().ravel().tolist() == [a.value()] for a, b in pairs)


@op("QuantizeLinear")
@op("QuantizeLinear", domain="com.microsoft")
def quantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    dtype = dtype_of(output_dtype) if output_dtype else U8 if zero_point is None else zero_point.dtype
    zero_point = Constant(0, dtype) if zero_point is None else zero_point
    require(zero_point.dtype == dtype, f"output_dtype is {dtype}, but the zero point is {zero_point.dtype}")
    exact = F64 if is_integer(scale.dtype) else F32
    working = dtype_of(precision) if precision else scale.dtype if is_float(scale.dtype) else exact
    require(is_float(working), f"precision must be a float type, not {working}")
    known = coded(x) if working == scale.dtype == F32 and guards.equal(scale.size, 1) else None
    if known is not None and known.zero is None and guards.equal(zero_point.size, 1):
        return requantized(known.codes, known.scale, scale, zero_point)
    if known is not None and _is_coded_so(known, scale, zero_point):
        return known.codes
    steps = convert(x, working) / spread(convert(scale, working), x, axis, block_size)
    return encoded(steps, spread(zero_point, x, axis, block_size), saturate)


@op("DequantizeLinear")
@op("DequantizeLinear", domain="com.microsoft")
def dequantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    dtype = dtype_of(output_dtype) if output_dtype else scale.dtype
    require(is_float(dtype), f"its output must be of a float type, not {dtype}")
    zero = None if zero_point is None else spread(zero_point, x, axis, block_size)
    scale = spread(convert(scale, F32), x, axis, block_size)
    if x.dtype in (*BYTES, I32) and dtype == F32 and (zero is None or zero.dtype == x.dtype):
        return Coded(x, scale, Constant(0, x.dtype) if zero is None else zero).real()
    return (centred(x, zero).cast(F32) * scale).cast(dtype)


@op("DynamicQuantizeLinear")
def dynamic_quantize(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    low = reduce_axes(x, "min", range(x.rank), keep=False).min(0)
    high = reduce_axes(x, "max", range(x.rank), keep=False).max(0)
    scale = elementwise(lambda span: select(span.equals(0), 1, span / 255), high - low)
    zero_point = encoded(-low / scale, Constant(0, U8))
    return quantize(x, scale, zero_point), scale, zero_point
