import numpy as np
import pytest
from support import assert_close, make_model, node, normal, oracle, session

from sardonyx.errors import InvalidArgument, InvalidGraph

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
HIDDEN, FEATURES = 7, 5

pytestmark = pytest.mark.usefixtures("guard_pages")


def layer(rng, kind, direction="forward", names="x w r b lens h c p", fed_weights=False, **attributes):
    """A model, and a function that makes its inputs."""
    directions, width = 1 + (direction == "bidirectional"), GATES[kind] * HIDDEN
    names = names if kind == "LSTM" else " ".join(names.split()[:6])
    shapes = {"w": (width, FEATURES), "r": (width, HIDDEN), "b": (2 * width,), "p": (3 * HIDDEN,)}
    weights = {name: normal(rng, directions, *shape) / 2 for name, shape in shapes.items() if name in names.split()}

    def feed(steps, batch):
        given = {
            "x": normal(rng, steps, batch, FEATURES),
            "lens": rng.integers(0, steps + 1, batch).astype(np.int32),
            "h": normal(rng, directions, batch, HIDDEN),
            "c": normal(rng, directions, batch, HIDDEN),
        }
        return {name: x for name, x in given.items() if name in names.split()} | (weights if fed_weights else {})

    outputs = "y y_h y_c" if kind == "LSTM" else "y y_h"
    nodes = [node(kind, names, outputs, hidden_size=HIDDEN, direction=direction, **attributes)]
    return make_model(nodes, feed(2, 2), None if fed_weights else weights, outputs.split(), free=True), feed


def check(model, *feeds):
    ours = session(model)
    for feed in feeds:
        for pair in zip(ours.run(None, feed), oracle(model, feed), strict=True):
            assert_close(*pair)


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("kind", GATES)
def test_every_input(kind, direction, rng):
    model, feed = layer(rng, kind, direction)
    check(model, feed(6, 5), feed(3, 9))


@pytest.mark.parametrize(
    ("kind", "attributes"),
    [
        ("RNN", {"names": "x w r", "clip": 0.5, "activations": ["Relu"]}),
        ("RNN", {"activations": ["ScaledTanh"], "activation_alpha": [1.5], "activation_beta": [0.7]}),
        ("GRU", {"linear_before_reset": 1, "clip": 1.0, "fed_weights": True}),
        ("GRU", {"activations": ["HardSigmoid", "Elu"], "activation_alpha": [0.3, 0.6], "activation_beta": [0.4]}),
        ("LSTM", {"names": "x w r _ _ _ c", "clip": 0.7}),
        ("LSTM", {"input_forget": 1, "fed_weights": True}),
        ("LSTM", {"activations": ["Sigmoid", "Softsign", "LeakyRelu"], "activation_alpha": [0.2]}),
    ],
)
def test_attributes(kind, attributes, rng):
    model, feed = layer(rng, kind, **attributes)
    check(model, feed(4, 3), feed(1, 1))


@pytest.mark.parametrize("kind", GATES)
def test_batch_first_layout(kind, rng):
    model, feed = layer(rng, kind, "bidirectional")
    given = feed(4, 3)
    y, *states = oracle(model, given)
    model.graph.node[0].attribute.extend(node(kind, "", layout=1).attribute)
    actual = session(model).run(None, {name: x if x.ndim == 1 else x.swapaxes(0, 1) for name, x in given.items()})
    for pair in zip(actual, [y.transpose(2, 0, 1, 3), *(state.swapaxes(0, 1) for state in states)], strict=True):
        assert_close(*pair)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-12), (np.float16, 1e-3)])
def test_other_types(dtype, tolerance, rng):
    x, w, r = (rng.uniform(-1, 1, shape).astype(dtype) for shape in ((4, 2, 3), (1, 5, 3), (1, 5, 5)))
    [y] = session(make_model([node("RNN", "x w r", "_ y")], {"x": x}, {"w": w, "r": r})).run(None, {"x": x})
    h = np.zeros((2, 5))
    for row in x.astype(np.float64):
        h = np.tanh(row @ w[0].T + h @ r[0].T)
    assert y.dtype == dtype
    assert_close(y[0], h, tolerance)


@pytest.mark.parametrize(("steps", "batch"), [(0, 3), (4, 0)])
def test_empty_input(steps, batch, rng):
    model, feed = layer(rng, "LSTM", "bidirectional", "x w r b")
    ours = session(model)
    ours.run(None, feed(2, 2))
    y, h, c = ours.run(None, feed(steps, batch))
    assert y.shape == (steps, 2, batch, HIDDEN)
    np.testing.assert_array_equal([h, c], np.zeros((2, 2, batch, HIDDEN)))


def test_bad_inputs_are_refused(rng):
    model, feed = layer(rng, "GRU")
    ours = session(model)
    with pytest.raises(InvalidArgument, match="sequence_lens must lie"):
        ours.run(None, feed(3, 2) | {"lens": np.array([1, 4], np.int32)})
    with pytest.raises(InvalidArgument, match=r"initial state must have shape \[1, 2, 7\]"):
        ours.run(None, feed(3, 2) | {"h": normal(rng, 1, 3, HIDDEN)})
    with pytest.raises(InvalidGraph, match="input_forget"):
        session(layer(rng, "GRU", input_forget=1)[0]).run(None, feed(3, 2))
