"""Which kernels read denormal numbers as zero. Many x86 processors multiply one tens of times more slowly."""

import numpy as np

from ..plan.dtypes import F32
from ..plan.index import product, typical
from ..plan.kernels import Kernel, Product, Rows, Stencil

_FEWEST_PRODUCTS = 1 << 20  # fewer are soon done at any speed, and stay exact
_MODERATE = 2.0**-26, 2.0**10  # the largest weight: smaller ones may all be near the denormals, larger magnify them


def ignores_denormals(kernel: Kernel) -> bool:
    """Whether it sums many float32 products, none of which changes by more than 2**-116 if it does."""
    match kernel:
        case Product(weights=np.ndarray() as weights):
            return _is_large_and_moderate(typical(product(kernel.rows)) * weights.size, weights)
        case Stencil(weights=taps) if taps is not None and taps.storage.array is not None:
            outputs = typical(product(axis.extent for axis in kernel.axes))
            return _is_large_and_moderate(outputs * kernel.window.taps, taps.storage.array)
        case Rows(members=[*_, Product() as last]):
            # Attention, where a peaked softmax leaves denormal shares beside one that is near 1.
            products = typical(product(axis.extent for axis in last.axes) * last.depth)
            return sum(isinstance(member, Product) for member in kernel.members) > 1 and products >= _FEWEST_PRODUCTS
    return False


def _is_large_and_moderate(products: int, weights: np.ndarray) -> bool:
    if products < _FEWEST_PRODUCTS or weights.dtype != F32 or not weights.size:
        return False
    return bool(_MODERATE[0] <= max(weights.max(), -weights.min()) <= _MODERATE[1])
