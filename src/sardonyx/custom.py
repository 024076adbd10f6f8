"""What a custom operator is made of: its three kinds, and the primitives that a compiled one is built from."""

from .ops.custom import CompiledOperator, ExtendedOperator, NumpyOperator
from .ops.indexing import read_at
from .plan import guards, views
from .plan.contraction import matmul
from .plan.expr import Expr, const, from_index, require, select
from .plan.reductions import reduce_axes
from .plan.tensor import Constant, Tensor, elementwise, reduce, tabulate

__all__ = [
    "CompiledOperator",
    "Constant",
    "Expr",
    "ExtendedOperator",
    "NumpyOperator",
    "Tensor",
    "const",
    "elementwise",
    "from_index",
    "guards",
    "matmul",
    "read_at",
    "reduce",
    "reduce_axes",
    "require",
    "select",
    "tabulate",
    "views",
]
