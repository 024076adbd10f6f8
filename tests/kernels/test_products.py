import ml_dtypes
import numpy as np
import pytest
from support import assert_close, make_model, node, normal, run, session

SIZES = [0, 1, 1, 2, 5, 8, 17, 33, 64, 100]
BATCHES = [((), ()), ((3,), ()), ((), (2,)), ((2, 3), (2, 3)), ((2, 1), (1, 3)), ((2, 3), (3,))]


@pytest.mark.parametrize("case", range(24))
def test_random_matmul(rng, case):
    left, right = BATCHES[case % len(BATCHES)]

    def operands():
        m, k, n = rng.choice(SIZES, 3)
        return {"a": normal(rng, *left, m, k), "b": normal(rng, *right, k, n)}

    given, free, constant = operands(), case >= 12, case % 12 >= 6
    weights = {"b": given.pop("b")} if constant else {}
    running = session(make_model([node("MatMul", "a b")], given, weights, free=free or ()))
    for feed in [given, operands(), operands()] if free and not constant else [given]:
        assert_close(running.run(None, feed)[0], feed["a"].astype(np.float64) @ (feed | weights)["b"])


@pytest.mark.parametrize(("a", "b"), [((7,), (7,)), ((7,), (2, 7, 9)), ((2, 5, 7), (7,)), ((300, 700), (700, 500))])
def test_vectors_and_several_blocks(rng, a, b):
    a, b = normal(rng, *a), normal(rng, *b)
    assert_close(run([node("MatMul", "a b")], {"a": a}, {"b": b})[0], a.astype(np.float64) @ b)


@pytest.mark.parametrize("bias", [(), (19,), (13, 1), (13, 19)])
def test_gemm(rng, bias):
    flip_a, flip_b = rng.integers(0, 2, 2).tolist()
    a, b, c = normal(rng, 13, 21), normal(rng, 21, 19), normal(rng, *bias)
    gemm = node("Gemm", "a b c", alpha=0.5, beta=2.0, transA=flip_a, transB=flip_b)
    [y] = run([gemm], {"a": a.T if flip_a else a, "c": c}, {"b": b.T if flip_b else b})
    assert_close(y, 0.5 * a.astype(np.float64) @ b + 2 * c)


@pytest.mark.parametrize("stored", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_weights_that_fit_in_16_bits_at_any_number_of_rows(rng, stored):
    weights = normal(rng, 301, 229).astype(stored).astype(np.float32)
    running = session(make_model([node("MatMul", "a b")], {"a": normal(rng, 1, 301)}, {"b": weights}, free=(0,)))
    for rows in 1, 3, 4, 50, 0:
        a = normal(rng, rows, 301)
        assert_close(running.run(None, {"a": a})[0], a.astype(np.float64) @ weights)
    moved = running.profile_kernels({"a": a})[0].bytes
    assert moved // weights.size == np.dtype(stored).itemsize


def test_a_product_of_constants_is_computed_once(rng):
    weights, x = {"a": normal(rng, 200, 96), "b": normal(rng, 96, 80)}, normal(rng, 200, 80)
    running = session(make_model([node("MatMul", "a b", "p"), node("Add", "p x")], {"x": x}, weights))
    assert [timing.label for timing in running.profile_kernels({"x": x})] == ["map"]
    assert_close(running.run(None, {"x": x})[0], weights["a"].astype(float) @ weights["b"] + x)
