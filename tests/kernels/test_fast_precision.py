"""Float32 products on the scaled int16 tile."""

import exact
import numpy as np
import pytest
from forcing import force_encoding, force_microkernels, force_winograd
from support import assert_close, labels, make_model, node, normal, session

from sardonyx.cpu.gemm.microkernels.scaled_int16 import ScaledInt16

pytestmark = pytest.mark.parametrize("target", ["avx512vnni", "avx2"], indirect=True)


@pytest.fixture
def wherever_possible(monkeypatch):
    force_microkernels(monkeypatch)


def error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def fast(nodes, inputs, weights, **options):
    return session(make_model(nodes, inputs, weights, **options), precision="fast")


@pytest.mark.parametrize(("depth", "columns"), [(1, 9), (65, 41), (256, 64), (700, 35), (1027, 130)])
@pytest.mark.usefixtures("wherever_possible")
def test_matmul(rng, monkeypatch, depth, columns):
    force_encoding(monkeypatch, rng.random() < 0.5)
    w = normal(rng, depth, columns)
    running = fast([node("MatMul", "x w")], {"x": normal(rng, 1, depth)}, {"w": w}, free=[0])
    for rows in 29, 1, 3:
        x = normal(rng, rows, depth)
        assert (depth > 1) * 1e-5 < error(running.run(None, {"x": x})[0], x.astype(float) @ w) < 3e-4


@pytest.mark.usefixtures("wherever_possible")
def test_each_row_and_column_keeps_its_own_digits(rng):
    sizes = np.float32([1e-25, 1e-18, 1e-7, 1, 1e9, 1e19, 1e25])
    x, w = normal(rng, 7, 300) * sizes[:, None], normal(rng, 300, 7) * sizes**0.25
    x, w = (
        np.vstack([x, w.T, np.eye(1, 300), np.zeros((1, 300))], dtype=np.float32),
        np.hstack([w, np.eye(300, 1)], dtype=np.float32),
    )
    [y] = fast([node("MatMul", "x w")], {"x": x}, {"w": w}).run(None, {"x": x})
    x, w = x.astype(float), w.astype(float)
    assert (np.abs(y - x @ w) <= 1e-4 * np.outer(np.linalg.norm(x, axis=1), np.linalg.norm(w, axis=0))).all()


@pytest.mark.usefixtures("wherever_possible")
def test_a_row_that_is_not_finite_harms_no_other(rng):
    x, w = normal(rng, 9, 64), normal(rng, 64, 40)
    x[2, 5], x[7, 60] = np.nan, np.inf
    [y] = fast([node("MatMul", "x w")], {"x": x}, {"w": w}).run(None, {"x": x})
    finite = np.isfinite(x).all(1)
    assert not np.isfinite(y[~finite]).any()
    assert_close(y[finite], x[finite] @ w, 3e-4)


@pytest.mark.parametrize(("group", "depth", "kernel"), [(1, 15, 5), (1, 75, 1), (1, 270, 3), (2, 40, 3)])
@pytest.mark.usefixtures("wherever_possible")
def test_convolution(rng, monkeypatch, group, depth, kernel):
    force_encoding(monkeypatch, rng.random() < 0.5)
    x, w, b = (
        normal(rng, 2, group * depth, 9, 11),
        normal(rng, group * 21, depth, kernel, kernel),
        normal(rng, group * 21),
    )
    attributes = {"group": group, "pads": rng.integers(0, 3, 4).tolist(), "strides": rng.integers(1, 3, 2).tolist()}
    [y] = fast([node("Conv", "x w b", **attributes)], {"x": x}, {"w": w, "b": b}).run(None, {"x": x})
    assert (group == 1) * 1e-5 < error(y, exact.conv(x, w, b, **attributes)) < 3e-4


@pytest.mark.parametrize(
    ("kernel", "number", "block"), [((3, 3), 5, None), ((3, 3), 5, 1), ((3, 3), 2, 2), ((7,), 1, 1)], ids=str
)
def test_winograd(rng, monkeypatch, kernel, number, block):
    force_winograd(monkeypatch, number, block, ScaledInt16)
    channels, filters = rng.integers(16, 150, 2)
    x, w = normal(rng, 1, channels, *[19] * len(kernel)), normal(rng, filters, channels, *kernel)
    running = fast([node("Conv", "x w")], {"x": x}, {"w": w})
    assert any("winograd" in label for label in labels(running, {"x": x}))
    clean = exact.conv(x, w)
    assert 1e-5 < error(running.run(None, {"x": x})[0], clean) < 1e-3
    for outlier in 1e8, np.nan:
        x.flat[x.size // 2 + 9] = outlier
        outside = exact.conv(x, w) == clean
        assert error(running.run(None, {"x": x})[0][outside], clean[outside]) < 1e-3


def test_only_layers_that_gain_lose_digits(rng):
    for depth, columns, gains in (3, 8, False), (512, 512, True):
        x, w = normal(rng, 64, depth), normal(rng, depth, columns)
        model = make_model([node("MatMul", "x w")], {"x": x}, {"w": w})
        results = (session(model, precision=precision).run(None, {"x": x})[0] for precision in ("exact", "fast"))
        assert np.array_equal(*results) != gains
