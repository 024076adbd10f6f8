"""Decides which sums may read denormals as zero. None of their terms then changes by more than 2**-116."""

import numpy as np

from ...processors.target import Target
from ...symbolic.dtypes import F32
from ...symbolic.index import Index, typical

_FEWEST_PRODUCTS = 1 << 20  # Fewer are soon done at any speed, and stay exact.
_MODERATE = 2.0**-26, 2.0**10  # Smaller weights may all be near the denormals, and larger ones magnify them.


def may_ignore(target: Target, outputs: Index, terms: int, weights: np.ndarray | None = None) -> bool:
    if not target.costs.slow_denormals or typical(outputs) * terms < _FEWEST_PRODUCTS:
        return False
    if weights is None:
        return True
    return weights.dtype == F32 and bool(_MODERATE[0] <= max(weights.max(), -weights.min()) <= _MODERATE[1])
