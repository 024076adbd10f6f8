import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from support import assert_close, labels, make_model, node, normal, oracle

import sardonyx
from sardonyx.custom import (
    CompiledOperator,
    Constant,
    ExtendedOperator,
    NumpyOperator,
    elementwise,
    matmul,
    select,
    views,
)

X = np.arange(6, dtype=np.float32).reshape(2, 3) - 2


def scale(x, *, factor=2.0):
    """Serves arrays and tensors alike."""
    return x * factor


def mine(op_type, inputs, outputs="y", **attributes):
    return node(op_type, inputs, outputs, domain="mine", **attributes)


def load(nodes, *operators, inputs=None, weights=None, version=1, **options):
    settings = sardonyx.SessionOptions()
    for operator in operators:
        settings.register_custom_operator(operator)
    model = make_model(nodes, inputs or {"x": X}, weights, domains={"mine": version}, **options)
    return sardonyx.InferenceSession(model.SerializeToString(), settings)


@pytest.fixture(params=[NumpyOperator, CompiledOperator])
def kind(request):
    return request.param


def test_an_operator_serves_only_its_own_session(kind):
    nodes = [mine("Scale", "x", "a", factor=3.0), mine("Scale", "a")]
    first, second = load(nodes, kind("mine", "Scale", scale)), load(nodes, kind("mine", "Scale", lambda x, **_: -x))
    with pytest.raises(sardonyx.Fail, match=r"mine\.Scale node.*register_custom_operator"):
        load(nodes)
    np.testing.assert_array_equal([model.run(None, {"x": X})[0] for model in (first, second)], [6 * X, X])


def test_the_opset_chooses_among_definitions(kind):
    operators = kind("mine", "Scale", scale, since=2, until=3), kind("mine", "Scale", lambda x: -x, since=5)
    for version, factor in (2, 2), (3, 2), (5, -1), (99, -1):
        [y] = load([mine("Scale", "x")], *operators, version=version).run(None, {"x": X})
        np.testing.assert_array_equal(y, factor * X)
    for version in 1, 4:
        with pytest.raises(sardonyx.Fail, match=f"opset {version}"):
            load([mine("Scale", "x")], *operators, version=version)


def test_a_compiled_operator_is_fused(rng):
    x, w = normal(rng, 20, 16), normal(rng, 16, 16)
    shrink = CompiledOperator("mine", "Shrink", lambda x: elementwise(lambda v: select(abs(v) < 1, 0, v), x))
    nodes = [node("MatMul", "x w", "h"), mine("Shrink", "h", "s"), node("Neg", "s")]
    model = load(nodes, shrink, inputs={"x": x}, weights={"w": w})
    assert any(len(timing.origins) == 3 for timing in model.profile_kernels({"x": x}))
    assert len(labels(model, {"x": x})) <= 2
    assert_close(model.run(None, {"x": x})[0], np.where(abs(x @ w) < 1, 0, -x @ w))


def test_a_numpy_operator_may_give_several_outputs_of_any_size():
    positive = NumpyOperator("mine", "Positive", lambda x: (x[x > 0], np.sum(x > 0)))
    model = load([mine("Positive", "x", "p count"), node("Neg", "p")], positive, outputs=["y", "count"])
    for x in X, -X, 0 * X:
        y, count = model.run(None, {"x": x})
        assert (y.tolist(), count.item()) == ((-x[x > 0]).tolist(), len(y))


def test_a_compiled_operator_takes_strings():
    words, reverse = {"x": np.array(["a", "b"], object)}, CompiledOperator("mine", "Reverse", _reverse)
    assert load([mine("Reverse", "x")], reverse, inputs=words).run(None, words)[0].tolist() == ["b", "a"]


def _reverse(x):
    return sardonyx.custom.tabulate(x.shape, lambda i: x[x.shape[0] - 1 - i])


def test_an_operator_reaches_subgraphs(kind):
    inputs, outputs = ([onnx.ValueInfoProto(name=name) for name in side.split()] for side in ("i go a", "go b"))
    body = helper.make_graph([mine("Scale", "a", "b")], "body", inputs, outputs)
    model = load([node("Loop", "n _ x", body=body)], kind("mine", "Scale", scale), weights={"n": np.array(3)})
    np.testing.assert_array_equal(model.run(None, {"x": X})[0], 8 * X)


@pytest.mark.parametrize("random", [False, True])
def test_an_operator_is_folded_unless_random(kind, random):
    model = make_model([mine("Scale", "w", "s"), node("Add", "x s")], {"x": X}, {"w": X}, domains={"mine": 1})
    graph = sardonyx.optimize(model, custom_operators=[kind("mine", "Scale", scale, random=random)]).graph
    assert len(graph.node) == 1 + random
    np.testing.assert_array_equal(numpy_helper.to_array(graph.initializer[0]), X if random else 2 * X)


def test_folding_knows_the_operator_when_weights_are_overridable():
    calls = []
    counted = NumpyOperator("mine", "Scale", lambda x: (calls.append(x), 2 * x)[1])
    model = load([mine("Scale", "w", "s"), node("Add", "x s")], counted, inputs={"x": X, "w": X}, weights={"w": X})
    for _ in range(2):
        np.testing.assert_array_equal(model.run(None, {"x": X})[0], 3 * X)
    assert len(calls) == 1
    np.testing.assert_array_equal(model.run(None, {"x": X, "w": -X})[0], -X)


def test_constants_are_packed_once(kind, rng):
    calls, w, bias = [], normal(rng, 5, 3), normal(rng, 1)

    def pack(x, w, *, gain):
        calls.append((x, gain))
        return None if w is None else w.T * gain

    def project(x, w, *, gain, packed):
        if kind is NumpyOperator:
            return x @ (w.T * gain if packed is None else packed)
        return matmul(x, views.transpose(w, (1, 0)) * gain if packed is None else Constant(packed))

    inputs = {"x": X, "b": bias, "w": w}
    model = load(
        [mine("Project", "x w", "p", gain=2.0), node("Add", "p b")],
        kind("mine", "Project", project, pack=pack),
        inputs=inputs,
        weights={"w": w},
        free=[0],
    )
    for x, b in (X, bias), (X[:1], bias), (X, np.repeat(bias, 5)):  # the last needs another compilation
        assert_close(model.run(None, {"x": x, "b": b})[0], x @ w.T * 2 + b)
    assert calls == [(None, 2.0)]
    assert_close(model.run(None, inputs | {"w": -w})[0], x @ w.T * -2 + bias)


def test_an_extension_of_qlinear_matmul_sees_its_weights_packed(rng):
    a = rng.integers(0, 256, (2, 4), np.uint8)
    weights = {"b": rng.integers(0, 256, (4, 3), np.uint8)}
    for name, step, zero in ("a", 0.007, 110), ("b", 0.006, 120), ("y", 0.011, 118):
        weights |= {f"{name}s": np.array([step], np.float32), f"{name}z": np.array([zero], np.uint8)}
    names, seen = "a as az b bs bz ys yz", []

    def checked(*inputs, base, packed):
        sardonyx.custom.require(packed == inputs[3].shape, "the weights were not packed")
        return base(*inputs)

    def pack(*constants):
        seen.append([constant is not None for constant in constants])
        return constants[3].shape

    extension = ExtendedOperator(
        "mine", "Packed", checked, base="QLinearMatMul", base_opset=10, since=10, until=11, pack=pack
    )
    model = load([mine("Packed", names)], extension, inputs={"a": a}, weights=weights, version=10)
    assert seen == [[False] + [True] * 7]
    [expected] = oracle(make_model([node("QLinearMatMul", names)], {"a": a}, weights), {"a": a})
    for _ in range(2):
        np.testing.assert_array_equal(model.run(None, {"a": a})[0], expected)
    assert len(seen) == 1
    with pytest.raises(sardonyx.InvalidGraph, match=r"mine\.Packed node"):
        load([mine("Packed", "a b")], extension, inputs={"a": a}, weights=weights, version=10)


def test_an_extension_has_its_bases_attributes():
    def both(x, *, base, alpha):
        return base(x) + base(x, alpha=2 * alpha)

    extension = ExtendedOperator("mine", "Both", both, base="LeakyRelu", base_opset=16)
    [y] = load([mine("Both", "x", alpha=0.25)], extension).run(None, {"x": X})
    np.testing.assert_array_equal(y, np.where(X < 0, 0.75 * X, 2 * X))


@pytest.mark.parametrize(("base", "expected"), [("NonZero", np.array(np.nonzero(X))), ("Dropout", X)])
def test_any_kind_of_built_in_operator_can_be_extended(base, expected):
    def negated(x, *, base):
        result = base(x)
        return -(result[0] if isinstance(result, tuple) else result)

    [y] = load([mine("Other", "x")], ExtendedOperator("mine", "Other", negated, base=base, base_opset=13)).run(
        None, {"x": X}
    )
    np.testing.assert_array_equal(y, -expected)


@pytest.mark.parametrize(
    ("function", "outputs", "words"),
    [
        (lambda x: x.fill(0), "y", "read-only"),
        (lambda x: 1 / 0, "y", "ZeroDivisionError"),
        (lambda x: x, "spare y", "more outputs"),
        (lambda x: None, "y", "returned None"),
        (lambda x: 3.5, "y", "returned float"),
        (lambda x, w: x, "y", "do not fit"),
    ],
)
def test_a_faulty_function_is_reported_with_its_node(function, outputs, words):
    x = X.copy()
    with pytest.raises(sardonyx.Error, match=f"'culprit'.*{words}"):
        load([mine("Bad", "x", outputs, name="culprit")], NumpyOperator("mine", "Bad", function)).run(None, {"x": x})
    np.testing.assert_array_equal(x, X)


def test_a_compiled_function_must_return_tensors():
    with pytest.raises(sardonyx.Error, match=r"'culprit'.*returned ndarray"):
        load([mine("Bad", "x", name="culprit")], CompiledOperator("mine", "Bad", lambda x: X))


def test_bad_registrations_are_refused():
    with pytest.raises(sardonyx.InvalidArgument, match="domain of its own"):
        NumpyOperator("", "Add", scale)
    with pytest.raises(sardonyx.InvalidArgument, match="empty range"):
        NumpyOperator("mine", "Scale", scale, since=3, until=2)
    with pytest.raises(sardonyx.InvalidArgument, match="no built-in 'Nope'"):
        ExtendedOperator("mine", "Scale", scale, base="Nope", base_opset=13)
    with pytest.raises(TypeError, match=r"sardonyx\.custom"):
        sardonyx.SessionOptions().register_custom_operator(scale)
