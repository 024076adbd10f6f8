"""The host functions that draw a random operator's numbers."""

from typing import Any, override

import numpy as np

from ..errors import InvalidArgument
from . import randomness


class Stream:
    """One node's numbers. With a seed, each run continues the stream, and each session starts it again."""

    def __init__(self, seed: float | None) -> None:
        self._seed = seed
        self._own = None if seed is None else np.random.RandomState(int(np.nan_to_num(seed)) % 2**32)

    @override
    def __reduce__(self) -> tuple[Any, ...]:
        return Stream, (self._seed,)  # a saved program starts from the beginning

    def generator(self) -> np.random.RandomState | np.random.Generator:
        return self._own or randomness.generator()


def draw(shape: np.ndarray, *, kind: str, stream: Stream) -> np.ndarray:
    return np.asarray(getattr(stream.generator(), kind)(tuple(shape)))


def draw_classes(logits: np.ndarray, *, count: int, stream: Stream) -> np.ndarray:
    """`count` classes for each row of log-probabilities. One that is not finite is never drawn."""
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
    """A tensor with the shape of one that generated code cannot hold."""
    return np.zeros(x.shape, bool)
