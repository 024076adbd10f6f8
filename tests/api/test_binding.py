import gc

import numpy as np
import pytest
from support import make_model, node, normal, session

import sardonyx
from sardonyx import OrtValue
from sardonyx.runtime.system import pages


def bind(model, inputs, outputs):
    binding = model.io_binding()
    for name, array in inputs.items():
        binding.bind_input(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
    for name, array in outputs.items():
        binding.bind_ortvalue_output(name, OrtValue.ortvalue_from_numpy(array))
    return binding


@pytest.mark.parametrize("with_host_call", [False, True])
def test_kernels_write_straight_to_a_bound_output(rng, monkeypatch, with_host_call):
    x, y = normal(rng, 5, 7), np.zeros((5, 7), np.float32)
    nodes = [node("Same", "x", "s", domain="mine") if with_host_call else node("Identity", "x", "s"), node("Neg", "s")]
    options = sardonyx.SessionOptions(custom_operators=[sardonyx.custom.NumpyOperator("mine", "Same", lambda x: x)])
    source = make_model(nodes, {"x": x}, free=True, domains={"mine": 1}).SerializeToString()
    model = sardonyx.InferenceSession(source, options)
    binding = bind(model, {"x": x}, {"y": y})
    model.run_with_iobinding(binding)
    np.testing.assert_array_equal(y, -x)
    monkeypatch.setattr(pages, "new_array", lambda *_: pytest.fail("an output was allocated"))
    for _ in range(2):
        x += 1
        model.run_with_iobinding(binding)
        np.testing.assert_array_equal(y, -x)
    assert binding.get_outputs()[0].data_ptr() == y.ctypes.data


def test_an_output_may_share_memory_with_an_input(rng):
    x = normal(rng, 40, 40)
    model, expected = session(make_model([node("Transpose", "x")], {"x": x})), x.T.copy()
    model.run_with_iobinding(bind(model, {"x": x}, {"y": x}))
    np.testing.assert_array_equal(x, expected)


def test_a_bound_output_of_the_wrong_size_is_left_alone(rng):
    x, room = normal(rng, 8), np.zeros(8, np.float32)
    model = session(make_model([node("Neg", "x")], {"x": x}))
    with pytest.raises(RuntimeError, match=r"'y'.*\[8\].*\[4\]"):
        model.run_with_iobinding(bind(model, {"x": x}, {"y": room[:4]}))
    assert not room.any()


def test_outputs_outlive_the_binding_and_feed_later_runs():
    """A cache that grows from nothing, as in a decoder."""
    past, token = np.zeros((0, 2), np.float32), np.ones((1, 2), np.float32)
    model = session(make_model([node("Concat", "past token", axis=0)], {"past": past, "token": token}, free=[0]))
    values = [OrtValue.ortvalue_from_numpy(past)]
    binding = model.io_binding()
    binding.bind_output("y")
    for step in range(4):
        binding.bind_ortvalue_input("past", values[-1])
        binding.bind_cpu_input("token", token * step)
        model.run_with_iobinding(binding)
        values += binding.get_outputs()
    del binding, model
    gc.collect()
    assert [value.numpy()[:, 0].tolist() for value in values] == [list(range(n)) for n in range(5)]


def test_bad_bindings_are_refused():
    x = np.ones(2, np.float32)
    model = session(make_model([node("Neg", "x")], {"x": x}))
    binding = bind(model, {"x": x}, {"y": x.copy()})
    with pytest.raises(RuntimeError, match="null pointer"):
        binding.bind_input("x", "cpu", 0, np.float32, [2], 0)
    with pytest.raises(RuntimeError, match="'cuda' device"):
        binding.bind_input("x", "cuda", 0, np.float32, [2], x.ctypes.data)
    with pytest.raises(RuntimeError, match="numeric"):
        binding.bind_input("x", "cpu", 0, object, [1], x.ctypes.data)
    with pytest.raises(RuntimeError, match="read-only"):
        binding.bind_ortvalue_output("y", OrtValue.ortvalue_from_numpy(np.frombuffer(bytes(8), np.float32)))
    binding.clear_binding_inputs()
    with pytest.raises(RuntimeError, match="missing"):
        model.run_with_iobinding(binding)


def test_dlpack_shares_memory_both_ways():
    x = np.arange(4, dtype=np.float32)
    value = OrtValue.from_dlpack(OrtValue.from_dlpack(x)._ortvalue.to_dlpack())
    assert value.data_ptr() == np.from_dlpack(OrtValue.ortvalue_from_numpy(x)).ctypes.data == x.ctypes.data


def test_bits_can_be_read_as_another_type():
    value = OrtValue.ortvalue_from_numpy_with_onnx_type(np.array([0x3F80], np.uint16), 16)
    assert (value.data_type(), float(value.numpy()[0])) == ("tensor(bfloat16)", 1.0)
