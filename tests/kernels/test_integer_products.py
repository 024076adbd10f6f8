"""Sums of 8-bit codes are exact on every target, even of the extreme codes that saturate narrower instructions."""

import exact
import numpy as np
import pytest
from support import node, run


def codes(rng, dtype, *shape):
    limits = np.iinfo(dtype)
    anything = rng.integers(limits.min, limits.max + 1, shape)
    return np.where(rng.random(shape) < 0.5, limits.max, anything).astype(dtype)


@pytest.mark.parametrize("case", range(8))
def test_matmul(rng, case):
    left, right = np.array([np.uint8, np.int8])[[case % 2, case // 2 % 2]]
    m, k, n = rng.choice([1, 2, 7, 33, 130], 3)
    a, b, a_zero, b_zero = codes(rng, left, 2, k, m), codes(rng, right, k, n), codes(rng, left), codes(rng, right, n)
    nodes = [node("Transpose", "a", "t", perm=[0, 2, 1]), node("MatMulInteger", "t b az bz")]
    [y] = run(nodes, {"a": a, "az": a_zero}, {"b": b, "bz": b_zero}, free=case >= 4 or ())
    np.testing.assert_array_equal(
        y, (a.swapaxes(1, 2).astype(np.int32) - a_zero) @ (b.astype(np.int32) - b_zero), strict=True
    )


@pytest.mark.parametrize(
    ("group", "depth", "filters"), [(1, 3, 20), (1, 33, 41), (1, 64, 32), (19, 1, 1), (3, 6, 5), (2, 3, 4)]
)
def test_convolution(rng, group, depth, filters):
    x, w, zero = (
        codes(rng, np.uint8, 2, group * depth, 9, 31),
        codes(rng, np.int8, group * filters, depth, 3, 3),
        np.uint8(3),
    )
    attributes = {"group": group, "pads": rng.integers(0, 3, 4).tolist(), "strides": rng.integers(1, 3, 2).tolist()}
    [y] = run([node("ConvInteger", "x w zero", **attributes)], {"x": x}, {"w": w, "zero": zero})
    np.testing.assert_array_equal(y, exact.conv(x.astype(np.int32) - zero, w, **attributes))
