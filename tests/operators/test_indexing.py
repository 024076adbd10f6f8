import numpy as np
import pytest
from single_node import Operator, Weight, assert_same, sample
from support import node, run

from sardonyx.errors import InvalidArgument

pytestmark = pytest.mark.usefixtures("guard_pages")
COMBINE = {"add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum}


def scattered(x, where, updates, reduction):
    result = x.copy()
    if reduction == "none":
        result[where] = updates
    else:
        COMBINE[reduction].at(result, where, updates)
    return result


def along(indices, axis):
    where = list(np.indices(indices.shape))
    where[axis] = indices
    return tuple(where)


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_gather_elements(rng, axis):
    gather = Operator("GatherElements", axis=axis)
    for shape, chosen in ((4, 5, 37), (3, 5, 35)), ((1, 1, 1), (1, 1, 1)), ((3, 2, 4), (3, 0, 4)):
        x, indices = sample(rng, shape), rng.integers(-shape[axis], shape[axis], chosen, np.int32)
        assert_same(gather(x, indices), x[along(indices, axis)])
    with pytest.raises(InvalidArgument, match="do not fit"):
        gather(x, np.zeros((5, 5, 5), np.int32))


def test_gather_nd(rng):
    gather = Operator("GatherND", batch_dims=1)
    for batch, count in (3, 20), (1, 1), (2, 0):
        x, indices = sample(rng, (batch, 4, 5, 18)), rng.integers(-4, 4, (batch, count, 2))
        assert_same(gather(x, indices), x[np.arange(batch)[:, None], indices[..., 0], indices[..., 1]])


@pytest.mark.parametrize("free", [True, ()])
@pytest.mark.parametrize("size", [0, 1, 5])
@pytest.mark.parametrize("name", ["Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND"])
def test_an_index_out_of_range_is_an_error(rng, name, size, free):
    operator, x = Operator(name, free=free), sample(rng, (size,))
    for bad in size, -size - 1, 2**32, -(2**63):
        indices = np.array([0] * 20 + [bad]).reshape((-1, 1) if name.endswith("ND") else -1)
        with pytest.raises(InvalidArgument, match="out of range"):
            operator(x, indices, *[sample(rng, (21,))] * name.startswith("Scatter"))


@pytest.mark.parametrize("place", [2, -3])
def test_a_constant_index_into_a_free_axis(rng, place):
    gather = Operator("Gather", axis=1)
    for size in 9, 3:
        x = sample(rng, (2, size, 20))
        assert_same(gather(x, place), x[:, place])
    for size in 2, 0:
        with pytest.raises(InvalidArgument, match="out of range"):
            gather(x[:, :size], place)


def test_an_index_into_a_broadcast_axis_is_checked(rng):
    nodes = [node("Expand", "x shape", "wide"), node("Gather", "wide i")]
    with pytest.raises(InvalidArgument, match="out of range"):
        run(nodes, {"x": sample(rng, (1, 3)), "i": np.array([4])}, {"shape": [4, 3]})


@pytest.mark.parametrize("free", [True, (), (1,)])
def test_no_indices_into_no_elements(rng, free):
    x, indices = sample(rng, (0, 3)), np.zeros((0, 3), np.int64)
    assert Operator("Gather", free=free)(x, indices).shape == (0, 3, 3)
    assert_same(Operator("ScatterElements", free=free)(x, indices, x), x)


@pytest.mark.parametrize("reduction", ["none", *COMBINE])
@pytest.mark.parametrize("axis", [0, 1])
def test_scatter_elements_applies_duplicates_in_order(rng, reduction, axis):
    scatter = Operator("ScatterElements", axis=axis, reduction=reduction)
    for shape, chosen in ((300, 270), (290, 265)), ((1, 1), (1, 1)), ((3, 4), (0, 2)):
        x, updates = sample(rng, shape, np.int32), sample(rng, chosen, np.int32)
        indices = rng.integers(-shape[axis], shape[axis], chosen)
        assert_same(scatter(x, indices, updates), scattered(x, along(indices, axis), updates, reduction))


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.uint8, bool, object, np.complex64])
@pytest.mark.parametrize("reduction", ["none", "add"])
def test_scatter_nd(rng, dtype, reduction):
    for depth in 1, 3:
        x, indices = sample(rng, (4, 4, 19), dtype), rng.integers(-4, 4, (2, 5, depth))
        updates = sample(rng, (2, 5, *x.shape[depth:]), dtype)
        before, expected = x.copy(), scattered(x, tuple(np.moveaxis(indices, -1, 0)), updates, reduction)
        for arguments in (x, indices, updates), map(Weight, (x, indices, updates)):
            assert_same(Operator("ScatterND", reduction=reduction)(*arguments), expected)
        assert_same(x, before)


@pytest.mark.parametrize("dtype", [np.int8, np.int64, np.uint64])
def test_an_integer_mean_rounds_down_and_does_not_overflow(rng, dtype):
    limits = np.iinfo(dtype)
    x, updates = (rng.integers(limits.min, limits.max, size, dtype) for size in (9, 25))
    indices = rng.integers(0, 8, 25)
    groups = [[int(x[place]), *updates[indices == place].tolist()] for place in range(9)]
    means = Operator("ScatterElements", reduction="mean")(x, indices, updates)
    assert means.tolist() == [sum(group) // len(group) for group in groups]


def test_a_scatter_leaves_its_input_to_other_readers(rng):
    x, updates = sample(rng, (6, 20)), sample(rng, (1, 20))
    nodes = [node("Neg", "x", "a"), node("ScatterND", "a i u", "b"), node("Sub", "b a")]
    [y] = run(nodes, {"x": x, "u": updates}, {"i": [[2]]})
    assert_same(y, scattered(-x, [2], updates, "none") + x)


def test_tensor_scatter(rng):
    cache, updates = sample(rng, (2, 3, 5, 18)), sample(rng, (2, 3, 2, 18))
    linear, circular = Operator("TensorScatter"), Operator("TensorScatter", mode="circular")
    for operator, starts in (linear, [3, 0]), (circular, [4, -1]), (circular, [2**63 - 1, 7]):
        expected = cache.copy()
        for batch, start in enumerate(starts):
            expected[batch][:, [start % 5, (start + 1) % 5]] = updates[batch]
        assert_same(operator(cache, updates, np.array(starts)), expected)
    for starts in [4, 0], [0, -2]:
        with pytest.raises(InvalidArgument, match="out of range"):
            linear(cache, updates, np.array(starts))


@pytest.mark.parametrize("time_axis", [0, 1])
def test_reverse_sequence(rng, time_axis):
    reverse = Operator("ReverseSequence", opset=21, time_axis=time_axis, batch_axis=1 - time_axis)
    x, lengths = sample(rng, (4, 4, 19)), np.array([0, 1, 3, 4])
    assert_same(reverse(x, lengths), reverse.oracle(x, lengths))
    for wrong in lengths + 1, lengths - 1:
        with pytest.raises(InvalidArgument, match="out of range"):
            reverse(x, wrong)


def test_compress(rng):
    x = sample(rng, (3, 2), object)
    assert_same(Operator("Compress", axis=-1)(x, np.array([False, True, True])), x[:, 1:])
    assert_same(Operator("Compress")(x, np.array([True, False, True])), x.ravel()[[0, 2]])


def test_non_zero():
    assert Operator("NonZero")(np.array([[0, np.nan], [-0.0, 2]], np.float16)).tolist() == [[0, 1], [1, 1]]
    assert Operator("NonZero")(np.array(["", "0"], object)).tolist() == [[1]]
    assert Operator("NonZero")(np.array(3)).shape == (0, 1)
    assert Operator("NonZero")(np.zeros((2, 0, 3))).shape == (3, 0)


@pytest.mark.parametrize("dtype", [np.float32, object])
@pytest.mark.parametrize("attributes", [{}, {"axis": 1}, {"axis": -2, "sorted": 0}, {"sorted": 0}])
def test_unique(rng, dtype, attributes):
    unique = Operator("Unique", outputs=4, opset=21, **attributes)
    x = sample(rng, (2, 4, 3), dtype)[:, rng.integers(0, 4, 9)]
    for pair in zip(unique(x), unique.oracle(x), strict=True):
        assert_same(*pair)
    assert [part.size for part in unique(x[:, :0])] == [0] * 4


@pytest.mark.parametrize("center", [0, 1])
def test_non_max_suppression(rng, center):
    suppress = Operator("NonMaxSuppression", opset=21, center_point_box=center)
    boxes, scores = rng.random((2, 200, 4), np.float32), rng.random((2, 3, 200), np.float32).round(2)
    for limit, overlap, least in (5, 0.02, -1), (2**62, 0.5, 0.5), (30, 0.2, 0.1), (0, 0.5, 0), (9, 0.5, 2):
        arguments = boxes, scores, np.array([limit]), np.float32([overlap]), np.float32([least])
        assert_same(suppress(*arguments), suppress.oracle(*arguments))
