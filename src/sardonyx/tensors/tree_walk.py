"""The leaf that each row reaches in each of many decision trees."""

from __future__ import annotations

import numpy as np

from ..symbolic.dtypes import I32
from .tensor import Tensor

_RECORD_WORDS = 8


class TreeWalk(Tensor):
    """(rows, trees) of leaves, counted from node `first_leaf`. The caller has checked that every walk ends.

    A node compares its feature of `x` (rows, features) with its threshold. Of its four `successors` it takes the one
    for a value that is below, at or above the threshold, or is NaN. A leaf's successors are itself.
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
        # In the type of `x`, a threshold that has to be rounded down is no longer one that a value can be at.
        with np.errstate(over="ignore"):
            limits = thresholds.astype(x.dtype)
        limits = np.where(limits > thresholds, np.nextafter(limits, x.dtype.type(-np.inf)), limits)
        successors = np.where((limits < thresholds)[:, None], successors[:, [0, 0, 2, 3]], successors)
        # One record for each node, of threshold, successors and feature: a step touches one cache line.
        words = [limits.view(I32).reshape(len(limits), -1), successors.astype(I32), features.astype(I32)[:, None]]
        self.records = np.pad(np.hstack(words), [(0, 0), (0, _RECORD_WORDS - 5 - x.dtype.itemsize // 4)])
