"""What a custom operator is made of: its three kinds, and the primitives that a compiled one is built from."""

from .errors import require
from .ops.array.indexing import read_at
from .ops.custom import CompiledOperator, ExtendedOperator, NumpyOperator
from .symbolic import guards
from .symbolic.expr import Expr, const, from_index, select
from .tensors import views
from .tensors.contraction import matmul
from .tensors.reductions import reduce_axes
from .tensors.tensor import Constant, Tensor, elementwise, reduce, tabulate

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
