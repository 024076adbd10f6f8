"""The algebra of Winograd's F(m, 3): m outputs of a 3-tap filter from m + 2 products.

Both polynomials are evaluated at a few points and at infinity, multiplied there, and interpolated.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from .values import Value

# Zero, then pairs of opposite points, whose rows share their sums. These keep the rounding error lowest.
_POINTS = {2: (0, 1, -1), 4: (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2), 6: (0, 1, -1, 2, -2, 1 / 2, -1 / 2)}
SIZES = tuple(_POINTS)


class Transforms:
    def __init__(self, m: int) -> None:
        self.m, self.n = m, m + 2
        self._points = points = np.array(_POINTS[m], np.float64)
        others = [np.delete(points, j) for j in range(len(points))]
        norms = np.array([np.prod(point - rest) for point, rest in zip(points, others, strict=True)])
        self._inputs = np.round([*(np.append(np.poly(rest)[::-1], 0) for rest in others), np.poly(points)[::-1]], 12)
        self.weights = np.vstack([np.vander(points, 3, increasing=True) / norms[:, None], [0, 0, 1]])
        self._norms = norms

    def forward(self, values: Sequence[Value]) -> list[Value]:
        """n inputs to n factors."""
        results = []
        for row in self._inputs:
            halves = [_signed_sum(list(zip(row[parity::2], values[parity::2], strict=True))) for parity in (0, 1)]
            results.append(_weighted_sum([half for half in halves if half]))
        return results

    def backward(self, values: Sequence[Value]) -> list[Value]:
        """n products to m outputs."""
        results = []
        for power in range(self.m):
            pairs = range(1, self.n - 1, 2)
            terms = [
                (self._points[j] ** power, values[j] - values[j + 1] if power % 2 else values[j] + values[j + 1])
                for j in pairs
            ]
            results.append(
                _weighted_sum([(float(power == 0), values[0]), (float(power == self.m - 1), values[-1]), *terms])
            )
        return results

    def taps(self, values: Sequence[Value]) -> list[Value]:
        """The filter back from the transformed weights numbered `telling`."""
        at_zero, at_point, at_opposite, at_infinity = values
        return [
            at_zero * self._norms[0],
            (at_point - at_opposite) * (self._norms[1] / (2 * self._points[1])),
            at_infinity,
        ]

    @property
    def telling(self) -> tuple[int, ...]:
        return 0, 1, 2, self.n - 1


def _signed_sum(terms: list[tuple[float, Value]]) -> tuple[float, Value] | None:
    """A factor and a sum that is the same for opposite points, so that it is computed once."""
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
