"""Each kind of kernel against the CPU provider."""

import os

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto
from providers import assert_agrees, on_gpu
from support import make_model, node, normal, session
from test_random_networks import Network

import sardonyx
from sardonyx.cuda.kernels import ranges


def agree(nodes, *feeds, weights=None, outputs=("y",), free=(), opset=23, **options):
    return assert_agrees(make_model(nodes, feeds[0], weights, outputs, opset, free), *feeds, **options)


@pytest.mark.parametrize(
    ("left", "right"), [((5, 7), (7, 3)), ((70, 40), (40, 70)), ((2, 1, 9, 33), (3, 33, 17)), ((1, 48), (48, 20))]
)
@pytest.mark.parametrize("constant", [True, False])
def test_products(card, rng, left, right, constant):
    feed, weights = {"a": normal(rng, *left)}, {"b": normal(rng, *right)}
    agree([node("MatMul", "a b")], feed if constant else feed | weights, weights=weights if constant else None)


def test_a_product_of_free_sizes(card, rng):
    feeds = [
        {"a": normal(rng, m, k), "b": normal(rng, k, n)} for m, k, n in ((9, 20, 5), (2, 70, 66), (3, 0, 4), (0, 3, 2))
    ]
    agree([node("MatMul", "a b")], *feeds, free=True)


def test_a_deep_sum_is_split(card, rng):
    weights = {"b": normal(rng, 600, 20), "c": normal(rng, 20)}
    nodes = [node("Gemm", "a b c", "g"), node("Relu", "g")]
    assert agree(nodes, {"a": normal(rng, 4, 600)}, weights=weights) == ["product", "reduce"]


@pytest.mark.parametrize(
    ("x", "w", "attributes"),
    [
        ((2, 20, 11), (8, 20, 3), {"pads": [2, 0], "dilations": [2]}),
        ((1, 64, 4, 4), (17, 64, 3, 3), {"pads": [1] * 4}),
        ((1, 34, 6, 5), (6, 17, 2, 3), {"group": 2, "strides": [2, 1], "pads": [0, 1, 1, 0]}),
        ((1, 8, 5, 5), (8, 2, 3, 3), {"group": 4, "pads": [1] * 4}),
        ((1, 6, 9, 8), (6, 1, 7, 7), {"group": 6, "pads": [3] * 4}),
        ((1, 3, 4, 4, 4), (5, 3, 2, 2, 2), {}),
    ],
)
def test_convolutions(card, rng, x, w, attributes):
    weights = {"w": normal(rng, *w), "b": normal(rng, w[0])}
    agree([node("Conv", "x w b", **attributes)], {"x": normal(rng, *x)}, weights=weights)


@pytest.mark.parametrize("depth", [30, 700])
def test_products_of_codes_are_exact(card, rng, depth):
    a, b = rng.integers(240, 256, (5, depth), np.uint8), rng.integers(-128, -110, (depth, 20), np.int8)
    assert "product" in agree([node("MatMulInteger", "a b _ z")], {"a": a}, weights={"b": b, "z": np.int8(127)})


@pytest.mark.parametrize("group", [1, 20])
def test_convolutions_of_codes_pad_with_the_zero_point(card, rng, group):
    x, w = rng.integers(0, 256, (1, 20, 5, 4), np.uint8), rng.integers(-128, 128, (20, 20 // group, 3, 3), np.int8)
    nodes = [
        node("ConvInteger", "x w z", pads=[1] * 4, group=group),
        node("MaxPool", "x", "p", kernel_shape=[2, 2], pads=[1] * 4),
    ]
    agree(nodes, {"x": x}, weights={"w": w, "z": np.uint8(77)}, outputs=("y", "p"))


def test_weights_of_4_bits(card, rng):
    feed = {"a": normal(rng, 3, 64)}
    weights = {"b": rng.integers(0, 256, (20, 2, 16), np.uint8), "scales": normal(rng, 40)}
    nodes = [node("MatMulNBits", "a b scales", K=64, N=20, bits=4, block_size=32, domain="com.microsoft")]
    assert "product" in assert_agrees(make_model(nodes, feed, weights, domains={"com.microsoft": 1}), feed)


def test_fast_precision_rounds_without_bias(card, rng):
    a, b = np.abs(normal(rng, 32, 128)), np.abs(normal(rng, 128, 32))
    a[0, 0] = np.uint32(0x7FFFFFFF).view(np.float32)  # the NaN that a card makes
    [y] = on_gpu(make_model([node("MatMul", "a b")], {"a": a}, {"b": b}), precision="fast").run(None, {"a": a})
    errors = y[1:] / (a[1:].astype(np.float64) @ b) - 1
    assert np.isnan(y[0]).all() and 1e-5 < np.abs(errors).max() < 5e-4 and abs(errors.mean()) < 2e-5


@pytest.mark.parametrize("kind", ["ReduceSum", "ReduceMax", "ReduceProd"])
@pytest.mark.parametrize(("shape", "axes"), [((3, 300), [1]), ((70, 5), [0]), ((4, 3, 5), [0, 2]), ((5000,), [0])])
def test_reductions(card, rng, kind, shape, axes):
    x = 1 + normal(rng, *shape) / 100
    with_nan = x.copy()
    with_nan.flat[7] = np.nan
    agree([node(kind, "x axes")], {"x": x}, {"x": with_nan}, weights={"axes": axes})


@pytest.mark.parametrize("kind", ["Softmax", "LogSoftmax", "LayerNormalization"])
@pytest.mark.parametrize("free", [(), (0, 1)])
def test_rows_are_one_kernel(card, rng, kind, free):
    feeds = [{"x": normal(rng, *shape)} for shape in [(5, 100), (3, 300), (2, 2)][: 3 if free else 1]]
    nodes = [node(kind, "x x" if kind == "LayerNormalization" else "x")]
    assert agree(nodes, *feeds, free=free) == ["rows"]


def test_a_short_row_stays_in_registers(simulated, rng):
    agree([node("Softmax", "x")], {"x": normal(rng, 5, 100)})
    [source] = simulated.launched
    assert source.text.count("tl.store") == source.text.count("tl.load") == 1 and "barrier" not in source.text


def attention_feed(rng, queries, keys, groups=2, dtype=np.float32):
    shapes = {"q": (1, 2, queries, 24), "k": (1, groups, keys, 24), "v": (1, groups, keys, 8)}
    return {name: (3 * normal(rng, *shape)).astype(dtype) for name, shape in shapes.items()}


@pytest.mark.parametrize("attributes", [{}, {"is_causal": 1}, {"softcap": 5.0}])
def test_attention_is_one_kernel(card, rng, attributes):
    assert agree([node("Attention", "q k v", **attributes)], attention_feed(rng, 20, 150)) == ["attention"]


def test_grouped_attention(card, rng):
    agree([node("Attention", "q k v", is_causal=1)], attention_feed(rng, 20, 70, groups=1))


def test_attention_with_masked_blocks_and_rows(card, rng):
    mask = rng.random((20, 150)) < 0.7
    mask[3], mask[4, :130], mask[5, 10:] = False, False, False
    assert agree([node("Attention", "q k v mask")], attention_feed(rng, 20, 150) | {"mask": mask}) == ["attention"]


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float16, 1e-2)])
def test_attention_written_out(card, rng, dtype, tolerance):
    nodes = [node("Transpose", "k", "t", perm=[0, 1, 3, 2]), node("MatMul", "q t", "s"), node("Softmax", "s", "p")]
    feeds = [{name: x / 4 for name, x in attention_feed(rng, *n, dtype=dtype).items()} for n in ((20, 70), (3, 130))]
    model = make_model([*nodes, node("MatMul", "p v")], feeds[0], free=(2,))
    kinds = assert_agrees(model, *feeds, tolerance=tolerance)
    assert "attention" in kinds and "product" not in kinds


@pytest.mark.parametrize("sharing", [1, 2])
def test_attention_stores_no_scores(simulated, rng, sharing):
    feed = attention_feed(rng, 256, 256)
    feed["q"] = feed["q"].repeat(sharing, 1)
    gpu = on_gpu(make_model([node("Attention", "q k v")], feed, opset=23))
    gpu.run(None, feed)
    assert simulated.bytes_on(0) < sharing * 256 * 256 * 4


def test_a_chain_that_is_not_attention(card, rng):
    nodes = [node("MatMul", "a b", "s"), node("LogSoftmax", "s", "p"), node("MatMul", "p c")]
    assert "attention" not in agree(nodes, {"a": normal(rng, 9, 8), "b": normal(rng, 8, 40), "c": normal(rng, 40, 8)})


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int32, np.int64])
def test_integer_arithmetic(card, dtype):
    limits = np.iinfo(dtype)
    values = np.array([limits.min, limits.max, -1, 1, 7, -7, 3, 70]).astype(dtype)
    feed = {"a": np.repeat(values, len(values)), "b": np.tile(values, len(values)) | dtype(1)}
    kinds = ["Add", "Mul", "Div", "Mod", "Max", "Less", "BitwiseXor"]
    nodes = [node(kind, "a b", kind) for kind in kinds]
    if dtype == np.uint16:
        nodes += [node("BitShift", "a b", side, direction=side) for side in ("LEFT", "RIGHT")]
    agree(nodes, feed, outputs=[x.output[0] for x in nodes])


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16, ml_dtypes.bfloat16])
def test_special_values(card, dtype):
    x = np.array([0.0, -0.0, np.inf, -np.inf, np.nan, 2.5, -3.5, 1e-4]).astype(dtype)
    kinds = ["Neg", "Relu", "Round", "Reciprocal", "Sqrt", "Softplus", "IsNaN"]
    nodes = [node(kind, "x", kind) for kind in kinds] + [node("Cast", "x", "b", to=TensorProto.BOOL)]
    nodes.append(node("Reciprocal", "Neg", "signs"))
    model = make_model(nodes, {"x": x}, outputs=[x.output[0] for x in nodes], opset=22)
    for actual, expected in zip(on_gpu(model).run(None, {"x": x}), session(model).run(None, {"x": x}), strict=True):
        np.testing.assert_allclose(actual.astype(np.float64), expected.astype(np.float64), rtol=1e-6)


def test_scatters_and_scans_keep_their_order(card, rng):
    feed = {"x": normal(rng, 4, 40), "places": rng.integers(-4, 4, (9, 40)), "new": normal(rng, 9, 40)}
    nodes = [node("ScatterElements", "x places new", "s", reduction="add"), node("CumSum", "s axis")]
    assert agree(nodes, feed, weights={"axis": 1}).count("update") == 2


def test_an_index_out_of_range_is_an_error(card, rng):
    table, good = normal(rng, 10, 8), np.array([0, -10, 9])
    gpu = on_gpu(make_model([node("Gather", "table i")], {"i": good}, {"table": table}))
    for _ in range(2):
        with pytest.raises(sardonyx.InvalidArgument, match="Gather"):
            gpu.run(None, {"i": np.array([0, 1 << 32, 3])})
        np.testing.assert_array_equal(gpu.run(None, {"i": good})[0], table[good])


@pytest.mark.parametrize("case", range(int(os.environ.get("RANDOM_NETWORKS", 4))))
def test_random_networks(card, rng, monkeypatch, case):
    if case % 4 > 1:
        monkeypatch.setattr(ranges, "NARROW", 0)  # as if every tensor were vast
    network = Network(rng, channels := int(rng.choice([3, 16, 26])))
    for _ in range(8):
        network.grow()
    feeds = [{"x": normal(rng, rng.integers(1, 3), channels, *rng.integers(1, 8, 2))} for _ in range(1 + case % 2)]
    outputs = [name for name, _, _ in network.values[-2:]]
    agree(
        network.nodes,
        *feeds,
        weights=network.weights,
        outputs=outputs,
        free=(0, 2, 3) if case % 2 else (),
        tolerance=1e-4,
    )


def test_a_size_past_32_bits_gets_its_own_variant(simulated, rng, monkeypatch):
    monkeypatch.setattr(ranges, "NARROW", 1000)
    agree([node("Transpose", "x")], {"x": normal(rng, 5, 7)}, {"x": normal(rng, 40, 30)}, free=True)
    small, large = simulated.launched
    assert "tl.int64" not in small.text and "tl.int64" in large.text


def test_a_tensor_past_4_gigabytes(real):
    nodes = [node("Expand", "x shape", "e"), node("CumSum", "e axis", "c"), node("Slice", "c start end axes")]
    weights = {"shape": [3, 1 << 30], "axis": 0, "start": [-2], "end": [1 << 30], "axes": [1]}
    x = np.float32([[1], [2], [4]])
    [y] = on_gpu(make_model(nodes, {"x": x}, weights)).run(None, {"x": x})
    assert y.tolist() == [[1, 1], [3, 3], [7, 7]]
