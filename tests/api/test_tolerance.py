"""Loose feeds, providers and options that programs written for ONNX Runtime rely on, and ports that models omit."""

import sys
import types

import numpy as np
import onnx
import pytest
from support import import_oracle, make_model, node, oracle, session

import sardonyx
from sardonyx.session import environment

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
X = np.float32([1, 2, 3])
NEGATION = make_model([node("Neg", "x")], {"x": X})


def parse(text):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]> {text}')


def test_a_declared_scalar_takes_any_shape():
    model = make_model([node("Neg", "x")], {"x": np.array(1, np.float32)})
    running = session(model)
    for shape in (1,), (), (1, 1), (3,), ():
        feed = {"x": np.full(shape, 2, np.float32)}
        np.testing.assert_array_equal(running.run(None, feed)[0], oracle(model, feed)[0], strict=True)


def test_none_counts_as_not_given():
    model = parse("g (float[3] x, float[3] w) => (float[3] y) <float[3] w = {1, 1, 1}> { y = Add(x, w) }")
    assert session(model).run(None, {"x": X, "w": None, "other": None})[0].tolist() == [2, 3, 4]
    with pytest.raises(sardonyx.InvalidArgument, match="'x' is not optional"):
        session(model).run(None, {"x": None, "other": None})


@pytest.mark.parametrize("column", [np.array(["a", np.nan, None, 2.5, 7], object), ["a", None, 1, True, "é"]])
def test_items_of_a_string_input_are_read_as_text(column):
    model = make_model([node("Identity", "x")], {"x": np.array(["a"] * 5, object)})
    assert session(model).run(None, {"x": column})[0].tolist() == oracle(model, {"x": column})[0].tolist()
    assert column[1] is None or np.isnan(column[1])


@pytest.mark.parametrize(
    ("providers", "options"),
    [([CPU], {"device_id": 0}), ([CPU], []), ([CPU], [None]), ({CPU}, None), ([(CPU, {})], [{}]), ([None], None)],
)
def test_malformed_providers_earn_a_warning(providers, options):
    arguments = NEGATION.SerializeToString(), None, providers, options
    with pytest.warns(UserWarning, match="runs on the CPU"):
        assert sardonyx.InferenceSession(*arguments).get_providers() == [CPU]
    with pytest.raises(ValueError, match="provider"):
        sardonyx.InferenceSession(*arguments, enable_fallback=0)


def test_cuda_alone_gives_way_only_under_the_alias(monkeypatch):
    def absent(_):
        raise sardonyx.EPFail("there is no card")

    monkeypatch.setattr(environment, "open_device", absent)
    with pytest.raises(sardonyx.EPFail, match="no card"):
        sardonyx.InferenceSession(NEGATION.SerializeToString(), providers=[CUDA])
    monkeypatch.setitem(sys.modules, "onnxruntime", types.SimpleNamespace(__sardonyx_version__="1"))
    with pytest.warns(UserWarning, match="no card"):
        assert sardonyx.InferenceSession(NEGATION.SerializeToString(), providers=[CUDA]).get_providers() == [CPU]


def test_options_can_be_subclassed():
    class Tuned(sardonyx.SessionOptions):
        def __init__(self, threads):
            super().__init__()
            self.intra_op_num_threads, self.enable_mem_pattern, self.note = threads, None, "own"

    options = sardonyx.InferenceSession(NEGATION.SerializeToString(), Tuned(1)).get_session_options()
    assert (options.intra_op_num_threads, options.enable_mem_pattern) == (1, False)


@pytest.mark.parametrize(
    ("output", "body"),
    [
        ("y", "y = Neg(x)"),
        ("float[] y", "y = MatMul(x, w)"),
        ("float[A, ?] y", "y = Neg(x)"),
        ("y", "y = NonZero(x)"),
        ("y", "y = SplitToSequence(x)"),
        ("y", "s = Constant<value_ints = [-1, 2, 2]>() y = Reshape(x, s)"),
        ("y", "g = com.microsoft.Gelu(x) y = ArgMax<axis = 1>(g)"),
        ("y", "y = If(c) <then_branch = t () => (a) { a = Neg(x) }, else_branch = e () => (b) { b = Abs(x) }>"),
    ],
)
def test_undeclared_outputs_are_inferred(output, body):
    model = parse(f"g (float[N, 4] x, bool c) => ({output}) {{ {body} }}")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((4, 999), np.float32), "w"))
    [ours], [theirs] = (
        engine.InferenceSession(model.SerializeToString()).get_outputs() for engine in (sardonyx, import_oracle())
    )
    assert (ours.type, ours.shape) == (theirs.type, theirs.shape)


def test_inference_sees_overridden_sizes():
    options = sardonyx.SessionOptions()
    options.add_free_dimension_override_by_name("N", 3)
    model = parse("g (float[N] x) => (y) { y = Concat<axis = 0>(x, x) }")
    assert sardonyx.InferenceSession(model.SerializeToString(), options).get_outputs()[0].shape == [6]
