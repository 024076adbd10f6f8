"""Every way to normalise, on values that differ little or not at all beside their common offset."""

import numpy as np
import pytest
from support import labels, make_model, node, normal, run, session

EPSILON = 1e-12
SHAPE = 2, 6, 77
MICROSOFT = {"domain": "com.microsoft", "epsilon": EPSILON}


def spelled_out(*mean):
    return [
        *mean,
        node("Sub", "x mean", "distance"),
        node("Mul", "distance distance", "square"),
        node("ReduceMean", "square", "variance", axes=[2]),
        node("Add", "variance epsilon", "padded"),
        node("Sqrt", "padded", "deviation"),
        node("Sub", "x mean", "again"),
        node("Div", "again deviation"),
    ]


# The nodes, their opset, and how many channels share their statistics.
FORMS = {
    "layer": ([node("LayerNormalization", "x row", epsilon=EPSILON)], 17, 1),
    "skip": ([node("SkipLayerNormalization", "x nothing row", **MICROSOFT)], 17, 1),
    "embed": (
        [
            node("Reshape", "x table_shape", "table"),
            node("EmbedLayerNormalization", "ids _ table places _ row zero_row", "y lengths", **MICROSOFT),
        ],
        17,
        1,
    ),
    "instance": ([node("InstanceNormalization", "x ones zeros", epsilon=EPSILON)], 17, 1),
    "group": ([node("GroupNormalization", "x ones zeros", num_groups=2, epsilon=EPSILON)], 21, 3),
    "mean variance": ([node("MeanVarianceNormalization", "x", axes=[2])], 17, 1),
    "spelled out": (spelled_out(node("ReduceMean", "x", "mean", axes=[-1])), 17, 1),
    "pooled": (spelled_out(node("GlobalAveragePool", "x", "mean")), 17, 1),
    "unsqueezed": (
        spelled_out(node("ReduceMean", "x", "flat", axes=[2], keepdims=0), node("Unsqueeze", "flat last", "mean")),
        17,
        1,
    ),
}
WEIGHTS = {
    "row": np.ones(77, np.float32),
    "zero_row": np.zeros(77, np.float32),
    "ones": np.ones(6, np.float32),
    "zeros": np.zeros(6, np.float32),
    "nothing": np.zeros(SHAPE, np.float32),
    "places": np.zeros((6, 77), np.float32),
    "ids": np.arange(12, dtype=np.int32).reshape(2, 6),
    "table_shape": [12, 77],
    "last": [2],
    "epsilon": np.float32(EPSILON),
}


@pytest.mark.parametrize("free", [(), (2,)])
@pytest.mark.parametrize("form", FORMS)
def test_an_offset_costs_no_accuracy(form, free, rng):
    nodes, opset, channels = FORMS[form]
    example = {"x": normal(rng, *SHAPE)}
    running = session(make_model(nodes, example, WEIGHTS, opset=opset, free=free, domains={"com.microsoft": 1}))
    for offset in 100.1, -3.3e7, 1e-3, 7e30:
        assert not running.run(None, {"x": np.full(SHAPE, offset, np.float32)})[0].any()
    outlier = normal(rng, *SHAPE)
    outlier[..., 0] = 1e6
    for x in normal(rng, *SHAPE) * 2e-3 + 1e4, normal(rng, *SHAPE) - 1e6, outlier:
        groups = x.astype(np.float64).reshape(2, 6 // channels, -1)
        expected = (groups - groups.mean(2, keepdims=True)) / np.sqrt(groups.var(2, keepdims=True) + EPSILON)
        np.testing.assert_allclose(running.run(None, {"x": x})[0], expected.reshape(SHAPE), rtol=3e-6, atol=2e-6)


@pytest.mark.parametrize("form", ["layer", "skip", "spelled out"])
def test_it_is_still_one_kernel(form, rng):
    feed = {"x": normal(rng, *SHAPE)}
    model = make_model(FORMS[form][0], feed, WEIGHTS, opset=17, domains={"com.microsoft": 1})
    assert labels(session(model), feed) == ["rows 2x6x77"]


def test_a_mean_that_is_broadcast_along_another_axis_is_only_subtracted(rng):
    x = normal(rng, 5, 5)
    [y] = run([node("ReduceMean", "x", "mean", axes=[1], keepdims=0), node("Sub", "x mean")], {"x": x}, opset=17)
    np.testing.assert_allclose(y, x - x.mean(1), atol=1e-6)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.int32, np.int64])
def test_the_mean_of_nothing_is_zero(dtype):
    nodes = [node("ReduceMean", "x", axes=[0], keepdims=0)]
    running = session(make_model(nodes, {"x": np.zeros((1, 2), dtype)}, opset=17, free=True))
    for rows, mean in (3, 5), (0, 0):
        [y] = running.run(None, {"x": np.full((rows, 2), 5, dtype)})
        np.testing.assert_array_equal(y, np.full(2, mean, dtype), strict=True)


def test_so_is_the_average_of_an_empty_image():
    assert run([node("GlobalAveragePool", "x")], {"x": np.zeros((1, 2, 0), np.float32)})[0].tolist() == [[[0], [0]]]


def test_infinities_are_subtracted_as_they_stand():
    x = np.float32([[-np.inf, 1, -np.inf, 2]])
    [y] = run([node("ReduceMean", "x", "mean", axes=[1]), node("Sub", "x mean")], {"x": x}, opset=17)
    np.testing.assert_array_equal(y, [[np.nan, np.inf, np.nan, np.inf]])
