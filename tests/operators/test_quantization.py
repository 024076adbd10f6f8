import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto
from onnx.reference import ReferenceEvaluator
from support import assert_close, make_model, node, normal, oracle, run, session

from sardonyx.errors import InvalidArgument, Unsupported
from sardonyx.ops.quantized.gguf import FORMATS

MICROSOFT = "com.microsoft"


def codes(rng, dtype, *shape):
    info = ml_dtypes.iinfo(dtype)
    return np.asarray(rng.integers(info.min, info.max + 1, shape)).astype(dtype)


def weights(rng, dtype, *shape):
    """Seven bits, since ONNX Runtime saturates sums of larger ones on some processors."""
    return codes(rng, dtype, *shape) >> 1


def scales(rng, *shape):
    return np.asarray(rng.uniform(0.01, 0.03, shape), np.float32)


def reference(model, feeds):
    return ReferenceEvaluator(model).run(None, feeds)


def both(op_type, x, *rest, judge=oracle, fed=False, version=21, domain="", **attributes):
    """Our output and the judge's. The first input has free sizes and the others are weights, unless they are `fed`."""
    others = {f"p{n}": array for n, array in enumerate(rest) if array is not None}
    names = " ".join(["x", *(f"p{n}" if f"p{n}" in others else "_" for n in range(len(rest)))])
    feeds, nodes = {"x": x, **(others if fed else {})}, [node(op_type, names, domain=domain, **attributes)]
    model = make_model(
        nodes,
        feeds,
        {} if fed else others,
        opset=version,
        free=() if fed else True,
        domains={domain: 1} if domain else {},
    )
    [y], [expected] = session(model).run(None, feeds), judge(model, feeds)
    assert (y.dtype, y.shape) == (expected.dtype, expected.shape)
    return y, expected


def assert_equal(y, expected):
    np.testing.assert_array_equal(y.astype(float), expected.astype(float))


def assert_ties_alone_differ(y, expected):
    gaps = np.abs(y.astype(int) - expected)
    assert gaps.max() <= 1
    assert gaps.mean() <= 0.005
    assert len(np.unique(y)) > 4


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int16, np.uint16, ml_dtypes.int4, ml_dtypes.uint2])
@pytest.mark.parametrize(
    ("shape", "attributes"),
    [((), {}), ((19,), {"axis": -1}), ((3, 3, 19), {"block_size": 4}), ((3, 10, 3), {"axis": 2, "block_size": 8})],
)
def test_there_and_back(rng, guard_pages, dtype, shape, attributes):
    x, scale, zero = 2 * normal(rng, 3, 10, 19), scales(rng, *shape), codes(rng, dtype, *shape)
    options = {"judge": reference, "version": 25, "fed": dtype == np.int8, **attributes}
    y, expected = both("QuantizeLinear", x, scale, zero, **options)
    assert_equal(y, expected)
    assert_equal(*both("DequantizeLinear", y, scale, zero, **options))


@pytest.mark.parametrize("domain", ["", MICROSOFT])
def test_ties_and_extremes(domain):
    x = np.float32([0.25, 0.75, -0.25, -0.75, 1e20, -1e20, np.inf, -np.inf, np.nan])
    y, expected = both("QuantizeLinear", x, np.float32(0.5), np.int8(3), domain=domain)
    assert y.tolist() == [3, 5, 3, 1, 127, -128, 127, -128, -128]
    assert_equal(y[:-1], expected[:-1])
    assert_equal(*both("DequantizeLinear", y, np.float32(0.5), np.int8(3), domain=domain))


@pytest.mark.parametrize(("shape", "block_size"), [((3,), 0), ((2, 4), 0), ((2, 2), 3), ((1, 3), 3)])
def test_scales_of_the_wrong_shape(rng, shape, block_size):
    with pytest.raises(InvalidArgument, match="shape"):
        run(
            [node("QuantizeLinear", "x s", block_size=block_size)], {"x": normal(rng, 2, 7)}, {"s": scales(rng, *shape)}
        )


def test_dynamic_quantization(rng):
    model = make_model(
        [node("DynamicQuantizeLinear", "x", "y s z")], {"x": normal(rng, 1, 1)}, outputs="ysz", free=True
    )
    running = session(model)
    for x in normal(rng, 3, 50), -np.abs(normal(rng, 40, 7)), np.zeros((2, 2), np.float32), normal(rng, 0, 3):
        for y, expected in zip(running.run(None, {"x": x}), oracle(model, {"x": x}), strict=True):
            np.testing.assert_array_equal(y, expected, strict=True)


def test_integer_sums_are_exact(rng):
    a, b = np.full((3, 30_001), 255, np.uint8), np.full((30_001, 2), -128, np.int8)
    a_zero, b_zero = np.uint8([0, 1, 2]), np.int8([127, 0])
    [y] = run([node("MatMulInteger", "a b az bz")], {"a": a}, {"b": b, "az": a_zero, "bz": b_zero})
    assert y.tolist() == ((a.astype(int) - a_zero[:, None]) @ (b.astype(int) - b_zero)).tolist()


@pytest.mark.parametrize(("left", "right"), [(np.uint8, np.uint8), (np.uint8, np.int8), (np.int8, np.int8)])
@pytest.mark.parametrize(
    ("a_shape", "b_shape", "per_column"),
    [((2, 5, 33), (33, 20), (20,)), ((2, 5, 9), (2, 9, 4), (2, 1, 4)), ((9,), (9, 4), ()), ((0, 4), (4, 3), ())],
)
def test_qlinear_matmul(rng, guard_pages, left, right, a_shape, b_shape, per_column):
    a = codes(rng, left, *a_shape), scales(rng), codes(rng, left)
    b = weights(rng, right, *b_shape), scales(rng, *per_column), weights(rng, right, *per_column)
    assert_equal(*both("QLinearMatMul", *a, *b, np.float32(0.3), codes(rng, left)))


@pytest.mark.parametrize(
    "attributes",
    [{"pads": [1, 2, 0, 1]}, {"group": 2, "strides": [2, 1], "auto_pad": "SAME_UPPER"}, {"dilations": [2, 2]}],
)
def test_convolutions(rng, guard_pages, attributes):
    x, w = codes(rng, np.uint8, 2, 4, 9, 8), weights(rng, np.int8, 6, 4 // attributes.get("group", 1), 3, 3)
    zero, bias = np.uint8(131), rng.integers(-999, 999, 6, np.int32)
    rest = w, scales(rng, 6), np.zeros(6, np.int8), np.float32(0.2), np.uint8(99), bias
    assert_equal(*both("QLinearConv", x, scales(rng), zero, *rest, **attributes))
    assert_equal(*both("ConvInteger", x, w.view(np.uint8) >> 1, zero, np.uint8(60), **attributes))


@pytest.mark.parametrize("with_options", [False, True])
def test_products_that_give_floats(rng, with_options):
    b, b_scale = weights(rng, np.int8, 33, 20), scales(rng, 20)
    a_zero, b_zero, bias = (np.uint8(9), weights(rng, np.int8, 20), normal(rng, 20)) if with_options else [None] * 3
    assert_close(
        *both("DynamicQuantizeMatMul", normal(rng, 2, 5, 33), b, b_scale, b_zero, bias, domain=MICROSOFT), 1e-6
    )
    a = codes(rng, np.uint8, 2, 5, 33)
    assert_close(
        *both("MatMulIntegerToFloat", a, b, scales(rng), b_scale, a_zero, b_zero, bias, domain=MICROSOFT), 1e-6
    )


@pytest.mark.parametrize("transposed", [0, 1])
@pytest.mark.parametrize("output", [(), (np.float32(0.1), np.uint8(120))])
def test_qgemm(rng, transposed, output):
    a = codes(rng, np.uint8, *(5, 17)[:: 1 - 2 * transposed]), scales(rng), np.uint8(130)
    b = weights(rng, np.int8, *(17, 6)[:: 1 - 2 * transposed]), scales(rng, 6), np.zeros(6, np.int8)
    c = rng.integers(-999, 999, 6, np.int32)
    assert_equal(*both("QGemm", *a, *b, c, *output, alpha=0.7, transA=transposed, transB=transposed, domain=MICROSOFT))


@pytest.mark.parametrize(
    ("bits", "zeros"), [(2, "packed"), (4, None), (4, "packed"), (4, "float"), (4, "grouped"), (8, None), (8, "packed")]
)
@pytest.mark.parametrize(("depth", "fed"), [(96, False), (70, True)])
def test_matmul_n_bits(rng, guard_pages, bits, zeros, depth, fed):
    packed, groups = codes(rng, np.uint8, 10, 3, 4 * bits), rng.integers(0, 3, depth, np.int32)
    zero_points = {None: None, "grouped": None, "float": 8 + normal(rng, 10, 3)}.get(
        zeros, codes(rng, np.uint8, 10, -(-3 * bits // 8))
    )
    rest = packed, scales(rng, 10, 3), zero_points, groups if zeros == "grouped" else None, normal(rng, 10)
    attributes = {"K": depth, "N": 10, "bits": bits, "block_size": 32}
    assert_close(*both("MatMulNBits", normal(rng, 2, 3, depth), *rest, fed=fed, domain=MICROSOFT, **attributes))


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize(
    ("name", "y_scale", "attributes"),
    [
        ("QLinearSigmoid", 1 / 256, {}),
        ("QLinearLeakyRelu", 0.0171, {"alpha": 0.2}),
        ("QLinearSoftmax", 1 / 256, {"opset": 13, "axis": 1}),
        ("QLinearSoftmax", 1 / 256, {"opset": 11, "axis": 2}),
        ("QLinearAveragePool", 0.0171, {"kernel_shape": [3, 2], "pads": [1, 0, 1, 1], "strides": [2, 1]}),
        ("QLinearAveragePool", 0.0171, {"kernel_shape": [2, 2], "strides": [2, 2], "ceil_mode": 1, "channels_last": 1}),
        ("QLinearGlobalAveragePool", 0.0071, {}),
        ("QLinearGlobalAveragePool", 0.0071, {"channels_last": 1}),
    ],
)
def test_layers_of_one_input(rng, guard_pages, dtype, name, y_scale, attributes):
    middle, lowest = dtype(np.iinfo(dtype).min + 125), dtype(np.iinfo(dtype).min)
    y = np.float32(y_scale), lowest if y_scale == 1 / 256 else middle
    x = codes(rng, dtype, 6, 9, 5, 7)
    assert_ties_alone_differ(*both(name, x, scales(rng), middle, *y, domain=MICROSOFT, **attributes))


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_layers_of_two_inputs(rng, dtype):
    middle = dtype(np.iinfo(dtype).min + 125)
    a, b = ((codes(rng, dtype, *shape), scales(rng), middle) for shape in [(4, 9, 30), (1, 9, 30)])
    y = np.float32(0.04), middle
    assert_ties_alone_differ(*both("QLinearAdd", *a, *b, *y, domain=MICROSOFT))
    assert_ties_alone_differ(*both("QLinearMul", *a, *b, *y, domain=MICROSOFT))
    assert_equal(*both("QLinearConcat", np.asarray(y[0]), middle, *a, *b, axis=0, domain=MICROSOFT))


@pytest.mark.parametrize("storage", [TensorProto.UINT8, TensorProto.UINT32])
@pytest.mark.parametrize(
    "spelling",
    [
        {"bits": 3},
        {"bits": 8},
        {"radix": 3, "group_size": 5},
        {"radix": 3, "group_size": 39},
        {"radix": 256, "group_size": 3},
    ],
)
@pytest.mark.parametrize("shape", [(2, 43, 3), (2, 0, 3), (0, 5, 1)])
def test_pack_and_unpack(rng, storage, spelling, shape):
    x = rng.integers(0, spelling.get("radix") or 2 ** spelling["bits"], shape, np.uint8)
    packed, expected = both("Pack", x, judge=reference, version=29, axis=1, output_type=storage, **spelling)
    assert_equal(packed, expected)
    nodes = [node("Unpack", "x count", axis=-2, **spelling)]
    np.testing.assert_array_equal(run(nodes, {"x": packed}, {"count": shape[1]}, opset=29)[0], x, strict=True)
    with pytest.raises(InvalidArgument, match="words"):
        run(nodes, {"x": packed}, {"count": 500}, opset=29)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", FORMATS)
def test_gguf_formats(rng, name):
    x, shape = codes(rng, np.uint8, 300 * FORMATS[name].record.itemsize), [100, 3 * FORMATS[name].elements]
    assert_equal(*both("DequantizePacked", x, judge=reference, version=29, format=name, shape=shape))


def test_gguf_refusals(rng):
    feeds = {"x": codes(rng, np.uint8, 66)}
    with pytest.raises(Unsupported, match="iq2_xxs"):
        run([node("DequantizePacked", "x", format="gguf:iq2_xxs", shape=[256])], feeds, opset=29)
    with pytest.raises(InvalidArgument, match="18 bytes"):
        run([node("DequantizePacked", "x", format="gguf:q4_0", shape=[32])], feeds, opset=29)
