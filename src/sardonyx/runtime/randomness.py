"""The process's source of random numbers, for operators that name no seed of their own."""

import os

import numpy as np

_generator: np.random.Generator | None = None
_seeded = False


def generator() -> np.random.Generator:
    global _generator
    if _generator is None:
        _generator = np.random.default_rng()
    return _generator


def set_seed(seed: int) -> None:
    """Make random operators without a `seed` attribute repeat themselves."""
    global _generator, _seeded
    _generator, _seeded = np.random.default_rng(seed % 2**64), True


def _diverge_from_parent() -> None:
    global _generator
    if not _seeded:
        _generator = None


os.register_at_fork(after_in_child=_diverge_from_parent)
