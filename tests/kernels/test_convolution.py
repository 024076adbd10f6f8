import exact
import numpy as np
import pytest
from forcing import force_depth_split, force_direct, force_winograd
from support import assert_close, labels, make_model, node, normal, oracle, session


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


@pytest.mark.parametrize("case", range(45))
def test_random_convolution(rng, case):
    rank = pick(rng, 1, 2, 2, 2, 3)
    group, depth, filters = pick(
        rng,
        (1, rng.integers(1, 40), rng.integers(1, 70)),
        (1, 32, 48),
        (rng.integers(2, 40), 1, 1),
        (3, 7, 5),
        (rng.integers(2, 9), *[pick(rng, 2, 4, 8)] * 2),
        (rng.integers(2, 12), *pick(rng, (1, 2), (1, 4), (3, 4), (5, 8), (2, 3))),
        (1, pick(rng, 16, 20, 32, 64), pick(rng, 1, 2, 3, 8, 24)),
    )
    kernel = rng.integers(1, pick(rng, 2, 4, 6) if rank < 3 else 3, rank)
    attributes = {
        "strides": rng.integers(1, pick(rng, 2, 4), rank).tolist(),
        "dilations": rng.integers(1, pick(rng, 2, 3), rank).tolist(),
        "pads": rng.integers(0, pick(rng, 1, 3), 2 * rank).tolist(),
        "group": int(group),
    }

    def image(batch):
        return normal(rng, batch, group * depth, *((kernel - 1) * attributes["dilations"] + rng.integers(1, 12, rank)))

    x, w, b = image(pick(rng, 1, 1, 2)), normal(rng, group * filters, depth, *kernel), normal(rng, group * filters)
    fed, constant = ({"w": w}, {"b": b}) if case % 5 == 4 else ({}, {"w": w, "b": b})
    free = (0, *range(2, 2 + rank)) if case % 2 else ()
    nodes = [node("Conv", "x w b", "c", **attributes), node("Relu", "c")]
    running = session(make_model(nodes, {"x": x, **fed}, constant, free=free))
    for given in [x, image(3), image(0), image(1)] if free else [x]:
        assert_close(running.run(None, {"x": given, **fed})[0], np.maximum(exact.conv(given, w, b, **attributes), 0))


@pytest.mark.parametrize(("together", "filters"), [(2, 11), (2, 1), (4, 3), (4, 9), (8, 2), (8, 5), (16, 1), (16, 3)])
def test_few_filters_share_a_vector_between_steps(rng, monkeypatch, together, filters):
    force_depth_split(monkeypatch, together)
    x, w, b = normal(rng, 2, 48, 7, 9), normal(rng, filters, 48, 3, 2), normal(rng, filters)
    x[1, 5, 3, 4] = np.inf
    nodes = [node("Conv", "x w b", "c", pads=[1] * 4), node(pick(rng, "Identity", "Softplus"), "c")]
    model = make_model(nodes, {"x": x}, {"w": w, "b": b}, free=pick(rng, (), (0, 2, 3)))
    expected = exact.conv(x, w, b, pads=[1] * 4)
    expected = expected if nodes[1].op_type == "Identity" else np.logaddexp(expected, 0)
    assert_close(session(model).run(None, {"x": x})[0], expected)


@pytest.mark.parametrize("weight", [1, np.inf])
def test_taps_that_read_only_padding(rng, weight):
    """They are skipped, unless a weight would make NaN of the zeros."""
    x, w = normal(rng, 2, 70, 5, 9), normal(rng, 20, 70, 3, 3)
    w[3, 4, 0, 0], attributes = weight, {"dilations": [6, 4], "pads": [6, 4, 6, 4]}
    [y] = session(make_model([node("Conv", "x w", **attributes)], {"x": x}, {"w": w})).run(None, {"x": x})
    assert np.isnan(y[:, 3]).all() == (weight == np.inf)
    assert_close(y, exact.conv(x, w, **attributes))


def test_resizing_keeps_a_pixel_together(rng):
    nodes = [node("Transpose", "x", "t", perm=[0, 3, 1, 2]), node("Resize", "t _ scales", "r", mode="linear")]
    nodes += [node("Conv", "r w", "c"), node("Transpose", "c", perm=[0, 2, 3, 1])]
    inputs = {"x": normal(rng, 1, 20, 18, 32)}
    model = make_model(nodes, inputs, {"scales": np.float32([1, 1, 3, 3]), "w": normal(rng, 16, 32, 1, 1)})
    running = session(model)
    assert "transpose" not in labels(running, inputs)
    assert_close(running.run(None, inputs)[0], oracle(model, inputs)[0])


WINOGRAD_CASES = [
    ((3, 3), 3, None),
    ((3, 3), 7, None),
    ((3, 3), 8, None),
    ((3, 3), 6, 2),
    ((3, 3), 7, 1),
    ((3, 3), 2, 1),
    ((5, 5), 7, None),
    ((2, 2), 8, 1),
    ((7, 1), 2, None),
    ((7,), 2, 2),
    ((11,), 1, None),
    ((3, 7, 3), 7, 1),
]


@pytest.mark.parametrize(("kernel", "form", "block"), WINOGRAD_CASES, ids=str)
def test_winograd(rng, monkeypatch, kernel, form, block):
    force_winograd(monkeypatch, form, block)
    (channels, filters), rank = rng.integers(16, 50, 2), len(kernel)
    attributes = {
        "dilations": rng.integers(1, 4 if rank < 3 else 2, rank).tolist(),
        "pads": rng.integers(0, 4, 2 * rank).tolist(),
        "strides": [1 if taps > 1 else 2 for taps in kernel],
    }

    def image(batch):
        least = (np.array(kernel) - 1) * attributes["dilations"] + 1
        return normal(rng, batch, channels, *(least + rng.integers(0, 40 // rank, rank)))

    x, w, b = image(2), normal(rng, filters, channels, *kernel), normal(rng, filters)
    free = (0, *range(2, 2 + rank)) if rng.random() < 0.5 else ()
    running = session(make_model([node("Conv", "x w b", **attributes)], {"x": x}, {"w": w, "b": b}, free=free))
    assert any("winograd" in label for label in labels(running, {"x": x}))
    for given in [x, image(1), image(0), image(3)] if free else [x]:
        assert_close(running.run(None, {"x": given})[0], exact.conv(given, w, b, **attributes), 3e-5)


@pytest.mark.parametrize(("kernel", "form", "groups"), [((3, 3), 7, 1), ((3, 3), 4, 2), ((5,), 2, 1)], ids=str)
def test_winograd_that_transforms_weights_as_it_uses_them(rng, monkeypatch, kernel, form, groups):
    force_winograd(monkeypatch, form, None, expands=True)
    attributes = {"group": groups, "pads": [1] * 2 * len(kernel), "dilations": [2] * len(kernel)}
    x, w = normal(rng, 2, groups * 37, *[23] * len(kernel)), normal(rng, groups * 70, 37, *kernel)
    running = session(make_model([node("Conv", "x w", **attributes)], {"x": x}, {"w": w}, free=(0, 2, 3)))
    assert "expanding" in str(labels(running, {"x": x}))
    for given in x, x[:1, ..., 4:] * (np.arange(19) < 9), x * (rng.random(x.shape) < 0.01):
        assert_close(running.run(None, {"x": given})[0], exact.conv(given, w, **attributes))


@pytest.mark.parametrize(
    ("groups", "depth", "filters", "members", "block"),
    [(6, 16, 8, 3, 1), (13, 8, 16, 13, 2), (4, 16, 24, 2, 1), (6, 9, 11, 6, 1), (2, 20, 70, 1, None), (3, 12, 9, 1, 2)],
)
def test_grouped_winograd(rng, monkeypatch, groups, depth, filters, members, block):
    force_winograd(monkeypatch, rng.integers(3 * (members > 1), 9), block, members=members)  # bundles need both axes
    attributes = {"group": groups, "pads": [1, 2, 1, 0], "dilations": [1, pick(rng, 1, 2)]}
    x, w = normal(rng, 2, groups * depth, 13, 17), normal(rng, groups * filters, depth, 3, 3)
    b, free = normal(rng, groups * filters), pick(rng, (), (0, 2, 3))
    running = session(make_model([node("Conv", "x w b", **attributes)], {"x": x}, {"w": w, "b": b}, free=free))
    assert any("winograd" in label for label in labels(running, {"x": x}))
    clean = exact.conv(x, w, b, **attributes)
    assert_close(running.run(None, {"x": x})[0], clean, 3e-5)
    for outlier in 1e8, np.inf, np.nan:
        spoiled = x.copy()
        spoiled.flat[rng.integers(0, x.size, 3)] = outlier
        [y], expected = running.run(None, {"x": spoiled}), exact.conv(spoiled, w, b, **attributes)
        outside = expected == clean
        assert_close(y[outside], clean[outside], 3e-5)
        assert_close(y[~outside], expected[~outside], 3e-5)


@pytest.mark.parametrize(("kernel", "form", "block"), [*WINOGRAD_CASES, ((3, 3), None, None)], ids=str)
def test_an_outlier_harms_only_its_receptive_field(rng, monkeypatch, kernel, form, block):
    if form is None:
        force_direct(monkeypatch)
    else:
        force_winograd(monkeypatch, form, block)
    rank, dilation = len(kernel), pick(rng, 1, 2)
    attributes = {"dilations": [dilation] * rank, "pads": [taps // 2 * dilation for taps in kernel] * 2}
    x, w = normal(rng, 1, 24, *[(50,), (19, 21), (3, 12, 9)][rank - 1]), normal(rng, 20, 24, *kernel)
    running = session(make_model([node("Conv", "x w", **attributes)], {"x": x}, {"w": w}))
    clean = exact.conv(x, w, **attributes)
    for outlier in 1e8, np.inf, -np.inf, np.nan:
        for place in 0, x.size - 1, *rng.integers(0, x.size, 4):
            spoiled = x.copy()
            spoiled.flat[place] = outlier
            [y], expected = running.run(None, {"x": spoiled}), exact.conv(spoiled, w, **attributes)
            outside = expected == clean
            assert 0 < (~outside).sum() <= np.prod(kernel) * 20
            assert_close(y[outside], clean[outside], 3e-5)
            assert_close(y[~outside], expected[~outside], 3e-5)


@pytest.mark.parametrize(("kernel", "dilation"), [((7,), 1), ((7,), 3), ((3, 3), 2)])
def test_winograd_that_takes_its_dilation_as_an_argument(rng, kernel, dilation):
    rank, padding = len(kernel), kernel[0] // 2 * dilation
    nodes = [node("Conv", "x w", dilations=[dilation] * rank, pads=[padding] * 2 * rank)]
    feeds = [{"x": normal(rng, 2, 128, *[size] * rank)} for size in ((400, 37, 2) if rank == 1 else (25, 13, 2))]
    feeds[1]["x"][1, 5, 9] = np.inf
    model = make_model(nodes, feeds[0], {"w": normal(rng, 128, 128, *kernel)}, free=(0, 2, 3))
    running = session(model)
    assert "winograd" in str(labels(running, feeds[0]))
    for feed in feeds:
        assert_close(running.run(None, feed)[0], oracle(model, feed)[0], 3e-5)


@pytest.mark.parametrize(
    ("kernel", "strides", "channels", "form", "block"),
    [
        ((3, 3), (2, 2), 20, 8, None),
        ((3, 3), (2, 2), 17, 7, 1),
        ((7, 7), (2, 2), 3, 1, 1),
        ((5, 3), (3, 1), 16, 8, None),
        ((10,), (5,), 24, 2, 2),
    ],
    ids=str,
)
def test_strided_winograd(rng, monkeypatch, kernel, strides, channels, form, block):
    force_winograd(monkeypatch, form, block)
    attributes = {"strides": strides, "pads": [*rng.integers(0, 3, len(kernel)).tolist(), *[0] * len(kernel)]}
    x, w = normal(rng, 2, channels, *[40] * len(kernel)), normal(rng, 21, channels, *kernel)
    free = range(2, x.ndim) if block else ()
    running = session(make_model([node("Conv", "x w", **attributes)], {"x": x}, {"w": w}, free=free))
    assert any("winograd" in label for label in labels(running, {"x": x}))
    for given in [x, x[..., 1:].copy(), x[:, :, 3:].copy()] if free else [x]:
        clean = exact.conv(given, w, **attributes)
        assert_close(running.run(None, {"x": given})[0], clean, 3e-5)
        for outlier, place in zip([1e8, 1e8, np.nan, 1e8], [-1, -2, *rng.integers(0, given.size, 2)], strict=True):
            spoiled = given.copy()
            spoiled.flat[place] = outlier
            outside = exact.conv(spoiled, w, **attributes) == clean
            assert_close(running.run(None, {"x": spoiled})[0][outside], clean[outside], 3e-5)


def test_joins_splits_and_shuffles_of_channels_are_not_copies(rng):
    x = normal(rng, 1, 20, 9, 8)
    weights = {"u": normal(rng, 18, 20, 1, 1), "v": normal(rng, 18, 20, 1, 1), "w": normal(rng, 11, 18, 3, 3)}
    nodes = [
        node("Conv", "x u", "a"),
        node("Conv", "x v", "b"),
        node("Concat", "a b", "joined", axis=1),
        node("Reshape", "joined halves", "split"),
        node("Transpose", "split", "swapped", perm=[0, 2, 1, 3, 4]),
        node("Reshape", "swapped whole", "shuffled"),
        node("Split", "shuffled", "left right", axis=1, num_outputs=2),
        node("Conv", "right w", pads=[1] * 4),
    ]
    running = session(make_model(nodes, {"x": x}, {**weights, "halves": [1, 2, 18, 9, 8], "whole": [1, 36, 9, 8]}))
    shuffled = np.stack([exact.conv(x, weights[name]) for name in "uv"], 2).reshape(1, 36, 9, 8)
    assert_close(running.run(None, {"x": x})[0], exact.conv(shuffled[:, 18:], weights["w"], pads=[1] * 4))
    origins = [origin for timing in running.profile_kernels({"x": x}) for origin in timing.origins[-1:]]
    assert all(origin.startswith("Conv") for origin in origins)


@pytest.mark.parametrize("case", range(12))
def test_random_pooling(rng, case):
    rank = pick(rng, 1, 2, 2, 3)
    kernel = rng.integers(1, 7 if rank < 3 else 3, rank)
    strides, pads = rng.integers(1, 3, rank).tolist(), rng.integers(0, np.tile(kernel, 2)).tolist()
    x = normal(rng, pick(rng, 1, 2), pick(rng, 1, 3, 8, 21), *(kernel + rng.integers(0, 14, rank)))
    attributes = {"kernel_shape": kernel.tolist(), "strides": strides, "pads": pads}
    nodes = [node("MaxPool", "x", "y", **attributes), node("AveragePool", "x", "z", **attributes)]
    largest, mean = session(make_model(nodes, {"x": x}, outputs="yz", free=case % 2 == 1 or ())).run(None, {"x": x})
    taps = [view for _, view in exact.windows(x, kernel, strides, [1] * rank, pads, np.nan)]
    np.testing.assert_array_equal(largest, np.nanmax(taps, 0))
    assert_close(mean, np.nanmean(taps, 0))
