"""Matrix products, convolution and pooling: reductions whose pattern has kernels of its own."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..errors import InvalidArgument, require
from ..symbolic import guards
from ..symbolic.dtypes import F32, HALVES, I16, I32, is_integer
from ..symbolic.expr import Expr, one_type
from ..symbolic.index import Index, hint, product
from .tensor import Constant, Pattern, Tensor, broadcast_shapes, broadcastable, identity, reduce
from .views import pad, pad_end, padded_at, reshape

_FOLDED_TERMS = 1 << 31  # A product of constants, such as projected positions, is folded up to this size.


@dataclass(frozen=True)
class Window:
    """A sliding window. Each field has one entry for each spatial axis; `before` is the padding in front."""

    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: tuple[Index, ...]
    output: tuple[Index, ...]

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    def source(self, position: Sequence[Index], tap: Sequence[Index]) -> list[Index]:
        """Returns the input position that one tap of the window reads for an output position."""
        steps = zip(position, self.strides, self.shift(tap), self.before, strict=True)
        return [p * stride + shift - before for p, stride, shift, before in steps]

    def shift(self, tap: Sequence[Index]) -> list[Index]:
        """Returns how far a tap lies from the first tap."""
        return [step * dilation for step, dilation in zip(tap, self.dilations, strict=True)]

    def reach(self) -> list[Index]:
        """Returns one past the last input position that is read along each axis."""
        return [end + 1 for end in self.source([size - 1 for size in self.output], [size - 1 for size in self.kernel])]

    def stays_inside(self, shape: Sequence[Index]) -> bool:
        """Returns whether no tap falls on padding."""
        return all(before == 0 for before in self.before) and not any(map(guards.less, shape, self.reach()))

    def padding(self, x: Tensor, fill: Expr) -> tuple[Tensor, Window]:
        """Pad `x` (batch, channels, *space) explicitly, and return it with a window that needs no padding."""
        after = [reach - size for reach, size in zip(self.reach(), x.shape[2:], strict=True)]
        return pad(x, (0, 0, *self.before), (0, 0, *after), fill), replace(self, before=(0,) * len(after))


@dataclass(frozen=True, eq=False)
class BlockCodes:
    """Weights that stand for `(code - zero) * scale`, with a scale and a zero point for each block of the depth.

    Each array has a row for each column of the weights. With `coarse`, the other operand may be rounded to 8 bits.
    """

    codes: np.ndarray  # The lowest bits of each byte are its first code.
    scales: np.ndarray
    zeros: np.ndarray
    bits: int
    block: int
    coarse: bool

    @staticmethod
    def suits(block: int) -> bool:
        return block == 16 or block % 32 == 0


@dataclass(frozen=True)
class MatMul(Pattern):
    """If `x` is 8-bit codes, then `weights` is int16 and the depth is a multiple of 4, as in a `Convolution`."""

    weights: Tensor
    blocks: BlockCodes | None = None  # These are the same weights in a smaller form.


@dataclass(frozen=True)
class Convolution(Pattern):
    """`x` is (batch, channels, *space) and `weights` (filters, channels of a group, *kernel). Padding is `fill`."""

    weights: Tensor
    window: Window
    groups: int
    fill: int = 0

    @property
    def is_stencil(self) -> bool:
        return self.weights.dtype == F32 and has_small_groups(self.weights, self.groups)


def has_small_groups(weights: Tensor, groups: int) -> bool:
    """Returns whether each group has as many filters as channels, and fits in the narrowest vector."""
    filters, members = weights.shape[:2]
    return groups > 1 and members in (1, 2, 4) and filters == groups * members


@dataclass(frozen=True)
class Pooling(Pattern):
    window: Window


def _check_types(*operands: Tensor | None) -> None:
    one_type({operand.dtype for operand in operands if operand is not None})


def evaluated(weights: Tensor) -> Tensor:
    """Evaluate constant weights that were too large to fold, since packing needs their values while compiling."""
    return Constant(weights.value()) if weights.is_constant else weights


def _term(a: Expr, b: Expr) -> Expr:
    return a.cast(I32) * b.cast(I32) if b.dtype == I16 != a.dtype else a.cast(b.dtype) * b


def _has_kernels(x: Tensor, weights: Tensor) -> bool:
    return weights.dtype == F32 or weights.dtype != x.dtype


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """Returns `a @ b`, with NumPy's rules for vectors and broadcasting."""
    _check_types(a, b)
    if a.dtype in HALVES:
        return matmul(a.widened(), b.widened()).narrowed(a.dtype)
    return as_matrices(multiply, a, b)


def as_matrices(product: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor) -> Tensor:
    """Apply `product`, which takes matrices, to operands that may be vectors."""
    if not (a.rank and b.rank and guards.equal(a.shape[-1], b.shape[max(b.rank - 2, 0)])):
        raise InvalidArgument(f"cannot multiply matrices of shapes {guards.show(a.shape)} and {guards.show(b.shape)}")
    if a.rank == 1:
        y = as_matrices(product, reshape(a, (1, *a.shape)), b)
        return reshape(y, y.shape[1:] if b.rank == 1 else (*y.shape[:-2], y.shape[-1]))
    if b.rank == 1:
        return reshape(product(a, reshape(b, (*b.shape, 1))), a.shape[:-1])
    return product(a, b)


def multiply(a: Tensor, b: Tensor, blocks: BlockCodes | None = None) -> Tensor:
    """Returns the product of matrices whose inner sizes are known to agree."""
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = broadcastable(a, batch + a.shape[-2:]), broadcastable(b, batch + b.shape[-2:])
    b = b if blocks else evaluated(b)
    depth = b.shape[-2] if isinstance(b.shape[-2], int) else a.shape[-1]
    if isinstance(a, Constant) and isinstance(b, Constant) and a.dtype == b.dtype == F32:
        size = hint(product((*batch, a.shape[-2], b.shape[-1])))
        if size <= 4 * (a.array.size + b.array.size) and size * hint(depth) <= _FOLDED_TERMS:
            with np.errstate(all="ignore"):
                return Constant(a.array @ b.array)

    def term(i: list[Index], k: list[Index]) -> Expr:
        return _term(a.broadcast_at([*i[:-1], *k]), b.broadcast_at([*i[:-2], *k, i[-1]]))

    # Packing pays only if it is done once or serves several rows. Otherwise the general reduction reads in place.
    one_row = not b.is_constant and guards.equal(a.shape[-2], 1) and (b.rank > 2 or a.rank == 2)
    pattern = MatMul(a, b, blocks) if _has_kernels(a, b) and b.shape[-1] != 1 and not one_row else None
    return reduce((*batch, a.shape[-2], b.shape[-1]), [depth], "add", term, pattern=pattern)


def multiply_blocks(a: Tensor, b: Tensor, blocks: BlockCodes) -> Tensor:
    """Multiply float32 `a` by the constant matrix `b`. `blocks` holds `b`, padded to a whole number of blocks."""

    def product(a: Tensor, b: Tensor) -> Tensor:
        a, missing = reshape(a, (*a.shape[:-1], b.shape[0])), -b.shape[0] % blocks.block
        return multiply(pad_end(a, -1, missing), pad_end(b, 0, missing), blocks)

    return as_matrices(product, a, b)


def convolve(x: Tensor, weights: Tensor, bias: Tensor | None, window: Window, groups: int = 1) -> Tensor:
    _check_types(x, weights, bias)
    if x.dtype in HALVES:
        bias = None if bias is None else bias.widened()
        return convolve(x.widened(), weights.widened(), bias, window, groups).narrowed(x.dtype)
    if x.unpadded and x.unpadded[0].shape[:2] == x.shape[:2]:  # The window can do that padding itself.
        x, zeros = x.unpadded
        window = replace(window, before=tuple(a + b for a, b in zip(window.before, zeros[2:], strict=True)))
    return correlate(*conformed(x, weights, bias, groups), bias, window, groups)


def conformed(x: Tensor, weights: Tensor, bias: Tensor | None, groups: int) -> tuple[Tensor, Tensor]:
    """Check a convolution's operands, and return the input and the weights, with channel and kernel sizes fixed."""
    weights = evaluated(reshape(weights, [guards.fixed(size) for size in weights.shape]))
    filters, depth = map(hint, weights.shape[:2])
    if groups < 1 or filters % groups or not guards.equal(x.shape[1], depth * groups):
        subject = f"weights of shape {guards.show(weights.shape)} in {groups} groups"
        raise InvalidArgument(f"{subject} do not fit an input of shape {guards.show(x.shape)}")
    require(bias is None or guards.same_shape(bias.shape, [filters]), f"the bias must have shape [{filters}]")
    return reshape(x, (x.shape[0], depth * groups, *x.shape[2:])), weights


def correlate(x: Tensor, weights: Tensor, bias: Tensor | None, window: Window, groups: int, fill: int = 0) -> Tensor:
    """Returns the convolution of operands that `conformed` has returned."""
    filters, depth = map(hint, weights.shape[:2])

    def term(i: list[Index], r: list[Index]) -> Expr:
        channel = i[1] // max(filters // groups, 1) * depth + r[0]
        return _term(padded_at(x, [i[0], channel, *window.source(i[2:], r[1:])], fill), weights[[i[1], *r]])

    pattern = Convolution(x, weights, window, groups, fill) if _has_kernels(x, weights) and 0 not in x.shape else None
    start = None if bias is None else lambda i: bias[i[1]]
    return reduce((x.shape[0], filters, *window.output), (depth, *window.kernel), "add", term, start, pattern)


def pool(x: Tensor, combine: str, window: Window) -> Tensor:
    """Combine each window of (batch, channels, *space) by add or max. Padding takes no part."""
    if x.dtype in HALVES:
        return pool(x.widened(), combine, window).narrowed(x.dtype)
    wide = [axis for axis, size in enumerate(window.kernel) if size > 1]
    if len(wide) > 1 and window.taps > 12 * math.prod(window.strides):
        return _pool_by_axes(x, combine, window)

    def term(i: list[Index], tap: list[Index]) -> Expr:
        return padded_at(x, [*i[:2], *window.source(i[2:], tap)], identity(combine, x.dtype))

    pattern = None
    has_kernel = x.dtype == F32 or (is_integer(x.dtype) and x.dtype.itemsize < 4)
    if has_kernel and hint(x.shape[1]) >= 4 and 0 not in x.shape:
        x = reshape(x, (x.shape[0], guards.fixed(x.shape[1]), *x.shape[2:]))
        pattern = Pooling(x, window)
    return reduce((*x.shape[:2], *window.output), window.kernel, combine, term, pattern=pattern)


def _pool_by_axes(x: Tensor, combine: str, window: Window) -> Tensor:
    """Pool one axis at a time, so that a large window costs the sum of its sides instead of their product."""
    for axis in range(len(window.kernel)):
        rows = zip(window.kernel, window.strides, window.dilations, window.before, window.output, strict=True)
        only = [row if other == axis else (1, 1, 1, 0, x.shape[2 + other]) for other, row in enumerate(rows)]
        x = pool(x, combine, Window(*zip(*only, strict=True)))
    return x
