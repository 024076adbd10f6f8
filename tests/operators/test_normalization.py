import numpy as np
import onnx_ir as ir
import pytest
from support import assert_close, make_model, node, normal, oracle, run, session

from sardonyx.errors import InvalidArgument
from sardonyx.rewrites.softmax_fusion import LogSoftmaxFusion


def standardized(x, axes, epsilon=1e-5):
    x = x.astype(np.float64)
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + epsilon)


def by_groups(x):
    return standardized(x.reshape(len(x), 2, -1), 2).reshape(x.shape)


@pytest.mark.parametrize(
    ("operator", "expected"),
    [
        (node("LayerNormalization", "x one"), lambda x: standardized(x, 3)),
        (node("InstanceNormalization", "x ones zeros"), lambda x: standardized(x, (2, 3))),
        (node("GroupNormalization", "x ones zeros", num_groups=2), by_groups),
        (node("MeanVarianceNormalization", "x"), lambda x: standardized(x, (0, 2, 3), 0)),
        (
            node("BatchNormalization", "x ones zeros zeros ones", "y m v", training_mode=1),
            lambda x: standardized(x, (0, 2, 3)),
        ),
    ],
    ids=lambda value: getattr(value, "op_type", ""),
)
def test_a_large_mean_and_free_sizes(rng, guard_pages, operator, expected):
    """A float32 mean near 10,000 is known to a thousandth at best. One pass would lose the variance altogether."""
    weights = {"one": np.float32([1]), "ones": np.ones(4, np.float32), "zeros": np.zeros(4, np.float32)}
    compiled = session(make_model([operator], {"x": normal(rng, 1, 4, 1, 1)}, weights, free=(0, 2, 3)))
    for shape in (2, 4, 5, 37), (1, 4, 230, 250):
        x = normal(rng, *shape) + 10_000
        assert_close(compiled.run(None, {"x": x})[0], expected(x), 1e-3)
    for shape in (0, 4, 3, 3), (2, 4, 3, 0):
        assert compiled.run(None, {"x": normal(rng, *shape)})[0].shape == shape


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("opset", [12, 17])
def test_layer_normalization_outputs(rng, dtype, opset):
    x, scale, bias = ((300 * normal(rng, *shape)).astype(dtype) for shape in [(2, 3, 20), (3, 20), (20,)])
    nodes = [node("LayerNormalization", "x scale bias", "y mean inverse", axis=1)]
    y, mean, inverse = run(
        nodes, {"x": x}, {"scale": scale, "bias": bias}, outputs=("y", "mean", "inverse"), opset=opset
    )
    assert (y.dtype, mean.dtype, inverse.dtype) == (dtype, np.float32, np.float32)
    assert_close(y, standardized(x, (1, 2)) * scale + bias, 4 * np.finfo(dtype).eps)
    assert_close(mean, x.mean((1, 2), np.float64, keepdims=True))
    assert_close(inverse, 1 / x.std((1, 2), np.float64, keepdims=True))


@pytest.mark.parametrize(("op_type", "opset"), [("RMSNormalization", 23), ("SimplifiedLayerNormalization", 14)])
def test_root_mean_square_takes_the_type_of_its_scale(rng, op_type, opset):
    x, scale = (1000 * normal(rng, 3, 40)).astype(np.float16), normal(rng, 40)
    [y] = run([node(op_type, "x scale")], {"x": x}, {"scale": scale}, opset=opset)
    assert y.dtype == np.float32
    assert_close(y, x / np.sqrt(np.square(x, dtype=np.float64).mean(1, keepdims=True) + 1e-5) * scale)


def test_group_normalization_18_has_parameters_for_each_group(rng):
    x, scale, bias = normal(rng, 2, 6, 5), normal(rng, 2), normal(rng, 2)
    [y] = run([node("GroupNormalization", "x s b", num_groups=2)], {"x": x}, {"s": scale, "b": bias}, opset=18)
    assert_close(y, by_groups(x) * scale.repeat(3)[:, None] + bias.repeat(3)[:, None])


@pytest.mark.parametrize(
    ("opset", "attributes", "shape", "parameters", "outputs"),
    [
        (7, {"spatial": 0}, (2, 3, 4, 5), (3, 4, 5), "y"),
        (9, {}, (6,), (1,), "y"),
        (9, {"momentum": 0.7}, (2, 3, 4), (3,), "y m v saved_m saved_v"),
        (15, {}, (5, 3), (3,), "y"),
    ],
)
def test_batch_normalization(rng, opset, attributes, shape, parameters, outputs):
    inputs, weights = {"x": normal(rng, *shape)}, {name: abs(normal(rng, *parameters)) for name in "abcd"}
    nodes = [node("BatchNormalization", "x a b c d", outputs, **attributes)]
    model = make_model(nodes, inputs, weights, outputs.split()[:4], opset)
    for actual, expected in zip(session(model).run(None, inputs), oracle(model, inputs), strict=True):
        assert_close(actual, expected)


def test_batch_normalization_of_mixed_types(rng):
    x, halves = normal(rng, 2, 3), np.float16([1, 2, 3])
    [y] = run([node("BatchNormalization", "x h h d d")], {"x": x}, {"h": halves, "d": np.float64([4, 4, 4])})
    assert y.dtype == np.float32
    assert_close(y, (x - 4) / np.sqrt(4 + 1e-5) * halves + halves)


@pytest.mark.parametrize(("size", "beta"), [(5, 0.75), (4, 0.6), (1, 0.75), (45, 1.0)])
def test_lrn(rng, guard_pages, size, beta):
    x = normal(rng, 2, 20, 19)
    squares = np.pad(np.square(x, dtype=np.float64), [(0, 0), ((size - 1) // 2, size // 2), (0, 0)])
    sums = np.lib.stride_tricks.sliding_window_view(squares, size, axis=1).sum(-1)
    [y] = run([node("LRN", "x", size=size, alpha=0.5, beta=beta, bias=2.0)], {"x": x}, free=True)
    assert_close(y, x / (2 + 0.5 / size * sums) ** beta)


@pytest.mark.parametrize(("p", "expected"), [(1, [3 / 7, -4 / 7]), (2, [0.6, -0.8])])
def test_lp_normalization_of_zeros(p, expected):
    assert_close(run([node("LpNormalization", "x", p=p)], {"x": np.float32([[3, -4], [0, 0]])})[0], [expected, [0, 0]])


@pytest.mark.parametrize("op_type", ["Softmax", "LogSoftmax"])
@pytest.mark.parametrize(
    ("opset", "axis", "axes"), [(11, None, (1, 2)), (11, -3, (0, 1, 2)), (13, None, 2), (13, 1, 1)]
)
def test_softmax_axes(rng, op_type, opset, axis, axes):
    x = 3 * normal(rng, 2, 5, 19) + 1000
    x[0, 1, 2] = -np.inf
    expected = x - np.logaddexp.reduce(x.astype(np.float64), axes, keepdims=True)
    compiled = session(make_model([node(op_type, "x", axis=axis)], {"x": x}, opset=opset, free=True))
    assert_close(compiled.run(None, {"x": x})[0], np.exp(expected) if op_type == "Softmax" else expected)
    assert compiled.run(None, {"x": x[:, :0]})[0].shape == (2, 0, 19)


@pytest.mark.parametrize("op_type", ["Softmax", "LogSoftmax"])
def test_an_undefined_row_is_nan_and_no_other(op_type):
    x = np.float32([[1, np.nan], [np.inf, 0], [-np.inf, -np.inf], [2, 2]])
    assert np.isnan(run([node(op_type, "x")], {"x": x})[0]).sum(1).tolist() == [2, 2, 2, 0]


@pytest.mark.parametrize(
    ("operator", "message"),
    [
        (node("LayerNormalization", "x three"), "does not broadcast"),
        (node("InstanceNormalization", "x three three"), "each channel"),
        (node("GroupNormalization", "x three three", num_groups=3), "do not divide"),
        (node("LpNormalization", "x", p=3), "1 or 2"),
        (node("LogSoftmax", "x", axis=3), "out of range"),
    ],
    ids=lambda value: getattr(value, "op_type", ""),
)
def test_errors(rng, operator, message):
    with pytest.raises(InvalidArgument, match=message):
        run([operator], {"x": normal(rng, 1, 4, 5)}, {"three": normal(rng, 3)})


@pytest.mark.parametrize(("max_axis", "fused"), [(1, True), (0, False)])
def test_a_written_out_log_softmax_is_recognised(rng, max_axis, fused):
    nodes = [
        node("ReduceMax", "x", "top", axes=[max_axis]),
        node("Sub", "x top", "shifted"),
        node("Exp", "shifted", "powers"),
        node("ReduceSum", "powers axes", "total"),
        node("Log", "total", "log"),
        node("Sub", "shifted log"),
    ]
    inputs = {"x": normal(rng, 3, 4)}
    original = make_model(nodes, inputs, {"axes": [1]}, ("y", "powers"), opset=13)
    model = ir.from_proto(original)
    LogSoftmaxFusion()(model)
    assert [step.op_type for step in model.graph][3:] == (["LogSoftmax"] if fused else ["ReduceSum", "Log", "Sub"])
    for actual, expected in zip(oracle(ir.to_proto(model), inputs), oracle(original, inputs), strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize("op_type", ["NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"])
def test_losses_with_free_sizes(rng, op_type):
    feeds = [{"x": normal(rng, n, 5, size), "t": rng.integers(-1, 5, (n, size))} for n, size in [(2, 7), (3, 20)]]
    model = make_model([node(op_type, "x t w", ignore_index=-1)], feeds[0], {"w": abs(normal(rng, 5))}, free=True)
    compiled = session(model)
    for inputs in feeds:
        assert_close(compiled.run(None, inputs)[0], oracle(model, inputs)[0])


@pytest.mark.parametrize("free", [(), (0, 2, 3)])
@pytest.mark.parametrize("groups", [1, 4, 8, 24])  # of 12 channels, so that some cut through a channel
def test_group_normalization_as_exporters_spell_it(rng, groups, free):
    nodes = [
        node("Conv", "x w", "image"),
        node("Reshape", "image grouped", "groups"),
        node("InstanceNormalization", "groups scale bias", "standard"),
        node("Shape", "image", "shape"),
        node("Reshape", "standard shape"),
    ]
    weights = {"w": normal(rng, 12, 5, 1, 1), "grouped": [0, groups, -1]}
    weights |= {"scale": normal(rng, groups), "bias": normal(rng, groups)}
    inputs = {"x": normal(rng, 2, 5, 6, 7) + 3}
    model = make_model(nodes, inputs, weights, free=free)
    assert_close(session(model).run(None, inputs)[0], oracle(model, inputs)[0])
