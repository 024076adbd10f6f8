"""The algebra of indices against plain integers."""

import itertools

import numpy as np
import pytest

from sardonyx.symbolic import index
from sardonyx.symbolic.evaluate import Grid
from sardonyx.symbolic.guards import Guards


def combined(first, second, size):
    (a, a_value), (b, b_value), number = first, second, index.hint(size)
    return [
        (a * size + b, a_value * number + b_value),
        (a - b, a_value - b_value),
        (a // size, a_value // number),
        (a % size, a_value % number),
        (index.minimum(a, b), np.minimum(a_value, b_value)),
    ]


@pytest.mark.parametrize("case", range(10))
def test_simplification_keeps_values_and_bounds_hold(rng, case):
    for _ in range(150):
        guards = Guards()
        n, m = (guards.symbol(int(value)) for value in rng.integers(1, 6, 2))
        sizes = [1, 2, 3, 4, 6, n, m, n * m, 2 * n, n + 2, (m + 1) // 2]
        axes = [index.Axis(sizes[i]) for i in rng.integers(len(sizes), size=3)]
        grid = Grid(axes)
        pool = [(x, grid.index(x)) for x in (*axes, -3, 5, n)]
        for _ in range(8):
            size = sizes[rng.integers(len(sizes))]
            x, value = combined(*(pool[i] for i in rng.integers(len(pool), size=2)), size)[rng.integers(5)]
            low, high = index.bounds(x)
            assert np.all((grid.index(x) == value) & (low <= value) & (value <= high)), x
            assert not index.surely_less(x, size) or np.all(value < index.hint(size)), x
            pool.append((x, value))


def test_reshaping_there_and_back_leaves_no_division():
    guards = Guards()
    height, width = guards.symbol(5), guards.symbol(7)
    shape = (3, (height + 1) // 2, width, 4)
    axes, strides = tuple(map(index.Axis, shape)), index.dense_strides(shape)
    assert index.unflatten(index.flatten(axes, strides), shape) == axes
    position = index.Axis(index.product(shape))
    assert index.flatten(index.unflatten(position, shape), strides) == position


def test_strided_sizes_reach_one_form():
    size = Guards().symbol(520)
    halved = itertools.accumulate([size, 2, 2, 2], lambda n, stride: (n - 1) // stride + 1)
    assert list(halved)[-1] == (size + 7) // 8
