"""Float32 products by Winograd's inner product, which must be about as accurate as plain sums."""

import exact
import numpy as np
import pytest
from forcing import force_costs, force_encoding, force_microkernels, force_winograd
from support import assert_close, labels, make_model, node, normal, session

from sardonyx.cpu.gemm.conditioning import examine
from sardonyx.cpu.gemm.microkernels.fast_inner_product import FastInnerProduct

pytestmark = pytest.mark.parametrize("target", ["avx512", "avx2"], indirect=True)


@pytest.fixture(autouse=True)
def _wherever_possible(target, monkeypatch):
    force_costs(monkeypatch, spare_adders=True)
    force_microkernels(monkeypatch)


def product(x, w, optimize=True):
    return session(make_model([node("MatMul", "x w")], {"x": x}, {"w": w}), optimize=optimize).run(None, {"x": x})[0]


def error(y, x, w):
    """The largest, as a share of each sum's terms."""
    x, w = x.astype(float), w.astype(float)
    return (np.abs(y - x @ w) / np.maximum(np.abs(x) @ np.abs(w), 1e-300)).max()


@pytest.mark.parametrize(
    ("depth", "columns", "bits"), [(65, 41, 32), (256, 64, 32), (301, 230, 32), (1027, 130, 32), (301, 230, 16)]
)
def test_any_number_of_rows(rng, monkeypatch, depth, columns, bits):
    force_encoding(monkeypatch, rng.random() < 0.5)
    w = (normal(rng, depth, columns).view(np.int32) & -1 << 32 - bits).view(np.float32)
    model = make_model([node("MatMul", "x w")], {"x": normal(rng, 1, depth)}, {"w": w}, free=[0])
    running = session(model)
    for rows in 29, 1, 3, 4:
        x = normal(rng, rows, depth)
        assert error(running.run(None, {"x": x})[0], x, w) < 5e-7
    assert not np.array_equal(running.run(None, {"x": x})[0], session(model, optimize=False).run(None, {"x": x})[0])


@pytest.mark.parametrize("free", [(), [0]])
def test_rows_in_bands(rng, monkeypatch, free):
    force_encoding(monkeypatch, True)
    x, w = normal(rng, 1201, 70), normal(rng, 70, 50)
    running = session(make_model([node("MatMul", "x w")], {"x": x}, {"w": w}, free=free))
    assert not any("encode" in label for label in labels(running, {"x": x}))
    for given in [x, x[:4], x[:101]] if free else [x]:
        assert error(running.run(None, {"x": given})[0], given, w) < 5e-7


@pytest.mark.parametrize("kind", ["positive", "constant", "rows", "columns", "steps", "outliers", "ignored", "zero"])
def test_awkward_scales_cost_few_digits(rng, kind):
    x, w = normal(rng, 20, 1024), normal(rng, 1024, 48)
    match kind:
        case "positive":
            x, w = np.abs(x), np.abs(w)
        case "constant":
            x[:] = 0.1
        case "rows":
            x *= np.logspace(-30, 30, 20, dtype=np.float32)[:, None]
        case "columns":
            w *= np.logspace(-9, 9, 48, dtype=np.float32)
        case "steps":
            sizes = rng.permutation(np.logspace(-6, 6, 1024, dtype=np.float32))
            x, w = x * sizes, w / sizes[:, None]
        case "outliers":
            x[:, 7] *= 1e4
        case "ignored":
            x[:, 7], w[7] = 1e30, 0
        case "zero":
            x[3], w[:, 13] = 0, 0
    assert examine(w[None]) is not None
    plain = product(x, w, optimize=False)
    distances = [
        np.linalg.norm((y - x.astype(float) @ w) / (np.abs(x).astype(float) @ np.abs(w) + 1e-300))
        for y in (product(x, w), plain)
    ]
    assert distances[0] < 4 * distances[1]


def test_rows_that_are_not_finite_come_out_as_plain_sums_do(rng):
    x, w = normal(rng, 23, 64), normal(rng, 64, 40)
    x[2, 5], x[7, 60], x[22, 0], x[22, 1] = np.nan, np.inf, -np.inf, np.inf
    assert_close(product(x, w), product(x, w, optimize=False))


@pytest.mark.parametrize("kind", ["selecting", "triangular", "blocks", "whole", "repeated", "infinite"])
def test_weights_with_structure_are_summed_plainly(rng, kind):
    x, w = normal(rng, 20, 64) * np.logspace(-6, 6, 64, dtype=np.float32), normal(rng, 64, 64)
    w = {
        "selecting": w * np.eye(64),
        "triangular": np.triu(w),
        "blocks": w * np.kron(np.eye(2), np.ones((32, 32))),
        "whole": np.rint(100 * w),
        "repeated": np.tile(w[:, :8], 8),
        "infinite": np.where(np.eye(64), np.inf, w),
    }[kind].astype(np.float32)
    np.testing.assert_array_equal(product(x, w), product(x, w, optimize=False))


@pytest.mark.parametrize(("depth", "kernel"), [(13, 5), (75, 1), (70, 3)])
def test_convolution(rng, monkeypatch, depth, kernel):
    force_encoding(monkeypatch, rng.random() < 0.5)
    x, w, b = normal(rng, 2, depth, 9, 11), normal(rng, 37, depth, kernel, kernel), normal(rng, 37)
    attributes = {"pads": rng.integers(0, 3, 4).tolist(), "strides": rng.integers(1, 3, 2).tolist()}
    [y] = session(make_model([node("Conv", "x w b", **attributes)], {"x": x}, {"w": w, "b": b})).run(None, {"x": x})
    assert_close(y, exact.conv(x, w, b, **attributes), 2e-6)


@pytest.mark.parametrize(("kernel", "number", "block"), [((3, 3), 7, None), ((3, 3), 7, 1), ((7,), 1, 1)], ids=str)
def test_winograd(rng, monkeypatch, kernel, number, block):
    force_winograd(monkeypatch, number, block, FastInnerProduct)
    channels, filters = rng.integers(16, 90, 2)
    x, w = normal(rng, 1, channels, *[19] * len(kernel)), normal(rng, filters, channels, *kernel)
    w *= np.logspace(-1, 1, channels, dtype=np.float32).reshape(-1, *[1] * len(kernel))
    running, clean = session(make_model([node("Conv", "x w")], {"x": x}, {"w": w})), exact.conv(x, w)
    assert_close(running.run(None, {"x": x})[0], clean, 1e-5)
    for outlier in 1e12, np.inf:
        x.flat[x.size // 2 + 9] = outlier
        [y], expected = running.run(None, {"x": x}), exact.conv(x, w)
        for part in expected == clean, expected != clean:
            assert_close(y[part], expected[part], 1e-5)


def test_a_failing_row_changes_no_row_of_another_tile(rng):
    """Or two tasks would race to write different bits. No tile's height divides these rows."""
    x, w = normal(rng, 23, 96), normal(rng, 96, 48)
    running = session(make_model([node("MatMul", "x w")], {"x": x}, {"w": w}))
    [schedule] = [timing.schedule for timing in running.profile_kernels({"x": x}) if "matmul" in timing.label]
    whole = 23 - 23 % int(schedule.removeprefix("tile=")[0])
    [y], x[-1, 1:] = running.run(None, {"x": x}), 0
    np.testing.assert_array_equal(running.run(None, {"x": x})[0][:whole], y[:whole])
