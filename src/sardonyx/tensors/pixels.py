"""How an operator asks for a channels-last layout."""

from ..symbolic.index import Axis, hint
from .tensor import Map, Tensor, points

_FEW_CHANNELS = 8


class Pixels(Map):
    """A (batch, channels, *space) tensor that is stored with each pixel's channels together."""


def as_pixels(x: Tensor) -> Tensor:
    """Ask for channels last, which suits gathers and scatters of whole pixels unless channels are few."""
    axes = [Axis(size) for size in x.shape]
    return x if x.is_constant or hint(x.shape[1]) < _FEW_CHANNELS else Pixels(axes, x[points(axes)])
