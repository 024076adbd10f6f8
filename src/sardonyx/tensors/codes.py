"""Products of 8-bit codes, summed exactly in int32, and the real tensors that codes stand for.

Weights arrive as int16, with their zero point already subtracted. The input's codes are read unchanged, and its zero
point times the sum of the weights is subtracted from the result.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..runtime.system.mapping import stowed
from ..symbolic import guards
from ..symbolic.dtypes import F32, I8, I16, I32, U8
from ..symbolic.expr import Expr
from ..symbolic.index import Axis, Index, hint, product
from ..symbolic.substitute import Substitution
from .contraction import BlockCodes, Window, as_matrices, conformed, correlate, evaluated, has_small_groups, multiply
from .reductions import reduce_axes
from .tensor import Constant, Map, Tensor, points, tabulate
from .views import pad_end, reshape, transpose

BYTES = U8, I8
_WORD = 4  # Dot-product instructions multiply this many codes in each lane.
_EXACT_IN_FLOATS = 1 << 24
_LARGEST_BIAS = 2**31 - _EXACT_IN_FLOATS
_LARGEST_TERM = 255**2
_FOLDED = 1 << 16  # Decoded constants of up to this many elements are folded.


@dataclass(frozen=True)
class Coded:
    """The tensor `(codes - zero) * scale`, where `zero` and `scale` broadcast. With no `zero`, the codes are sums."""

    codes: Tensor
    scale: Tensor
    zero: Tensor | None = None
    blocks: Callable[[], BlockCodes] | None = None  # This packs them as weights for a float product.

    def real(self) -> Tensor:
        """Returns the decoded tensor. Large weights stay unevaluated, since their users may need only the codes."""
        axes = [Axis(size) for size in self.codes.shape]
        at = points(axes)
        steps = self.codes[at] if self.zero is None else self.codes[at].cast(I32) - self.zero.broadcast_at(at).cast(I32)
        lazy = Map(axes, steps.cast(F32) * self.scale.broadcast_at(at))
        result = Constant(lazy.value()) if lazy.is_constant and hint(lazy.size) <= _FOLDED else lazy
        result.encoded = self
        return result

    @property
    def is_uniform_bytes(self) -> bool:
        return self.codes.dtype in BYTES and self.zero is not None and self.scale.rank == self.zero.rank == 0

    def varies_only_along(self, axis: int) -> bool:
        """Returns whether the codes are bytes whose scale and zero vary along no axis but the negative `axis`."""
        if self.codes.dtype not in BYTES or self.zero is None:
            return False
        return all(size == 1 or n == axis for x in (self.scale, self.zero) for n, size in enumerate(x.shape, -x.rank))

    def transposed(self) -> Coded:
        """Returns the transpose of a coded matrix."""

        def turned(x: Tensor) -> Tensor:
            return transpose(reshape(x, (1, *x.shape)[-2:]), (1, 0)) if x.rank else x

        return Coded(turned(self.codes), turned(self.scale), None if self.zero is None else turned(self.zero))


def coded(x: Tensor, reach: int = 8) -> Coded | None:
    """Returns the codes that `x` was decoded from, if any. It looks through up to `reach` views of them."""
    if isinstance(x.encoded, Coded):
        return x.encoded
    if not reach or x.slot is not None or type(x) is not Map or x.body.op != "load" or len(x.sources) > 1:
        return None
    source = coded(x.sources[0], reach - 1)
    if source is None or not source.is_uniform_bytes:
        return None

    def moved(*indices: Index) -> Expr:
        substitution = Substitution(dict(zip(x.axes, indices, strict=True)))
        return source.codes[[substitution.index(i) for i in x.body.indices]]

    return Coded(tabulate(x.shape, moved), source.scale, source.zero)


def centred_weights(codes: Tensor, zero: Tensor | None) -> Tensor:
    if codes.is_constant and (zero is None or zero.is_constant):
        return Constant(np.subtract(codes.value(), 0 if zero is None else zero.value(), dtype=I16))
    return codes.cast(I16) if zero is None else codes.cast(I16) - zero.cast(I16)


def _padded_to_words(x: Tensor, axis: int) -> Tensor:
    return pad_end(x, axis, -x.shape[axis] % _WORD)


def _weight_sums(weights: Tensor, axes: tuple[int, ...], keep: bool) -> Tensor:
    if weights.is_constant:
        totals = weights.value().sum(axes, I32, keepdims=True)
        return Constant(totals if keep else totals.squeeze(axes))
    return reduce_axes(weights.cast(I32), "add", axes, keep)


def _largest(constant: Tensor) -> int:
    return int(np.abs(constant.value(), dtype=np.int64).max(initial=0))


def _fits_int32(terms: Index, start: int = 0) -> bool:
    return guards.less(terms, ((1 << 31) - start) // _LARGEST_TERM)


def _is_zero(zero: Tensor | None) -> bool:
    return zero is None or (zero.is_constant and not zero.value().any())


def matmul_codes(a: Tensor, zero: Tensor | None, weights: Tensor) -> Tensor:
    """Returns `(a - zero) @ weights`, where `zero` has one value, or one for each row."""

    def of_matrices(a: Tensor, b: Tensor) -> Tensor:
        if isinstance(b.shape[-2], int):
            a = reshape(a, (*a.shape[:-1], b.shape[-2]))
        sums = multiply(_padded_to_words(a, -1), _padded_to_words(b, -2))
        return sums if zero is None or _is_zero(zero) else sums - zero.cast(I32) * _weight_sums(b, (b.rank - 2,), True)

    return as_matrices(of_matrices, a, weights)


def convolve_codes(
    x: Tensor, zero: Tensor | None, weights: Tensor, bias: Tensor | None, window: Window, groups: int
) -> Tensor:
    """Convolve `x - zero`. The sums are int32 or float32, and exact unless a huge bias makes a float32 round."""
    x, weights = conformed(x, weights, bias, groups)
    filters, depth = map(hint, weights.shape[:2])
    fill, inner = 0, tuple(range(1, weights.rank))
    if zero is not None and not _is_zero(zero):
        excess = zero.cast(I32) * _weight_sums(weights, inner, False)
        bias = -excess if bias is None else bias - excess
        if zero.is_constant:
            fill = int(zero.value())
        elif not window.stays_inside(x.shape[2:]):
            x, window = window.padding(x, zero[()])

    room = _EXACT_IN_FLOATS - _LARGEST_TERM * depth * window.taps
    if has_small_groups(weights, groups) and room > 0:  # This becomes a stencil, which sums in floats.
        weights = evaluated(weights.cast(F32))
        if bias is None or (bias.is_constant and _largest(bias) < room):
            return correlate(x, weights, None if bias is None else bias.cast(F32), window, groups, fill)
        by_filter = filters, *[1] * len(window.kernel)
        if bias.is_constant and _largest(bias) < _LARGEST_BIAS and room > 0xFF:  # Only the last sum rounds.
            sums = correlate(x, weights, (bias & 0xFF).cast(F32), window, groups, fill)
            return sums + reshape((bias & ~0xFF).cast(F32), by_filter)
        return correlate(x, weights, None, window, groups, fill).cast(I32) + reshape(bias, by_filter)
    if depth % _WORD:
        batch, _, *space = x.shape
        x = _padded_to_words(reshape(x, (batch, groups, depth, *space)), 2)
        weights = evaluated(_padded_to_words(weights, 1))
        x = reshape(x, (batch, groups * x.shape[2], *space))
    return correlate(x, weights, bias, window, groups, fill)


def _with_bias(sums: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    y = Coded(sums, scale).real()
    return y if bias is None else y + bias


def _integer_bias(bias: Tensor | None, scale: Tensor, terms: Index) -> Tensor | None:
    """Returns the codes of a bias that has the sums' `scale`, unless adding them to the sums could overflow."""
    known = None if bias is None else coded(bias, reach=0)
    if known is None or known.codes.dtype != I32 or known.codes.rank != 1 or not _is_zero(known.zero):
        return None
    if not (known.scale.is_constant and scale.is_constant):
        return None
    if known.codes.is_constant and not _fits_int32(terms, _largest(known.codes)):
        return None
    own, wanted = known.scale.value().ravel(), scale.value().ravel()
    fits = own.size == wanted.size or 1 in (own.size, wanted.size)
    return known.codes if fits and np.allclose(own, wanted, rtol=1e-6, atol=0) else None


def decoded_matmul(a: Coded | None, b: Coded | None, bias: Tensor | None = None) -> Tensor | None:
    """Multiply two quantised tensors by their codes, or return None if the scales cannot leave the sums."""
    if a is None or b is None or not (a.is_uniform_bytes and b.varies_only_along(-1)):
        return None
    if min(a.codes.rank, b.codes.rank) < 2 or not _fits_int32(b.codes.shape[-2]):
        return None
    sums, scale = matmul_codes(a.codes, a.zero, centred_weights(b.codes, b.zero)), a.scale * b.scale
    whole = _integer_bias(bias, scale, b.codes.shape[-2])
    return _with_bias(sums, scale, bias) if whole is None else _with_bias(sums + whole, scale, None)


def decoded_convolution(
    x: Coded | None, weights: Coded | None, bias: Tensor | None, window: Window, groups: int
) -> Tensor | None:
    """Convolve two quantised tensors by their codes, or return None if the scales cannot leave the sums."""
    if x is None or weights is None or not (x.is_uniform_bytes and weights.varies_only_along(-weights.codes.rank)):
        return None
    terms = product(weights.codes.shape[1:])
    if not _fits_int32(terms) or (bias is not None and bias.dtype != F32):
        return None
    conformed(x.codes, weights.codes, bias, groups)
    per_filter = [1] * len(window.kernel)
    scale = x.scale * reshape(weights.scale, (weights.scale.size, *per_filter))
    whole = _integer_bias(bias, scale, terms)
    sums = convolve_codes(x.codes, x.zero, centred_weights(weights.codes, weights.zero), whole, window, groups)
    rest = None if bias is None or whole is not None else reshape(bias, (*bias.shape, *per_filter))
    return _with_bias(sums, scale, rest)


def in_blocks(codes: np.ndarray, scales: np.ndarray, zeros: np.ndarray, bits: int, block: int) -> BlockCodes:
    """Pack (depth, columns) `codes`. `scales` and `zeros` have one value, one row, or a row for each block."""
    depth, columns = codes.shape
    half = 1 << (bits - 1) if codes.dtype == I8 else 0  # The packed fields are unsigned.
    fields = np.pad((codes.T.view(U8) + U8.type(half)), [(0, 0), (0, -depth % block)])
    packed = np.ascontiguousarray(fields if bits == 8 else fields[:, ::2] | fields[:, 1::2] << 4)

    def by_column(table: np.ndarray) -> np.ndarray:
        rows = np.broadcast_to(table.reshape(-1, min(table.size, columns)), (-(-depth // block), columns))
        return np.ascontiguousarray(rows.T, F32)

    return BlockCodes(stowed(packed), by_column(scales), by_column(zeros) + half, bits, block, coarse=False)
