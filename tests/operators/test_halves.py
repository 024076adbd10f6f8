"""16-bit floats: who sees their rounding, and how they are converted."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from onnx import TensorProto
from support import node, run

from sardonyx.processors.target import host_targets

OBSERVERS = {
    "IsInf": ("s", np.isinf),
    "Sign": ("s", np.sign),
    "Floor": ("s", np.floor),
    "Ceil": ("s", np.ceil),
    "Round": ("s", np.rint),
    "Equal": ("s rounded", lambda s: s == s),
    "Less": ("s rounded", lambda s: s < s),
    "LessOrEqual": ("s rounded", lambda s: s <= s),
    "Greater": ("s rounded", lambda s: s > s),
    "GreaterOrEqual": ("s rounded", lambda s: s >= s),
    "ThresholdedRelu": ("s", lambda s: np.where(s > 1, s, 0)),
    "ArgMax": ("s", lambda s: s.argmax(keepdims=True)),
}


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
@pytest.mark.parametrize("name", OBSERVERS)
def test_an_operator_with_jumps_sees_the_rounded_value(name, dtype, rng):
    a, b = (np.concatenate([[300, 400, 1e-4], rng.uniform(0, 9, 5000)]).astype(dtype) for _ in range(2))
    with np.errstate(over="ignore"):
        rounded = a * b
    inputs, function = OBSERVERS[name]
    [y] = run([node("Mul", "a b", "s"), node(name, inputs)], {"a": a, "b": b, "rounded": rounded}, opset=22)
    np.testing.assert_array_equal(y.astype(np.float32), function(rounded.astype(np.float32)))


@pytest.mark.parametrize("name", host_targets())
def test_every_target_converts_every_float16(name, monkeypatch, rng):
    monkeypatch.setenv("SARDONYX_TARGET", name)
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    exact = halves.astype(np.float32)
    with np.errstate(all="ignore"):
        ties = np.append((exact[1:] + exact[:-1]) / 2, np.float32([65520, 1e38, 1e-40]))
        singles = np.concatenate([exact, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
        narrowed = singles.astype(np.float16)
    for x, to, expected in (halves, TensorProto.FLOAT, exact), (singles, TensorProto.FLOAT16, narrowed):
        [y] = run([node("Cast", "x", to=to)], {"x": x})
        numbers = ~np.isnan(expected)
        assert y[numbers].tobytes() == expected[numbers].tobytes()
        assert np.isnan(y[~numbers]).all()

    x, w = (rng.integers(-2000, 2000, shape).astype(np.float32) / 1024 for shape in ((8, 256), (256, 256)))
    np.testing.assert_allclose(run([node("MatMul", "x w")], {"x": x}, {"w": w})[0], x @ w, atol=1e-3)
