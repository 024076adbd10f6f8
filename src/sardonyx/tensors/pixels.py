"""How an operator asks for a channels-last layout."""

from ..symbolic.index import Axis, hint
from .tensor import Map, Tensor, points

_FEW_CHANNELS = 8


class Pixels(Map):
    """A (batch, channels, *space) tensor that is stored with each pixel's channels together."""


def as_pixels(x: Tensor) -> Tensor:
    """For an operator that reads or makes whole pixels at places that are data. Few channels are left as they are."""
    axes = [Axis(size) for size in x.shape]
    return x if x.is_constant or hint(x.shape[1]) < _FEW_CHANNELS else Pixels(axes, x[points(axes)])
