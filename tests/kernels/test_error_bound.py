"""The contract of every fast algorithm, against float64, on weights and data with structure."""

import exact
import numpy as np
import pytest
from forcing import force_costs, force_encoding, force_microkernels, force_winograd
from support import labels, make_model, node, normal, session

from sardonyx.cpu.gemm.microkernels.fast_inner_product import FastInnerProduct
from sardonyx.cpu.gemm.microkernels.scaled_int16 import ScaledInt16
from sardonyx.cpu.gemm.tile import Microkernel

ROUNDINGS = 512  # This is the multiple that docs/precision.md states.
EPS = {"exact": 2.0**-24, "fast": 2.0**-15}
C = 64

pytestmark = pytest.mark.parametrize("target", ["avx512vnni", "avx2"], indirect=True)


def winograd(number, block, kind=Microkernel, kernel=(3, 3), precision="exact", attributes=None, **forced):
    return lambda patch: force_winograd(patch, number, block, kind, **forced), kernel, precision, attributes or {}


ALGORITHMS = {
    "winograd in one task": winograd(7, 2, attributes={"pads": [1] * 4}),
    "winograd in stages": winograd(7, None, FastInnerProduct, attributes={"pads": [2] * 4, "dilations": [2, 2]}),
    "winograd expanding": winograd(7, None, FastInnerProduct, expands=True),
    "winograd in pieces": winograd(2, 1, kernel=(11,)),
    "winograd strided": winograd(7, None, attributes={"strides": [2, 2]}),
    "winograd in int16": winograd(5, 1, ScaledInt16, precision="fast"),
    "inner product": (force_microkernels, (1,), "exact", {}),
    "inner product of windows": (force_microkernels, (3,), "exact", {"pads": [1, 1]}),
    "int16": (force_microkernels, (1,), "fast", {}),
}


def along(values, axis, like):
    return np.reshape(values, [-1 if n == axis else 1 for n in range(like.ndim)])


def weights_of_each_kind(rng, shape):
    w, diagonal = (
        normal(rng, *shape),
        along(np.arange(C), 1, np.empty(shape)) == along(np.arange(shape[0]), 0, np.empty(shape)),
    )
    half = along(np.arange(C) < C // 2, 1, w) == along(np.arange(shape[0]) % 2, 0, w)
    yield "dense", w
    yield "positive", abs(w)
    yield "heavy tails", rng.standard_t(3, shape)
    yield "scaled", w * along(np.logspace(-5, 5, C), 1, w) * along(np.logspace(-6, 6, shape[0]), 0, w)
    yield "dead channels", w * along(np.arange(C) % 7 > 0, 1, w) * along(np.arange(shape[0]) != 3, 0, w)
    yield "a quiet channel", w * np.where(along(np.arange(C) == 1, 1, w) & half, 1e-7, 1)
    yield "one zero", np.where(np.arange(w.size).reshape(shape) == w.size // len(w) // C, 0, w)
    yield "halves", np.float16(w)
    yield "pruned", w * (rng.random(shape) < 0.5)
    yield "nearly pruned", w * np.where(rng.random(shape) < 0.1, 1e-6, 1)
    yield "masked", w * (np.arange(w[0, 0].size) <= w[0, 0].size // 2).reshape(shape[2:])
    yield "nearly diagonal", w * np.where(diagonal, 1, 1e-4)
    yield "nearly in blocks", w * np.where(half, 1, 1e-3)
    yield "tied", np.concatenate([w[::2], w[::2]])


def data_of_each_kind(rng, shape):
    x = normal(rng, *shape)
    place, channel = along(np.arange(shape[-1]), x.ndim - 1, x), along(np.arange(C), 1, x)
    yield "normal", x
    yield "rectified", np.maximum(x, 0)
    yield "offset", x + 1000
    yield "constant", np.full(shape, 0.1)
    yield "heavy tails", rng.standard_cauchy(shape)
    yield "letterboxed", x * (abs(place - shape[-1] / 2) < shape[-1] / 4)
    yield "a ramp", x * 3.0 ** (place % 16)
    yield "a large channel", np.where(channel == 1, 1e6, x)
    yield "large channels", x * np.where(channel < C // 2, 1e5, 1)
    yield "unlike channels", x * 10.0 ** (5 - channel / C * 10)
    for density in 0.003, 0.03, 0.15:
        yield f"of density {density}", x * (rng.random(shape) < density)
    for size in 30, 300, 1e4, 1e25:
        yield f"outliers of {size}", np.where(rng.random(shape) < 0.002, size, x)
        yield f"an edge of {size}", x * np.where(place % 13 < 6, min(size, 1e20), 1)
    for size in 1e-25, 1e-14, 1e14:
        yield f"times {size}", x * size
    yield "infinities", np.where(rng.random(shape) < 0.001, rng.choice([np.inf, -np.inf, np.nan], shape), x)


class Layer:
    """A convolution by one of the algorithms, wherever that passes its own tests."""

    def __init__(self, name, monkeypatch, rng):
        force, kernel, self.precision, self.attributes = ALGORITHMS[name]
        force_costs(monkeypatch, spare_adders=self.precision == "exact" or "winograd" in name)
        force(monkeypatch)
        force_encoding(monkeypatch, rng.random() < 0.5)
        self.weights, self.data = (40, C, *kernel), (1, C, *[(70,), (17, 22)][len(kernel) - 1])

    def compiled(self, w, optimize=True):
        model = make_model([node("Conv", "x w", **self.attributes)], {"x": np.empty(self.data, np.float32)}, {"w": w})
        self.session = running = session(model, optimize=optimize, precision=self.precision if optimize else "exact")
        return lambda x: running.run(None, {"x": np.asarray(x, np.float32)})[0]

    def true(self, x, w):
        return exact.conv(np.asarray(x, np.float32), w, **self.attributes)


@pytest.fixture(params=ALGORITHMS)
def layer(request, target, monkeypatch, rng):
    return Layer(request.param, monkeypatch, rng)


def test_each_error_is_bounded_by_its_own_terms(layer, rng):
    data = list(data_of_each_kind(rng, layer.data))
    for kind, w in weights_of_each_kind(rng, layer.weights):
        run = layer.compiled(w := np.float32(w))
        for name, x in data:
            y, expected, terms = run(x), layer.true(x, w), layer.true(abs(x), abs(w))
            finite = np.isfinite(expected)
            np.testing.assert_array_equal(y[~finite], expected[~finite], f"{kind} weights, {name}")
            bound = ROUNDINGS * EPS[layer.precision] * terms[finite]
            assert (abs(y[finite] - expected[finite]) <= bound).all(), f"{kind} weights, {name}"


def test_ordinary_data_takes_the_fast_path_and_sparse_data_the_direct_one(layer, rng, request):
    w, x = normal(rng, *layer.weights), normal(rng, *layer.data)
    direct, fast = layer.compiled(w, optimize=False), layer.compiled(w)
    assert ("winograd" in str(labels(layer.session, {"x": x}))) == ("winograd" in request.node.name)
    assert np.mean(fast(x) == direct(x)) < 0.5
    impulses = np.zeros(layer.data)
    impulses[0, rng.integers(C), ..., ::12] = 1
    impulses[..., 1:, :] *= impulses.ndim == 3
    np.testing.assert_array_equal(fast(impulses), layer.true(impulses, w))


@pytest.mark.parametrize(("weight_bits", "data_bits"), [(1, 1), (6, 8), (14, 2), (17, 1)])
def test_sums_that_are_exact_in_float32_stay_exact(layer, rng, weight_bits, data_bits):
    def whole(bits, shape):
        return rng.integers(1, 2**bits, shape) * rng.choice([-1, 1], shape)

    w, x = np.float32(whole(weight_bits, layer.weights) / 64), whole(data_bits, layer.data)
    np.testing.assert_array_equal(layer.compiled(w)(x), layer.true(x, w))


@pytest.mark.parametrize("zeros", ["a channel", "a channel of some filters", "half", "the last tap"])
def test_an_input_that_meets_only_zero_weights_changes_nothing(layer, rng, zeros):
    w, x = normal(rng, *layer.weights), normal(rng, *layer.data)
    other = x.copy()
    if zeros == "the last tap" and w.shape[-1] > 1:
        w[..., -1], other[..., 12:] = 0, 5
    else:
        w[: 20 if "some" in zeros else None, 5], other[:, 5] = 0, 3 if "some" in zeros else 3e38
        w *= rng.random(w.shape) < (0.5 if zeros == "half" else 1)
    run, untouched = layer.compiled(w), layer.true(x, w) == layer.true(other, w)
    assert untouched.any()
    np.testing.assert_array_equal(run(other)[untouched], run(x)[untouched])


def test_equal_filters_give_equal_sums(layer, rng):
    w = normal(rng, *layer.weights)
    w[37] = w[2]
    y = layer.compiled(w)(normal(rng, *layer.data))
    np.testing.assert_array_equal(y[:, 37], y[:, 2])
