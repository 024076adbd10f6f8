"""Every registered micro-kernel meets the edges of its tile, on whichever kinds of operand it offers to multiply."""

from dataclasses import replace

import numpy as np
import pytest
from forcing import force_costs, force_encoding, force_microkernel
from support import make_model, node, normal, session

from sardonyx.cpu.gemm.tile import MICROKERNELS
from sardonyx.cpu.scheduling import gemm
from sardonyx.processors.costs import FAMILIES
from sardonyx.processors.target import TARGETS

# These are depths and columns: below one vector, around whole tiles, and odd.
SIZES = [(64, 2), (66, 15), (97, 17), (96, 47), (128, 49), (292, 130)]


def floats(rng, depth, columns):
    w = normal(rng, depth, columns)
    return node("MatMul", "x w"), {"w": w}, w, lambda rows: normal(rng, rows, depth), 1e-3


def codes(rng, depth, columns):
    w, dtype = rng.integers(-128, 128, (depth, columns), np.int8), rng.choice([np.int8, np.uint8])
    return node("MatMulInteger", "x w"), {"w": w}, w, lambda rows: rng.integers(0, 256, (rows, depth)).astype(dtype), 0


def blocks(level):
    def operands(rng, depth, columns):
        count = -(-depth // 32)
        packed, scales = rng.integers(0, 256, (columns, count, 16), np.uint8), abs(normal(rng, columns, count, 1))
        w = (np.stack([packed & 15, packed >> 4], -1).reshape(columns, count, 32) - 8.0) * scales
        attributes = {"K": depth, "N": columns, "bits": 4, "block_size": 32, "accuracy_level": level}
        product = node("MatMulNBits", "x w scales", domain="com.microsoft", **attributes)
        weights = {"w": packed, "scales": scales.ravel()}
        return product, weights, w.reshape(columns, -1).T[:depth], lambda rows: normal(rng, rows, depth), 1e-2

    return operands


def edge_cases(rng, monkeypatch, kind):
    """Runs them, and counts those in which the micro-kernel was used."""
    force_costs(monkeypatch, spare_adders=True)
    force_microkernel(monkeypatch, lambda microkernel: type(microkernel) is kind)
    chosen, tile_for = [], gemm.tile_for
    monkeypatch.setattr(gemm, "tile_for", lambda *given: chosen.append(type(given[1])) or tile_for(*given))
    for operands in floats, codes, blocks(0), blocks(4):
        for number, (depth, columns) in enumerate(SIZES):
            force_encoding(monkeypatch, number % 3 == 0)
            product, weights, w, data, tolerance = operands(rng, depth, columns)
            free = [0] if number % 2 else ()
            model = make_model([product], {"x": data(13)}, weights, free=free, domains={"com.microsoft": 1})
            running = session(model, precision="fast")
            for x in map(data, (13, 1, 4, 50, 0) if free else (13,)):
                [y] = running.run(None, {"x": x})
                assert (abs(y - x.astype(float) @ w) <= tolerance * (abs(x.astype(float)) @ abs(w.astype(float)))).all()
            if kind not in chosen:
                break
        if kind in chosen:
            break
    return chosen.count(kind)


@pytest.mark.parametrize("kind", MICROKERNELS, ids=lambda kind: kind.__name__)
@pytest.mark.parametrize("target", ["avx512vnni", "avx2", "neondot"], indirect=True)
def test_edges(rng, monkeypatch, kind):
    if not edge_cases(rng, monkeypatch, kind):
        pytest.skip("it is not offered on this target")


@pytest.mark.parametrize("target", ["avx2"], indirect=True)
def test_each_is_offered_for_some_operands_on_some_target(rng, monkeypatch):
    """Or else its edges would be skipped everywhere."""
    offered, choose = set(), gemm.microkernels

    def on_every_target(request):
        for other in TARGETS.values():
            asked = replace(request, target=replace(other, costs=FAMILIES["znver5"]))
            offered.update(type(offer) for kind in MICROKERNELS for offer in kind.offers(asked))
        return choose(request)

    monkeypatch.setattr(gemm, "microkernels", on_every_target)
    for operands in floats, codes, blocks(0), blocks(4):
        product, weights, _, data, _ = operands(rng, *SIZES[0])
        session(make_model([product], {"x": data(13)}, weights, domains={"com.microsoft": 1}), precision="fast")
    assert offered == set(MICROKERNELS)
