import numpy as np
import onnx
import pytest
from onnx import TensorProto
from support import labels, make_model, node, normal, run, session

import sardonyx
from sardonyx.errors import InvalidArgument
from sardonyx.runtime.executable import Executable


@pytest.fixture
def traces(monkeypatch):
    """An entry for each compilation."""
    calls, trace = [], Executable._trace
    monkeypatch.setattr(Executable, "_trace", lambda *given: calls.append(1) or trace(*given))
    return calls


def range_feeds(dtype, *bounds):
    return {name: np.array(value, dtype) for name, value in zip(("start", "limit", "delta"), bounds, strict=True)}


@pytest.mark.parametrize("dtype", [np.int16, np.int32, np.int64, np.float32, np.float64])
def test_range_of_inputs(guard_pages, traces, dtype):
    running = session(make_model([node("Range", "start limit delta")], range_feeds(dtype, 0, 0, 0)))
    for bounds in (3, 3, 1), (5, 1, 2), (-4, 30, 3), (10, -6, -4), (1, 9, -1), (0, 5, 2), (1, 50, 2):
        [y] = running.run(None, range_feeds(dtype, *bounds))
        np.testing.assert_array_equal(y, np.arange(*bounds, dtype=dtype), strict=True)
    compiled = len(traces)
    assert running.run(None, range_feeds(dtype, 7, 100, 2))[0].tolist() == list(range(7, 100, 2))
    assert len(traces) == compiled
    with pytest.raises(InvalidArgument, match="zero"):
        running.run(None, range_feeds(dtype, 0, 5, 0))


@pytest.mark.parametrize(("dtype", "code"), [(np.int64, 7), (np.int32, 6), (np.float32, 1)])
def test_range_of_a_size_is_compiled_once(rng, traces, dtype, code):
    nodes = [node("Size", "x", "size"), node("Cast", "size", "limit", to=code), node("Range", "start limit delta")]
    running = session(make_model(nodes, {"x": normal(rng, 5)}, {"start": dtype(1), "delta": dtype(2)}, free=True))
    counts = []
    for size in 5, 6, 90:
        [y] = running.run(None, {"x": normal(rng, size)})
        np.testing.assert_array_equal(y, np.arange(1, size, 2, dtype), strict=True)
        counts.append(len(traces))
    assert len(set(counts)) == 1


def test_range_far_from_zero():
    feeds = range_feeds(np.int64, 2**62 + 1, 2**62 + 6, 2)
    assert run([node("Range", "start limit delta")], feeds)[0].tolist() == [2**62 + 1, 2**62 + 3, 2**62 + 5]
    with pytest.raises(InvalidArgument, match="limit"):
        run([node("Range", "start limit delta")], range_feeds(np.float32, 0, 1e30, 1))


@pytest.mark.parametrize("k", [-2, 0, 1, 9])
def test_eye_like(rng, k):
    running = session(
        make_model([node("EyeLike", "x", k=k, dtype=TensorProto.BOOL)], {"x": normal(rng, 1, 1)}, free=True)
    )
    for shape in (3, 4), (40, 19), (0, 2):
        np.testing.assert_array_equal(running.run(None, {"x": normal(rng, *shape)})[0], np.eye(*shape, k, bool))


def test_a_seeded_node_continues_between_runs_and_repeats_between_sessions():
    model = make_model(
        [node("RandomNormal", "", "r", shape=[100, 100], mean=2.0, scale=3.0, seed=5.0), node("Relu", "r")],
        {},
        outputs="ry",
    )
    first, second = ([running.run(None, {})[0] for _ in range(3)] for running in (session(model), session(model)))
    np.testing.assert_array_equal(first, second)
    assert len({y.tobytes() for y in first}) == 3
    assert first[0].dtype == np.float32
    np.testing.assert_allclose([np.mean(first), np.std(first)], [2, 3], atol=0.06)


@pytest.mark.parametrize("seed", [{"seed": 1.0}, {}])
def test_what_is_drawn_does_not_depend_on_what_is_compiled(seed):
    """The guard that fails when `b` starts to broadcast comes after the draw."""
    x = np.zeros((2, 4), np.float32)
    model = make_model([node("RandomNormalLike", "x", "r", **seed), node("Add", "r b")], {"x": x, "b": x}, free=[0])

    def draws(*rows):
        sardonyx.set_seed(3)
        running = session(model)
        return [running.run(None, {"x": x, "b": x[:count]})[0].tobytes() for count in rows]

    assert draws(2, 1, 2, 1) == draws(2, 2, 2, 2)
    assert len(set(draws(2, 1, 2, 1))) == 4


def test_a_stream_in_a_subgraph_outlasts_the_variants_of_its_model():
    branch = "t () => (a) { a = RandomUniform<shape = [4], seed = 1.0>() }"
    text = (
        f"g (bool c, float[N] b) => (y) {{ r = If(c) <then_branch = {branch}, else_branch = {branch}> y = Add(r, b) }}"
    )
    running = session(onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {text}'))
    feeds = [{"c": np.array(True), "b": np.zeros(size, np.float32)} for size in (4, 1, 4, 1)]
    assert len({running.run(None, feed)[0].tobytes() for feed in feeds}) == 4


def test_old_dropout_is_for_inference_whatever_its_flag_says(rng):
    x = normal(rng, 50)
    np.testing.assert_array_equal(run([node("Dropout", "x", is_test=0)], {"x": x}, opset=6)[0], x)


def test_set_seed_governs_the_others():
    running = session(make_model([node("RandomUniform", "", shape=[8])], {}))
    draws = []
    for seed in 1, 2, 1:
        sardonyx.set_seed(seed)
        draws.append(running.run(None, {})[0].tolist())
    assert draws[0] == draws[2] != draws[1]


def test_uniform_stays_inside_its_range():
    nodes = [node("RandomUniformLike", "x", low=-1.0, high=3.0, seed=1.0)]
    running = session(make_model(nodes, {"x": np.zeros((1, 1), np.float16)}, free=True))
    [y] = running.run(None, {"x": np.zeros((300, 200), np.float16)})
    assert (y.dtype, y.shape, y.min(), y.max()) == (np.float16, (300, 200), -1, 3 - 2**-9)
    assert running.run(None, {"x": np.zeros((0, 2), np.float16)})[0].shape == (0, 2)


def test_random_like_strings():
    [y] = run([node("RandomNormalLike", "x", dtype=TensorProto.DOUBLE)], {"x": np.array([["a", "b"]], object)})
    assert (y.dtype, y.shape) == (np.float64, (1, 2))


def test_bernoulli():
    chances = np.tile(np.float32([0, 0.2, 1]), (10_000, 1))
    [y] = run([node("Bernoulli", "x", seed=1.0, dtype=TensorProto.BOOL)], {"x": chances})
    assert y.dtype == bool
    assert y.mean(0).tolist() == [0, pytest.approx(0.2, abs=0.02), 1]


def test_multinomial():
    logits = np.float32([[1000, 1000 + np.log(3), -np.inf], [-np.inf, -np.inf, -1000]])
    [y] = run([node("Multinomial", "x", sample_size=10_000, seed=1.0)], {"x": logits})
    assert y.dtype == np.int32
    shares = [np.bincount(row, minlength=3) / 10_000 for row in y]
    np.testing.assert_allclose(shares, [[0.25, 0.75, 0], [0, 0, 1]], rtol=0.06)
    with pytest.raises(InvalidArgument, match="finite"):
        run([node("Multinomial", "x")], {"x": logits[1:, :2]})


@pytest.mark.parametrize(("opset", "attributes"), [(6, {"is_test": 1}), (7, {}), (10, {}), (13, {})])
def test_dropout_in_inference_costs_nothing(rng, opset, attributes):
    feeds = {"x": normal(rng, 4, 5)}
    nodes = [node("Abs", "x", "a"), node("Dropout", "a", "d mask", **attributes), node("Neg", "d")]
    assert len(labels(session(make_model(nodes, feeds, opset=opset)), feeds)) == 1
    y, mask = run(nodes, feeds, outputs=["y", "mask"], opset=opset)
    np.testing.assert_array_equal(y, -np.abs(feeds["x"]))
    expected = np.full((4, 5), opset not in (7, 10), bool if opset >= 10 else np.float32)
    np.testing.assert_array_equal(mask, expected, strict=True)


def test_dropout_in_training(rng):
    feeds = {"x": normal(rng, 10_000), "ratio": np.array(0.75, np.float32), "training": np.array(True)}
    running = session(make_model([node("Dropout", "x ratio training", "y mask", seed=1)], feeds, outputs=["y", "mask"]))
    y, mask = running.run(None, feeds)
    np.testing.assert_array_equal(y, feeds["x"] * mask * 4)
    assert mask.mean() == pytest.approx(0.25, abs=0.02)
    np.testing.assert_array_equal(running.run(None, feeds | {"training": np.array(False)})[0], feeds["x"])
    with pytest.raises(InvalidArgument, match="ratio"):
        running.run(None, feeds | {"ratio": np.array(1, np.float32)})
