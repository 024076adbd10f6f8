"""A schedule changes only a kernel's speed, so schedules that no chooser would pick must give the same results."""

from dataclasses import replace

import numpy as np
import pytest
from providers import assert_agrees, on_gpu
from support import make_model, node, normal

from sardonyx.cuda import scheduling, toolchain


@pytest.fixture
def forced(card, monkeypatch):
    """Run a model with these fields in all that a chooser returns, and check that its code and profile follow them."""
    sources, compile_kernels = set(), toolchain.compile_kernels

    def recording(wanted, capability):
        sources.update(kernels := compile_kernels(wanted, capability))
        return kernels

    monkeypatch.setattr(toolchain, "compile_kernels", recording)

    def check(chooser, fields, shown, model, *feeds):
        choose = getattr(scheduling, chooser)

        def force(*arguments):
            chosen = choose(*arguments)
            return [replace(chosen[0], **fields)] if isinstance(chosen, list) else replace(chosen, **fields)

        on_gpu(model).run(None, feeds[0])
        usual = {source.text for source in sources}
        monkeypatch.setattr(scheduling, chooser, force)
        assert any(shown in timing.schedule for timing in on_gpu(model).profile_kernels(feeds[0]))
        assert {source.text for source in sources} > usual
        assert_agrees(model, *feeds)

    return check


@pytest.mark.parametrize("tile", [(1, 64), (16, 2)])
def test_a_transposition(forced, rng, tile):
    feeds = [{"x": normal(rng, *shape)} for shape in ((3, 9, 5), (2, 4, 19))]
    model = make_model([node("Transpose", "x", perm=[0, 2, 1])], feeds[0], free=True)
    forced("for_nest", {"tile": tile, "warps": 2}, f"tile={list(tile)} warps=2", model, *feeds)


@pytest.mark.parametrize(
    ("terms", "parallel", "unrolled", "shown"),
    [(7, True, False, "warps=1 parallel_reduction"), (7, False, False, "warps=1"), (70, False, True, "1 unrolled")],
)
def test_a_reduction(forced, rng, terms, parallel, unrolled, shown):
    feed = {"x": normal(rng, 5, terms)}
    fields = {"tile": (2, 4), "warps": 1, "parallel_reduction": parallel, "unrolled": unrolled}
    forced("for_nest", fields, shown, make_model([node("ReduceSum", "x axes")], feed, {"axes": [1]}), feed)


@pytest.mark.parametrize("tile", [(4, 16), (1, 512)])
def test_rows(forced, rng, tile):
    feed = {"x": normal(rng, 5, 100)}
    forced("for_rows", {"tile": tile}, f"tile={list(tile)}", make_model([node("Softmax", "x")], feed), feed)


@pytest.mark.parametrize("constant", [True, False])
@pytest.mark.parametrize(("tile", "depth", "splits"), [((16, 16), 16, 2), ((64, 16), 64, 1), ((16, 32), 32, 5)])
def test_a_product(forced, rng, constant, tile, depth, splits):
    feed, weights = {"a": normal(rng, 19, 40)}, {"b": normal(rng, 40, 21), "c": normal(rng, 21)}
    feed, weights = (feed, weights) if constant else (feed | weights, None)
    model = make_model([node("Gemm", "a b c", "g"), node("Relu", "g")], feed, weights)
    fields = {"tile": tile, "depths": (depth,), "splits": splits}
    forced("for_gemm", fields, f"depths=[{depth}] splits={splits}", model, feed)


def test_a_split_convolution_of_codes(forced, rng):
    feed = {"x": rng.integers(0, 256, (1, 20, 4, 3), np.uint8)}
    weights = {"w": rng.integers(-128, 128, (6, 20, 3, 3), np.int8), "z": np.uint8(77)}
    model = make_model([node("ConvInteger", "x w z", pads=[1] * 4)], feed, weights)
    forced("for_gemm", {"depths": (16,), "splits": 4}, "splits=4", model, feed)


@pytest.mark.parametrize("tile", [(16, 16), (64, 128)])
def test_attention(forced, rng, tile):
    feed = {"q": normal(rng, 1, 2, 20, 24), "k": normal(rng, 1, 2, 40, 24), "v": normal(rng, 1, 2, 40, 8)}
    model = make_model([node("Attention", "q k v", is_causal=1)], feed, opset=23)
    forced("for_attention", {"tile": tile}, f"tile={list(tile)}", model, feed)


def test_the_profile_shows_the_rival_that_won(simulated, rng):
    feed = {"a": normal(rng, 128, 16)}
    model = make_model([node("MatMul", "a b")], feed, {"b": normal(rng, 16, 64)})
    [first], [tuned] = (on_gpu(model, use_deterministic_compute=x).profile_kernels(feed) for x in (True, False))
    assert first.tasks > tuned.tasks  # The simulator times a kernel by its number of programs.
    assert first.schedule != tuned.schedule and tuned.cycles > 0
