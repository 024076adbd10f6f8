import numpy as np
import pytest
from support import assert_close, make_model, node, normal, oracle, run, session

from sardonyx.errors import InvalidArgument, Unsupported

pytestmark = pytest.mark.usefixtures("guard_pages")


@pytest.mark.parametrize(
    ("space", "weights", "attributes"),
    [
        ((5, 6), (20, 18, 2, 2), {"strides": [2, 2]}),
        ((7, 5), (16, 3, 4, 4), {"strides": [2, 2], "pads": [1, 1, 1, 1]}),
        ((4, 5), (17, 5, 3, 3), {"strides": [2, 2], "pads": [1, 1, 1, 1], "output_padding": [1, 1]}),
        ((12, 12), (32, 32, 3, 3), {"pads": [3, 0, 1, 4]}),
        ((4, 5), (6, 2, 3, 2), {"strides": [3, 4], "dilations": [2, 2], "group": 2, "pads": [2, 0, 0, 1]}),
        ((6, 6), (24, 1, 4, 4), {"strides": [2, 2], "group": 24, "pads": [1, 1, 1, 1]}),
        ((6, 6), (8, 1, 3, 2), {"group": 8, "pads": [3, 2, 0, 0]}),
        ((3, 3), (3, 1, 8, 8), {"strides": [4, 4], "group": 3, "auto_pad": "SAME_UPPER"}),
        ((9,), (18, 4, 16), {"strides": [8], "pads": [4, 4]}),
        ((9,), (3, 4, 5), {"strides": [2], "auto_pad": "SAME_LOWER"}),
        ((9,), (3, 4, 1), {"strides": [3], "output_padding": [2]}),
        ((3, 2, 4), (4, 3, 2, 3, 2), {"strides": [2, 2, 1], "dilations": [1, 1, 3], "auto_pad": "VALID"}),
    ],
)
@pytest.mark.parametrize("free", [False, True])
def test_conv_transpose(rng, space, weights, attributes, free):
    parameters = {"w": normal(rng, *weights), "b": normal(rng, weights[1] * attributes.get("group", 1))}
    inputs = {"x": normal(rng, 2, weights[0], *space)}
    model = make_model([node("ConvTranspose", "x w b", **attributes)], inputs, parameters, free=free or ())
    compiled = session(model)
    for feeds in [inputs, {"x": normal(rng, 1, weights[0], *(size + 3 for size in space))}][: 1 + free]:
        assert_close(compiled.run(None, feeds)[0], oracle(model, feeds)[0])


@pytest.mark.parametrize("output_shape", [[7, 9], [10, 6], [1, 2, 8, 8]])
def test_output_shape_with_weights_as_inputs(rng, output_shape):
    inputs = {"x": normal(rng, 1, 3, 4, 4), "w": normal(rng, 3, 2, 3, 3)}
    model = make_model([node("ConvTranspose", "x w", strides=[2, 2], output_shape=output_shape)], inputs, free=True)
    assert_close(session(model).run(None, inputs)[0], oracle(model, inputs)[0])


def test_same_padding_multiplies_the_size_even_with_a_short_kernel():
    nodes = [node("ConvTranspose", "x w", strides=[3], auto_pad="SAME_UPPER")]
    [y] = run(nodes, {"x": np.float64([[[1, 2]]])}, {"w": np.float64([[[1, 10]]])})
    assert y.tolist() == [[[1, 10, 0, 2, 20, 0]]]


def test_an_infinity_reaches_only_its_own_window(rng):
    x = normal(rng, 1, 16, 5, 5)
    x[0, 3, 2, 2] = np.inf
    [y] = run([node("ConvTranspose", "x w", strides=[2, 2])], {"x": x}, {"w": normal(rng, 16, 2, 3, 3)})
    assert np.isinf(y[..., 4:7, 4:7]).all()
    assert (~np.isfinite(y)).sum() == 2 * 9


def test_conv_transpose_between_convolutions(rng):
    nodes = [
        node("Conv", "x w", "a"),
        node("ConvTranspose", "a up", "b", strides=[2, 2], pads=[1, 1, 1, 1]),
        node("Relu", "b", "c"),
        node("Conv", "c w"),
    ]
    inputs = {"x": normal(rng, 1, 16, 9, 8)}
    model = make_model(nodes, inputs, {"w": normal(rng, 16, 16, 3, 3), "up": normal(rng, 16, 16, 4, 4)}, free=(0,))
    compiled = session(model)
    assert_close(compiled.run(None, inputs)[0], oracle(model, inputs)[0])
    assert compiled.run(None, {"x": normal(rng, 0, 16, 9, 8)})[0].shape == (0, 16, 12, 10)


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"group": 2}, "do not fit"),
        ({"output_padding": [1]}, "output_padding"),
        ({"output_shape": [9]}, "too large"),
        ({"pads": [3, 3]}, "leaves an output"),
    ],
)
def test_conv_transpose_errors(rng, attributes, message):
    with pytest.raises(InvalidArgument, match=message):
        run([node("ConvTranspose", "x w", **attributes)], {"x": normal(rng, 1, 3, 4)}, {"w": normal(rng, 3, 2, 2)})


@pytest.mark.parametrize(
    ("image", "block", "strides", "dilations", "pads"),
    [
        ([9, 21], [3, 3], [2, 2], [1, 1], [1, 1, 1, 1]),
        ([11, 12], [2, 3], [1, 3], [3, 2], [0, 4, 1, 0]),
        ([20], [2], [4], [2], [0, 0]),
        ([4, 5, 6], [2, 2, 2], [1, 2, 3], [1, 1, 1], [0] * 6),
    ],
)
@pytest.mark.parametrize("dtype", [np.float32, np.int64, np.bool_])
def test_col2im(rng, image, block, strides, dilations, pads, dtype):
    before, after = np.reshape(pads, (2, -1))
    padded = np.zeros((2, 3, *(before + image + after)), dtype)
    counts = (padded.shape[2:] - (np.array(block) - 1) * dilations - 1) // strides + 1
    x = rng.integers(-1, 2, (2, 3, *block, *counts)).astype(dtype)
    for tap in np.ndindex(*block):
        places = (slice(t * d, t * d + n * s, s) for t, d, n, s in zip(tap, dilations, counts, strides, strict=True))
        padded[..., *places] += x[:, :, *tap]
    inputs = {"x": x.reshape(2, -1, counts.prod()), "image": np.array(image), "block": np.array(block)}
    [y] = run([node("Col2Im", "x image block", strides=strides, dilations=dilations, pads=pads)], inputs, free=True)
    np.testing.assert_array_equal(y, padded[..., *map(slice, before, before + image)], strict=True)


def test_col2im_counts_its_blocks(rng):
    with pytest.raises(InvalidArgument, match="is not 4 blocks"):
        run([node("Col2Im", "x image block")], {"x": normal(rng, 1, 2, 3)}, {"image": [5], "block": [2]})


def fused_conv(rng, **attributes):
    inputs = {"x": normal(rng, 1, 3, 6, 6), "z": normal(rng, 1, 4, 4, 4)}
    nodes = [node("FusedConv", "x w b z", domain="com.microsoft", **attributes)]
    weights = {"w": normal(rng, 4, 3, 3, 3), "b": normal(rng, 4)}
    return make_model(nodes, inputs, weights, domains={"com.microsoft": 1}), inputs


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [
        ("Relu", None),
        ("Tanh", None),
        ("Sigmoid", None),
        ("LeakyRelu", [0.2]),
        ("Clip", [-1.0, 2.0]),
        ("HardSigmoid", [0.3, 0.4]),
    ],
)
def test_fused_conv(rng, activation, parameters):
    model, inputs = fused_conv(rng, activation=activation, activation_params=parameters)
    assert_close(session(model).run(None, inputs)[0], oracle(model, inputs)[0])


def test_fused_conv_refuses_an_unknown_activation(rng):
    model, inputs = fused_conv(rng, activation="Cosh")
    with pytest.raises(Unsupported, match="Cosh"):
        session(model).run(None, inputs)


@pytest.mark.parametrize(("taps", "dilation"), [(4, 1), (3, 2), (1, 1)])
def test_causal_convolution_in_chunks(rng, taps, dilation):
    x, weights, history = normal(rng, 2, 20, 12), {"w": normal(rng, 20, 1, taps)}, (taps - 1) * dilation
    [whole] = run([node("Conv", "x w", group=20, dilations=[dilation], pads=[history, 0])], {"x": x}, weights)
    state = np.zeros((2, 20, history), np.float32)
    nodes = [node("CausalConvWithState", "x w _ past", "y present", dilation=dilation)]
    compiled = session(make_model(nodes, {"x": x, "past": state}, weights, ("y", "present"), opset=29, free=True))
    for chunk in slice(0, 7), slice(7, 7), slice(7, 8), slice(8, 12):
        y, state = compiled.run(None, {"x": x[..., chunk], "past": state})
        assert_close(y, whole[..., chunk])
