import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from support import assert_close, make_model, node, normal

import sardonyx
from sardonyx.cpu.backend import CpuBackend
from sardonyx.rewrites import ConstantFolding

X = np.arange(6, dtype=np.float32).reshape(2, 3) - 2


@pytest.fixture
def no_compiler(monkeypatch):
    monkeypatch.setattr(CpuBackend, "compile", lambda *_: pytest.fail("something was compiled"))


@pytest.mark.parametrize("stored", [True, False])
def test_a_node_is_computed_from_initializers_alone(stored, no_compiler):
    given = {f"input_{i}": (i + 1) * np.arange(10, dtype=np.int32) for i in range(2)}
    model = make_model([node("Add", "input_0 input_1", "out")], given, given if stored else None, ["out"], opset=12)
    [out] = sardonyx.evaluate(model, ["out"], None if stored else given)
    assert (out.dtype, out.tolist()) == (np.int32, list(range(0, 30, 3)))


@pytest.fixture
def mixed():
    nodes = [node("Neg", "w", "n"), node("NonZero", "n", "places"), node("Add", "x n"), node("Nope", "y", "z")]
    return make_model(nodes, {"x": X}, {"w": X}, outputs=["z"])


def test_only_the_needed_nodes_are_touched(mixed, no_compiler):
    places, n, w = sardonyx.evaluate(mixed, ["places", "n", "w"])
    np.testing.assert_array_equal(places, np.nonzero(X))
    np.testing.assert_array_equal([n, w], [-X, X])
    assert n.flags.writeable and w.flags.writeable


def test_given_values_stand_for_any_value(mixed):
    np.testing.assert_array_equal(sardonyx.evaluate(mixed, ["y"], {"x": X, "w": 3 * X})[0], -2 * X)
    np.testing.assert_array_equal(sardonyx.evaluate(mixed, ["y"], {"x": X, "n": X})[0], 2 * X)


def test_mistakes_are_explained(mixed):
    with pytest.raises(sardonyx.InvalidArgument, match="'x' is needed"):
        sardonyx.evaluate(mixed, ["y"])
    with pytest.raises(sardonyx.InvalidArgument, match="no value 'q'"):
        sardonyx.evaluate(mixed, ["q"])
    with pytest.raises(sardonyx.InvalidArgument, match=r"Add node.*broadcast"):
        sardonyx.evaluate(mixed, ["y"], {"x": X.T})


def test_heavy_nodes_and_control_flow_are_evaluated_too(rng):
    w = normal(rng, 100, 100)
    inputs, outputs = ([onnx.ValueInfoProto(name=name) for name in side.split()] for side in ("i go a", "go b"))
    body = helper.make_graph([node("Add", "a w", "b")], "body", inputs, outputs)
    model = make_model([node("MatMul", "w w", "p"), node("Loop", "n _ w", body=body)], {}, {"w": w, "n": np.array(2)})
    assert_close(sardonyx.evaluate(model, ["p"])[0], w.astype(np.float64) @ w)
    assert_close(sardonyx.evaluate(model, ["y"])[0], 3 * w)


def filled(*shape):
    nodes = [node("ConstantOfShape", "s", "c"), node("Add", "x c")]
    return make_model(nodes, {"x": np.ones(1, np.float32)}, {"s": np.array(shape)})


def test_folding_follows_chains_and_drops_what_it_used(no_compiler):
    nodes = [node("Constant", "", "c", value_float=2.0), node("Mul", "w c", "m"), node("Transpose", "m", "t")]
    graph = sardonyx.optimize(make_model([*nodes, node("Sub", "x t")], {"x": X.T}, {"w": X})).graph
    [weight] = graph.initializer
    assert [item.op_type for item in graph.node] == ["Sub"]
    np.testing.assert_array_equal(numpy_helper.to_array(weight), 2 * X.T)


@pytest.mark.parametrize(("growth", "left"), [(4000 - 8, 1), (4000 - 9, 2)])
def test_folding_has_a_size_limit(growth, left):
    assert (
        len(sardonyx.optimize(filled(1000), transformers=[ConstantFolding(growth)], built_in=False).graph.node) == left
    )


def test_a_huge_result_is_declined_before_it_exists():
    report = []
    tracemalloc.start()
    try:
        sardonyx.optimize(filled(10_000, 10_000), report=report)
        assert tracemalloc.get_traced_memory()[1] < 10 << 20
    finally:
        tracemalloc.stop()
    assert "400000000 bytes" in report[0].declined


@pytest.mark.parametrize(
    ("first", "reason"),
    [(node("RandomUniformLike", "w", "c"), "random"), (node("Div", "i i", "c"), "division by zero")],
)
def test_folding_leaves_randomness_and_errors_to_the_run(first, reason):
    report, weights = [], {"w": X, "i": np.array(0)}
    assert len(sardonyx.optimize(make_model([first, node("Neg", "c")], {}, weights), report=report).graph.node) == 2
    assert reason in report[0].declined
