"""Model-local functions, operators expanded from their schemas, and sparse initialisers."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from support import assert_close, make_model, node, normal, run, session

from sardonyx.errors import InvalidGraph

HEADER = '<ir_version: 10, opset_import: ["": 21, "local": 1]>'
LOCAL = '<domain: "local", opset_import: ["": 21, "local": 1]>'


def result(graph, *functions, **feed):
    model = onnx.parser.parse_model("\n".join([HEADER, graph, *(f"{LOCAL} {text}" for text in functions)]))
    return session(model).run(None, feed)


def test_attributes_pass_through_nested_functions(rng):
    x = normal(rng, 9)
    outputs = result(
        """g (float[N] x) => (float[N] a, float[N] b, float[N] c, float[N] d) {
            a = local.Outer<slope = 0.25>(x)
            b = local.Outer(x)
            c = local.Inner<k = 2.0>(x)
            d = local.Bare(x)
        }""",
        "Outer <slope> (x) => (y) { y = local.Inner<k: float = @slope>(x) }",
        "Inner <k: float = 0.5> (x) => (y) { y = LeakyRelu<alpha: float = @k>(x) }",
        "Bare <k> (x) => (y) { y = LeakyRelu<alpha: float = @k>(x) }",
        x=x,
    )
    for y, slope in zip(outputs, (0.25, 0.5, 2, 0.01), strict=True):
        assert_close(y, np.where(x < 0, x * slope, x))


def test_omitted_inputs_and_outputs(rng):
    x = normal(rng, 9)
    a, b, c = result(
        """g (float[N] x) => (float[N] a, float[N] b, float[N] c) <float top = {0.5}> {
            a = local.F(x)
            "", b = local.F(x, "", top)
            c, unused = local.F(x, top)
        }""",
        "F (x, low, high) => (y, z) { y = Clip(x, low, high)  z = Neg(y) }",
        x=x,
    )
    np.testing.assert_array_equal([a, b, c], [x, -np.minimum(x, 0.5), np.maximum(x, 0.5)])


def test_functions_in_bodies_and_bodies_in_functions(rng):
    x = normal(rng, 4)
    [y] = result(
        """g (float[N] x, int64 n) => (float[N] y) {
            t = local.Repeat<step = 1.0>(x, n)
            y = local.Repeat<step = 10.0>(t, n)
        }""",
        """Repeat <step> (x, n) => (y) {
            y = Loop(n, "", x) <body = b (int64 i, bool go, float[N] a) => (bool on, float[N] b) {
                on = Identity(go)
                b = local.Shift<by: float = @step>(a)
            }>
        }""",
        "Shift <by> (x) => (y) { k = Constant<value_float: float = @by>()  y = Add(x, k) }",
        x=x,
        n=np.array(3),
    )
    assert_close(y, x + 33)


def test_a_function_can_take_a_graph():
    [y] = result(
        """g (float[2] x, bool c) => (float[2] y) {
            y = local.Unless<other = e () => (float[2] b) { b = Neg(x) }>(c, x)
        }""",
        """Unless <other> (c, x) => (y) {
            y = If(c) <then_branch = t () => (float[2] a) { a = Identity(x) }, else_branch: graph = @other>
        }""",
        x=np.array([1, 2], np.float32),
        c=np.array(False),
    )
    assert y.tolist() == [-1, -2]


def test_a_function_returns_its_input_and_one_value_twice():
    graph = "g (float[1] x) => (float[1] a, float[1] b, float[1] c) { a, b, c = local.F(x) }"
    outputs = result(graph, "F (p) => (p, q, q) { q = Neg(p) }", x=np.ones(1, np.float32))
    assert np.ravel(outputs).tolist() == [1, -1, -1]


@pytest.mark.parametrize("optimize", [True, False])
def test_a_function_keeps_its_own_opset(optimize, rng):
    graph = "g (float[2, 3, 4] x) => (float[] y) { a = local.F(x) b = local.F(a) y = Softmax(b) }"
    body = "{ p = Softmax(x) m = ReduceMax<axes = [0]>(p) c = Cast<to = 1>(m) y = Add(p, c) }"
    model = onnx.parser.parse_model(f'{HEADER} {graph} <domain: "local", opset_import: ["": 11]> F (x) => (y) {body}')

    def softmax(x, axes):
        return np.exp(x) / np.exp(x).sum(axes, keepdims=True)

    def function(x):
        return softmax(x, (1, 2)) + softmax(x, (1, 2)).max(0)

    x = normal(rng, 2, 3, 4)
    assert_close(session(model, optimize=optimize).run(None, {"x": x})[0], softmax(function(function(x)), 2))


def test_a_recursive_function_is_refused():
    with pytest.raises(InvalidGraph):
        result("g (float[2] x) => (float[2] y) { y = local.F(x) }", "F (x) => (y) { y = local.F(x) }")


def test_an_expansion_checks_its_node(rng):
    feed, heads = {name: normal(rng, 1, 2, 4) for name in "qkv"}, {"q_num_heads": 1, "kv_num_heads": 1}
    with pytest.raises(InvalidGraph, match="'colour'"):
        run([node("LinearAttention", "q k v", colour=1, **heads)], feed, opset=27)
    with pytest.raises(InvalidGraph, match="num_heads' is required"):
        run([node("LinearAttention", "q k v")], feed, opset=27)


def test_an_expansion_with_fewer_outputs_than_its_body(rng):
    q, k, v = (normal(rng, 1, 3, 4) for _ in range(3))
    settings = {"q_num_heads": 1, "kv_num_heads": 1, "update_rule": "linear", "scale": 1.0}
    [y] = run([node("LinearAttention", "q k v", **settings)], {"q": q, "k": k, "v": v}, opset=27, free=[1])
    assert_close(y, np.tril(q @ k.swapaxes(1, 2)) @ v)


def test_a_modifier_reads_outer_values(rng):
    feed = {name: normal(rng, 1, 2, 3, 3) for name in ("q", "k", "v", "bias")}
    modifier = onnx.parser.parse_graph("m (float[B, H, L, S] s) => (float[B, H, L, S] t) { t = Add(s, bias) }")
    flex = node("FlexAttention", "q k v", domain="ai.onnx.preview", score_mod=modifier)
    [y] = run([flex], feed, domains={"ai.onnx.preview": 1}, free=True)
    powers = np.exp(feed["q"] @ feed["k"].swapaxes(2, 3) / 3**0.5 + feed["bias"])
    assert_close(y, powers / powers.sum(3, keepdims=True) @ feed["v"])


def sparse_model(indices):
    values = numpy_helper.from_array(np.array([5, 7], np.float32), "w")
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(np.array(indices)), [2, 3])
    nodes = [node("Constant", "", "c", sparse_value=sparse), node("Sum", "x w c")]
    model = make_model(nodes, {"x": np.ones((2, 3), np.float32)})
    model.graph.sparse_initializer.append(sparse)
    return model


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]], ids=["flat", "coordinates"])
def test_sparse_tensors(indices):
    [y] = session(sparse_model(indices)).run(None, {"x": np.ones((2, 3), np.float32)})
    assert y.tolist() == [[1, 11, 1], [1, 1, 15]]


@pytest.mark.parametrize("indices", [[1, 6], [-1, 2], [[0, 3], [1, 2]], [1, 2, 3]], ids=str)
def test_bad_sparse_indices_are_refused(indices):
    with pytest.raises(InvalidGraph, match="does not fit its shape"):
        session(sparse_model(indices))
