"""The host functions that draw a random operator's numbers."""

import numpy as np

from ..errors import InvalidArgument
from .randomness import Stream


def draw(shape: np.ndarray, *, kind: str, stream: Stream) -> np.ndarray:
    return np.asarray(getattr(stream.generator(), kind)(tuple(shape)))


def draw_classes(logits: np.ndarray, *, count: int, stream: Stream) -> np.ndarray:
    """Draw `count` classes for each row of log-probabilities. One that is not finite is never drawn."""
    rows, classes = logits.shape
    logits = np.where(np.isfinite(logits), logits.astype(np.float64), -np.inf)
    peaks = logits.max(axis=1, keepdims=True, initial=-np.inf)
    if np.isinf(peaks).any():
        raise InvalidArgument("each row needs a class whose log-probability is finite")
    totals = np.cumsum(np.exp(logits - peaks), axis=1)
    targets = stream.generator().random((rows, count)) * totals[:, -1:].reshape(rows, 1)
    # Complex numbers sort by their real part first, so one search serves all rows.
    row = np.arange(rows)[:, None]
    return np.searchsorted((row + 1j * totals).ravel(), row + 1j * targets, side="right") - row * classes


def shape_of(x: np.ndarray) -> np.ndarray:
    """Returns a tensor with the shape of one that generated code cannot hold."""
    return np.zeros(x.shape, bool)
