"""Windowed operators in float64 NumPy."""

import numpy as np


def windows(x, kernel, strides, dilations, pads, fill):
    """For each tap, what it reads at every output position."""
    rank = len(kernel)
    x = np.pad(
        x.astype(np.float64), [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)], constant_values=fill
    )
    counts = [
        (n - (k - 1) * d - 1) // s + 1 for n, k, s, d in zip(x.shape[2:], kernel, strides, dilations, strict=True)
    ]
    for tap in np.ndindex(*kernel):
        axes = zip(tap, strides, dilations, counts, strict=True)
        yield tap, x[(..., *(slice(t * d, t * d + (n - 1) * s + 1, s) for t, s, d, n in axes))]


def conv(x, w, b=None, strides=None, dilations=None, pads=None, group=1):
    rank = x.ndim - 2
    y = 0 if b is None else b.astype(np.float64).reshape(-1, *[1] * rank)
    for tap, view in windows(x, w.shape[2:], strides or [1] * rank, dilations or [1] * rank, pads or [0] * 2 * rank, 0):
        grouped = view.reshape(len(x), group, w.shape[1], int(np.prod(view.shape[2:])))
        taps = w[(..., *tap)].reshape(group, -1, w.shape[1]).astype(np.float64)
        with np.errstate(invalid="ignore"):
            y = y + np.einsum("gfc,ngcp->ngfp", taps, grouped).reshape(len(x), len(w), *view.shape[2:])
    return y
