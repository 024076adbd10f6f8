"""A model and its external data, copied out of their files."""

from typing import NamedTuple

import numpy as np

OWN_FILE = "\0"  # This location stands for the model's own file, since no real path can contain it.


class Extent(NamedTuple):
    location: str
    offset: int
    size: int


class ModelImage(NamedTuple):
    """`skeleton` is the serialised model, in which each large or external tensor names one of `blocks` by its number.

    `extents` says where each block was read.
    """

    skeleton: np.ndarray
    blocks: tuple[np.ndarray, ...]
    extents: tuple[Extent, ...]
