"""Reading and writing at indices that are data."""

from ..plan import guards
from ..plan.expr import Expr, check, checked_index, const, from_index
from ..plan.index import Index
from ..plan.tensor import Tensor, tabulate
from ..plan.views import axis_of, replaced
from .registry import op


@op("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = axis_of(axis, x.rank)
    message = f"an index is out of range for axis {axis}"

    def element(*i: Index) -> Expr:
        if guards.equal(x.shape[axis], 0):  # there is no safe element to read in a bad one's place
            return check(const(0, x.dtype), from_index(indices.size).equals(0), message)
        chosen = checked_index(indices[i[axis : axis + indices.rank]], x.shape[axis], message)
        return x[(*i[:axis], chosen, *i[axis + indices.rank :])]

    return tabulate(replaced(x.shape, axis, *indices.shape), element)
