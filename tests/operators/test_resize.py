import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from support import assert_close, make_model, node, normal, oracle, run, session

from sardonyx.errors import InvalidArgument, Unsupported

pytestmark = pytest.mark.usefixtures("guard_pages")

TRANSFORMATIONS = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
METHODS = [
    *({"nearest_mode": rounding} for rounding in ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")),
    {"mode": "linear"},
    {"mode": "linear", "antialias": 1},
    {"mode": "cubic"},
    {"mode": "cubic", "cubic_coeff_a": -0.5, "exclude_outside": 1},
    {"mode": "cubic", "antialias": 1, "exclude_outside": 1},
]


def reference(model, inputs):
    return ReferenceEvaluator(model).run(None, inputs)


def check(model, feeds, expected=oracle):
    compiled = session(model)
    for inputs in feeds:
        [actual], [wanted] = compiled.run(None, inputs), expected(model, inputs)
        assert actual.dtype == wanted.dtype
        assert_close(actual, wanted)


@pytest.mark.parametrize("transformation", TRANSFORMATIONS)
@pytest.mark.parametrize("method", METHODS, ids=str)
def test_sizes_that_change_from_run_to_run(rng, transformation, method):
    shapes = [((7, 20), (12, 9)), ((10, 4), (5, 16)), ((6, 1), (1, 3)), ((4, 30), (19, 4))]
    feeds = [{"x": normal(rng, 2, 3, *old), "sizes": np.array([2, 3, *new])} for old, new in shapes]
    nodes = [node("Resize", "x _ _ sizes", coordinate_transformation_mode=transformation, **method)]
    check(make_model(nodes, feeds[0], free=(2, 3)), feeds)


@pytest.mark.parametrize("transformation", ["half_pixel_symmetric", "half_pixel", "asymmetric"])
@pytest.mark.parametrize("method", METHODS[::2], ids=str)
def test_scales_with_free_sizes(rng, transformation, method):
    feeds = [{"x": normal(rng, 1, 2, *space)} for space in [(7, 20), (10, 9)]]
    nodes = [node("Resize", "x _ scales", coordinate_transformation_mode=transformation, **method)]
    check(make_model(nodes, feeds[0], {"scales": np.float32([1, 1, 3, 0.7])}, free=True), feeds)


@pytest.mark.parametrize("policy", ["not_larger", "not_smaller"])
def test_aspect_ratio(rng, policy):
    feeds = [{"x": normal(rng, *space, 3)} for space in [(7, 20), (31, 9), (8, 8)]]
    nodes = [node("Resize", "x _ _ sizes", axes=[1, 0], mode="linear", antialias=1, keep_aspect_ratio_policy=policy)]
    check(make_model(nodes, feeds[0], {"sizes": [8, 12]}, free=True), feeds, reference)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_crops_given_at_run_time(rng, mode):
    boxes = [[0.11, 0.2, 0.83, 0.9], [-0.3, 0.45, 0.6, 1.4], [0.9, 0.1, 0.23, 0.7]]
    feeds = [{"x": normal(rng, 2, 9, 8), "roi": np.float32(box)} for box in boxes]
    attributes = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 7.0, "axes": [1, 2]}
    nodes = [node("Resize", "x roi _ sizes", mode=mode, **attributes)]
    check(make_model(nodes, feeds[0], {"sizes": [9, 5]}), feeds, reference)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_a_wild_crop_stays_inside(rng, mode):
    inputs = {"x": normal(rng, 4, 4), "roi": np.float32([np.nan, -1e30, 1, np.inf])}
    nodes = [node("Resize", "x roi _ sizes", mode=mode, coordinate_transformation_mode="tf_crop_and_resize")]
    assert run(nodes, inputs, {"sizes": [3, 20]})[0].shape == (3, 20)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_older_opsets(rng, mode):
    inputs, up = {"x": normal(rng, 1, 2, 7, 7)}, [1, 1, 2, 1.7]
    check(make_model([node("Upsample", "x", mode=mode, scales=list(map(float, up)))], inputs, opset=7), [inputs])
    for op_type, opset, scales in ("Upsample", 9, up), ("Resize", 10, [1, 1, 0.6, 1.7]):
        check(make_model([node(op_type, "x s", mode=mode)], inputs, {"s": np.float32(scales)}, opset=opset), [inputs])
    nodes = [node("Resize", "x none s", mode=mode, coordinate_transformation_mode="tf_half_pixel_for_nn")]
    check(make_model(nodes, inputs, {"none": np.float32([]), "s": np.float32(up)}, opset=11), [inputs])


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int32])
def test_integers(rng, dtype):
    """Plain linear interpolation truncates, and the filters round and saturate."""
    inputs = {"x": rng.integers(0, 256, (1, 2, 6, 9)).astype(dtype)}
    scales = {"s": np.float32([1, 1, 2, 2])}
    check(make_model([node("Resize", "x _ s", mode="linear")], inputs, scales), [inputs])
    check(make_model([node("Resize", "x _ s", mode="cubic")], inputs, scales), [inputs], reference)
    [y] = run([node("Resize", "x _ _ s", mode="linear")], {"x": np.full((7, 9), 123, dtype)}, {"s": [31, 53]})
    assert (y == 123).all()


@pytest.mark.parametrize("dtype", [np.bool_, np.int64, np.float16, object])
def test_nearest_moves_any_type(dtype):
    x = np.array(["a", "b", "c"] if dtype is object else [1, 0, 2**60 + 1 if dtype is np.int64 else 3]).astype(dtype)
    [y] = run([node("Resize", "x _ _ s")], {"x": x}, {"s": [5]})
    np.testing.assert_array_equal(y, x[[0, 0, 1, 2, 2]], strict=True)


def test_half_precision_keeps_its_type(rng):
    x = normal(rng, 5, 6).astype(np.float16)
    nodes, scales = [node("Resize", "x _ s", mode="cubic")], {"s": np.float32([1.5, 2])}
    np.testing.assert_array_equal(
        run(nodes, {"x": x}, scales)[0],
        run(nodes, {"x": x.astype(np.float32)}, scales)[0].astype(np.float16),
        strict=True,
    )


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_a_tap_of_no_weight_spreads_nothing(mode):
    x = np.float32([1, np.nan, 3, 4, 5, np.inf])
    nodes = [node("Resize", "x _ s", mode=mode, coordinate_transformation_mode="asymmetric")]
    np.testing.assert_array_equal(run(nodes, {"x": x}, {"s": np.float32([2])})[0][::2], x)


@pytest.mark.parametrize("method", METHODS[3:], ids=str)
def test_empty(rng, method):
    nodes = [node("Resize", "x _ _ s", **method)]
    for old, new in ((0, 4), (0, 2)), ((3, 4), (0, 6)), ((0, 4), (0, 0)):
        assert run(nodes, {"x": normal(rng, *old), "s": np.array(new)}, free=True)[0].shape == new


@pytest.mark.parametrize(
    ("names", "weights", "error", "attributes", "message"),
    [
        ("x", {}, InvalidArgument, {}, "either scales or sizes"),
        ("x _ s", {"s": np.float32([2])}, InvalidArgument, {}, "each of 2 axes"),
        ("x _ s", {"s": np.float32([1, -2])}, InvalidArgument, {}, "must be positive"),
        ("x _ _ s", {"s": [0, -2]}, InvalidArgument, {}, "negative"),
        ("x _ _ s", {"s": [1, 3]}, InvalidArgument, {}, "cannot grow"),
        ("x _ _ s", {"s": [0, 6]}, Unsupported, {"mode": "area"}, "area"),
    ],
)
def test_errors(rng, names, weights, error, attributes, message):
    with pytest.raises(error, match=message):
        run([node("Resize", names, **attributes)], {"x": normal(rng, 0, 3)}, weights)
