"""Running totals along an axis."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...errors import axis_of
from ...symbolic import guards
from ...symbolic.dtypes import F64
from ...symbolic.expr import Expr, select
from ...symbolic.functions import FUNCTIONS
from ...symbolic.index import Index, maximum
from ...tensors.tensor import Constant, Tensor, identity
from ...tensors.updates import update
from ...tensors.views import pad, replaced
from ..operands import single_size
from ..registry import op


def _scan(x: Tensor, axis: int, combine: Callable[[Expr, Expr], Expr], reverse: bool = False) -> Tensor:
    size = x.shape[axis]

    def step(totals: Tensor, i: list[Index]) -> tuple[Sequence[Index], Expr]:
        previous = size - 1 - i[axis] if reverse else i[axis]
        here = replaced(i, axis, previous - 1 if reverse else previous + 1)
        return here, combine(totals[replaced(i, axis, previous)], totals[here])

    return update(x, replaced(x.shape, axis, maximum(size - 1, 0)), [axis], step)


def _cumulative(name: str, since: int, combine: str) -> None:
    @op(name, since=since, widen=True)
    def accumulate(x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
        along = axis_of(guards.fixed(single_size(axis, "the axis")), x.rank)
        if exclusive:
            shift = [(-1 if reverse else 1) * (other == along) for other in range(x.rank)]
            x = pad(x, shift, [-amount for amount in shift], identity(combine, x.dtype))
        if not x.is_constant:
            return _scan(x, along, lambda total, term: total.apply(combine, term), bool(reverse))
        function: Any = FUNCTIONS[combine]
        flipped = (along,) if reverse else ()
        with np.errstate(all="ignore"):
            return Constant(np.flip(function.accumulate(np.flip(x.value(), flipped), along, x.dtype), flipped))


_cumulative("CumSum", 11, "add")
_cumulative("CumProd", 26, "mul")


def _log_add_exp(a: Expr, b: Expr) -> Expr:
    high, low = a.max(b), a.min(b)
    return select(abs(high) < math.inf, high + (low - high).apply("softplus"), high)


@op("LogCumSumExp", since=29)
def log_cum_sum_exp(x: Tensor, *, axis: int = 0) -> Tensor:
    # Late terms of a long prefix change its logarithm by less than float32 resolves.
    return _scan(x.cast(F64), axis_of(axis, x.rank), _log_add_exp).cast(x.dtype)
