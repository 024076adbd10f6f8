"""Find the float32 tensors that hold only float16 values.

The plan widens the operands of a float16 model's products. Held in 16 bits again they lose nothing, and their
products can use the float16 tensor cores.
"""

from collections.abc import Sequence, Set

import numpy as np

from ...plan.kernels import Kernel, RowFusion
from ...plan.memory import Storage
from ...symbolic.dtypes import F16, F32
from ...symbolic.expr import Expr


def half_storages(kernels: Sequence[Kernel]) -> set[Storage]:
    stores = [part.store for x in kernels for part in (x.members if isinstance(x, RowFusion) else [x])]
    halves = {x.target.storage for x in stores if x.target.dtype == F32 and x.target.storage.place == "arena"}
    while wider := {x.target.storage for x in stores if x.target.storage in halves and not is_half(x.value, halves)}:
        halves -= wider
    return halves


def is_half(x: Expr | np.ndarray, halves: Set[Storage]) -> bool:
    if isinstance(x, np.ndarray):
        with np.errstate(over="ignore"):
            return bool((x.astype(F16) == x).all())
    match x.op:
        case "cast":
            return bool(x.operands[0].dtype == F16)
        case "const":
            return is_half(x.detail, halves)
        case "load":
            return x.detail.storage in halves
        case "select" | "branch":
            return all(is_half(side, halves) for side in x.operands[1:])
    return False
