"""Reductions along axes."""

from collections.abc import Callable, Sequence

from ..plan.expr import from_index
from ..plan.index import product
from ..plan.reductions import reduce_axes
from ..plan.tensor import Tensor, elementwise
from ..plan.views import axis_of
from .arithmetic import nonzero
from .movement import integers
from .registry import op

Reducer = Callable[[Tensor, Sequence[int], bool], Tensor]


def _reduction(name: str, axes_as_input_since: int = 18) -> Callable[[Reducer], Reducer]:
    """Register `reducer(x, axes, keep)` in both of ONNX's forms."""

    def register(reducer: Reducer) -> Reducer:
        @op(name, widen=True)
        def by_attribute(x: Tensor, *, axes: Sequence[int] | None = None, keepdims: int = 1) -> Tensor:
            return reducer(x, sorted({axis_of(axis, x.rank) for axis in axes or range(x.rank)}), bool(keepdims))

        @op(name, since=axes_as_input_since, widen=True)
        def by_input(
            x: Tensor, axes: Tensor | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
        ) -> Tensor:
            chosen = integers(axes)
            return (
                reducer(x, [], True)
                if noop_with_empty_axes and not chosen
                else by_attribute(x, axes=chosen, keepdims=keepdims)
            )

        return reducer

    return register


def _combining(combine: str) -> Reducer:
    return lambda x, axes, keep: reduce_axes(x, combine, axes, keep)


reduce_sum = _reduction("ReduceSum", axes_as_input_since=13)(_combining("add"))
reduce_max = _reduction("ReduceMax")(_combining("max"))
_reduction("ReduceMin")(_combining("min"))
_reduction("ReduceProd")(_combining("mul"))


@_reduction("ReduceMean")
def reduce_mean(x: Tensor, axes: Sequence[int], keep: bool) -> Tensor:
    count = from_index(product(x.shape[axis] for axis in axes))
    return elementwise(lambda total: total / nonzero(count.cast(total.dtype)), reduce_sum(x, axes, keep))
