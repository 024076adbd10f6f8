import math

import numpy as np
import pytest
from support import assert_close, make_model, node, normal, oracle, run, session

from sardonyx.errors import InvalidArgument

pytestmark = pytest.mark.usefixtures("guard_pages")


def windows_along(size, kernel, stride, dilation, before, after, auto_pad, ceil_mode):
    """By the spec: each window's places in the input, and how many of its taps lie in the input or its padding."""
    span = (kernel - 1) * dilation + 1
    if auto_pad.startswith("SAME"):
        count = math.ceil(size / stride)
        padding = max((count - 1) * stride + span - size, 0)
        before = padding // 2 if auto_pad == "SAME_UPPER" else padding - padding // 2
        after = padding - before
    else:
        count = (math.ceil if ceil_mode else math.floor)((size + before + after - span) / stride) + 1
    taps = [np.arange(kernel) * dilation + start for start in range(-before, size, stride)][:count]
    return [(t[(t >= 0) & (t < size)], (t < size + after).sum()) for t in taps]


def pooled(x, op_type, kernel_shape, strides, dilations, ceil_mode, auto_pad, pads=None, count_include_pad=0, p=2):
    rows = zip(
        x.shape[2:], kernel_shape, strides, dilations, *np.reshape(pads or [0] * 2 * len(strides), (2, -1)), strict=True
    )
    axes = [windows_along(*row, auto_pad, ceil_mode) for row in rows]
    y = np.empty((*x.shape[:2], *map(len, axes)))
    for position in np.ndindex(y.shape[2:]):
        places, counts = zip(*(axis[i] for axis, i in zip(axes, position, strict=True)), strict=True)
        values = x[..., *np.ix_(*places)].reshape(*x.shape[:2], -1).astype(np.float64)
        if op_type == "MaxPool":
            y[..., *position] = values.max(-1)
        elif op_type == "LpPool":
            y[..., *position] = (abs(values) ** p).sum(-1) ** (1 / p)
        else:
            y[..., *position] = values.sum(-1) / (math.prod(counts) if count_include_pad else values.shape[-1])
    return y


@pytest.mark.parametrize("op_type", ["MaxPool", "AveragePool", "LpPool"])
@pytest.mark.parametrize("case", range(12))
def test_random_windows(rng, op_type, case):
    rank, channels = [2, 1, 2, 3][case % 4], rng.choice([1, 5, 19])
    kernel = rng.integers(1, 5, rank)
    attributes = {
        "kernel_shape": kernel.tolist(),
        "strides": rng.integers(1, 4, rank).tolist(),
        "dilations": rng.integers(1, 3, rank).tolist(),
        "ceil_mode": int(rng.integers(2)),
        "auto_pad": ["NOTSET", "NOTSET", "SAME_UPPER", "NOTSET", "SAME_LOWER", "NOTSET"][case % 6],
        **{"AveragePool": {"count_include_pad": int(rng.integers(2))}, "LpPool": {"p": case % 3 + 1}}.get(op_type, {}),
    }
    if attributes["auto_pad"] == "NOTSET":
        attributes["pads"] = rng.integers(0, np.tile(kernel, 2)).tolist()
    images = [normal(rng, 2, channels, *rng.integers(7, 12, rank)) for _ in range(3)]
    compiled = session(make_model([node(op_type, "x", **attributes)], {"x": images[0]}, free=True))
    for x in images:
        assert_close(compiled.run(None, {"x": x})[0], pooled(x, op_type, **attributes))


@pytest.mark.parametrize("op_type", ["MaxPool", "AveragePool"])
@pytest.mark.parametrize("ceil_mode", [0, 1])
def test_a_window_larger_than_its_input(rng, op_type, ceil_mode):
    nodes = [node(op_type, "x", kernel_shape=[7, 2], strides=[2, 1], ceil_mode=ceil_mode)]
    model = make_model(nodes, {"x": normal(rng, 1, 8, 9, 3)}, free=True)
    compiled = session(model)
    for height in 9, 6, 5, 4, 8:
        inputs = {"x": normal(rng, 1, 8, height, 3)}
        assert_close(compiled.run(None, inputs)[0], oracle(model, inputs)[0])
    with pytest.raises(InvalidArgument, match="does not fit"):
        compiled.run(None, {"x": normal(rng, 1, 8, 3, 3)})


def test_a_convolution_must_fit(rng):
    with pytest.raises(InvalidArgument, match="does not fit"):
        run([node("Conv", "x w", strides=[2])], {"x": normal(rng, 1, 1, 3)}, {"w": normal(rng, 1, 1, 4)})


def test_a_window_of_padding_alone():
    window, inputs = {"kernel_shape": [2], "dilations": [2], "pads": [1, 1]}, {"x": np.float32([[[5]]])}
    nodes = [node("AveragePool", "x", **window), node("MaxPool", "x", "top place", **window)]
    assert [y.item() for y in run(nodes, inputs, outputs=("y", "top", "place"))] == [0, np.finfo("f").min, -1]


@pytest.mark.parametrize("storage_order", [0, 1])
@pytest.mark.parametrize(
    ("dtype", "shape"), [("f4", (2, 5, 9, 20)), ("i1", (2, 3, 7, 8)), ("u1", (1, 2, 40)), ("f8", (2, 2, 5, 6, 7))]
)
def test_indices_name_the_first_largest(rng, storage_order, dtype, shape):
    rank, inputs = len(shape) - 2, {"x": rng.integers(-4, 0, shape).astype(dtype)}
    window = {"kernel_shape": [3] * rank, "strides": [2] * rank, "pads": [1] * 2 * rank, "ceil_mode": 1}
    nodes = [node("MaxPool", "x", "y i", storage_order=storage_order, **window)]
    model = make_model(nodes, inputs, outputs=("y", "i"), free=True)
    for actual, expected in zip(session(model).run(None, inputs), oracle(model, inputs), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


def test_indices_of_nan_and_infinity():
    x = np.float32([[[1, np.nan, -np.inf, -np.inf]]])
    y, i = run([node("MaxPool", "x", "y i", kernel_shape=[2], pads=[0, 1])], {"x": x}, outputs=("y", "i"))
    np.testing.assert_array_equal(y.ravel(), [np.nan, np.nan, -np.inf, -np.inf])
    assert i.ravel().tolist() == [1, 1, 2, 3]


def test_unpooling_undoes_pooling(rng):
    window = {"kernel_shape": [3, 2], "strides": [2, 2]}
    nodes = [node("MaxPool", "x", "p i", **window), node("Shape", "x", "s"), node("MaxUnpool", "p i s", **window)]
    model = make_model(nodes, {"x": normal(rng, 1, 1, 1, 1)}, free=True)
    compiled = session(model)
    for shape in (2, 6, 8, 9), (1, 6, 5, 4), (0, 6, 5, 4):
        inputs = {"x": normal(rng, *shape)}
        assert_close(compiled.run(None, inputs)[0], oracle(model, inputs)[0] if shape[0] else inputs["x"], 0)


@pytest.mark.parametrize("index", [-1, 4, 2**40])
def test_unpooling_checks_its_indices(rng, index):
    inputs = {"x": normal(rng, 1, 1, 2), "i": np.array([[[0, index]]])}
    with pytest.raises(InvalidArgument, match="out of range"):
        run([node("MaxUnpool", "x i", kernel_shape=[2], strides=[2])], inputs)


@pytest.mark.parametrize("p", [1, 2, 3])
def test_global_lp_pool(rng, p):
    x = normal(rng, 2, 3, 5, 7)
    expected = (abs(x.astype(np.float64)) ** p).sum((2, 3), keepdims=True) ** (1 / p)
    assert_close(run([node("GlobalLpPool", "x", p=p)], {"x": x}, free=True)[0], expected)


@pytest.mark.parametrize("op_type", ["MaxPool", "AveragePool", "Conv"])
@pytest.mark.parametrize(
    ("mode", "pads"), [("constant", [1, 2, 2, 0]), ("constant", [-1, 1, 0, -2]), ("reflect", [1, 2, 2, 1])]
)
def test_pad_before_a_window(rng, op_type, mode, pads):
    """Padded zeros are data: they win a maximum of negative numbers, and count in an average."""
    inputs = {"x": -abs(normal(rng, 1, 16, 9, 8))}
    weights = {"pads": [0, 0, *pads[:2], 0, 0, *pads[2:]], "w": normal(rng, 5, 16, 3, 3)}
    nodes = [
        node("Pad", "x pads", "p", mode=mode),
        node(op_type, "p w" if op_type == "Conv" else "p", kernel_shape=[3, 3], strides=[2, 1], pads=[1, 0, 1, 1]),
    ]
    model = make_model(nodes, inputs, weights, free=(2, 3))
    assert_close(session(model).run(None, inputs)[0], oracle(model, inputs)[0])
