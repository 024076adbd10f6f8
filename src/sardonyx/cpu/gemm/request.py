"""What a micro-kernel looks at to say whether it can compute a product."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ...plan.kernels import Gemm
from ...processors.target import Target
from ...symbolic.dtypes import BF16, F16, F32
from ...symbolic.index import static
from .conditioning import Conditioning, examine

_WORTH_NARROWING = 1 << 16  # Fewer weights stay in the cache anyway.


@dataclass
class Request:
    """Without `optimizing`, float sums are plain. With `fast`, they may be taken in int16. Findings are kept."""

    kernel: Gemm
    target: Target
    optimizing: bool
    fast: bool

    @cached_property
    def floats(self) -> np.ndarray | None:
        """These are the weights, if they are float constants that may be repacked and the rows are contiguous."""
        weights, runs = self.kernel.weights, self.kernel.runs
        is_usable = self.optimizing and runs[0].dtype == F32 and all(run.strides[-1] == 1 for run in runs)
        return weights if is_usable and isinstance(weights, np.ndarray) and weights.size else None

    @cached_property
    def byte_codes(self) -> np.ndarray | None:
        """These are the weights, if they are constant codes that fit signed bytes."""
        weights = self.kernel.weights
        if self.kernel.runs[0].dtype == F32 or not isinstance(weights, np.ndarray) or not weights.size:
            return None
        return weights if weights.min() >= -128 and weights.max() <= 127 else None

    @cached_property
    def storage_type(self) -> np.dtype:
        """Float weights are packed in this type. Most language models were trained in 16 bits and exported in 32."""
        weights = self.kernel.weights
        if not (self.optimizing and isinstance(weights, np.ndarray)) or self.kernel.window:
            return F32
        dtype = exact_type(weights) if weights.size >= _WORTH_NARROWING else F32
        return F32 if dtype == F16 and not self.target.converts_float16 else dtype

    @cached_property
    def conditioning(self) -> Conditioning | None:
        return None if self.floats is None else examine(self.floats)

    @property
    def row_conditioning(self) -> Conditioning | None:
        """A direct product tests each tap alone, so it needs enough channels for ordinary data to pass."""
        found = self.conditioning
        return found if found and found.suits(static(self.kernel.weights.shape[-2])) else None

    @property
    def is_one_matrix(self) -> bool:
        """Says whether it has `floats`, and no batch or groups."""
        return self.floats is not None and all(size == 1 for size in self.kernel.batch)


def exact_type(values: np.ndarray) -> np.dtype:
    """Returns the narrowest float type that loses nothing of float32 `values`."""
    bits, sample = values.view(np.uint32), values[..., :8, :8]
    if not (sample.view(np.uint32) & 0xFFFF).any() and not np.bitwise_or.reduce(bits, axis=None) & 0xFFFF:
        return BF16
    with np.errstate(over="ignore"):
        return F16 if all((part.astype(F16) == part).all() for part in (sample, values)) else F32
