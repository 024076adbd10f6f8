"""Operators that keep some elements, so that the size of their result depends on the data."""

import math

import numpy as np

from ...errors import axis_of, require
from ...symbolic.dtypes import BF16, F32, I64, STRING
from ..operands import item
from ..registry import op


@op("Compress", since=9, host=True)
def compress(x: np.ndarray, condition: np.ndarray, *, axis: int | None = None) -> np.ndarray:
    x, axis = (x.ravel(), 0) if axis is None else (x, axis_of(axis, x.ndim))
    require(condition.ndim == 1, f"the condition must have rank 1, not {condition.ndim}")
    return np.compress(condition[: x.shape[axis]], x, axis)


@op("NonZero", since=9, host=True)
def non_zero(x: np.ndarray) -> np.ndarray:
    present = x != "" if x.dtype == STRING else x.astype(bool, copy=False)  # NumPy searches bools fastest
    offsets = np.flatnonzero(present)
    if x.ndim == 0 or offsets.size == 0:
        return np.empty((x.ndim, offsets.size), I64)
    return np.array(np.unravel_index(offsets, x.shape) if x.ndim > 1 else [offsets], I64)


@op("Unique", since=11, host=True)
def unique(x: np.ndarray, *, axis: int | None = None, sorted: int = 1) -> tuple[np.ndarray, ...]:  # noqa: A002
    """Returns the distinct elements or slices, their first indices, the inverse mapping and their counts."""
    x, axis = (x.ravel(), 0) if axis is None else (x, axis_of(axis, x.ndim))
    keys = x.astype(F32) if x.dtype == BF16 else x
    if x.ndim > 1:  # slices are compared through the ranks of their elements, which serves strings and NaN too
        ranks = np.unique(keys, return_inverse=True)[1].reshape(x.shape)
        keys = np.moveaxis(ranks, axis, 0).reshape(x.shape[axis], x.size // max(x.shape[axis], 1))
    _, firsts, inverse, counts = np.unique(keys, True, True, True, axis=0 if x.ndim > 1 else None)
    if not sorted:
        order = np.argsort(firsts)
        firsts, inverse, counts = firsts[order], np.argsort(order)[inverse], counts[order]
    return x.take(firsts, axis), *(part.ravel().astype(I64) for part in (firsts, inverse, counts))


@op("NonMaxSuppression", since=10, host=True)
def non_max_suppression(
    boxes: np.ndarray,
    scores: np.ndarray,
    max_output_boxes_per_class: np.ndarray | None = None,
    iou_threshold: np.ndarray | None = None,
    score_threshold: np.ndarray | None = None,
    *,
    center_point_box: int = 0,
) -> np.ndarray:
    require(
        scores.ndim == 3 and boxes.shape == (scores.shape[0], scores.shape[2], 4),
        f"boxes of shape {list(boxes.shape)} do not fit scores of shape {list(scores.shape)}",
    )
    limit = 0 if max_output_boxes_per_class is None else item(max_output_boxes_per_class, "the number of boxes")
    overlap = 0 if iou_threshold is None else item(iou_threshold, "the IoU threshold")
    require(0 <= overlap <= 1, f"the IoU threshold must lie between 0 and 1, not {overlap}")
    limit = min(limit, scores.shape[2])
    if limit <= 0 or scores.size == 0:
        return np.empty((0, 3), I64)
    first, second = boxes.reshape(-1, 2, 2).transpose(1, 2, 0)
    if center_point_box:
        corners = np.concatenate([first - second / 2, first + second / 2])
    else:
        corners = np.concatenate([np.minimum(first, second), np.maximum(first, second)])

    least = None if score_threshold is None else item(score_threshold, "the score threshold")
    candidates = np.arange(scores.size) if least is None else np.flatnonzero(scores > least)
    candidates = candidates[np.lexsort((-scores.ravel()[candidates], candidates // scores.shape[2]))]
    batch, kind, box = np.unravel_index(candidates, scores.shape)
    chosen = _survivors(candidates // scores.shape[2], batch * scores.shape[2] + box, corners, limit, overlap)
    return np.stack([batch[chosen], kind[chosen], box[chosen]], axis=1).astype(I64)


def _survivors(groups: np.ndarray, boxes: np.ndarray, corners: np.ndarray, limit: int, overlap: float) -> np.ndarray:
    """Returns a mask of the candidates to keep. They come sorted by group, then best first; `boxes` index `corners`."""
    starts = np.searchsorted(groups, groups)
    ranks = np.arange(groups.size) - starts
    chosen, unsettled = np.zeros(groups.size, bool), np.ones(groups.size, bool)
    depth = 2 * limit
    # The best few of a group usually fill its quota. Only where they do not is it searched again, deeper.
    while (tried := np.flatnonzero(unsettled & (ranks < depth))).size:
        chosen[tried[_greedy(groups[tried], corners[:, boxes[tried]], limit, overlap)]] = True
        found, sizes = np.bincount(groups, chosen), np.bincount(groups)
        unsettled = ((found < limit) & (sizes > depth))[groups]
        depth *= 4
    return chosen


def _greedy(groups: np.ndarray, corners: np.ndarray, limit: int, overlap: float) -> np.ndarray:
    """In each round, every group keeps its best box and drops those that overlap it."""
    left = np.arange(groups.size)
    kept: list[np.ndarray] = []
    table = np.vstack([corners, math.prod(corners[2:] - corners[:2])])
    while left.size and len(kept) < limit:
        is_best = np.concatenate([[True], groups[1:] != groups[:-1]])
        kept.append(left[is_best])
        best = table[:, is_best]
        best = best if best.shape[1] == 1 else best[:, np.cumsum(is_best) - 1]
        sides = np.maximum(np.minimum(table[2:4], best[2:4]) - np.maximum(table[:2], best[:2]), 0)
        shared = sides[0] * sides[1]
        stays = ~(is_best | (shared / (table[4] + best[4] - shared) > overlap))
        left, groups, table = left[stays], groups[stays], table[:, stays]
    return np.concatenate(kept)
