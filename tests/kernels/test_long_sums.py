"""Sums of many positive terms, in a session that saw a tiny input first."""

import numpy as np
import pytest
from support import make_model, node, normal, session


def after_a_tiny_input(nodes, x, weights=None, free=True):
    tiny = x[tuple(slice(2 if free is True or axis in free else None) for axis in range(x.ndim))].copy()
    running = session(make_model(nodes, {"x": tiny}, weights, free=free))
    running.run(None, {"x": tiny})
    return running.run(None, {"x": x})[0]


@pytest.mark.parametrize("operator", ["ReduceSum", "ReduceMean", "ReduceSumSquare"])
@pytest.mark.parametrize(
    ("shape", "axes"), [((3, 400_001), [1]), ((300_001, 5), [0]), ((700, 3, 600), [0, 2]), ((200_000, 2, 3), [0, 2])]
)
def test_reductions(operator, shape, axes):
    x = np.full(shape, 0.1, np.float32)
    y = after_a_tiny_input([node(operator, "x axes")], x, {"axes": axes})
    terms = x.astype(float) ** (1 + (operator == "ReduceSumSquare"))
    np.testing.assert_allclose(y, (np.mean if "Mean" in operator else np.sum)(terms, tuple(axes), keepdims=True), 3e-6)


@pytest.mark.parametrize("rows", [511, 513, 200_001])
def test_a_product_over_a_free_depth(rng, rows):
    x = rng.random((rows, 19), np.float32)
    x[:, 0], x[rows // 3, 1] = 0.1, np.inf
    y = after_a_tiny_input([node("Transpose", "x", "t"), node("MatMul", "t x")], x, free=[0])
    np.testing.assert_allclose(y, x.T.astype(float) @ x, 1e-5)


@pytest.mark.parametrize(("channels", "taps"), [(100_003, 1), (64, 1500)])
def test_a_product_with_deep_weights(rng, channels, taps):
    x, w = np.full((2, channels, taps + 5), 0.1, np.float32), 1 + normal(rng, 5, channels, taps) / 100
    y = after_a_tiny_input([node("Conv", "x w")], x, {"w": w}, free=[0])
    np.testing.assert_allclose(y, np.broadcast_to(w.sum((1, 2), float)[:, None] * x.flat[0], y.shape), 1e-5)
