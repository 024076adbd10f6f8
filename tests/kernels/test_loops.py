import numpy as np
import pytest
from support import assert_close, make_model, node, normal, oracle, run, session

SIZES = [0, 1, 1, 2, 3, 3, 7, 8, 16, 19, 40]


def random_shape(rng, rank=None):
    return rng.choice(SIZES[rng.random() > 0.2 :], rank or rng.integers(1, 5)).tolist()


@pytest.mark.parametrize("case", range(14))
def test_transpose_and_broadcast(rng, case):
    rank = rng.integers(2, 5)
    order, broadcast = rng.permutation(rank).tolist(), rng.random(rank) < 0.5

    def operands():
        shape = random_shape(rng, rank)
        return {"x": normal(rng, *shape), "b": normal(rng, *np.where(broadcast, 1, np.take(shape, order)))}

    given = operands()
    nodes = [node("Transpose", "x", "t", perm=order), node("Add", "t b")]
    running = session(make_model(nodes, given, free=case % 2 == 1 or ()))
    for feed in [given, operands(), operands()] if case % 2 else [given]:
        np.testing.assert_array_equal(running.run(None, feed)[0], feed["x"].transpose(order) + feed["b"])


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16, np.int8, np.int64, np.bool_])
@pytest.mark.parametrize("free", [(), True])
def test_large_transpose(rng, dtype, free):
    x = rng.integers(0, 2 if dtype == np.bool_ else 100, (2, 301, 75)).astype(dtype)
    np.testing.assert_array_equal(
        run([node("Transpose", "x", perm=[0, 2, 1])], {"x": x}, free=free)[0], x.swapaxes(1, 2)
    )


@pytest.mark.parametrize("case", range(14))
def test_chains_of_views(rng, case):
    x = expected = normal(rng, *random_shape(rng, 3))
    nodes, weights = [], {}
    for step in range(5):
        source, result, axis = f"v{step}" if step else "x", f"v{step + 1}", int(rng.integers(expected.ndim))
        match rng.integers(4):
            case 0:
                order = rng.permutation(expected.ndim).tolist()
                nodes.append(node("Transpose", source, result, perm=order))
                expected = expected.transpose(order)
            case 1:
                weights[f"s{step}"] = rng.permutation(expected.shape)
                nodes.append(node("Reshape", f"{source} s{step}", result, allowzero=1))
                expected = expected.reshape(weights[f"s{step}"])
            case 2:
                stride = int(rng.choice([1, 2, 5, -1, -3]))
                start, end = (1, 1000) if stride > 0 else (-1, -1000)
                weights |= {f"a{step}": [start], f"b{step}": [end], f"c{step}": [axis], f"d{step}": [stride]}
                nodes.append(node("Slice", f"{source} a{step} b{step} c{step} d{step}", result))
                expected = expected[(slice(None),) * axis + (slice(start, end, stride),)]
            case 3:
                nodes += [node("Neg", source, f"n{step}"), node("Concat", f"{source} n{step}", result, axis=axis)]
                expected = np.concatenate([expected, -expected], axis)
    np.testing.assert_array_equal(run(nodes, {"x": x}, weights, outputs=["v5"], free=case % 2 == 1 or ())[0], expected)


@pytest.mark.parametrize("case", range(14))
def test_reductions(rng, case):
    x = normal(rng, *([3, 70_001] if case == 0 else [300, 301, 2] if case == 1 else random_shape(rng)))
    axes = (0, 1) if case < 2 else tuple(np.flatnonzero(rng.random(x.ndim) < 0.6).tolist() or [0])
    keep = case % 3 == 0
    nodes = [node(f"Reduce{kind}", "x axes", kind, keepdims=keep) for kind in ("Sum", "Max", "Min")]
    total, largest, least = run(
        nodes, {"x": x}, {"axes": axes}, outputs=["Sum", "Max", "Min"], free=case % 2 == 1 or ()
    )
    bound = 1e-6 * np.abs(x).sum(axes).max(initial=0)
    np.testing.assert_allclose(total, x.sum(axes, np.float64, keepdims=keep), rtol=0, atol=bound)
    np.testing.assert_array_equal(largest, x.max(axes, keepdims=keep, initial=-np.inf), strict=True)
    np.testing.assert_array_equal(least, x.min(axes, keepdims=keep, initial=np.inf), strict=True)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize("transformation", ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"])
def test_resize(rng, mode, transformation):
    x = normal(rng, 2, 3, *rng.integers(1, 20, 2))
    by_sizes = rng.random() < 0.5
    weights = {"s": [2, 3, *rng.integers(1, 40, 2)] if by_sizes else np.float32([1, 1, 2, rng.choice([1.5, 3])])}
    resize = node(
        "Resize", "x _ _ s" if by_sizes else "x _ s", mode=mode, coordinate_transformation_mode=transformation
    )
    model = make_model([resize], {"x": x}, weights, free=(2, 3))
    running = session(model)
    for given in x, normal(rng, 2, 3, 23, 1):
        assert_close(running.run(None, {"x": given})[0], oracle(model, {"x": given})[0])


def test_linear_resize_in_float64(rng):
    x = normal(rng, 1, 2, 9, 13)
    expected = x.astype(np.float64)
    for axis, size in (2, 20), (3, 31):
        old = x.shape[axis]
        places = (np.arange(size) + 0.5) * old / size - 0.5
        expected = np.apply_along_axis(lambda line, at=places: np.interp(at, range(len(line)), line), axis, expected)
    assert_close(run([node("Resize", "x _ _ s", mode="linear")], {"x": x}, {"s": [1, 2, 20, 31]})[0], expected)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_gather_and_softmax(rng, axis):
    x, indices = normal(rng, 11, 12, 37), rng.integers(-11, 11, (2, 13))
    picked, soft = run(
        [node("Gather", "x i", axis=axis), node("Softmax", "x", "z", axis=axis)], {"x": x, "i": indices}, outputs="yz"
    )
    np.testing.assert_array_equal(picked, x.take(indices, axis))
    powers = np.exp(x.astype(np.float64))
    assert_close(soft, powers / powers.sum(axis, keepdims=True))
