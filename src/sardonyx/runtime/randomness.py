"""Streams of random numbers. What a run draws does not depend on which variants had to be compiled for it."""

import heapq
import itertools
import math
from contextvars import ContextVar
from typing import Any, override

import numpy as np


class Stream:
    """Draws are numbered in turn, and each has its own generator. Without a seed, the process's stream is used."""

    def __init__(self, seed: float | None) -> None:
        self.seed = seed
        self._turns = itertools.count()
        self._returned: list[int] = []

    @override
    def __reduce__(self) -> tuple[Any, ...]:
        return Stream, (self.seed,)  # A saved program starts from the first turn.

    def generator(self) -> np.random.RandomState | np.random.Generator:
        if self.seed is None:
            return np.random.default_rng() if _process is None else _process.generator()
        try:
            turn = heapq.heappop(self._returned)
        except IndexError:
            turn = next(self._turns)
        if (taken := _taken.get()) is not None:
            taken.append((self._returned, turn))
        seed = int(self.seed) % 2**64 if math.isfinite(self.seed) else 0
        # The standard's tests expect the first numbers of NumPy's old generator.
        return np.random.default_rng([turn, seed]) if turn or self is _process else np.random.RandomState(seed % 2**32)


class Attempt:
    """A run of a variant. If that turns out not to fit, by raising `refusal`, its turns go back to their streams."""

    def __init__(self, refusal: type[Exception]) -> None:
        self._refusal = refusal
        self._taken: list[tuple[list[int], int]] = []

    def __enter__(self) -> None:
        self._token = _taken.set(self._taken)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        _taken.reset(self._token)
        if kind is self._refusal:
            for returned, turn in self._taken:
                heapq.heappush(returned, turn)
        elif (outer := _taken.get()) is not None:
            outer += self._taken


_taken: ContextVar[list[tuple[list[int], int]] | None] = ContextVar("taken", default=None)
_process: Stream | None = None


def set_seed(seed: int) -> None:
    """Make random operators without a `seed` attribute repeat themselves."""
    global _process
    _process = Stream(seed)
