"""The algebra of Winograd's F(m, r): m outputs of an r-tap filter from n = m + r - 1 products.

Both polynomials are evaluated at a few points and at infinity, multiplied there, and interpolated.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ....llvm.values import Value

# For each n: zero, then pairs of opposite points, whose rows share their sums. These keep the rounding error lowest.
_POINTS = {4: (0, 1, -1), 6: (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2), 8: (0, 1, -1, 2, -2, 1 / 2, -1 / 2)}
_WHOLE_POINTS = {4: (0, 1, -1), 6: (0, 1, -1, 2, -2)}
_GAINS = {1: 1, 4: 2, 6: 24}  # These make the weights' factors whole.
PRODUCT_COUNTS = tuple(_POINTS)


@dataclass(frozen=True)
class Transform:
    """F(1, 1) leaves an axis as it is. A `whole` one needs only integers, and gives `gain` times its outputs."""

    m: int = 1
    r: int = 1
    whole: bool = False
    phases: int = 1  # A filter with this stride is as many plain ones, each over its own taps and inputs.

    @property
    def n(self) -> int:
        return self.m + self.r - 1

    @property
    def gain(self) -> int:
        return _GAINS[self.n] if self.whole else 1

    @property
    def _late_gain(self) -> int:
        """The last product's factor has no room in int16 for this part of its gain."""
        return 4 if self.gain == 24 else 1

    @property
    def _points(self) -> tuple[float, ...]:
        return (_WHOLE_POINTS if self.whole else _POINTS)[self.n]

    @functools.cached_property
    def for_weights(self) -> np.ndarray:
        """This (n, r) matrix turns taps into factors."""
        if self.n == 1:
            return np.ones((1, 1))
        points = np.array(self._points, np.float64)
        norms = np.array([np.prod(point - np.delete(points, j)) for j, point in enumerate(points)])
        finite = np.vander(points, self.r, increasing=True) * self.gain / norms[:, None]
        return np.vstack([finite, np.eye(self.r)[-1] * self.gain / self._late_gain])

    def forward(self, values: Sequence[Value]) -> list[Value]:
        """Turns n inputs into n factors."""
        results = []
        for row in _for_inputs(self._points):
            halves = [_signed_sum(list(zip(row[parity::2], values[parity::2], strict=True))) for parity in (0, 1)]
            results.append(_weighted_sum([half for half in halves if half]))
        return results

    def backward(self, values: Sequence[Value]) -> list[Value]:
        """Turns n products into m outputs."""
        results, points = [], self._points
        for power in range(self.m):
            pairs = [(points[j] ** power, values[j], values[j + 1]) for j in range(1, self.n - 1, 2)]
            terms = [(factor, a - b if power % 2 else a + b) for factor, a, b in pairs]
            ends = (power == 0, values[0]), ((power == self.m - 1) * self._late_gain, values[-1])
            results.append(_weighted_sum([*ends, *terms]))
        return results

    def spread(self, taps: Sequence[Value], scales: np.ndarray) -> list[Value]:
        """Turns r taps into n factors, each times its scale."""
        return [_weighted_sum(list(zip(row, taps, strict=True))) for row in self.for_weights * scales[:, None]]


@functools.cache
def _for_inputs(points: tuple[float, ...]) -> list[list[float]]:
    rows = [np.append(np.poly(np.delete(points, j))[::-1], 0) for j in range(len(points))]
    return list(np.round([*rows, np.poly(points)[::-1]], 12).tolist())


def _signed_sum(terms: list[tuple[float, Value]]) -> tuple[float, Value] | None:
    """Returns a factor and a sum. Opposite points get the same sum, so that it is computed once."""
    terms = [term for term in terms if term[0]]
    if not terms:
        return None
    factor = terms[-1][0]
    return factor, _weighted_sum([(round(weight / factor, 10), value) for weight, value in terms])


def _weighted_sum(terms: list[tuple[float, Value]]) -> Value:
    (factor, first), *rest = sorted((term for term in terms if term[0]), key=lambda term: term[0] != 1)

    def add(total: Value, term: tuple[float, Value]) -> Value:
        weight, value = term
        return total + value if weight == 1 else total - value if weight == -1 else value.fma(weight, total)

    return functools.reduce(add, rest, first if factor == 1 else first * factor)
