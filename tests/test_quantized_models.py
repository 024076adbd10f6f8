"""Small networks in each form that ONNX Runtime's quantiser writes.

One code that rounds the other way changes everything after it. So a model first runs with every quantised tensor as an
output, and each is checked given the engine's own earlier ones: an integer product exactly, against NumPy, and anything
else to within one code, against ONNX Runtime. The model as it was written must then give the same result.
"""

import exact
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from support import assert_close, import_oracle, make_model, normal, oracle, session

from bench.race import relative_error
from bench.standins import Net

quantization = import_oracle("onnxruntime.quantization")

from bench import quantizers  # noqa: E402

PRODUCTS = "Conv", "Gemm", "MatMul"
INTEGER_OPERATORS = "Quantize", "DynamicQuantize", "QLinear", "QGemm", "ConvInteger", "MatMulInteger"  # prefixes


def residual(net):
    x = net.max_pool(net.op("Relu", net.conv("x", 20, 3)), 3, 2)
    y = net.conv(net.op("Relu", net.conv(x, 9, 1)), 20, 3)
    x = net.op("Relu", net.op("Add", x, y))
    x = net.op("Flatten", net.op("GlobalAveragePool", net.op("Relu", net.conv(x, 33, 1, stride=2))))
    return net.op("Gemm", x, net.const(normal(net.rng, 40, 33) / 6), net.const(normal(net.rng, 40)), transB=1)


def mobile(net):
    def relu6(x):
        return net.op("Clip", x, net.const(0), net.const(6))

    x = net.conv(relu6(net.conv("x", 18, 3, stride=2, group=3)), 8, 1)
    y = relu6(net.conv(relu6(net.conv(x, 36, 1)), 36, 3, group=36))
    y = net.op("Mul", y, net.op("Sigmoid", net.conv(net.op("GlobalAveragePool", y), 36, 1)))
    return net.op("Add", x, net.conv(y, 8, 1))


def transformer(net):
    def linear(x, given, made):
        weights, bias = normal(net.rng, given, made) / given**0.5, normal(net.rng, made) / 10
        return net.op("Add", net.op("MatMul", x, net.const(weights)), net.const(bias))

    def heads(order):
        return net.op("Transpose", net.op("Reshape", linear("x", 24, 24), net.ints([0, 0, 2, 12])), perm=order)

    scores = net.op("Mul", net.op("MatMul", heads([0, 2, 1, 3]), heads([0, 2, 3, 1])), net.const(12**-0.5))
    mixed = net.op("Transpose", net.op("MatMul", net.op("Softmax", scores), heads([0, 2, 1, 3])), perm=[0, 2, 1, 3])
    x = net.op("Add", "x", linear(net.op("Reshape", mixed, net.ints([0, 0, 24])), 24, 24))
    x = net.op("LayerNormalization", x, net.const(1 + normal(net.rng, 24) / 10), net.const(normal(net.rng, 24) / 10))
    return net.op("Add", x, linear(net.op("Relu", linear(x, 24, 50)), 50, 24))


SHAPES = {residual: (2, 3, 14, 18), mobile: (2, 3, 14, 18), transformer: (2, 11, 24)}


def quantized(network, form, signed, per_channel, folder):
    """The float32 model, the quantised one, and a feed. Dynamic activations are uint8: `signed` is of the weights."""
    net, shape = Net(), SHAPES[network]
    net.channels["x"] = shape[1]
    y = network(net)
    original = net.model(17, {"x": ["batch", *shape[1:]]}, {y: None})
    original.ir_version = 8
    original = onnx.shape_inference.infer_shapes(original)
    source, path = folder / "float.onnx", folder / "quantized.onnx"
    onnx.save(original, source)
    feed, *calibration = ({"x": normal(net.rng, *shape)} for _ in range(4))
    if form == "dynamic":
        weights = quantization.QuantType.QInt8 if signed else quantization.QuantType.QUInt8
        quantization.quantize_dynamic(source, path, per_channel=per_channel, weight_type=weights)
    else:
        quantizers.static(source, path, calibration, form, signed, per_channel=per_channel)
    return original, onnx.load(path), feed


def attributes_of(node):
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def integer_sums(node, a, a_zero, b, b_zero):
    attributes, a = attributes_of(node), a.astype(np.int64) - a_zero
    if "Conv" in node.op_type:
        window = {name: attributes[name] for name in ("strides", "dilations", "pads", "group")}
        return exact.conv(a, b.astype(np.int64) - b_zero.reshape(-1, 1, 1, 1), **window).astype(np.int64)
    return a @ ((b.T if attributes.get("transB") else b).astype(np.int64) - b_zero)


def requantized_product(node, a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero, bias=0):
    """Exact sums, one float32 multiplication, rounding half to even, and then the zero point."""
    along_channels = (-1, 1, 1) if "Conv" in node.op_type else (-1,)
    sums = integer_sums(node, a, a_zero, b, b_zero) + np.reshape(bias, along_channels)
    steps = np.rint(sums.astype(np.float32) * (a_scale * b_scale / y_scale).reshape(along_channels))
    limits = np.iinfo(y_zero.dtype)
    return np.clip(steps + y_zero, limits.min, limits.max).astype(y_zero.dtype)


def by_definition(node, values, producers):
    """The output of a node that is, or that ends, an integer product. For any other, None."""
    given = [values[name] for name in node.input if name]
    match node.op_type:
        case "ConvInteger" | "MatMulInteger":
            a, b, a_zero, b_zero = given
            return integer_sums(node, a, a_zero, b, b_zero).astype(np.int32)
        case "QLinearConv" | "QLinearMatMul":
            return requantized_product(node, *given)
        case "QGemm":
            return requantized_product(node, *given[:6], *given[7:], given[6])
        case "QuantizeLinear" if (product := producers.get(node.input[0])) and product.op_type in PRODUCTS:
            a, b, *bias = ([values[name] for name in producers[operand].input] for operand in product.input)
            return requantized_product(product, *a, *b, *given[1:], *(codes for codes, *_ in bias))
    return None


def by_onnxruntime(node, values):
    feed = {name: values[name] for name in node.input if name}
    return oracle(make_model([node], feed, outputs=node.output, opset=17, domains={"com.microsoft": 1}), feed)


def run_and_check_each_layer(model, feed):
    opened = onnx.ModelProto()
    opened.CopyFrom(model)
    for node in model.graph.node:
        if node.op_type.startswith(INTEGER_OPERATORS):
            opened.graph.output.extend(onnx.ValueInfoProto(name=name) for name in node.output)
    ours = dict(zip((port.name for port in opened.graph.output), session(opened).run(None, feed), strict=True))

    values = feed | {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    producers, products = {name: node for node in model.graph.node for name in node.output}, 0
    for node in model.graph.node:
        if (expected := by_definition(node, values, producers)) is not None:
            np.testing.assert_array_equal(ours[node.output[0]], expected, node.name, strict=True)
            values[node.output[0]], products = expected, products + 1
            continue
        for name, expected in zip(node.output, by_onnxruntime(node, values), strict=True):
            actual = values[name] = ours.get(name, expected)
            assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), name
            if actual.dtype == np.float32:
                assert_close(actual, expected)
            else:
                apart = np.abs(actual.astype(np.int64) - expected)
                assert apart.max() <= 1 and apart.sum() <= 1 + apart.size // 100, name  # only at ties
    assert products >= 5
    return ours[model.graph.output[0].name]


def assert_same(actual, expected, network, form, truth):
    if form != "dynamic" and network is residual:  # integers and lone float operations all the way
        np.testing.assert_array_equal(actual, expected, strict=True)
    else:  # a float that is rounded otherwise can move a code
        assert relative_error(actual, expected) < relative_error(expected, truth) / 4


# Whether it is signed, and whether per channel. Each network meets both values of each.
SETTINGS = {
    residual: [(False, False), (False, True), (True, False), (True, True)],
    mobile: [(False, True), (True, False)],
    transformer: [(False, False), (True, True)],
}


@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
@pytest.mark.parametrize(("network", "signed", "per_channel"), [(n, *one) for n in SETTINGS for one in SETTINGS[n]])
def test_network(network, form, signed, per_channel, tmp_path):
    original, model, feed = quantized(network, form, signed, per_channel, tmp_path)
    [truth], checked = oracle(original, feed), run_and_check_each_layer(model, feed)
    [fused] = session(model).run(None, feed)
    assert_same(fused, checked, network, form, truth)
    assert relative_error(fused, truth) < 0.1


@pytest.mark.usefixtures("target", "guard_pages")
@pytest.mark.parametrize(("network", "form"), [(residual, "QDQ"), (mobile, "QOperator"), (transformer, "dynamic")])
def test_every_target(network, form, tmp_path):
    _, model, feed = quantized(network, form, signed=form != "QOperator", per_channel=True, folder=tmp_path)
    run_and_check_each_layer(model, feed)
