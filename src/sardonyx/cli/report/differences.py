"""How far a result is from the expected one."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ...symbolic.dtypes import is_integer
from ..display import shape_text


class Unlike(Exception):
    """Two values differ in type or shape, so their elements cannot be compared."""


def paired(actual: Any, expected: Any) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the corresponding tensors of two tensors, sequences, maps or optionals."""
    if isinstance(actual, dict) and isinstance(expected, dict):
        if actual.keys() != expected.keys():
            raise Unlike("the maps have different keys")
        for key, item in expected.items():
            kind = object if isinstance(actual[key], str) else np.float64
            yield np.asarray(actual[key], kind), np.asarray(item, kind)
    elif isinstance(actual, list) and isinstance(expected, list):
        if len(actual) != len(expected):
            raise Unlike(f"the sequence has {len(actual)} items, not {len(expected)}")
        for pair in zip(actual, expected, strict=True):
            yield from paired(*pair)
    elif isinstance(actual, np.ndarray) and isinstance(expected, np.ndarray):
        if actual.dtype != expected.dtype:
            raise Unlike(f"the type is {actual.dtype}, not {expected.dtype}")
        if actual.shape != expected.shape:
            raise Unlike(f"the shape is {shape_text(actual.shape)}, not {shape_text(expected.shape)}")
        yield actual, expected
    elif actual is not None or expected is not None:
        raise Unlike(f"it is {type(actual).__name__}, not {type(expected).__name__}")


def is_discrete(dtype: np.dtype) -> bool:
    return dtype.kind in "iubO"


def gaps(actual: np.ndarray, expected: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns each element's error and expected magnitude. Where either is not finite, the error is 0 or infinite."""
    actual, expected = actual.ravel(), expected.ravel()
    if actual.dtype == object:
        return (actual != expected).astype(np.float64), np.ones(actual.shape)
    wide = np.complex128 if actual.dtype.kind == "c" else np.float64
    ours, theirs = actual.astype(wide), expected.astype(wide)
    with np.errstate(all="ignore"):
        errors = np.nan_to_num(np.abs(ours - theirs), nan=np.inf, posinf=np.inf)
    if is_discrete(actual.dtype):
        errors = np.maximum(errors, 1)  # float64 cannot tell large integers apart.
    errors[(actual == expected) | (np.isnan(ours) & np.isnan(theirs))] = 0
    return errors, np.where(np.isfinite(theirs), np.abs(theirs), 0)


class Difference(NamedTuple):
    relative_error: float  # in the L2 norm
    max_error: float
    differs: bool
    note: str = ""


def difference(actual: Any, expected: Any, tolerance: float) -> Difference:
    """Indices, counts, booleans and strings must be equal. Bytes are quantised numbers, so the tolerance applies."""
    relative, largest, differs = 0.0, 0.0, False
    try:
        for ours, theirs in paired(actual, expected):
            errors, sizes = gaps(ours, theirs)
            if not (worst := float(errors.max(initial=0))):
                continue
            error = math.inf
            if math.isfinite(worst) and (unit := sizes.max()):  # Unscaled squares could overflow.
                error = float(np.linalg.norm(errors / unit) / np.linalg.norm(sizes / unit))
            exact = is_discrete(ours.dtype) and not (is_integer(ours.dtype) and ours.itemsize == 1)
            relative, largest = max(relative, error), max(largest, worst)
            differs = differs or exact or error > tolerance
    except Unlike as reason:
        return Difference(math.inf, math.inf, True, str(reason))
    return Difference(relative, largest, differs)
