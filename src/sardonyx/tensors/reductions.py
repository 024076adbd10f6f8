"""Reductions along whole axes."""

from collections.abc import Sequence

from ..symbolic.dtypes import HALVES
from ..symbolic.expr import Expr
from ..symbolic.index import Index, ceil_div, hint, product
from .tensor import Tensor, identity, reduce
from .views import pad_end, replaced, reshape

_CHUNK = 1 << 13


def reduce_axes(x: Tensor, combine: str, axes: Sequence[int], keep: bool = True) -> Tensor:
    """Combine `x` along `axes` by add, mul, min or max. With `keep` they stay, with size 1."""
    axes = sorted(axes)
    if x.dtype in HALVES:
        return reduce_axes(x.widened(), combine, axes, keep).narrowed(x.dtype)
    terms = hint(product(x.shape[axis] for axis in axes))
    if terms >= 8 * _CHUNK and not x.is_constant:
        x = _in_chunks(x, combine, axes)
    return _reduce(x, combine, axes, keep)


def _reduce(x: Tensor, combine: str, axes: Sequence[int], keep: bool) -> Tensor:
    kept = [axis for axis in range(x.rank) if keep or axis not in axes]

    def term(outer: list[Index], inner: list[Index]) -> Expr:
        position = dict(zip(kept, outer, strict=True)) | dict(zip(axes, inner, strict=True))
        return x[[position[axis] for axis in range(x.rank)]]

    shape = [1 if axis in axes else x.shape[axis] for axis in kept]
    return reduce(shape, [x.shape[axis] for axis in axes], combine, term)


def _in_chunks(x: Tensor, combine: str, axes: Sequence[int]) -> Tensor:
    """Reduce each chunk of a long reduction to a partial result, so that threads have work to share."""
    room = _CHUNK
    for cut in reversed(axes):
        if hint(x.shape[cut]) > room:
            break
        room //= hint(x.shape[cut])
    inner = [axis + 1 for axis in axes if axis >= cut]
    chunks = ceil_div(x.shape[cut], room)
    x = pad_end(x, cut, chunks * room - x.shape[cut], identity(combine, x.dtype))
    partial = _reduce(reshape(x, replaced(x.shape, cut, chunks, room)), combine, inner, keep=True)
    return reshape(partial, replaced(partial.shape, cut + 1))
