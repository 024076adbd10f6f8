"""Tables from keys to values, prepared once and searched for whole arrays."""

from typing import Any

import numpy as np

from ...errors import require


def lookup_table(keys: np.ndarray, values: np.ndarray, default: Any) -> dict[str, np.ndarray]:
    """Returns the keywords for `look_up`. If a key is repeated, its last value counts."""
    require(keys.shape == values.shape == (keys.size,), f"it has {keys.size} keys but {values.size} values")
    ordered, places = np.unique(keys[::-1], return_index=True)
    return {"keys": ordered, "values": np.append(values[::-1][places], np.array([default], values.dtype))}


def positions_table(keys: np.ndarray) -> dict[str, np.ndarray]:
    """Returns a table that gives each key's position, and -1 for anything else."""
    return lookup_table(keys, np.arange(len(keys)), -1)


def look_up(x: np.ndarray, *, keys: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Map each element of `x` to its value. `keys` are sorted, `values` end with the default, and NaN matches NaN."""
    flat = x.ravel()
    if not keys.size:
        return np.full(x.shape, values[-1], values.dtype)
    require((x.dtype == object) == (keys.dtype == object), "strings and numbers cannot be compared")
    places = np.searchsorted(keys, flat).clip(max=keys.size - 1)
    found = keys[places] == flat
    if keys.dtype.kind == "f":
        found |= np.isnan(keys[places]) & np.isnan(flat)
    return values[np.where(found, places, -1)].reshape(x.shape)
