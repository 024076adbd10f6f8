"""Cancellation and the parallel execution mode."""

import threading

import numpy as np
import onnx
import pytest
from onnx import helper
from support import assert_close, make_model, node, normal, session

import sardonyx
from sardonyx.cpu import backend
from sardonyx.runtime.cancellation import Cancellation
from sardonyx.runtime.system import pages


def test_terminate_stops_an_endless_loop():
    inputs, outputs = ([onnx.ValueInfoProto(name=name) for name in side.split()] for side in ("i go a", "go b"))
    body = helper.make_graph([node("Neg", "a", "b")], "body", inputs, outputs)
    feed = {"n": np.array(2), "x": np.ones(3, np.float32)}
    model, options = session(make_model([node("Loop", "n _ x", body=body)], feed)), sardonyx.RunOptions()
    model.run(None, feed, options)
    threading.Timer(0.05, setattr, (options, "terminate", True)).start()
    with pytest.raises(sardonyx.Fail, match="terminate"):
        model.run(None, feed | {"n": np.array(2**62)}, options)
    options.terminate = False
    np.testing.assert_array_equal(model.run(None, feed, options)[0], feed["x"])


@pytest.mark.parametrize("moment", ["before", "after"])
def test_terminate_reaches_native_code_and_leaves_no_trace(monkeypatch, moment):
    """The flag is set in the instants around the native call, which no other thread could be relied on to hit."""
    x, made = np.ones(1 << 14, np.float32), []
    model, options = session(make_model([node("Neg", "x")], {"x": x})), sardonyx.RunOptions()
    watching = Cancellation.watching

    class Interrupted:
        def __init__(self, flag, words):
            self.inner = watching(flag, words)

        def __enter__(self):
            self.inner.__enter__()
            options.terminate = moment == "before"

        def __exit__(self, *details):
            options.terminate = True
            return self.inner.__exit__(*details)

    monkeypatch.setattr(Cancellation, "watching", lambda flag, words: Interrupted(flag, words))
    monkeypatch.setattr(pages, "new_array", lambda *layout: (made.append(np.zeros(*layout)), made[-1])[1])
    if moment == "before":
        with pytest.raises(sardonyx.Fail, match="terminate"):
            model.run(None, {"x": x}, options)
        assert not made[0].any()
    else:
        np.testing.assert_array_equal(model.run(None, {"x": x}, options)[0], -x)
    np.testing.assert_array_equal(model.run(None, {"x": x})[0], -x)


@pytest.fixture
def overlaps(monkeypatch):
    """For each segment compiled in parallel mode, which steps the next may overlap."""
    found, original = [], backend._overlaps
    monkeypatch.setattr(backend, "_overlaps", lambda *given: (found.append(original(*given)), found[-1])[1])
    return found


def in_parallel(model, threads=3):
    options = sardonyx.SessionOptions(intra_op_num_threads=threads, execution_mode=sardonyx.ExecutionMode.ORT_PARALLEL)
    return sardonyx.InferenceSession(model.SerializeToString(), options)


def test_only_independent_steps_overlap(rng, overlaps):
    x, weights = normal(rng, 200, 64), {name: normal(rng, 64, 64) for name in "abc"}
    nodes = [node("MatMul", "x a", "h"), node("MatMul", "h b", "q"), node("MatMul", "h c", "k"), node("Mul", "q k")]
    model = make_model([*nodes, node("Neg", "k", "z")], {"x": x}, weights, outputs=["y", "z"])
    parallel = in_parallel(model)
    [found] = overlaps
    assert not found[0] and not found[-1] and any(found)
    h = x.astype(np.float64) @ weights["a"]
    assert_close(parallel.run(None, {"x": x})[0], (h @ weights["b"]) * (h @ weights["c"]))
    assert all(timing.seconds >= 0 and timing.start > 0 for timing in parallel.profile_kernels({"x": x}))


@pytest.mark.parametrize("seed", range(3))
def test_parallel_mode_gives_the_same_bits(seed, overlaps):
    """Random branches, whose intermediates reuse each other's memory."""
    rng = np.random.default_rng(seed)
    names, nodes, feed = ["x"], [], {"x": normal(rng, 300, 48)}
    for n in range(16):
        a, b = rng.choice(names[-4:], 2)
        nodes += [node("MatMul", f"{a} w{n % 3}", f"p{n}"), node("Sub", f"p{n} {b}", f"v{n}")]
        names.append(f"v{n}")
    model = make_model(nodes, feed, {f"w{n}": normal(rng, 48, 48) / 8 for n in range(3)}, outputs=names[-3:])
    expected, parallel = session(model).run(None, feed), in_parallel(model)
    assert any(overlaps[0])
    for _ in range(20):
        assert np.array_equal(parallel.run(None, feed), expected)
