import math

import numpy as np
import pytest
from support import node, run

FUNCTIONS = {
    "Exp": (np.exp, 2),
    "Log": (np.log, 2),
    "Tanh": (np.tanh, 4),
    "Erf": (np.vectorize(math.erf), 4),
    "Sin": (np.sin, 3),
    "Cos": (np.cos, 3),
    "Softplus": (lambda x: np.logaddexp(x, 0), 5),
    "Sigmoid": (lambda x: 1 / (1 + np.exp(-x)), 4),
    "Mish": (lambda x: x * np.tanh(np.logaddexp(x, 0)), 6),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_units_in_the_last_place_over_the_whole_range(rng, name):
    function, units = FUNCTIONS[name]
    everywhere = np.arange(0, 2**32, 20011, np.int64).astype(np.uint32).view(np.float32)
    special = np.float32([0, -0.0, np.inf, -np.inf, np.nan, 88.72, 88.73, -103.9, 1, 1e-45])
    x = np.concatenate([everywhere, special, rng.uniform(-12, 12, 100_000).astype(np.float32)])
    [y] = run([node(name, "x")], {"x": x})
    with np.errstate(all="ignore"):
        expected = function(x.astype(np.float64))
        rounded = expected.astype(np.float32)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(y[~finite], rounded[~finite])
    floor = 1e-43 if name == "Mish" else 0  # x times a denormal
    error = np.maximum(np.abs(y[finite] - expected[finite]) - floor, 0) / np.spacing(np.abs(rounded[finite]))
    assert error.max() <= units, x[finite][error.argmax()]


@pytest.mark.usefixtures("target")
def test_probabilities_reach_the_denormals():
    gaps = np.append(np.linspace(80, 110, 3000, dtype=np.float32), np.float32([1e4, 3e38, np.inf]))
    expected = np.exp(-gaps.astype(np.float64))
    [softmax] = run([node("Softmax", "x")], {"x": np.stack([np.zeros_like(gaps), -gaps], 1)})
    for y in softmax[:, 1], run([node("Sigmoid", "x")], {"x": -gaps})[0]:
        np.testing.assert_allclose(y.astype(np.float64), expected, rtol=1e-6, atol=2.0**-149)
        assert not y[-3:].any()
