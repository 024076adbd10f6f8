"""Writing at indices that are data."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...errors import InvalidGraph, axis_of, require
from ...symbolic import guards
from ...symbolic.dtypes import BOOL, F64, I64, U64, is_float, is_integer
from ...symbolic.expr import Expr, check, const, from_index, select
from ...symbolic.functions import FUNCTIONS
from ...symbolic.index import Index, dense_strides, flatten, maximum
from ...tensors.tensor import Constant, Tensor, tabulate
from ...tensors.updates import update
from ...tensors.views import full, replaced
from ..operands import require_shape
from ..registry import op
from .indexing import Position, check_element_indices, indexes_empty_axis, locate, read_at

_OUT_OF_RANGE = "an index is out of range"


@dataclass(frozen=True)
class _Targets:
    """Maps an update's index to its destination. Only updates that differ along the `ordered` axes can collide."""

    position: Callable[[Sequence[Index]], Position]
    ordered: Collection[int]


def _scatter(x: Tensor, updates: Tensor, targets: _Targets, reduction: str = "none") -> Tensor:
    if reduction not in ("none", "add", "mul", "min", "max", "mean"):
        raise InvalidGraph(f"the reduction must be none, add, mul, min, max or mean, not {reduction!r}")
    if x.dtype != updates.dtype:
        raise InvalidGraph(f"cannot write {updates.dtype} into {x.dtype}")
    if reduction == "mean":
        return _scatter_mean(x, updates, targets)
    if indexes_empty_axis(targets.position([0] * updates.rank), x.shape):
        require(guards.equal(updates.size, 0), _OUT_OF_RANGE)
        return x
    if x.dtype == BOOL:
        reduction = {"add": "max", "mul": "min"}.get(reduction, reduction)

    def offset(*i: Index) -> Expr:
        place, valid = locate(targets.position(i), x.shape)
        return check(from_index(flatten(place, dense_strides(x.shape))), valid, _OUT_OF_RANGE)

    if x.is_constant and updates.is_constant and (offsets := tabulate(updates.shape, offset)).is_constant:
        return Constant(_scatter_arrays(x.value(), updates.value(), offsets.value(), reduction))

    def step(current: Tensor, i: list[Index]) -> tuple[Sequence[Index], Expr]:
        place, valid = locate(targets.position(i), x.shape)
        value = updates[i] if reduction == "none" else current[place].apply(reduction, updates[i])
        return place, check(value, valid, _OUT_OF_RANGE)

    return update(x, updates.shape, targets.ordered, step)


def _scatter_arrays(x: np.ndarray, updates: np.ndarray, offsets: np.ndarray, reduction: str) -> np.ndarray:
    """Scatter constants in NumPy. Strings and complex numbers always take this path."""
    result = x.flatten()
    if reduction == "none":
        result[offsets.ravel()] = updates.ravel()
    else:
        combine: Any = FUNCTIONS[reduction]
        with np.errstate(all="ignore"):
            combine.at(result, offsets.ravel(), updates.ravel())
    return result.reshape(x.shape)


def _scatter_mean(x: Tensor, updates: Tensor, targets: _Targets) -> Tensor:
    if not (is_float(x.dtype) or is_integer(x.dtype)):
        raise InvalidGraph(f"a mean is not defined for {x.dtype}")
    widest_integer = U64 if x.dtype == U64 else I64
    wide = F64 if is_float(x.dtype) else widest_integer
    counts = _scatter(full(x.shape, 1, wide), full(updates.shape, 1, wide), targets, "add")
    own, given = x.cast(wide), updates.cast(wide)
    if wide == F64:
        return (_scatter(own, given, targets, "add") / counts).cast(x.dtype)
    # Quotients and remainders are summed apart, since the plain sum may overflow.
    shares = tabulate(updates.shape, lambda *i: read_at(counts, targets.position(i), _OUT_OF_RANGE).max(1))
    whole, rest = (
        _scatter(own.apply(part, counts), given.apply(part, shares), targets, "add") for part in ("div", "rem")
    )
    return (whole + (rest + counts * counts) / counts - counts).cast(x.dtype)  # a positive dividend rounds down


@op("Scatter", since=9)
@op("ScatterElements", since=11)
def scatter_elements(x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none") -> Tensor:
    axis = axis_of(axis, x.rank)
    check_element_indices(x, indices, axis)
    require_shape(updates, indices.shape, "the updates")
    return _scatter(x, updates, _Targets(lambda i: (*i[:axis], indices[i], *i[axis + 1 :]), [axis]), reduction)


@op("ScatterND", since=11)
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    require(
        indices.rank > 0 and guards.fixed(indices.shape[-1]) <= x.rank,
        f"indices of shape {guards.show(indices.shape)} do not fit data of shape {guards.show(x.shape)}",
    )
    depth, lead = guards.fixed(indices.shape[-1]), indices.rank - 1
    require_shape(updates, (*indices.shape[:lead], *x.shape[depth:]), "the updates")

    def position(i: Sequence[Index]) -> Position:
        return (*(indices[(*i[:lead], part)] for part in range(depth)), *i[lead:])

    return _scatter(x, updates, _Targets(position, range(lead)), reduction)


@op("TensorScatter", since=24)
def tensor_scatter(
    cache: Tensor, updates: Tensor, starts: Tensor | None = None, *, axis: int = -2, mode: str = "linear"
) -> Tensor:
    if mode not in ("linear", "circular"):
        raise InvalidGraph(f"the mode must be linear or circular, not {mode!r}")
    axis = axis_of(axis, cache.rank)
    require(axis > 0, "the sequence axis cannot be the batch axis")
    room = cache.shape[axis]
    require_shape(updates, replaced(cache.shape, axis, *updates.shape[axis : axis + 1] or [room]), "the updates")
    require(not guards.less(room, updates.shape[axis]), "the updates are longer than the cache")
    require(starts is None or guards.same_shape(starts.shape, cache.shape[:1]), "each sample needs one write index")

    def position(i: Sequence[Index]) -> Position:
        start = const(0, I64) if starts is None else starts[i[0]].cast(I64)
        if mode == "circular":
            period = from_index(maximum(room, 1))
            place = (start.apply("rem", period) + period + from_index(i[axis])).apply("rem", period)
        else:  # a negative start does not count from the end
            place = select((start >= 0) & (start < room), start + from_index(i[axis]), from_index(room))
        return (*i[:axis], place, *i[axis + 1 :])

    return _scatter(cache, updates, _Targets(position, ()))
