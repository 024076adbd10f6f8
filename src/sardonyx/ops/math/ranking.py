"""Operators that find the largest or smallest elements along an axis."""

from ...errors import axis_of, require
from ...symbolic import guards
from ...symbolic.dtypes import I32, I64
from ...symbolic.expr import Expr, as_index, from_index, select
from ...symbolic.index import Index
from ...tensors.reductions import reduce_axes
from ...tensors.tensor import Tensor, from_sizes, tabulate
from ...tensors.top_k import top_indices
from ...tensors.views import replaced, reshape
from ..array.movement import flatten
from ..operands import single_size
from ..registry import op


def arg_extreme(x: Tensor, axis: int, combine: str, last: bool = False) -> Tensor:
    """Returns the index of the min or max along `axis`, which is kept with size 1. NaN beats every number."""
    size, best = x.shape[axis], reduce_axes(x, combine, [axis])
    dtype = I32 if guards.less(size, 2**31) else I64  # A vector holds twice as many int32 indices.

    def candidate(*i: Index) -> Expr:
        wins = x[i].equals(best[i]) | x[i].is_nan()
        return select(wins, from_index(i[axis], dtype), from_index(0 if last else size - 1, dtype))

    return reduce_axes(tabulate(x.shape, candidate), "max" if last else "min", [axis]).cast(I64)


def _arg(name: str, combine: str) -> None:
    @op(name)
    def arg(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
        axis = axis_of(axis, x.rank)
        places = arg_extreme(x, axis, combine, bool(select_last_index))
        require(
            guards.less(0, x.shape[axis]) or guards.equal(places.size, 0),
            f"axis {axis} of {guards.show(x.shape)} has no element to choose",
        )
        return places if keepdims else reshape(places, replaced(x.shape, axis))


_arg("ArgMax", "max")
_arg("ArgMin", "min")


@op("Hardmax", since=13)
def hardmax(x: Tensor, *, axis: int = -1) -> Tensor:
    axis = axis_of(axis, x.rank)
    places = arg_extreme(x, axis, "max")
    return tabulate(x.shape, lambda *i: places[i].equals(from_index(i[axis])).cast(x.dtype))


@op("Hardmax")
def hardmax_of_rows(x: Tensor, *, axis: int = 1) -> Tensor:
    return reshape(hardmax(flatten(x, axis=axis)), x.shape)


@op("TopK", since=10)
def top_k(x: Tensor, k: Tensor, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Tensor, Tensor]:  # noqa: A002
    axis, count = axis_of(axis, x.rank), single_size(k, "k")
    size = x.shape[axis]
    require(
        not guards.less(count, 0) and not guards.less(size, count),
        f"cannot take the top {guards.show([count])} along axis {axis} of {guards.show(x.shape)}",
    )
    places = top_indices(x, axis, count, bool(largest))
    return tabulate(places.shape, lambda *i: x[replaced(i, axis, as_index(places[i], size))]), places


@op("TopK")
def top_k_by_attribute(x: Tensor, *, k: int, axis: int = -1) -> tuple[Tensor, Tensor]:
    return top_k(x, from_sizes([k]), axis=axis)
