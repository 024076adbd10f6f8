"""What every measurement shares: interleaved rounds, and the form of a result."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np


class Finding(NamedTuple):
    field: str
    value: float
    how: str


def interleaved(trials: Sequence[Callable[[], float]], rounds: int) -> np.ndarray:
    """Returns the trials' results, with a row for each round. Taking turns spreads a host's slow spells over all."""
    return np.array([[trial() for trial in trials] for _ in range(rounds)])


def fastest(run: Callable[[], object], seconds: float = 0.005) -> float:
    """Returns the shortest time among as many runs as fit in `seconds`, after one that warms the caches."""
    run()
    times, end = [], time.perf_counter() + seconds
    while not times or time.perf_counter() < end:
        began = time.perf_counter()
        run()
        times.append(time.perf_counter() - began)
    return min(times)


def two_digits(value: float) -> float:
    """Rounds off the digits that would be noise. A difference of times that noise made negative becomes zero."""
    rounded = float(f"{max(value, 0):.2g}")
    return int(rounded) if rounded.is_integer() else rounded
