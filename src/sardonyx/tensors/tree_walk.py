"""The leaf that each row reaches in each of many decision trees."""

import numpy as np

from ..symbolic.dtypes import I32
from .tensor import Tensor

_RECORD_WORDS = 8


class TreeWalk(Tensor):
    """The (rows, trees) numbers of leaves, counted from node `first_leaf`. The caller has checked that walks end.

    A node compares one feature of `x` (rows, features) with its threshold. Its four `successors` are for a value that
    is below, at or above the threshold, or is NaN. A leaf is its own successor.
    """

    def __init__(
        self,
        x: Tensor,
        roots: np.ndarray,
        features: np.ndarray,
        thresholds: np.ndarray,
        successors: np.ndarray,
        first_leaf: int,
    ) -> None:
        super().__init__((x.shape[0], len(roots)), I32)
        self.sources, self.roots, self.first_leaf = (x,), roots.astype(I32), first_leaf
        # If a threshold has to be rounded down to the type of `x`, a value that equals it counts as below.
        with np.errstate(over="ignore"):
            limits = thresholds.astype(x.dtype)
        limits = np.where(limits > thresholds, np.nextafter(limits, x.dtype.type(-np.inf)), limits)
        successors = np.where((limits < thresholds)[:, None], successors[:, [0, 0, 2, 3]], successors)
        # A node's threshold, successors and feature form one record, so that a step touches one cache line.
        words = [limits.view(I32).reshape(len(limits), -1), successors.astype(I32), features.astype(I32)[:, None]]
        self.records = np.pad(np.hstack(words), [(0, 0), (0, _RECORD_WORDS - 5 - x.dtype.itemsize // 4)])
