"""Reductions along axes."""

import math
from collections.abc import Callable, Sequence

from ...errors import axis_of
from ...symbolic.dtypes import F64, I64, is_integer
from ...symbolic.expr import select
from ...tensors.reductions import reduce_axes
from ...tensors.tensor import Tensor, elementwise
from ...tensors.views import reshape
from ..nn.centring import mean_of, remembered_mean
from ..operands import integers
from ..registry import op

type Reducer = Callable[[Tensor, Sequence[int], bool], Tensor]


def _reduction(name: str, axes_as_input_since: int = 18) -> Callable[[Reducer], Reducer]:
    """Register `reducer(x, axes, keep)` with the axes as an attribute and, from a later opset, as an input."""

    def register(reducer: Reducer) -> Reducer:
        @op(name, widen=True)
        def by_attribute(x: Tensor, *, axes: Sequence[int] | None = None, keepdims: int = 1) -> Tensor:
            return reducer(x, sorted({axis_of(axis, x.rank) for axis in axes or range(x.rank)}), bool(keepdims))

        @op(name, since=axes_as_input_since, widen=True)
        def by_input(
            x: Tensor, axes: Tensor | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
        ) -> Tensor:
            chosen = integers(axes)
            if noop_with_empty_axes and not chosen:
                return reducer(x, [], True)
            return by_attribute(x, axes=chosen, keepdims=keepdims)

        return reducer

    return register


def _combining(combine: str) -> Reducer:
    return lambda x, axes, keep: reduce_axes(x, combine, axes, keep) if axes else x


reduce_sum = _reduction("ReduceSum", axes_as_input_since=13)(_combining("add"))
reduce_max = _reduction("ReduceMax")(_combining("max"))
_reduction("ReduceMin")(_combining("min"))
_reduction("ReduceProd")(_combining("mul"))


@_reduction("ReduceMean")
def reduce_mean(x: Tensor, axes: Sequence[int], keep: bool) -> Tensor:
    if not is_integer(x.dtype):
        return remembered_mean(x, axes, keep) if axes else x
    # The mean of narrow integers fits their type even where their sum does not.
    return mean_of(x.cast(I64) if x.dtype.itemsize < 8 else x, axes, keep).cast(x.dtype) if axes else x


@_reduction("ReduceL1")
def reduce_l1(x: Tensor, axes: Sequence[int], keep: bool) -> Tensor:
    return reduce_sum(abs(x), axes, keep)


@_reduction("ReduceSumSquare")
def reduce_sum_square(x: Tensor, axes: Sequence[int], keep: bool) -> Tensor:
    return reduce_sum(x * x, axes, keep)


def _real(x: Tensor) -> Tensor:
    return x.cast(F64) if is_integer(x.dtype) else x


@_reduction("ReduceL2")
def reduce_l2(x: Tensor, axes: Sequence[int], keep: bool) -> Tensor:
    return reduce_sum_square(_real(x), axes, keep).apply("sqrt").cast(x.dtype)


@_reduction("ReduceLogSum")
def reduce_log_sum(x: Tensor, axes: Sequence[int], keep: bool) -> Tensor:
    return reduce_sum(_real(x), axes, keep).apply("log").cast(x.dtype)


@_reduction("ReduceLogSumExp")
def reduce_log_sum_exp(x: Tensor, axes: Sequence[int], keep: bool) -> Tensor:
    real = _real(x)
    # Subtracting the peak prevents overflow, but subtracting an infinite peak from itself would give NaN.
    shift = elementwise(lambda peak: select(abs(peak) < math.inf, peak, 0), reduce_max(real, axes, True))
    y = reduce_log_sum((real - shift).apply("exp"), axes, True) + shift
    return reshape(y, [size for axis, size in enumerate(y.shape) if keep or axis not in axes]).cast(x.dtype)
