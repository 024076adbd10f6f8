"""Sums of 8-bit codes are exact on every target, even of the extreme codes that saturate narrower instructions."""

from dataclasses import replace

import exact
import numpy as np
import pytest
from forcing import force_direct, force_encoding, force_winograd, with_each_dot
from support import labels, make_model, node, run, session

from sardonyx.cpu.gemm.microkernels.int16_dot import Int16Dot
from sardonyx.cpu.scheduling import winograd

pytestmark = with_each_dot
BYTES = np.array([np.uint8, np.int8])


def codes(rng, dtype, *shape):
    limits = np.iinfo(dtype)
    anything = rng.integers(limits.min, limits.max + 1, shape)
    return np.where(rng.random(shape) < 0.5, limits.max, anything).astype(dtype)


@pytest.mark.parametrize("case", range(12))
def test_matmul(rng, monkeypatch, case):
    force_encoding(monkeypatch, rng.random() < 0.5)
    left, right = BYTES[[case % 2, case // 2 % 2 or case // 8]]
    m, k, n = rng.choice([1, 2, 7, 33, 130], 3)
    a, b, a_zero, b_zero = codes(rng, left, 2, k, m), codes(rng, right, k, n), codes(rng, left), codes(rng, right, n)
    if case >= 8:  # these fit in bytes, and halved they fit x86's saturating pairs
        b, b_zero = b // np.int8(1 + case // 10), b_zero * 0
    fed, constant = ({"b": b}, {}) if case in (1, 6) else ({}, {"b": b})
    nodes = [node("Transpose", "a", "t", perm=[0, 2, 1]), node("MatMulInteger", "t b az bz")]
    [y] = run(nodes, {"a": a, "az": a_zero, **fed}, {**constant, "bz": b_zero}, free=case % 3 == 0 or ())
    np.testing.assert_array_equal(
        y, (a.swapaxes(1, 2).astype(np.int32) - a_zero) @ (b.astype(np.int32) - b_zero), strict=True
    )


@pytest.mark.parametrize(
    ("group", "depth", "filters"), [(1, 3, 20), (1, 33, 41), (1, 64, 32), (19, 1, 1), (5, 4, 4), (3, 6, 5), (2, 3, 4)]
)
def test_convolution(rng, monkeypatch, group, depth, filters):
    force_encoding(monkeypatch, rng.random() < 0.5)
    force_direct(monkeypatch)
    dtype = rng.choice(BYTES)
    x, w, zero = codes(rng, dtype, 2, group * depth, 9, 31), codes(rng, np.int8, group * filters, depth, 3, 3), dtype(3)
    w //= np.int8(rng.integers(1, 3))
    attributes = {"group": group, "pads": rng.integers(0, 3, 4).tolist(), "strides": rng.integers(1, 3, 2).tolist()}
    fed, constant = ({"zero": zero}, {}) if rng.random() < 0.3 else ({}, {"zero": zero})
    [y] = run([node("ConvInteger", "x w zero", **attributes)], {"x": x, **fed}, {"w": w, **constant})
    np.testing.assert_array_equal(
        y, exact.conv(x.astype(np.int32) - zero, w, **attributes).astype(np.int32), strict=True
    )


@pytest.mark.parametrize(
    ("kernel", "number", "block"),
    [((3, 3), 5, None), ((3, 3), 5, 1), ((3, 3), 2, 2), ((3, 3), 3, None), ((7,), 1, 1)],
    ids=str,
)
def test_winograd_is_exact(rng, monkeypatch, kernel, number, block):
    force_winograd(monkeypatch, number, block, Int16Dot)
    dtype, (channels, filters), rank = rng.choice(BYTES), rng.integers(16, 70, 2), len(kernel)
    x, w = codes(rng, dtype, 2, channels, *rng.integers(13, 20, rank)), codes(rng, np.int8, filters, channels, *kernel)
    zero, attributes = codes(rng, dtype), {"pads": rng.integers(0, 3, 2 * rank).tolist(), "dilations": [2] * rank}
    running = session(make_model([node("ConvInteger", "x w zero", **attributes)], {"x": x}, {"w": w, "zero": zero}))
    assert any("winograd" in label for label in labels(running, {"x": x}))
    np.testing.assert_array_equal(
        running.run(None, {"x": x})[0], exact.conv(x.astype(np.int32) - zero, w, **attributes)
    )


@pytest.mark.parametrize("spread", [12, 22, 30, 45])
def test_weights_that_could_saturate_among_many_that_cannot(rng, monkeypatch, spread):
    force_direct(monkeypatch)
    w = rng.normal(0, spread, (43, 128, 2, 1)).clip(-128, 127).astype(np.int8)
    x = np.where(rng.random((1, 128, 6, 7)) < 0.9, 255, 0).astype(np.uint8)
    np.testing.assert_array_equal(run([node("ConvInteger", "x w")], {"x": x}, {"w": w})[0], exact.conv(x, w))


def test_sums_too_large_for_a_transform_stay_exact(monkeypatch):
    def largest_first(*given, variants=winograd.variants):
        return (replace(x, cycles=-np.prod([t.n for t in x.transforms])) for x in variants(*given))

    monkeypatch.setattr(winograd, "variants", largest_first)
    x, w = np.full((1, 128, 8, 8), 255, np.uint8), np.full((16, 128, 3, 3), -128, np.int8)
    [y] = run([node("ConvInteger", "x w")], {"x": x}, {"w": w})
    np.testing.assert_array_equal(y, np.full((1, 16, 6, 6), -255 * 128 * 128 * 9))


@pytest.mark.parametrize("dtype", BYTES)
def test_pooling(rng, dtype):
    x = rng.integers(0, 256, (2, 70, 9, 8)).astype(dtype)
    [y] = run([node("MaxPool", "x", kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)], {"x": x})
    taps = [view for _, view in exact.windows(x, (3, 3), (2, 2), (1, 1), [1] * 4, np.nan)]
    np.testing.assert_array_equal(y, np.nanmax(taps, 0).astype(dtype), strict=True)
