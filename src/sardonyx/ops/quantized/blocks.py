"""MatMulNBits: a float matrix times weights of a few bits, with a scale for each block of depth."""

import numpy as np

from ...errors import Unsupported, require
from ...symbolic import guards
from ...symbolic.dtypes import F32, U8
from ...symbolic.expr import Expr, from_index
from ...symbolic.index import Axis, Index, ceil_div
from ...tensors.contraction import BlockCodes, matmul, multiply_blocks
from ...tensors.tensor import Map, Tensor, tabulate
from ...tensors.views import full, reshape
from ..array.indexing import read_at
from ..operands import plus
from ..registry import op

_INT8_ACTIVATIONS = 4  # This accuracy_level allows the input to be rounded to int8.


def _field(packed: Tensor, bits: int, row: Index, number: Index) -> Expr:
    """Read one field of `bits` bits from a row of bytes, lowest bits first."""
    each = 8 // bits
    return (packed[row, number // each] >> from_index(number % each * bits, U8)) & ((1 << bits) - 1)


def _zeros(given: Tensor | None, bits: int, columns: int, blocks: int) -> Tensor:
    if given is None:
        return full((columns, blocks), 1 << (bits - 1), U8)
    if given.dtype != U8:
        return reshape(given, (columns, blocks))
    packed = reshape(given, (columns, ceil_div(blocks * bits, 8)))
    return tabulate((columns, blocks), lambda n, block: _field(packed, bits, n, block))


@op("MatMulNBits", domain="com.microsoft", widen=True)
def matmul_n_bits(
    a: Tensor,
    packed: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Tensor:
    if bits not in (2, 4, 8) or weight_prepacked:
        raise Unsupported("only weights of 2, 4 or 8 bits that are not prepacked are supported")
    require(block_size > 0 and block_size * bits % 8 == 0, f"a block of {block_size} weights does not fill whole bytes")
    require(packed.dtype == U8, f"its weights must be packed in uint8, not {packed.dtype}")
    if guards.equal(packed.size, 0):  # Empty weights stand for an omitted projection.
        return plus(full((*a.shape[:-1], N), 0, a.dtype), bias)

    blocks = -(-K // block_size)
    codes, scales = reshape(packed, (N, blocks * block_size * bits // 8)), reshape(scales, (N, blocks))
    zeros = _zeros(zero_points, bits, N, blocks)
    require(groups is None or (groups.rank == 1 and not guards.less(groups.size, K)), f"g_idx needs {K} elements")
    require(
        a.rank > 0 and guards.equal(a.shape[-1], K),
        f"its input must have {K} columns, not the shape {guards.show(a.shape)}",
    )

    def weight(k: Index, n: Index) -> Expr:
        if groups is None:
            zero, scale = zeros[n, k // block_size], scales[n, k // block_size]
        else:
            zero, scale = (read_at(table, (n, groups[k]), "a g_idx is out of range") for table in (zeros, scales))
        return (_field(codes, bits, n, k).cast(a.dtype) - zero.cast(a.dtype)) * scale

    known = all(x.is_constant for x in (codes, scales, zeros)) and a.dtype == scales.dtype == F32
    if known and groups is None and BlockCodes.suits(block_size):
        scale_table, zero_table = (np.ascontiguousarray(x.value(), F32) for x in (scales, zeros))
        coarse = accuracy_level == _INT8_ACTIVATIONS
        small = BlockCodes(codes.value(), scale_table, zero_table, bits, block_size, coarse)
        axes = Axis(K), Axis(N)
        y = multiply_blocks(a, Map(axes, weight(*axes)), small)  # `tabulate` would expand small weights
    else:
        y = matmul(a, tabulate((K, N), weight))
    return plus(y, bias)
