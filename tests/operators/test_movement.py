import numpy as np
import pytest
from single_node import Operator, Weight, assert_same, sample
from support import make_model, node, run, session

from sardonyx.errors import InvalidArgument, InvalidGraph

pytestmark = pytest.mark.usefixtures("guard_pages")
HUGE = np.iinfo(np.int64).max


def padded(x, pads, mode):
    sides = np.reshape(pads, (2, -1)).T
    x = x[tuple(slice(max(-a, 0), size - max(-b, 0)) for (a, b), size in zip(sides, x.shape, strict=True))]
    return np.pad(x, np.maximum(sides, 0), mode)


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
@pytest.mark.parametrize("pads", [[0, 2, 3, 0, 1, 4], [1, -1, 2, 0, 3, -1], [0, 0, 47, 0, 0, 50]])
def test_pad_at_many_sizes(rng, mode, pads):
    pad = Operator("Pad", mode=mode)
    for shape in (3, 20, 37), (2, 9, 21), (1, 2, 2):
        x = sample(rng, shape)
        assert_same(pad(x, pads), padded(x, pads, mode))
    assert_same(Operator("Pad", mode=mode, free=())(x := sample(rng, (3, 20, 37)), pads), padded(x, pads, mode))


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_pad_by_amounts_that_are_fed(rng, mode):
    pad, x = Operator("Pad", mode=mode), sample(rng, (30, 25), np.int16)
    for pads in [1, 2, 3, 4], [4, 3, 0, 1], [0, 0, 0, 0], [-2, 1, 1, -3]:
        assert_same(pad(x, np.array(pads)), padded(x, pads, mode))


def test_pad_axes_value_and_empty_input(rng):
    pad = Operator("Pad")
    for shape in (2, 3), (2, 0), (0, 3):
        x = sample(rng, shape)
        assert_same(pad(x, [1, 2], np.array(7, np.float32), [-1]), np.pad(x, [(0, 0), (1, 2)], constant_values=7))
    x = sample(rng, (2, 3))
    assert_same(
        Operator("Pad", opset=7, pads=[1, 0, 0, 1], value=1.5)(x), np.pad(x, [(1, 0), (0, 1)], constant_values=1.5)
    )


@pytest.mark.parametrize(
    ("mode", "shape", "pads", "message"),
    [
        ("edge", (0,), [1, 0], "is empty"),
        ("reflect", (3,), [-3, 1], "is empty"),
        ("wrap", (3,), [-2, -2], "cannot crop"),
        ("constant", (3,), [-2, -2], "negative size"),
        ("constant", (3,), [1], "need 2 pads"),
    ],
)
def test_pad_errors(rng, mode, shape, pads, message):
    with pytest.raises(InvalidArgument, match=message):
        Operator("Pad", mode=mode)(sample(rng, shape), pads)


def test_center_crop_pad(rng):
    fit = Operator("CenterCropPad", opset=18, axes=[-1, 0])
    for shape in (9, 2, 3), (4, 2, 11), (5, 1, 6):
        x = sample(rng, shape)
        assert_same(fit(x, [6, 6]), fit.oracle(x, [6, 6]))


def test_tile(rng):
    tile = Operator("Tile")
    for shape, repeats in ((3, 17), [2, 3]), ((1, 5), [4, 1]), ((0, 5), [2, 2]), ((2, 5), [0, 2]):
        x = sample(rng, shape)
        assert_same(tile(x, np.array(repeats)), np.tile(x, repeats))
    with pytest.raises(InvalidArgument, match="negative"):
        tile(x, np.array([-1, 1]))


@pytest.mark.parametrize("mode", ["DCR", "CRD"])
@pytest.mark.parametrize("free", [True, ()])
def test_depth_and_space(rng, mode, free):
    spread = Operator("DepthToSpace", opset=21, blocksize=3, mode=mode, free=free)
    pack = Operator("SpaceToDepth", blocksize=3, mode=mode, free=free)
    for shape in [(2, 18, 5, 19), (1, 9, 1, 2), (1, 0, 2, 2)][: 3 if free else 1]:
        x = sample(rng, shape)
        assert_same(spread(x), spread.oracle(x))
        assert_same(pack(spread(x)), x)


def test_blocks_must_divide(rng):
    for name in "DepthToSpace", "SpaceToDepth":
        with pytest.raises(InvalidArgument, match="multiple"):
            Operator(name, blocksize=2)(sample(rng, (1, 6, 4, 3)))
        with pytest.raises(InvalidGraph, match="positive block size"):
            Operator(name, blocksize=0)(sample(rng, (1, 4, 4, 4)))


@pytest.mark.parametrize("upper", [0, 1])
def test_trilu_zeroes_even_nan(upper):
    trilu, x = Operator("Trilu", upper=upper), np.full((2, 5, 19), np.nan, np.float32)
    for k in 0, 3, -2, HUGE, -HUGE:
        assert_same(trilu(x, np.array(k)), (np.triu if upper else np.tril)(x, np.clip(k, -99, 99)))


def test_one_hot_counts_from_the_end_since_opset_11():
    arguments = np.array([1, -1, 3, -4]), np.array(3.7, np.float32), np.array([2, 5], np.int32)
    assert Operator("OneHot", opset=11)(*arguments).tolist() == [[2, 5, 2], [2, 2, 5], [2, 2, 2], [2, 2, 2]]
    assert Operator("OneHot", opset=9)(*arguments).tolist() == [[2, 5, 2], [2, 2, 2], [2, 2, 2], [2, 2, 2]]


@pytest.mark.parametrize(
    ("shape", "wanted", "allowzero", "result"),
    [
        ((2, 3, 4), [0, -1], 0, (2, 12)),
        ((0, 3, 4), [3, 4, 0], 1, (3, 4, 0)),
        ((0, 3, 4), [-1, 6], 0, (0, 6)),
        ((2, 0), [0, 0, 5], 0, (2, 0, 5)),
        ((1, 1), [], 0, ()),
        ((2, 3), [0, 6], 1, None),
        ((0, 3), [0, -1], 1, None),
        ((2, 3), [-1, -1], 0, None),
        ((2, 3), [-2, -3], 0, None),
        ((2, 3), [4, -1], 0, None),
    ],
)
def test_reshape(rng, shape, wanted, allowzero, result):
    x, wanted = sample(rng, shape), np.array(wanted, np.int64)
    for given, free in (wanted, True), (Weight(wanted), True), (Weight(wanted), ()):
        reshape = Operator("Reshape", allowzero=allowzero, free=free)
        if result is None:
            with pytest.raises(InvalidArgument, match="cannot reshape"):
                reshape(x, given)
        else:
            assert_same(reshape(x, given), x.reshape(result))


@pytest.mark.parametrize(
    "bounds",
    [(1, HUGE, 1), (-1, -HUGE - 1, -1), (HUGE, 1, -3), (-HUGE, -2, 2), (5, 2, 1), (2, 9, HUGE), (-1, 0, -HUGE - 1)],
)
def test_slice(rng, bounds):
    fixed, fed = Operator("Slice"), Operator("Slice")
    start, end, step = ([bound] for bound in bounds)
    for size in 40, 3, 0:
        x = sample(rng, (2, size))
        assert_same(fixed(x, start, end, [-1], step), x[:, slice(*bounds)])
        assert_same(fed(x, *map(np.array, (start, end, [1], step))), x[:, slice(*bounds)])


def test_split(rng):
    split = Operator("Split", outputs=3, num_outputs=3)
    for size, cuts in (9, [3, 6]), (7, [3, 6]), (2, [1, 2]), (0, [0, 0]):
        x = sample(rng, (size, 2))
        for pair in zip(split(x), np.split(x, cuts), strict=True):
            assert_same(*pair)
    with pytest.raises(InvalidArgument, match="cannot split"):
        Operator("Split", outputs=3, opset=13)(sample(rng, (7,)))


def test_concat_ignores_the_shape_of_a_part_that_adds_nothing(rng):
    concat, x = Operator("Concat", axis=0), sample(rng, (2, 3))
    assert_same(concat(sample(rng, (0, 0)), x), x)
    assert_same(concat(x, x), np.vstack([x, x]))
    with pytest.raises(InvalidArgument, match="cannot join"):
        concat(sample(rng, (1, 0)), x)


def test_first_opset(rng):
    x = sample(rng, (2, 6))
    nodes = [
        node("Split", "x", "a b", axis=1, split=[2, 4]),
        node("Concat", "b a", "c"),
        node("Reshape", "c", shape=[-1]),
    ]
    assert_same(run(nodes, {"x": x}, opset=1)[0], np.roll(x, 4, 1).ravel())


@pytest.mark.parametrize("dtype", [object, np.complex64, bool, np.float16, np.uint64])
@pytest.mark.parametrize(
    ("name", "arguments", "attributes", "expected"),
    [
        ("Reshape", [[-1, 3]], {}, lambda x: x.reshape(-1, 3)),
        ("Transpose", [], {}, np.transpose),
        ("Slice", [[-1], [-9], [1], [-2]], {}, lambda x: x[:, ::-2]),
        ("Expand", [[2, 1, 1]], {}, lambda x: np.stack([x, x])),
        ("Tile", [[2, 3]], {}, lambda x: np.tile(x, [2, 3])),
        ("Pad", [[1, 7, 0, 2]], {"mode": "reflect"}, lambda x: np.pad(x, [(1, 0), (7, 2)], "reflect")),
        ("Pad", [[0, 1, 0, 0]], {}, lambda x: np.hstack([np.full((2, 1), x[0, 0] * False, x.dtype), x])),
        ("Gather", [[1, -2, 1]], {}, lambda x: x[[1, 0, 1]]),
    ],
)
def test_other_element_types(rng, dtype, name, arguments, attributes, expected):
    x = sample(rng, (2, 6), dtype)
    assert_same(Operator(name, **attributes)(x, *arguments), expected(x))


def test_concat_of_many_parts_that_each_have_a_free_size(rng):
    names = [f"x{n}" for n in range(70)]
    feeds = [{name: sample(rng, (2, rng.integers(0, most))) for name in names} for most in (4, 40)]
    running = session(make_model([node("Concat", " ".join(names), axis=1)], feeds[0], free=(1,)))
    for feed in feeds:
        assert_same(running.run(None, feed)[0], np.concatenate(list(feed.values()), 1))


@pytest.mark.parametrize("end", [2**31 - 2, 2**31 - 1, 2**63 - 2, 2**63 - 1, -(2**63)])
@pytest.mark.parametrize("fed", [False, True])
def test_a_backward_slice_to_an_extreme_end(end, fed):
    arguments = np.arange(7), [-2], np.int64([end]) if fed else [end], [0], [-2]
    assert_same(Operator("Slice", opset=13)(*arguments), Operator("Slice", opset=13).oracle(*arguments))
