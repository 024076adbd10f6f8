"""Matrix products and determinants."""

from typing import Any

import numpy as np

from ...errors import Unsupported, require
from ...symbolic.dtypes import F32, F64, I64, is_integer
from ...symbolic.expr import Expr, from_index, select
from ...symbolic.index import Index, hint
from ...tensors import contraction
from ...tensors.codes import coded, decoded_matmul
from ...tensors.tensor import Tensor, broadcastable, reduce, tabulate
from ...tensors.views import move_axis
from ..array.indexing import read_at
from ..operands import require_shape
from ..registry import forwards, op
from .activations import fused_activation

_DENSE_ADVANTAGE = 8  # A tiled product does about this many times more arithmetic a second than a plain reduction.


@op("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    known = coded(b)
    if (y := decoded_matmul(coded(a), known)) is not None:
        return y
    if known is not None and known.blocks is not None and a.dtype == F32:
        return contraction.multiply_blocks(a, b, known.blocks())
    return contraction.matmul(a, b)


def transposed(x: Tensor, wanted: int) -> Tensor:
    """Swap the last two axes if that is `wanted` and `x` has two."""
    return move_axis(x, -1, -2) if wanted and x.rank > 1 else x


def _scaled(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * (from_index(int(factor), x.dtype) if is_integer(x.dtype) else factor)


@op("Gemm", widen=True)
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
    broadcast: int = 0,
) -> Tensor:
    require(b.rank == 2, f"its second operand must be a matrix, not of rank {b.rank}")
    a, known = transposed(a, transA), coded(b)
    if known is not None and alpha == beta == 1:
        bias = None if c is None else broadcastable(c, (*a.shape[:-1], b.shape[0 if transB else 1]))
        if (whole := decoded_matmul(coded(a), known.transposed() if transB else known, bias)) is not None:
            return whole
    y = contraction.matmul(a, transposed(b, transB))
    if is_integer(y.dtype) and not (alpha % 1 == beta % 1 == 0):  # whole factors keep large integers exact
        y, c = y.cast(F64), None if c is None else c.cast(F64)
    y = _scaled(y, alpha)
    return (y if c is None or beta == 0 else y + broadcastable(_scaled(c, beta), y.shape)).cast(a.dtype)


@op("FusedGemm", domain="com.microsoft", widen=True)
@forwards(gemm)
def fused_gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **attributes: Any,
) -> Tensor:
    function, names = fused_activation(activation)
    given = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    if not given.keys() >= set(names):
        raise Unsupported(f"the activation {activation!r} is not supported")
    return function(gemm(a, b, c, **attributes), **{name: given[name] for name in names if given[name] is not None})


@op("FusedMatMul", domain="com.microsoft", widen=True)
def fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    a, b = (move_axis(x, 0, -2) if batch_inside else x for x, batch_inside in ((a, transBatchA), (b, transBatchB)))
    return _scaled(contraction.matmul(transposed(a, transA), transposed(b, transB)), alpha)


@op("GroupedMatMul", since=29, widen=True)
def grouped_matmul(
    x: Tensor, weights: Tensor, choices: Tensor, bias: Tensor | None = None, *, transB: int = 0
) -> Tensor:
    require((x.rank, weights.rank, choices.rank) == (2, 3, 2), "its inputs must have ranks 2, 3 and 2")
    weights = transposed(weights, transB)
    (groups, depth, width), (tokens, picks) = weights.shape, choices.shape
    require_shape(x, (tokens, depth), "the input")
    require_shape(bias, (groups, width), "the bias")

    def chosen(source: Tensor, token: Index, pick: Index, *rest: Index) -> Expr:
        group = choices[token, pick].cast(I64)
        return read_at(source, (select(group < 0, groups, group), *rest), "a group index is out of range")

    shape = tokens, picks, width
    if hint(groups) <= min(hint(tokens), _DENSE_ADVANTAGE) * hint(picks):
        every = contraction.matmul(x, weights)
        y = tabulate(shape, lambda m, s, n: chosen(every, m, s, m, n))
    else:
        y = reduce(shape, [depth], "add", lambda i, k: x[i[0], k[0]] * chosen(weights, i[0], i[1], k[0], i[2]))
    return y if bias is None else y + tabulate(shape, lambda *i: chosen(bias, *i))


@op("Det", since=11, host=True)
def det(x: np.ndarray) -> np.ndarray:
    require(x.ndim >= 2 and x.shape[-1] == x.shape[-2], f"it needs square matrices, not the shape {list(x.shape)}")
    return np.linalg.det(x.astype(F64)).astype(x.dtype)
