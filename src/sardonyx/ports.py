"""A model's inputs and outputs, as it declares them."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Port:
    """`type` is spelled as in ONNX's schemas, and `dtype` is that of its tensors. A free size is a name or None."""

    name: str
    type: str = ""
    dtype: np.dtype | None = None
    shape: tuple[int | str | None, ...] | None = None
    denotations: tuple[str, ...] = ()

    @property
    def is_tensor(self) -> bool:
        return self.type.startswith("tensor(")
