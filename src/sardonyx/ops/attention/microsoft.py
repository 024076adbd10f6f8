"""What the fused transformer layers of `com.microsoft` share."""

from collections.abc import Sequence
from functools import partial

from ...errors import Unsupported
from ...tensors.tensor import Tensor
from ..array.movement import split_by_attribute
from ..registry import op

microsoft = partial(op, domain="com.microsoft")


def refuse(**settings: object) -> None:
    for name, value in settings.items():
        if isinstance(value, Tensor) or value:
            raise Unsupported(f"{name} is not supported")


def split_into(x: Tensor, sizes: Sequence[int], axis: int = -1) -> tuple[Tensor, ...]:
    return split_by_attribute(x, outputs=len(sizes), axis=axis, split=sizes)
