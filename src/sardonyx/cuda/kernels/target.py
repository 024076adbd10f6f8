"""What the kernels of one segment are generated for."""

from collections.abc import Set
from dataclasses import dataclass

from ...codegen.weights import Weights
from ...plan.memory import Storage


@dataclass(frozen=True)
class Target:
    """`fast` allows TF32 for float32 products. `halves` are the float32 storages that are held as float16."""

    multiprocessors: int
    fast: bool
    halves: Set[Storage]
    weights: Weights
