"""Attention and the fused transformer layers, against ONNX Runtime."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from support import assert_close, make_model, node, normal, oracle, session

from sardonyx.errors import InvalidArgument, Unsupported

HEADS, SIZE = 4, 16
WIDTH = HEADS * SIZE

pytestmark = pytest.mark.usefixtures("guard_pages")


def model_of(op_type, names, feed, outputs="y", weights=None, domain="com.microsoft", **attributes):
    nodes, wanted = [node(op_type, names, outputs, domain=domain, **attributes)], outputs.replace(" _", "").split()
    return make_model(nodes, feed, weights, wanted, opset=23, free=True, domains={"com.microsoft": 1})


def check(op_type, names, *feeds, **settings):
    """Of each feed, the inputs in `names` are used."""
    feeds = [{name: x for name, x in feed.items() if name in names.split()} for feed in feeds]
    model = model_of(op_type, names, feeds[0], **settings)
    ours = session(model)
    for feed in feeds:
        for actual, expected in zip(ours.run(None, feed), oracle(model, feed), strict=True):
            assert actual.dtype == expected.dtype
            assert_close(actual, expected, 2e-3 if actual.dtype == np.float16 else 1e-5)


def inputs(rng, batch, length, past=0, groups=HEADS, keys=None):
    keys = length if keys is None else keys
    total = past + keys
    kept = rng.integers(0, 2, (batch, length, total), np.int32)
    kept[..., 0] = 1
    return {
        "q": normal(rng, batch, length, WIDTH),
        "k": normal(rng, batch, keys, groups * SIZE),
        "v": normal(rng, batch, keys, groups * SIZE),
        "packed": normal(rng, batch, length, WIDTH + 2 * groups * SIZE),
        "past_k": normal(rng, batch, groups, past, SIZE),
        "past_v": normal(rng, batch, groups, past, SIZE),
        "past": normal(rng, 2, batch, groups, past, SIZE),
        "bias": normal(rng, 1, HEADS, length, total),
        "ends": rng.integers(1, total + 1, batch, np.int32),
        "ranges": np.repeat(np.array([total - 1, 1], np.int32), batch),
        "padding": kept[:, 0].copy(),
        "pairs": kept,
        "allowed": kept[:, None] > 0,
        "last": np.full(batch, total - 1, np.int32),
        "total": np.array(total, np.int32),
        "positions": rng.integers(0, 20, (batch, length)),
        "first": np.array([past]),
    }


def caches(rng, pairs=SIZE // 2):
    angles = normal(rng, 40, pairs)
    return {"cos": np.cos(angles), "sin": np.sin(angles)}


@pytest.mark.parametrize("groups", [1, 2, 4])
def test_standard_attention(groups, rng):
    feeds = (inputs(rng, *sizes, groups) for sizes in ((2, 5, 3), (1, 1, 19), (3, 18, 0)))
    settings = {"q_num_heads": HEADS, "kv_num_heads": groups, "is_causal": 1, "softcap": 3.0}
    check("Attention", "q k v allowed past_k past_v", *feeds, outputs="y a b", domain="", **settings)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("attributes", [{"is_causal": 1}, {"left_window_size": 2, "right_window_size": 1}], ids=str)
def test_windows_short_masks_and_padded_caches(attributes, dtype, rng):
    def feed(batch, length, keys):
        shapes = {"q": (4, length, 8), "k": (2, keys, 8), "v": (2, keys, 5), "mask": (1, length, keys - 2)}
        given = {name: normal(rng, batch, *shape).astype(dtype) for name, shape in shapes.items()}
        return given | {"lengths": rng.integers(0, keys - 1, batch)}

    nodes = [node("Attention", "q k v mask _ _ lengths", "y _ _ weights", qk_matmul_output_mode=3, **attributes)]
    model = make_model(nodes, feed(1, 1, 3), outputs=["y", "weights"], opset=25, free=True)
    ours = session(model)
    for given in feed(3, 4, 19), feed(2, 7, 11):
        for pair in zip(ours.run(None, given), ReferenceEvaluator(model).run(None, given), strict=True):
            assert_close(*pair)


@pytest.mark.parametrize(("batch", "length", "keys"), [(0, 2, 2), (2, 0, 3), (2, 3, 0)])
def test_standard_attention_on_empty_inputs(batch, length, keys, rng):
    def feed(batch, length, keys):
        return {name: normal(rng, batch, 2, n, 4) for name, n in zip("qkv", (length, keys, keys), strict=True)}

    ours = session(model_of("Attention", "q k v", feed(2, 3, 4), domain=""))
    ours.run(None, feed(2, 3, 4))
    np.testing.assert_array_equal(ours.run(None, feed(batch, length, keys))[0], np.zeros((batch, 2, length, 4)))


def test_shapes_that_do_not_fit_are_refused(rng):
    feed = {"q": normal(rng, 1, 3, 2, 4), "k": normal(rng, 1, 2, 2, 4), "v": normal(rng, 1, 2, 2, 4)}
    with pytest.raises(InvalidArgument, match="do not fit together"):
        session(model_of("Attention", "q k v", feed, domain="")).run(None, feed)


@pytest.mark.parametrize("mask", ["_", "ends", "ranges", "padding", "pairs"])
def test_self_attention(mask, rng):
    weights = {"w": normal(rng, WIDTH, 2 * WIDTH + 8) / 8, "b": normal(rng, 2 * WIDTH + 8)}
    settings = {"num_heads": HEADS, "qkv_hidden_sizes": [WIDTH, WIDTH, 8], "scale": 0.2}
    check("Attention", f"q w b {mask} _ bias", inputs(rng, 2, 5), inputs(rng, 3, 17), weights=weights, **settings)


def test_self_attention_with_a_past(rng):
    weights = {"w": normal(rng, WIDTH, 3 * WIDTH) / 8, "b": normal(rng, 3 * WIDTH)}
    feeds = inputs(rng, 2, 4, 3), inputs(rng, 1, 1, 7), inputs(rng, 2, 3, 0)
    settings = {"num_heads": HEADS, "unidirectional": 1, "mask_filter_value": -3.0}
    check("Attention", "q w b padding past", *feeds, outputs="y present", weights=weights, **settings)


@pytest.mark.parametrize("columns", [(), (3 * WIDTH,)], ids=["per_tensor", "per_column"])
def test_quantized_attention(columns, rng):
    weights = {
        "w": rng.integers(-60, 60, (WIDTH, 3 * WIDTH), np.int8),
        "b": normal(rng, 3 * WIDTH),
        "xs": np.float32(0.02),
        "ws": rng.uniform(0.001, 0.003, columns).astype(np.float32),
        "xz": np.uint8(120),
        "wz": rng.integers(-3, 3, columns, np.int8),
    }
    feed = inputs(rng, 2, 5, 3) | {"x": rng.integers(0, 256, (2, 5, WIDTH), np.uint8)}
    settings = {"num_heads": HEADS, "unidirectional": 1, "outputs": "y present"}
    check("QAttention", "x w b xs ws ends xz wz past", feed, weights=weights, **settings)


@pytest.mark.parametrize("unidirectional", [0, 1])
def test_multi_head_attention(unidirectional, rng):
    settings = {"num_heads": HEADS, "unidirectional": unidirectional, "weights": {"b": normal(rng, 3 * WIDTH)}}
    feeds = inputs(rng, 2, 4, 3), inputs(rng, 2, 1, 9)
    check("MultiHeadAttention", "q k v b padding bias past_k past_v", *feeds, outputs="y pk pv", **settings)
    check("MultiHeadAttention", "q k v b", inputs(rng, 2, 3, keys=6), inputs(rng, 1, 1, keys=4), **settings)


def test_multi_head_attention_to_keys_in_heads(rng):
    weights = {"b": normal(rng, 3 * WIDTH)}
    check("MultiHeadAttention", "q past_k past_v b", inputs(rng, 2, 3, 6), num_heads=HEADS, weights=weights)


def test_multi_head_attention_with_packed_inputs(rng):
    separate = {name: normal(rng, 2, 3, WIDTH) for name in "qkv"}
    [expected] = oracle(model_of("MultiHeadAttention", "q k v", separate, num_heads=HEADS), separate)
    packed = np.stack([x.reshape(2, 3, HEADS, SIZE) for x in separate.values()], 3)
    for feed in {"qkv": packed}, {"q": separate["q"], "kv": packed[:, :, :, 1:]}:
        [y] = session(model_of("MultiHeadAttention", " ".join(feed), feed, num_heads=HEADS)).run(None, feed)
        assert_close(y, expected)


GROUPED = {"num_heads": HEADS, "kv_num_heads": 2, "outputs": "y pk pv"}


@pytest.mark.parametrize(
    ("names", "attributes"),
    [
        ("q k v past_k past_v last total", {}),
        ("q k v past_k past_v last total", {"causal": 0}),
        ("q k v past_k past_v last total", {"local_window_size": 3, "softcap": 2.0, "smooth_softmax": 1}),
        ("packed _ _ past_k past_v last total cos sin", {"do_rotary": 1, "scale": 0.3}),
        ("q k v past_k past_v last total cos sin positions", {"do_rotary": 1, "rotary_interleaved": 1}),
        ("q k v past_k past_v last total _ _ _ bias sinks", {}),
    ],
)
def test_group_query_attention(names, attributes, rng):
    feeds = (inputs(rng, *sizes, groups=2) for sizes in ((2, 6, 0), (2, 1, 6), (1, 3, 7)))
    weights = caches(rng) | {"sinks": normal(rng, HEADS)}
    check("GroupQueryAttention", names, *feeds, weights=weights, **GROUPED, **attributes)


def test_group_query_attention_with_uneven_lengths_in_a_long_cache(rng):
    feed = inputs(rng, 3, 1, 12, groups=2) | {"last": np.array([2, 7, 0], np.int32), "total": np.array(8, np.int32)}
    names = "q k v past_k past_v last total"
    feed = {name: feed[name] for name in names.split()}
    model = model_of("GroupQueryAttention", names + " cos sin", feed, weights=caches(rng), do_rotary=1, **GROUPED)
    ours = session(model)
    (y, *present), (expected, *expected_present) = ours.run(None, feed), oracle(model, feed)
    assert_close(y, expected)
    for cache, other in zip(present, expected_present, strict=True):
        assert cache.shape == other.shape
        for n, last in enumerate(feed["last"]):
            assert_close(cache[n, :, : last + 1], other[n, :, : last + 1])
    for last in 8, 12, -1:
        with pytest.raises(InvalidArgument, match="seqlens_k"):
            ours.run(None, feed | {"last": np.array([2, last, 0], np.int32)})


def test_decoding_does_not_compile_for_each_length(rng, monkeypatch, capsys):
    names = "q k v past_k past_v last total"
    feeds = [{name: inputs(rng, 1, 1, past, 2)[name] for name in names.split()} for past in range(3, 12)]
    ours = session(
        model_of("GroupQueryAttention", names + " cos sin", feeds[0], weights=caches(rng), do_rotary=1, **GROUPED)
    )
    monkeypatch.setenv("SARDONYX_DEBUG", "1")
    for feed in feeds:
        ours.run(None, feed)
    assert capsys.readouterr().err.count("compiled variant") == 1


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("positions", ["positions", "first"])
def test_rotary_embedding(positions, interleaved, rng):
    feeds = inputs(rng, 2, 5, 3), inputs(rng, 1, 1, 9)
    check("RotaryEmbedding", f"q {positions} cos sin", *feeds, weights=caches(rng), interleaved=interleaved)
    feed = inputs(rng, 2, 5, 5)
    settings = {"num_heads": HEADS, "rotary_embedding_dim": 8, "interleaved": interleaved}
    check("RotaryEmbedding", f"past_k {positions} cos sin", feed, weights=caches(rng, 4), **settings)


def test_a_position_past_the_caches_is_refused(rng):
    feed = {"q": normal(rng, 1, 3, WIDTH), "first": np.array([38])}
    with pytest.raises(InvalidArgument, match="out of range"):
        session(model_of("RotaryEmbedding", "q first cos sin", feed, weights=caches(rng))).run(None, feed)


def test_a_shared_buffer_is_refused(rng):
    feed, weights = {"q": normal(rng, 1, 3, WIDTH)}, {"w": normal(rng, WIDTH, 3 * WIDTH)}
    with pytest.raises(Unsupported, match="past_present_share_buffer"):
        model = model_of("Attention", "q w", feed, weights=weights, num_heads=HEADS, past_present_share_buffer=1)
        session(model).run(None, feed)


@pytest.mark.parametrize(
    "names", ["ids kinds words places segments g b mask", "ids _ words places _ g b _ positions"], ids=["bert", "bare"]
)
def test_embed_layer_normalization(names, rng):
    def feed(batch, length):
        ids, kinds, positions = (rng.integers(0, n, (batch, length), np.int32) for n in (30, 2, 12))
        mask = (np.arange(length) < rng.integers(1, length + 1, (batch, 1))).astype(np.int32)
        return {"ids": ids, "kinds": kinds, "positions": positions, "mask": mask}

    weights = {"words": normal(rng, 30, 24), "places": normal(rng, 12, 24), "segments": normal(rng, 2, 24)}
    weights |= {"g": normal(rng, 24), "b": normal(rng, 24)}
    check("EmbedLayerNormalization", names, feed(2, 5), feed(3, 12), outputs="y lengths total", weights=weights)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(
    ("op_type", "names"),
    [("SkipLayerNormalization", "x skip g shift b"), ("SkipSimplifiedLayerNormalization", "x skip g b")],
)
def test_skip_normalization(op_type, names, dtype, rng):
    weights = {name: normal(rng, 24).astype(dtype) for name in ("g", "shift", "b")}
    feeds = ({"x": normal(rng, 3, 5, 24).astype(dtype), "skip": normal(rng, n, 5, 24).astype(dtype)} for n in (3, 1))
    check(op_type, names, *feeds, outputs="y _ _ total", weights=weights, epsilon=1e-5)
