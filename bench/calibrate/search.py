"""Tunes the fields that no formula gives, one at a time, by timing the layers that they bear on."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from sardonyx.processors.target import Target

from .layers import Chain, chain, convolutions, products, weights
from .timing import Finding, fastest, interleaved

_LEAST_NOISE = 0.01

# A chain has several layers where it matters that their weights have left the second-level cache.
_LAYERS: dict[str, Callable[[], Chain]] = {
    "encoder": lambda: products(128, 1024, count=4),
    "decoder": lambda: products(1, 2048, count=4),
    "pointwise": lambda: convolutions(28, 28, 128, taps=1, count=4),
    "wide pointwise": lambda: convolutions(14, 14, 512, taps=1, count=4),
    "large image": lambda: convolutions(112, 112, 64),
    "small image": lambda: convolutions(28, 28, 128, count=3),
    "depthwise": lambda: convolutions(56, 56, 96, count=3, groups=96),
    "wide depthwise": lambda: convolutions(28, 28, 192, taps=5, count=3, groups=192),
    "attention": lambda: chain(
        (12, 256, 64),
        ("MatMul", [weights(12, 64, 256, terms=64)], {}),
        ("Softmax", [], {}),
        ("MatMul", [weights(12, 256, 64)], {}),
    ),
    "normalisation": lambda: chain((512, 768), ("LayerNormalization", [weights(768), weights(768)], {})),
    "activation": lambda: chain((256, 768), ("Gelu", [], {})),
    "sum": lambda: chain((512, 768), ("ReduceSum", [np.array([1])], {})),
    "transpose": lambda: chain((768, 1000), ("Transpose", [], {})),
}

# Each field has the values to try, and the layers to time.
_FIELDS: dict[str, tuple[Sequence[int], Sequence[str]]] = {
    "prefetch_level": ((1, 2, 3), ("encoder", "decoder", "large image")),
    "stream_lead_bytes": ((1 << 10, 2 << 10, 4 << 10), ("decoder",)),
    "most_tile_rows": ((6, 8, 12), ("encoder", "pointwise", "small image")),
    "gemm_task_cycles": ((4_000, 8_000, 16_000), ("pointwise", "wide pointwise")),
    "enough_tasks": ((16, 32, 64), ("encoder", "pointwise", "wide pointwise")),
    "stencil_task_cycles": ((3_000, 6_000, 12_000), ("depthwise", "wide depthwise")),
    "unrolled_taps": ((8, 16, 32), ("depthwise", "wide depthwise")),
    "loop_task_work": ((1 << 15, 1 << 16, 1 << 17), ("activation", "sum", "normalisation")),
    "reduction_vectors": ((2, 4, 8), ("sum", "normalisation")),
    "transposed_side": ((32, 64, 128), ("transpose",)),
    "first_level_bytes": ((6 << 10, 12 << 10, 24 << 10), ("normalisation",)),
    "fused_rows": ((12, 24, 48), ("attention",)),
    "fused_tiles": ((12, 24, 48), ("large image", "small image")),
    "prefetched_weights": ((512, 1024, 4096), ("large image", "small image")),
}


def improve(target: Target, _hertz: float, threads: int, rounds: int) -> Iterator[Finding]:
    """Yields a finding for each field. A change stays in force while the later fields are searched."""
    built = functools.cache(lambda name: _LAYERS[name]())
    for field, (values, names) in _FIELDS.items():
        current, layers = getattr(target.costs, field), [built(name) for name in names]
        rivals = {x: replace(target, costs=replace(target.costs, **{field: x})) for x in values if x != current}
        gains, noise = _race(target, list(rivals.values()), layers, threads, rounds)
        results = ", ".join(f"{value} gains {gain:+.1%}" for value, gain in zip(rivals, gains, strict=True))
        best, how = current, f"{results}, with noise of {noise:.1%}"
        if max(gains) > noise:
            # Among so many trials some win by luck, so a winner must win again in fresh sessions.
            leader = list(rivals)[np.argmax(gains)]
            [gain], noise = _race(target, [rivals[leader]], layers, threads, rounds)
            how += f"; then {gain:+.1%}, with noise of {noise:.1%}"
            if gain > noise:
                best, target = leader, rivals[leader]
        yield Finding(field, best, f"searched on {', '.join(names)}: {how}")


def _race(
    holder: Target, rivals: Sequence[Target], layers: Sequence[Chain], threads: int, rounds: int
) -> tuple[list[float], float]:
    """Returns each rival's gain in speed as a logarithm, averaged over the layers, and the noise in such a gain.

    The holder races twice, because two sessions of the same code differ by where their memory happens to lie.
    """
    entrants = holder, holder, *rivals
    trials = [partial(fastest, layer.runner(target, threads)) for layer in layers for target in entrants]
    times = np.log(interleaved(trials, rounds)).reshape(rounds, len(layers), len(entrants)).mean(1)
    gains = times[:, :1] - times[:, 1:]
    medians = np.median(gains, axis=0)
    # For normal errors, four median absolute deviations over this root are about two standard errors of a median.
    scatter = 4 * np.median(abs(gains - medians)) / math.sqrt(rounds)
    return medians[1:].tolist(), max(abs(medians[0]) + scatter, _LEAST_NOISE)
