"""Matrix products."""

from ..plan import contraction
from ..plan.expr import require
from ..plan.tensor import Tensor, stretchable
from ..plan.views import transpose
from .registry import op


@op("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return contraction.matmul(a, b)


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
    require(a.rank == b.rank == 2, f"its operands must be matrices, not of ranks {a.rank} and {b.rank}")
    y = contraction.matmul(transpose(a, (1, 0)) if transA else a, transpose(b, (1, 0)) if transB else b)
    y = y if alpha == 1 else y * alpha
    return y if c is None or beta == 0 else y + stretchable(c if beta == 1 else c * beta, y.shape)
