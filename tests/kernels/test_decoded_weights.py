"""Products whose operands come from DequantizeLinear."""

import ml_dtypes
import numpy as np
import pytest
from support import assert_close, make_model, node, normal, run, session

from sardonyx.cpu.gemm.microkernels import block_quantized


@pytest.mark.parametrize(
    ("dtype", "block", "zeros", "packed"),
    [
        (ml_dtypes.int4, 32, False, True),
        (ml_dtypes.uint4, 128, True, True),
        (np.int8, 0, True, True),
        (np.uint8, None, True, True),
        (ml_dtypes.int4, 24, True, False),
    ],
)
def test_float_rows_read_large_weights_as_codes(rng, monkeypatch, dtype, block, zeros, packed):
    """With a scale for each block, each column (0), or all (None)."""
    chosen, choose = [], block_quantized._for_codes
    monkeypatch.setattr(block_quantized, "_for_codes", lambda *given: chosen.append(given) or choose(*given))
    depth, columns, limits = 301, 219, ml_dtypes.iinfo(dtype)
    shape = () if block is None else (-(-depth // block), columns) if block else (columns,)
    w, zero = (rng.integers(limits.min, limits.max + 1, size) for size in ((depth, columns), shape))
    scale, zero = np.asarray(rng.standard_normal(shape), np.float32), np.asarray(zero * zeros)
    weights = {"w": w.astype(dtype), "scale": scale, **({"zero": zero.astype(dtype)} if zeros else {})}
    decoding = node("DequantizeLinear", " ".join(weights), "b", axis=0 if block else 1, block_size=block or 0)
    running = session(make_model([decoding, node("MatMul", "a b")], {"a": normal(rng, 2, 1, depth)}, weights, free=[1]))
    scale, zero = (x.repeat(block, 0)[:depth] if block else x for x in (scale, zero))
    for rows in 15, 1, 0:
        a = normal(rng, 2, rows, depth)
        assert_close(running.run(None, {"a": a})[0], a @ ((w - zero) * scale))
    assert bool(chosen) == packed


@pytest.mark.parametrize(("operator", "space"), [("Gemm", ()), ("Conv", (1, 1))])
def test_a_bias_at_the_limit_of_int32_does_not_wrap(operator, space):
    x, w, bias = np.full((2, 8, *space), 9, np.uint8), np.ones((8, 8, *space), np.int8), np.full(8, 2**31 - 1, np.int32)
    nodes = [node("DequantizeLinear", f"{name} one", f"real{name}") for name in "xwb"]
    [y] = run([*nodes, node(operator, "realx realw realb")], {"x": x}, {"w": w, "b": bias, "one": np.float32(1)})
    assert_close(y, np.full((2, 8, *space), 2.0**31))


def test_a_product_quantised_to_floats_may_overflow():
    x, w = np.full((2, 8), 255, np.uint8), np.full((8, 8), 127, np.int8)
    nodes = [node("DequantizeLinear", f"{name} one", f"real{name}") for name in "xw"]
    nodes += [node("MatMul", "realx realw", "sums"), node("QuantizeLinear", "sums one zero", "codes", saturate=0)]
    weights = {"w": w, "one": np.float32(1), "zero": np.zeros((), ml_dtypes.float8_e5m2)}
    assert np.isposinf(run([*nodes, node("Cast", "codes", to=1)], {"x": x}, weights)[0]).all()


@pytest.mark.parametrize("target", ["sse4"], indirect=True)
def test_quantising_reads_rows_at_any_alignment(rng):
    """Unfused, the rounding instruction is the first to read them."""
    x, w = rng.integers(0, 3, (1, 8, 7, 2), np.uint8), rng.integers(0, 3, (34, 8, 1, 1), np.uint8)
    weights = {"w": w, "half": np.float32(0.5), "one": np.float32(1), "zero": np.uint8(0)}
    model = make_model([node("QLinearConv", "x half zero w half zero one zero")], {"x": x}, weights, free=[0])
    [y] = session(model, optimize=False).run(None, {"x": x})
    np.testing.assert_array_equal(y, np.rint(np.einsum("nchw,fc->nfhw", x, w[..., 0, 0]) / 4))
