import numpy as np
import pytest
from support import assert_close, labels, make_model, node, normal, session


def attention(q, k, v, mask):
    scores = np.einsum("bshd,bthd->bhst", q.astype(np.float64), k) * 0.25 + mask
    powers = np.exp(scores - scores.max(-1, keepdims=True))
    return np.einsum("bhst,bthd->bshd", powers / powers.sum(-1, keepdims=True), v).reshape(*q.shape[:2], -1)


@pytest.mark.parametrize("free", [False, True], ids=["fixed", "free"])
def test_spelled_out_attention_is_one_kernel(rng, free):
    def feed(batch, queries, keys):
        shapes = {"q": (queries, 3, 20), "k": (keys, 3, 20), "v": (keys, 3, 12), "mask": (1, 1, keys)}
        return {name: normal(rng, batch, *shape) for name, shape in shapes.items()}

    nodes = [
        node("Transpose", "q", "qt", perm=[0, 2, 1, 3]),
        node("Transpose", "k", "kt", perm=[0, 2, 3, 1]),
        node("MatMul", "qt kt", "scores"),
        node("Mul", "scores scale", "scaled"),
        node("Add", "scaled mask", "masked"),
        node("Softmax", "masked", "shares"),
        node("Neg", "v", "negated"),
        node("Transpose", "negated", "vt", perm=[0, 2, 1, 3]),
        node("MatMul", "shares vt", "heads"),
        node("Transpose", "heads", "tokens", perm=[0, 2, 1, 3]),
        node("Reshape", "tokens shape"),
    ]
    first = feed(2, 37, 45)
    model = make_model(nodes, first, {"scale": np.float32(0.25), "shape": [0, 0, 36]})
    names = {"q": ("b", "s"), "k": ("b", "t"), "v": ("b", "t"), "mask": ("b", None, None, "t")}
    for value in model.graph.input if free else ():
        for dim, name in zip(value.type.tensor_type.shape.dim, names[value.name], strict=False):
            if name:
                dim.dim_param = name
    running = session(model)
    assert [label.split()[0] for label in labels(running, first)][-1] == "attention"
    for given in [first, feed(1, 2, 1), feed(3, 50, 16), feed(1, 1, 300), feed(2, 1, 3)] if free else [first]:
        assert_close(running.run(None, given)[0], -attention(**given))


@pytest.mark.parametrize("free", [(), (0, 1), True])
def test_a_residual_and_its_normalisation_are_one_kernel(rng, free):
    weights = {"gain": normal(rng, 70), "shift": normal(rng, 70)}
    nodes = [node("Add", "x x", "sum"), node("LayerNormalization", "sum gain shift")]
    x = normal(rng, 2, 53, 70)
    running = session(make_model(nodes, {"x": x}, weights, outputs=["y", "sum"], free=free))
    assert len(labels(running, {"x": x})) == 1
    for given in [x, normal(rng, 1, 1, 70), normal(rng, 3, 0, 70)] if free else [x]:
        centred = 2 * (given - given.mean(-1, np.float64, keepdims=True))
        expected = centred / np.sqrt((centred**2).mean(-1, keepdims=True) + 1e-5) * weights["gain"] + weights["shift"]
        y, doubled = running.run(None, {"x": given})
        assert_close(y, expected)
        np.testing.assert_array_equal(doubled, 2 * given)


@pytest.mark.parametrize("free", [(), [0, 2]])
@pytest.mark.parametrize("key_heads", [1, 2, 6])
def test_grouped_causal_attention_is_one_kernel(rng, free, key_heads):
    feed = {
        "q": normal(rng, 2, 6, 41, 16),
        "k": normal(rng, 2, key_heads, 41, 16),
        "v": normal(rng, 2, key_heads, 41, 16),
    }
    running = session(make_model([node("Attention", "q k v", is_causal=1)], feed, opset=23, free=free))
    assert [label.split()[0] for label in labels(running, feed) if label not in ("copy", "transpose", "map")] == [
        "attention"
    ]
    k, v = (feed[name].astype(float).repeat(6 // key_heads, 1) for name in "kv")
    powers = np.tril(np.exp(feed["q"] @ k.swapaxes(2, 3) / 4))
    assert_close(running.run(None, feed)[0], powers / powers.sum(-1, keepdims=True) @ v)
