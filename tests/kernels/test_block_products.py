"""MatMulNBits, whose weights stay packed."""

import numpy as np
import pytest
from forcing import force_encoding, with_each_dot
from support import assert_close, make_model, node, normal, session

pytestmark = with_each_dot


def packed(fields, bits):
    fields = np.pad(fields, [(0, 0), (0, -fields.shape[1] % (8 // bits))]).reshape(len(fields), -1, 8 // bits)
    return (fields << np.arange(0, 8, bits)).sum(-1).astype(np.uint8)


def in_eight_bits(x, segment):
    parts = np.pad(x, [(0, 0), (0, -x.shape[1] % segment)]).reshape(len(x), -1, segment)
    peak = np.maximum(np.abs(parts).max(-1, keepdims=True), np.float32(1e-30))
    return (np.rint(parts * (127 / peak)) * (peak / 127)).reshape(len(x), -1)[:, : x.shape[1]]


@pytest.mark.parametrize(
    ("bits", "block", "level", "zeros"),
    [
        (4, 32, 4, None),
        (4, 128, 4, "packed"),
        (4, 16, 4, "packed"),
        (8, 32, 4, None),
        (8, 64, 4, "packed"),
        (2, 32, 4, "packed"),
        (4, 32, 0, None),
        (4, 64, 4, "fractional"),
        (8, 16, 1, "packed"),
        (2, 16, 0, None),
    ],
)
def test_product(rng, monkeypatch, bits, block, level, zeros):
    force_encoding(monkeypatch, rng.random() < 0.5)
    depth, columns = int(rng.choice([3 * block, 2 * block + 5])), int(rng.integers(2, 90))
    blocks, top = -(-depth // block), (1 << bits) - 1
    fields = np.where(rng.random((columns, 1)) < 0.3, top, rng.integers(0, top + 1, (columns, blocks * block)))
    scales = normal(rng, columns, blocks).astype(rng.choice([np.float16, np.float32])).astype(np.float32)
    points = rng.integers(0, top + 1, (columns, blocks)) if zeros else np.full((columns, blocks), top // 2 + 1)
    points = points + np.float32(0.25) if zeros == "fractional" else points
    weights = {"b": packed(fields, bits).reshape(columns, blocks, -1), "scales": scales}
    if zeros:
        weights["zeros"] = packed(points, bits) if zeros == "packed" else points.astype(np.float32)
    attributes = {"K": depth, "N": columns, "bits": bits, "block_size": block, "accuracy_level": level}
    nodes = [node("MatMulNBits", " ".join(["a", *weights]), domain="com.microsoft", **attributes)]
    running = session(make_model(nodes, {"a": normal(rng, 1, depth)}, weights, free=[0], domains={"com.microsoft": 1}))
    matrix = ((fields - points.repeat(block, 1)) * scales.repeat(block, 1))[:, :depth].T
    for rows in 29, 1, 3:
        a = normal(rng, rows, depth)
        a[-1] = 1  # the largest sums
        seen = in_eight_bits(a, min(block, 32)) if level == 4 and zeros != "fractional" else a
        assert_close(running.run(None, {"a": a})[0], seen @ matrix)
