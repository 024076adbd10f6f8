"""DequantizePacked: the block formats of GGUF files.

A format is a record type for one block, and a function from an array of blocks to one row of values for each.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from ...errors import Unsupported, require
from ...graph.tensors import dtype_of
from ...symbolic.dtypes import F32, I8, U8, is_float
from ..registry import op

type Decoder = Callable[[np.ndarray], np.ndarray]

_HALF = "<f2", (1,)
_NONLINEAR = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], I8)
_DOUBLED_FLOAT4 = (np.arange(16, dtype=U8).view(ml_dtypes.float4_e2m1fn).astype(F32) * 2).astype(I8)


class Format(NamedTuple):
    elements: int
    record: np.dtype
    decode: Decoder


FORMATS: dict[str, Format] = {}


def _register(name: str, elements: int, decode: Decoder, fields: Mapping[str, Any]) -> None:
    """A field is a count of bytes, or a NumPy type with a shape."""
    record = np.dtype([(field, (U8, (spec,)) if isinstance(spec, int) else spec) for field, spec in fields.items()])
    FORMATS[f"gguf:{name}"] = Format(elements, record, decode)


def _format(elements: int, **fields: Any) -> Callable[[Decoder], None]:
    """Register a decoder under its name."""
    return lambda decode: _register(decode.__name__, elements, decode, fields)


def _planes(octets: np.ndarray, bits: int, run: int) -> np.ndarray:
    """Unpack fields of `bits` bits. Each `run` of bytes gives all its lowest fields, then the next ones, and so on."""
    shifts = np.arange(0, 8, bits, dtype=U8)[:, None]
    fields = (octets.reshape(len(octets), -1, 1, run) >> shifts) & ((1 << bits) - 1)
    return fields.reshape(len(octets), -1).view(I8)


def _scaled(codes: np.ndarray, scales: np.ndarray, offsets: np.ndarray | None = None) -> np.ndarray:
    """Apply a block's scales and offsets, each to an equal run of its codes."""
    values = codes.reshape(*scales.shape, -1) * scales.astype(F32)[..., None]
    return values if offsets is None else values + offsets[..., None]


def _single_scale(name: str, elements: int, unpack: Decoder, **fields: Any) -> None:
    """Register a format whose block has one scale, and perhaps one offset, for all the codes that `unpack` gives."""

    def decode(b: np.ndarray) -> np.ndarray:
        return _scaled(unpack(b), b["scale"], b["offset"] if "offset" in fields else None)

    _register(name, elements, decode, fields)


def _five_bit(b: np.ndarray) -> np.ndarray:
    return _planes(b["low"], 4, 16) + 16 * _planes(b["high"], 1, 1)


_single_scale("q1_0", 128, lambda b: _planes(b["codes"], 1, 1) * 2 - 1, scale=_HALF, codes=16)
_single_scale("q2_0", 64, lambda b: _planes(b["codes"], 2, 1) - 1, scale=_HALF, codes=16)
_single_scale("q4_0", 32, lambda b: _planes(b["codes"], 4, 16) - 8, scale=_HALF, codes=16)
_single_scale("q4_1", 32, lambda b: _planes(b["codes"], 4, 16), scale=_HALF, offset=_HALF, codes=16)
_single_scale("q5_0", 32, lambda b: _five_bit(b) - 16, scale=_HALF, high=4, low=16)
_single_scale("q5_1", 32, _five_bit, scale=_HALF, offset=_HALF, high=4, low=16)
_single_scale("q8_0", 32, lambda b: b["codes"], scale=_HALF, codes=(I8, 32))
_single_scale("q8_1", 32, lambda b: b["codes"], scale=_HALF, total=_HALF, codes=(I8, 32))
_single_scale("q8_k", 256, lambda b: b["codes"], scale=("<f4", (1,)), codes=(I8, 256), totals=32)
_single_scale("iq4_nl", 32, lambda b: _NONLINEAR[_planes(b["codes"], 4, 16)], scale=_HALF, codes=16)
_single_scale("tq2_0", 256, lambda b: _planes(b["codes"], 2, 32) - 1, codes=64, scale=_HALF)


def _scaled_twice(
    b: np.ndarray, codes: np.ndarray, factors: np.ndarray, floors: np.ndarray | None = None
) -> np.ndarray:
    """Decode a super-block, whose runs have small integers that multiply the block's scale and its minimum."""
    return _scaled(
        codes, b["scale"].astype(F32) * factors, None if floors is None else -b["floor"].astype(F32) * floors
    )


@_format(256, factors=16, codes=64, scale=_HALF, floor=_HALF)
def q2_k(b: np.ndarray) -> np.ndarray:
    return _scaled_twice(b, _planes(b["codes"], 2, 32), b["factors"] & 15, b["factors"] >> 4)


@_format(256, high=32, low=64, factors_low=8, factors_high=4, scale=_HALF)
def q3_k(b: np.ndarray) -> np.ndarray:
    factors = _planes(b["factors_low"], 4, 8) + 16 * _planes(b["factors_high"], 2, 4) - 32
    return _scaled_twice(b, _planes(b["low"], 2, 32) + 4 * _planes(b["high"], 1, 32) - 4, factors)


def _six_bit(first: np.ndarray, nibbles: np.ndarray) -> np.ndarray:
    """Unpack eight 6-bit numbers: four from the low bits of `first`, and four from its top bits and `nibbles`."""
    return np.hstack([first & 63, nibbles + 16 * (first >> 6)])


def _with_floors(b: np.ndarray, codes: np.ndarray) -> np.ndarray:
    return _scaled_twice(b, codes, _six_bit(b["factors"], b["rest"] & 15), _six_bit(b["floors"], b["rest"] >> 4))


@_format(256, scale=_HALF, floor=_HALF, factors=4, floors=4, rest=4, codes=128)
def q4_k(b: np.ndarray) -> np.ndarray:
    return _with_floors(b, _planes(b["codes"], 4, 32))


@_format(256, scale=_HALF, floor=_HALF, factors=4, floors=4, rest=4, high=32, low=128)
def q5_k(b: np.ndarray) -> np.ndarray:
    return _with_floors(b, _planes(b["low"], 4, 32) + 16 * _planes(b["high"], 1, 32))


@_format(256, low=128, high=64, factors=(I8, 16), scale=_HALF)
def q6_k(b: np.ndarray) -> np.ndarray:
    return _scaled_twice(b, _planes(b["low"], 4, 64) + 16 * _planes(b["high"], 2, 32) - 32, b["factors"])


@_format(256, scale=_HALF, factors_high=2, factors_low=4, codes=128)
def iq4_xs(b: np.ndarray) -> np.ndarray:
    factors = _planes(b["factors_low"], 4, 1) + 16 * _planes(b["factors_high"], 2, 1) - 32
    return _scaled_twice(b, _NONLINEAR[_planes(b["codes"], 4, 16)], factors)


def _trits(octets: np.ndarray, count: int) -> np.ndarray:
    """Each byte is a fraction of 256 whose first digits in base 3 are the codes."""
    shifted = octets[:, None] * 3 ** np.arange(count, dtype=U8)[:, None]  # wraps, which drops the earlier digits
    return (shifted.astype(np.int16) * 3 >> 8).reshape(len(octets), -1)


@_format(256, first=32, second=16, third=4, scale=_HALF)
def tq1_0(b: np.ndarray) -> np.ndarray:
    return _scaled(np.hstack([_trits(b["first"], 5), _trits(b["second"], 5), _trits(b["third"], 4)]) - 1, b["scale"])


@_format(32, exponent=1, codes=16)
def mxfp4(b: np.ndarray) -> np.ndarray:
    halved = np.ldexp(np.float32(1), b["exponent"].astype(np.int32) - 128)
    return _scaled(_DOUBLED_FLOAT4[_planes(b["codes"], 4, 16)], halved)


@_format(64, scales=4, codes=32)
def nvfp4(b: np.ndarray) -> np.ndarray:
    # The scales are E4M3 without its sign and without NaN: 0x7F is zero, and 0xFF continues the series.
    sizes = np.nan_to_num((b["scales"] & 0x7F).view(ml_dtypes.float8_e4m3fn).astype(F32), nan=480)
    return _scaled(_DOUBLED_FLOAT4[_planes(b["codes"], 4, 8)], np.where(b["scales"] == 0x7F, 0, sizes / 2))


@op("DequantizePacked", host=True)
def dequantize_packed(x: np.ndarray, *, format: str, shape: Sequence[int], output_dtype: int = 1) -> np.ndarray:  # noqa: A002
    if format not in FORMATS:
        raise Unsupported(f"the format {format!r} is not supported; these are: {', '.join(sorted(FORMATS))}")
    (elements, record, decode), dtype = FORMATS[format], dtype_of(output_dtype)
    require(is_float(dtype), f"its output must be of a float type, not {dtype}")
    require(
        len(shape) > 0 and min(shape) >= 0 and shape[-1] % elements == 0,
        f"the rows of the shape {list(shape)} are not whole blocks of {elements}",
    )
    size = math.prod(shape) // elements * record.itemsize
    require(
        x.dtype == U8 and x.shape == (size,), f"its input must be {size} bytes, not {x.dtype} of shape {list(x.shape)}"
    )
    return decode(np.ascontiguousarray(x).view(record)).reshape(shape).astype(dtype) if size else np.empty(shape, dtype)
