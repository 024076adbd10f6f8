import json
import os
import pickle
import pkgutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper
from support import assert_close, make_model, node, normal, run, session

import sardonyx
from sardonyx.ops import registry
from sardonyx.runtime import interpreter
from sardonyx.runtime.executable import Executable
from sardonyx.runtime.interpreter import LoadedProgram
from sardonyx.runtime.segment import REMEMBERED_SHAPES
from sardonyx.runtime.system import pages
from sardonyx.session.runner import MAX_OVERRIDING

X = np.arange(6, dtype=np.float32).reshape(2, 3) - 2


def load(model, **options):
    return sardonyx.InferenceSession(model.SerializeToString(), sardonyx.SessionOptions(**options))


def calls_of(monkeypatch, owner, name):
    """A list that gains the arguments of each later call."""
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: (calls.append(arguments), original(*arguments))[1])
    return calls


@pytest.fixture
def layers(rng):
    """Two products with an intermediate in the arena, and what they compute."""
    a, b = normal(rng, 64, 256), normal(rng, 256, 8)
    nodes = [node("MatMul", "x a", "h"), node("Relu", "h", "r"), node("MatMul", "r b")]
    model = make_model(nodes, {"x": normal(rng, 1, 64)}, {"a": a, "b": b}, free=[0])
    return model, lambda x: np.maximum(x.astype(np.float64) @ a, 0) @ b


@pytest.mark.parametrize(
    ("bad", "error", "words"),
    [
        (node("Nope", "x", name="culprit"), sardonyx.InvalidGraph, "Nope node 'culprit'.*not supported"),
        (node("Nope", "x", name="culprit", domain="com.microsoft"), sardonyx.NotImplemented, "NOT_IMPL.*'culprit'"),
        (node("Relu", "x", name="culprit", odd=1), sardonyx.InvalidGraph, "'culprit'.*attribute 'odd'"),
        (node("Relu", "x", name="culprit", tracer=1), sardonyx.InvalidGraph, "'culprit'.*attribute 'tracer'"),
        (node("Softmax", "x", name="culprit", axis="last"), sardonyx.InvalidGraph, "'culprit'.*'axis'.*INT"),
        (node("Softmax", "x", name="culprit", axis=5), sardonyx.InvalidArgument, "'culprit'.*5"),
        (node("Relu", "x", "spare y", name="culprit"), sardonyx.InvalidGraph, "'culprit'.*more outputs"),
    ],
)
def test_an_error_names_its_node(bad, error, words):
    with pytest.raises(error, match=words):
        run([bad], {"x": X}, domains={"com.microsoft": 1})


def test_an_attribute_that_a_definition_lacks_is_not_implemented(monkeypatch):
    monkeypatch.setitem(registry.OPERATORS, ("", "Elu"), {1: registry.Operator("", "Elu", 1, lambda x: x)})
    with pytest.raises(sardonyx.NotImplemented, match=r"'culprit'.*attribute 'alpha'") as caught:
        run([node("Elu", "x", name="culprit", alpha=2.0)], {"x": X})
    assert type(pickle.loads(pickle.dumps(caught.value))).__name__ == "NotImplemented"


@pytest.mark.parametrize("host", [False, True])
def test_an_unforeseen_exception_names_its_node(monkeypatch, host):
    broken = registry.Operator("", "Elu", 1, lambda x: {}["key"], host=host)
    monkeypatch.setitem(registry.OPERATORS, ("", "Elu"), {1: broken})
    monkeypatch.setattr(registry.Call, "on_host", lambda call: (registry.evaluate_call, {"call": call}))
    with pytest.raises(sardonyx.Error, match=r"Elu node 'culprit'.*KeyError") as caught:
        run([node("Elu", "x", name="culprit")], {"x": X})
    assert isinstance(caught.value.__cause__, KeyError)


def test_a_file_error_names_the_file(tmp_path):
    path = tmp_path / "model.onnx"
    with pytest.raises(sardonyx.NoSuchFile, match=r"model\.onnx"):
        sardonyx.InferenceSession(path)
    path.write_bytes(b"junk, not a model")
    with pytest.raises(sardonyx.InvalidProtobuf, match=r"model\.onnx"):
        sardonyx.InferenceSession(str(path))


def test_a_session_survives_bad_runs_after_good_ones():
    good = {"x": X, "i": np.array([1])}
    model = session(make_model([node("Gather", "x i")], good))
    mistakes = [
        ({"x": X.astype(np.int32)}, "'x'.*float32, not int32"),
        ({"x": X.reshape(3, 2)}, r"'x'.*\[2, 3\], not \[3, 2\]"),
        ({"x": None}, "'x' is not optional"),
        ({"x": [["a"]]}, "'x' cannot be read"),
        ({"q": X}, "no input 'q'"),
        ({"i": np.array([2])}, "Gather node"),
    ]
    for change, words in mistakes:
        np.testing.assert_array_equal(model.run(None, good)[0], X[1:])
        with pytest.raises(sardonyx.InvalidArgument, match=words):
            model.run(None, good | change)
    with pytest.raises(ValueError, match=r"\['i'\]"):
        model.run(None, {"x": X, "j": good["i"]})
    np.testing.assert_array_equal(model.run(None, good)[0], X[1:])


def test_outputs_belong_to_the_caller():
    nodes = [node("Identity", "x", "same"), node("Identity", "w", "weight"), node("Neg", "x")]
    model = session(make_model(nodes, {"x": X}, {"w": X + 1}, outputs=["same", "weight", "y", "x"]))
    feed, names = X.copy(), ["same", "weight", "y", "x", "y"]
    first, second = (model.run(names, {"x": feed}) for _ in range(2))
    for array in (feed, *second, first.pop()):
        array[...] = 9
    model.run(None, {"x": feed})
    for outputs in first, model.run(None, {"x": X}):
        np.testing.assert_array_equal(outputs, [X, X + 1, -X, X])


def test_a_sequence_that_passes_through_a_loop_is_copied_once(monkeypatch):
    inputs, outputs = ([onnx.ValueInfoProto(name=name) for name in side.split()] for side in ("i go a", "go b"))
    body = helper.make_graph([node("SequenceInsert", "a x", "b")], "body", inputs, outputs)
    nodes = [node("SequenceConstruct", "x", "s"), node("Loop", "n _ s", body=body)]
    model = session(make_model(nodes, {"x": X}, {"n": np.array(30)}))
    copies = calls_of(monkeypatch, interpreter, "detach")
    monkeypatch.setattr(interpreter, "_resolve", pkgutil.resolve_name)
    [y] = model.run(None, {"x": X})
    assert (len(y), len(copies)) == (31, 32)
    assert not any(np.shares_memory(item, X) for item in y)


def test_threads_share_a_session(layers, rng):
    model, feeds = session(layers[0]), [normal(rng, rows, 64) for rows in (1, 50, 200, 50)] * 25
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda x: model.run(None, {"x": x})[0], feeds))
    for x, y in zip(feeds, results, strict=True):
        assert_close(y, layers[1](x))


def test_a_repeated_call_is_one_launch_whatever_the_layout(monkeypatch, guard_pages):
    model = session(make_model([node("Sub", "x z")], {"x": X, "z": X}, free=[0]))
    for _ in range(2):
        model.run(None, {"x": X, "z": X})
    slow = calls_of(monkeypatch, LoadedProgram, "prepare"), calls_of(monkeypatch, Executable, "run")
    np.testing.assert_array_equal(model.run(None, {"z": X, "x": X * 3})[0], X * 2)
    assert slow == ([], [])


def test_awkward_arrays_are_read_correctly_in_repeated_calls():
    model = session(make_model([node("Neg", "x")], {"x": X}))
    unaligned = np.frombuffer(b"-" + X.tobytes(), np.float32, offset=1).reshape(X.shape)
    strided = np.repeat(X, 2, axis=1)[:, ::2]
    for x in X, X, np.asfortranarray(X), strided, unaligned, X.astype(">f4"), np.ma.array(X):
        np.testing.assert_array_equal(model.run(None, {"x": x})[0], -X)


def test_remembered_shapes_are_bounded(monkeypatch):
    runs = calls_of(monkeypatch, Executable, "run")
    model = session(make_model([node("Neg", "x")], {"x": X[0]}, free=True))
    for size in range(2, 3 * REMEMBERED_SHAPES):
        assert model.run(None, {"x": np.ones(size, np.float32)})[0].tolist() == [-1] * size
    assert 0 < len(runs[0][0].launches) <= REMEMBERED_SHAPES


def test_overriding_programs_are_reused_and_bounded(monkeypatch):
    weights = {f"w{n}": X * 0 for n in range(MAX_OVERRIDING + 1)}
    model = session(make_model([node("Sum", " ".join(["x", *weights]))], {"x": X, **weights}, weights))
    built = calls_of(monkeypatch, Executable, "__init__")
    for name in (*weights, f"w{MAX_OVERRIDING}", "w0"):
        np.testing.assert_array_equal(model.run(None, {"x": X, name: X})[0], 2 * X)
    assert len(built) == len(weights) + 1
    np.testing.assert_array_equal(model.run(None, {"x": X})[0], X)


@pytest.mark.parametrize("how", ["kept", "no arena", "shrinkage"])
def test_working_memory_is_released_on_request(how, layers, rng, monkeypatch):
    model, x = load(layers[0], enable_cpu_mem_arena=how != "no arena"), normal(rng, 200, 64)
    options = sardonyx.RunOptions()
    if how == "shrinkage":
        options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    model.run(None, {"x": x}, options)
    allocations = calls_of(monkeypatch, pages, "allocate")
    assert_close(model.run(None, {"x": x})[0], layers[1](x))
    assert bool(allocations) == (how != "kept")


def test_a_session_copies_its_options():
    options = sardonyx.SessionOptions()
    model = sardonyx.InferenceSession(make_model([node("Neg", "x")], {"x": X}).SerializeToString(), options)
    options.add_session_config_entry("later", "1")
    options.logid = "later"
    assert (model.get_session_options().config, model.get_session_options().logid) == ({}, "")


def test_an_added_initializer_must_fit():
    with pytest.raises(sardonyx.InvalidArgument, match=r"'w'.*\[2, 3\].*\[3\]"):
        load(make_model([node("Add", "x w")], {"x": X}, {"w": X}), initializers={"w": X[0]})


def test_a_session_can_be_pickled():
    model = load(make_model([node("Neg", "x")], {"x": X}), intra_op_num_threads=1)
    model.note = "a subclass's own"
    copy = pickle.loads(pickle.dumps(model))
    assert (copy.note, copy.get_session_options().intra_op_num_threads) == (model.note, 1)
    np.testing.assert_array_equal(copy.run(None, {"x": X})[0], -X)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_session_runs_after_a_fork(layers, rng):
    model, feed = session(layers[0]), {"x": normal(rng, 500, 64)}
    expected = [model.run(None, feed)[0] for _ in range(2)][-1]
    child = os.fork()
    if child == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            os._exit(int(not np.array_equal(model.run(None, feed)[0], expected)))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_a_profile_has_each_kernel_and_host_call_of_each_run(tmp_path):
    nodes = [node("Neg", "x", "n", name="first"), node("Twice", "n", name="second", domain="mine")]
    model = load(
        make_model(nodes, {"x": X}, domains={"mine": 1}),
        enable_profiling=True,
        profile_file_prefix=tmp_path / "trace",
        custom_operators=[sardonyx.custom.NumpyOperator("mine", "Twice", lambda x: 2 * x)],
    )
    for _ in range(3):
        model.run(None, {"x": X})
    events = json.loads(Path(model.end_profiling()).read_text())
    named = [event for event in events if event["cat"] == "Node" and event["args"]["nodes"]]
    assert [event["args"]["op_name"] for event in named] == ["Neg", "mine.Twice"] * 3
    assert [event["ts"] for event in named] == sorted(event["ts"] for event in named)
    assert sum(event["name"] == "model_run" for event in events) == 3


def test_a_profile_is_written_when_its_session_ends(tmp_path):
    load(make_model([node("Neg", "x")], {"x": X}), enable_profiling=True, profile_file_prefix=tmp_path / "trace")
    [path] = tmp_path.iterdir()
    assert [event["name"] for event in json.loads(path.read_text())] == ["session_initialization"]


def test_the_verbose_log_says_why_rules_declined(capsys):
    model = make_model([node("Add", "x x")], {"x": X})
    load(model)
    assert capsys.readouterr().err == ""
    load(model, log_severity_level=0, logid="mine")
    assert "[V:sardonyx:mine] ConvAddFusion declined Add node" in capsys.readouterr().err
    sardonyx.set_default_logger_severity(1)
    try:
        load(model)
    finally:
        sardonyx.set_default_logger_severity(2)
    assert capsys.readouterr().err.startswith("[I:sardonyx:] session created")


def test_set_seed_repeats_random_operators():
    model = session(make_model([helper.make_node("RandomUniform", [], ["y"], shape=[8])], {}))
    draws = []
    for seed in 1, 2, 1:
        sardonyx.set_seed(seed)
        draws.append(model.run(None, {})[0].tolist())
    assert draws[0] == draws[2] != draws[1]
