"""Reading at indices that are data."""

from collections.abc import Sequence

from ...errors import InvalidGraph, axis_of, require
from ...symbolic import guards
from ...symbolic.dtypes import BOOL, I64, is_integer
from ...symbolic.expr import Expr, as_index, check, const, from_index, select
from ...symbolic.index import Index
from ...tensors.tensor import Tensor, tabulate
from ...tensors.views import replaced
from ..registry import op

type Position = Sequence[Index | Expr]  # each `Expr` is an index that came from data


def locate(position: Position, shape: Sequence[Index]) -> tuple[list[Index], Expr]:
    """Returns indices that are safe to use in `shape`, and whether `position` was in range. No axis may be empty.

    The caller attaches the check to the value that it reads or writes, since a check inside an unused index is lost.
    """
    indices: list[Index] = []
    valid = const(True, BOOL)
    for place, extent in zip(position, shape, strict=True):
        if isinstance(place, Expr) and place.op == "const" and is_integer(place.dtype):
            known = int(place.detail) + (extent if place.detail < 0 else 0)
            if guards.less(-1, known) and guards.less(known, extent):
                place = known  # A constant index gives a plain view, even of a free axis.
        if not isinstance(place, Expr):
            indices.append(place)
            continue
        if not is_integer(place.dtype):
            raise InvalidGraph(f"indices must be integers, not {place.dtype}")
        place, size = place.cast(I64), from_index(extent)
        place = select(place < 0, place + size, place)
        inside = (place >= 0) & (place < size)
        indices.append(as_index(select(inside, place, 0), extent))
        valid &= inside
    return indices, valid


def indexes_empty_axis(position: Position, shape: Sequence[Index]) -> bool:
    """Returns whether data indexes an empty axis, which has no safe element to stand in for a bad index."""
    return any(isinstance(place, Expr) and guards.equal(size, 0) for place, size in zip(position, shape, strict=True))


def read_at(x: Tensor, position: Position, message: str) -> Expr:
    indices, valid = locate(position, x.shape)
    return check(const(0, x.dtype) if indexes_empty_axis(position, x.shape) else x[indices], valid, message)


@op("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = axis_of(axis, x.rank)
    end, message = axis + indices.rank, f"an index is out of range for axis {axis}"
    return tabulate(
        replaced(x.shape, axis, *indices.shape),
        lambda *i: read_at(x, (*i[:axis], indices[i[axis:end]], *i[end:]), message),
    )


def check_element_indices(x: Tensor, indices: Tensor, axis: int) -> None:
    """Along every other axis, an index's own position must exist in `x`."""
    fits = x.rank == indices.rank and not any(map(guards.less, replaced(x.shape, axis), replaced(indices.shape, axis)))
    require(fits, f"indices of shape {guards.show(indices.shape)} do not fit data of shape {guards.show(x.shape)}")


@op("GatherElements", since=11)
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = axis_of(axis, x.rank)
    check_element_indices(x, indices, axis)
    message = f"an index is out of range for axis {axis}"
    return tabulate(indices.shape, lambda *i: read_at(x, (*i[:axis], indices[i], *i[axis + 1 :]), message))


@op("GatherND", since=11)
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    shapes = f"indices of shape {guards.show(indices.shape)} and data of shape {guards.show(x.shape)}"
    require(0 <= batch_dims < indices.rank, f"{shapes} cannot have {batch_dims} batch axes")
    depth, lead = guards.fixed(indices.shape[-1]), indices.rank - 1
    require(batch_dims + depth <= x.rank, f"{shapes} do not fit: each index has too many parts")
    require(guards.same_shape(x.shape[:batch_dims], indices.shape[:batch_dims]), f"{shapes} differ in their batch axes")

    def element(*i: Index) -> Expr:
        chosen = [indices[(*i[:lead], part)] for part in range(depth)]
        return read_at(x, (*i[:batch_dims], *chosen, *i[lead:]), "an index is out of range")

    return tabulate((*indices.shape[:-1], *x.shape[batch_dims + depth :]), element)


@op("ReverseSequence", since=10)
def reverse_sequence(x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0) -> Tensor:
    if {batch_axis, time_axis} != {0, 1}:
        raise InvalidGraph(f"the batch and time axes must be 0 and 1, not {batch_axis} and {time_axis}")
    require(
        x.rank >= 2 and guards.same_shape(lengths.shape, [x.shape[batch_axis]]),
        f"lengths of shape {guards.show(lengths.shape)} do not fit an input of shape {guards.show(x.shape)}",
    )
    steps = x.shape[time_axis]

    def element(*i: Index) -> Expr:
        length, time = lengths[i[batch_axis]].cast(I64), from_index(i[time_axis])
        valid = (length >= 0) & (length <= steps)
        source = as_index(select(valid & (time < length), length - 1 - time, time), steps)
        return check(x[replaced(i, time_axis, source)], valid, "a sequence length is out of range")

    return tabulate(x.shape, element)
