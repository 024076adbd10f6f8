"""The attention layers that ONNX Runtime's optimiser writes, in `com.microsoft`."""

from collections.abc import Sequence
from typing import Any

from ...errors import Unsupported, require
from ...symbolic import guards
from ...symbolic.dtypes import F32, I32
from ...symbolic.expr import Expr, below, const, from_index, select
from ...symbolic.index import Index
from ...tensors.contraction import matmul
from ...tensors.tensor import Tensor, elementwise, tabulate
from ...tensors.views import concat, reshape, transpose
from ..array.movement import squeeze
from ..operands import plus
from ..quantized.products import matmul_integer_to_float
from ..registry import forwards
from .microsoft import microsoft, refuse, split_into
from .standard import Stages, attend, integer_vector, merge_heads, split_heads, window, with_past


def _unstacked(x: Tensor, count: int, axis: int) -> list[Tensor]:
    return [squeeze(part, axes=[axis]) for part in split_into(x, [1] * count, axis)]


def _padding_bias(mask: Tensor, batch: Index, total: Index, penalty: float) -> Tensor:
    """Returns a bias for the scores. `mask` holds lengths, ends then starts, or a flag for each key or each score."""
    if mask.rank == 1:
        has_starts = not guards.equal(mask.shape[0], batch)
        limits = integer_vector(mask, batch * (1 + has_starts), "a mask of lengths")

        def kept(n: Index, j: Index) -> Expr:
            before_end = from_index(j) < limits[n]
            return before_end & (from_index(j) >= limits[batch + n]) if has_starts else before_end

        mask = tabulate((batch, total), kept).cast(I32)
    if mask.rank not in (2, 3):
        raise Unsupported(f"a mask of rank {mask.rank} is not supported")
    bias = elementwise(lambda entry: select(entry > 0, const(0, F32), penalty), mask)
    return reshape(bias, (mask.shape[0], *(1,) * (4 - mask.rank), *mask.shape[1:]))


def _attend_with_padding(
    qkv: Sequence[Tensor],
    past: Sequence[Tensor | None],
    mask: Tensor | None,
    bias: Tensor | None,
    *,
    mask_filter_value: float = -10000,
    scale: float = 0,
    unidirectional: int = 0,
) -> tuple[Stages, Tensor, Tensor]:
    q, new_k, new_v = qkv
    require(new_k.rank == 4, f"keys cannot have shape {guards.show(new_k.shape)}")
    k, v = with_past(new_k, new_v, *past)
    padding = None if mask is None else _padding_bias(mask, q.shape[0], k.shape[2], mask_filter_value)
    [earlier] = window(k.shape[2] - new_k.shape[2], right=0)

    def causal(n: Index, i: Index, j: Index) -> Expr:
        """The last query sees every key, even where there are more keys than queries."""
        return earlier(n, i, j) | below(q.shape[2] - 2, i)

    return attend(q, k, v, scale or None, [padding, bias], [causal] if unidirectional else []), k, v


@forwards(_attend_with_padding)
def _attend_to_self(
    projected: Tensor,
    past: Tensor | None,
    mask: Tensor | None,
    bias: Tensor | None,
    sizes: Sequence[int],
    *,
    num_heads: int,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    """`past` and the returned present stack the keys and the values along their first axis."""
    refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    require(projected.rank == 3 and len(sizes) in (0, 3), "it needs an input of rank 3, and sizes for Q, K and V")
    sizes = sizes or [guards.fixed(projected.shape[2]) // 3] * 3
    qkv = [split_heads(x, num_heads) for x in split_into(projected, sizes)]
    earlier = (None, None) if past is None else _unstacked(past, 2, 0)
    stages, k, v = _attend_with_padding(qkv, earlier, mask, bias, **attributes)
    present = [concat([reshape(x, (1, *x.shape)) for x in (k, v)], 0)] if k.shape[3] == v.shape[3] else []
    return merge_heads(stages.output), *present


@microsoft("Attention", widen=True)
@forwards(_attend_to_self)
def attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_length: Tensor | None = None,
    *,
    qkv_hidden_sizes: Sequence[int] = (),
    rotary_embedding_dim: int = 0,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    return _attend_to_self(plus(matmul(x, weights), bias), past, mask, attention_bias, qkv_hidden_sizes, **attributes)


@microsoft("QAttention", widen=True)
@forwards(_attend_to_self)
def quantized_attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    mask: Tensor | None = None,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    past: Tensor | None = None,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    projected = matmul_integer_to_float(x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    return _attend_to_self(projected, past, mask, None, (), **attributes)


@microsoft("MultiHeadAttention", widen=True)
@forwards(_attend_with_padding)
def multi_head_attention(
    q: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    past_length: Tensor | None = None,
    cache_indirection: Tensor | None = None,
    *,
    num_heads: int,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    refuse(past_sequence_length=past_length, cache_indirection=cache_indirection)
    qkv = [x for x in (q, k, v) if x is not None]
    if qkv[-1].rank == 5:  # (batch, sequence, heads, those that are packed, size)
        parts = _unstacked(qkv.pop(), 3 - len(qkv), 3)
        qkv += (merge_heads(transpose(part, (0, 2, 1, 3))) for part in parts)
    require(len(qkv) == 3 and qkv[0].rank == 3, "it needs queries, keys and values, separate or packed")
    if bias is not None:  # keys and values that come split into heads already have theirs
        width = guards.fixed(qkv[0].shape[2])
        biases = split_into(bias, [width, width, guards.fixed(bias.size) - 2 * width])
        qkv = [x if x.rank == 4 else plus(x, part) for x, part in zip(qkv, biases, strict=True)]
    qkv = [x if x.rank == 4 else split_heads(x, num_heads) for x in qkv]
    stages, k, v = _attend_with_padding(qkv, (past_key, past_value), mask, attention_bias, **attributes)
    return merge_heads(stages.output), k, v, stages.masked
