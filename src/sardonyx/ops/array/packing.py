"""Codes of a few bits, packed into words."""

from typing import Any

import numpy as np

from ...errors import axis_of, require
from ...graph.tensors import dtype_of
from ...symbolic.dtypes import U8, U32, U64
from ..operands import item
from ..registry import forwards, op


def _encoding(
    *, bits: int | None = None, radix: int | None = None, group_size: int | None = None
) -> tuple[np.ndarray, int, int]:
    """Returns the place value of each digit in a group, the radix, and the number of bits that a group takes."""
    if bits is not None:
        require(radix is None and group_size is None, "bits excludes radix and group_size")
        require(1 <= bits <= 8, f"bits must lie in [1, 8], not {bits}")
        radix, group_size = 1 << bits, 1
    radix, group_size = radix or 0, group_size or 0
    require(
        2 <= radix <= 256 and 0 < group_size < 63 and radix**group_size < 2**63,
        "it needs bits, or a radix in [2, 256] and a positive group_size whose groups fit in int64",
    )
    return radix ** np.arange(group_size, dtype=U64), radix, (radix**group_size - 1).bit_length()


def _split(x: np.ndarray, size: int) -> np.ndarray:
    """Cut the last axis into runs of `size`, padding the last run with zeros."""
    runs = -(-x.shape[-1] // size)
    padded = np.zeros((*x.shape[:-1], runs * size), x.dtype)
    padded[..., : x.shape[-1]] = x
    return padded.reshape(*x.shape[:-1], runs, size)


def _joined(x: np.ndarray) -> np.ndarray:
    return x.reshape(*x.shape[:-2], x.shape[-2] * x.shape[-1])


def _regrouped(words: np.ndarray, width: int, new_width: int, dtype: np.dtype) -> np.ndarray:
    """Concatenate the low `width` bits of the words in each row, and cut them into words of `new_width` bits."""
    octets = np.ascontiguousarray(words, words.dtype.newbyteorder("<"))[..., None].view(U8)
    runs = _split(_joined(np.unpackbits(octets, -1, width, bitorder="little")), new_width)
    octets = _joined(_split(np.packbits(runs, -1, bitorder="little"), dtype.itemsize))
    return octets.view(dtype.newbyteorder("<"))[..., 0].astype(dtype)


@op("Pack", host=True)
@forwards(_encoding)
def pack(x: np.ndarray, *, axis: int = -1, output_type: int = 2, **attributes: Any) -> np.ndarray:
    place_values, _, width = _encoding(**attributes)
    axis, dtype = axis_of(axis, x.ndim), dtype_of(output_type)
    require(x.dtype == U8 and dtype in (U8, U32), f"it packs uint8 into uint8 or uint32, not {x.dtype} into {dtype}")
    groups = _split(np.moveaxis(x, axis, -1), len(place_values)) @ place_values.astype(np.min_scalar_type(2**width - 1))
    return np.moveaxis(_regrouped(groups, width, 8 * dtype.itemsize, dtype), -1, axis)


@op("Unpack", host=True)
@forwards(_encoding)
def unpack(x: np.ndarray, count: np.ndarray, *, axis: int = -1, **attributes: Any) -> np.ndarray:
    place_values, radix, width = _encoding(**attributes)
    axis = axis_of(axis, x.ndim)
    require(x.dtype in (U8, U32), f"its words must be uint8 or uint32, not {x.dtype}")
    codes, word_bits = int(item(count, "count")), 8 * x.itemsize
    require(codes >= 0, f"count must not be negative, but is {codes}")
    group_count = -(-codes // len(place_values))
    words = -(-group_count * width // word_bits)
    require(x.shape[axis] == words, f"{codes} codes take {words} words, not {x.shape[axis]}")
    dtype = np.min_scalar_type(max(2**width - 1, radix))
    groups = _regrouped(np.moveaxis(x, axis, -1), word_bits, width, dtype)
    digits = groups[..., None] // place_values.astype(dtype) % radix
    return np.moveaxis(_joined(digits)[..., :codes].astype(U8), -1, axis)
