"""Random tensors and Dropout. NumPy draws the numbers, and generated code shapes them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...errors import require
from ...graph.tensors import dtype_of
from ...runtime.randomness import Stream
from ...runtime.streams import draw, draw_classes, shape_of
from ...runtime.system.resources import require_memory
from ...symbolic.dtypes import BOOL, F32, F64, I32, I64, is_float
from ...symbolic.expr import Expr, check, select
from ...symbolic.index import Index, hint
from ...tensors.conversions import converted
from ...tensors.tensor import Constant, Tensor, elementwise, from_sizes
from ...tensors.views import full, reshape
from ..registry import forwards, op
from ..tracer import Tracer
from .casts import convert


def _noise(kind: str, shape: Sequence[Index], *, tracer: Tracer, seed: float | None = None) -> Tensor:
    """Draw float64 numbers with the method of NumPy's generator that `kind` names."""
    require_memory(8 * hint(full(shape, 0, F64).size))  # `full` refuses a shape that is negative
    return reshape(tracer.call(draw, [from_sizes(shape)], 1, kind=kind, stream=Stream(seed))[0], shape)


def _float_type(dtype: np.dtype | None) -> np.dtype:
    require(
        dtype is not None and is_float(dtype), f"its output must be of a float type, not {dtype or 'its input type'}"
    )
    return np.dtype(dtype)


def _distribution(name: str, sample: Callable[..., Tensor]) -> None:
    """Register `sample(shape, dtype, **attributes)` as an operator, and as its twin that copies an input's shape."""

    @op(name, random=True)
    @forwards(sample)
    def of_shape(*, shape: Sequence[int], dtype: int = 1, **attributes: Any) -> Tensor:
        return sample(shape, _float_type(dtype_of(dtype)), **attributes)

    @op(f"{name}Like", random=True)
    @forwards(sample)
    def like(x: Any, *, tracer: Tracer, dtype: int | None = None, **attributes: Any) -> Tensor:
        own = x.dtype if isinstance(x, Tensor) else None
        wanted = _float_type(own if dtype is None else dtype_of(dtype))
        shaped = x if isinstance(x, Tensor) else tracer.call(shape_of, [x], 1)[0]
        return sample(shaped.shape, wanted, tracer=tracer, **attributes)


@forwards(_noise)
def _normal(shape: Sequence[Index], dtype: np.dtype, *, mean: float = 0, scale: float = 1, **source: Any) -> Tensor:
    return convert(_noise("standard_normal", shape, **source) * scale + mean, dtype)


@forwards(_noise)
def _uniform(shape: Sequence[Index], dtype: np.dtype, *, low: float = 0, high: float = 1, **source: Any) -> Tensor:
    y = convert(_noise("random", shape, **source) * (high - low) + low, dtype)
    # Rounding must not reach the open end of the range.
    return y.min(np.nextafter(dtype.type(high), dtype.type(low))) if low < high else y


_distribution("RandomNormal", _normal)
_distribution("RandomUniform", _uniform)


@op("Bernoulli", random=True)
def bernoulli(chances: Tensor, *, dtype: int | None = None, seed: float | None = None, tracer: Tracer) -> Tensor:
    wanted = chances.dtype if dtype is None else dtype_of(dtype)
    return convert(_noise("random", chances.shape, tracer=tracer, seed=seed) < chances.cast(F64), wanted)


@op("Multinomial", random=True)
def multinomial(
    logits: Tensor, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None, tracer: Tracer
) -> Tensor:
    require(logits.rank == 2, f"its input must be a matrix, not of rank {logits.rank}")
    require(sample_size > 0, f"sample_size must be positive, not {sample_size}")
    require(dtype_of(dtype) in (I32, I64), f"its output must be int32 or int64, not {dtype_of(dtype)}")
    require_memory(16 * hint(logits.shape[0]) * sample_size)
    [classes] = tracer.call(draw_classes, [logits], 1, count=sample_size, stream=Stream(seed))
    return reshape(classes, (logits.shape[0], sample_size)).cast(dtype_of(dtype))


@op("Dropout", since=12, random=True)
def dropout(
    x: Tensor, ratio: Tensor | None = None, training: Tensor | None = None, *, seed: int | None = None, tracer: Tracer
) -> tuple[Tensor, Tensor]:
    if training is None or not reshape(training, ()).value():
        return x, full(x.shape, True, BOOL)
    ratio = Constant(0.5, F64) if ratio is None else convert(reshape(ratio, ()), F64)
    ratio = elementwise(lambda r: check(r, (r >= 0) & (r < 1), "the ratio must lie in [0, 1)"), ratio)
    kept = _noise("random", x.shape, tracer=tracer, seed=seed) >= ratio
    wide = F64 if x.dtype == F64 else F32

    def scaled(v: Expr, keep: Expr, scale: Expr) -> Expr:
        return converted(select(keep, converted(v, wide) * scale, 0), x.dtype)

    return elementwise(scaled, x, kept, (1 / (1 - ratio)).cast(wide)), kept


@op("Dropout", since=10)
def dropout_for_inference(x: Tensor, *, ratio: float = 0.5) -> tuple[Tensor, Tensor]:
    """Before opset 12 the standard leaves the mask open. It is zeros, as in ONNX Runtime."""
    return x, full(x.shape, False, BOOL)


@op("Dropout", since=7)
def dropout_with_float_mask(x: Tensor, *, ratio: float = 0.5) -> tuple[Tensor, Tensor]:
    return x, full(x.shape, 0, x.dtype)


@op("Dropout")
def dropout_by_attributes(x: Tensor, *, is_test: int = 0, ratio: float = 0.5) -> tuple[Tensor, Tensor]:
    """Exporters left `is_test` unset in models for inference, and ONNX Runtime passes the input on regardless."""
    return x, full(x.shape, 1, x.dtype)
