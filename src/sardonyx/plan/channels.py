"""Read a convolution's input where it already lies.

Joins, splits and shuffles of channels leave runs of adjacent channels in older buffers. A convolution sums over
those runs, with its weights permuted to match, so none of them is a copy.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..symbolic.evaluate import Grid
from ..symbolic.expr import Expr
from ..symbolic.index import Axis, Index, hint, terms_where
from .memory import Buffer

_MAX_RUNS = 16  # Each run has its own loop in the generated code.


class Run(NamedTuple):
    """A (batch, channels, *space) buffer with adjacent channels, and which of the tensor's channels they are."""

    buffer: Buffer
    channels: np.ndarray


def channel_runs(axes: Sequence[Axis], element: Expr) -> list[Run] | None:
    """Split the tensor whose element at `axes` is `element` into runs, or return None unless a few cover it."""
    channel = axes[1]
    count = hint(channel.extent)
    grid = Grid([channel])
    runs: list[Run] = []
    for leaf, chosen in _leaves(element, channel, grid, np.ones(count, bool)):
        if leaf.op != "load":
            return None
        address = leaf.detail.address(leaf.indices)
        by_channel = _channel_part(address, channel)
        places = np.broadcast_to(grid.index(by_channel), count)
        channels = np.flatnonzero(chosen)
        channels = channels[np.argsort(places[channels], kind="stable")]
        for piece in np.split(channels, np.flatnonzero(np.diff(places[channels]) != 1) + 1):
            along = Axis(len(piece))
            view = leaf.detail.view([axes[0], along, *axes[2:]], address - by_channel + int(places[piece[0]]) + along)
            if view is None or len(runs) == _MAX_RUNS:
                return None
            runs.append(Run(view, piece))
    return runs


def _leaves(x: Expr, channel: Axis, grid: Grid, chosen: np.ndarray) -> Iterator[tuple[Expr, np.ndarray]]:
    """Yields each side of the branches on the channel, with a mask of the `chosen` channels that take that side."""
    if not chosen.any():
        return
    if x.op == "branch" and _tests_channel(x.operands[0], channel):
        taken = grid.value(x.operands[0])
        yield from _leaves(x.operands[1], channel, grid, chosen & taken)
        yield from _leaves(x.operands[2], channel, grid, chosen & ~taken)
    else:
        yield x, chosen


def _tests_channel(condition: Expr, channel: Axis) -> bool:
    return condition.op == "negative" and _channel_part(condition.indices[0], channel) == condition.indices[0]


def _channel_part(x: Index, channel: Axis) -> Index:
    return terms_where(x, lambda atom: atom.axes == {channel} and atom.is_static)


def progressions(channels: np.ndarray) -> Iterator[tuple[int, int, int]]:
    """Cut a run's channel numbers into arithmetic progressions, and yield each one's position, count and spacing."""
    start = 0
    while start < len(channels):
        gaps = np.diff(channels[start:])
        count = 1 + int(np.cumprod(gaps == gaps[:1]).sum())
        yield start, count, int(gaps[0]) if count > 1 else 1
        start += count
