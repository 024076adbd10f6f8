"""The fused transformer layers that ONNX Runtime's optimiser and model builders write, in `com.microsoft`."""

from collections.abc import Sequence
from functools import partial

from ..errors import InvalidGraph, Unsupported
from ..plan import guards
from ..plan.contraction import matmul
from ..plan.dtypes import F32, I32, I64
from ..plan.expr import Expr, as_index, below, branch, check, const, from_index, require, select
from ..plan.index import Index
from ..plan.reductions import reduce_axes
from ..plan.tensor import Constant, Tensor, elementwise, stretchable, tabulate
from ..plan.views import concat, full, padded_at, replaced, reshape, section, transpose
from .attention import (
    Stages,
    attend,
    merge_heads,
    one_for_each,
    rotary_embedding,
    split_heads,
    up_to,
    window,
    with_past,
)
from .indexing import gather
from .movement import split_by_attribute, squeeze
from .normalization import layer_normalization, simplified_layer_normalization
from .quantized_products import matmul_integer_to_float
from .registry import op

microsoft = partial(op, domain="com.microsoft")


def _refuse(**settings: object) -> None:
    for name, value in settings.items():
        if isinstance(value, Tensor) or value:
            raise Unsupported(f"{name} is not supported")


def _split(x: Tensor, sizes: Sequence[int], axis: int = -1) -> tuple[Tensor, ...]:
    return split_by_attribute(x, outputs=len(sizes), axis=axis, split=sizes)


def _unstacked(x: Tensor, count: int, axis: int) -> list[Tensor]:
    return [squeeze(part, axes=[axis]) for part in _split(x, [1] * count, axis)]


def _plus(x: Tensor, addend: Tensor | None) -> Tensor:
    return x if addend is None else x + stretchable(addend, x.shape)


def _padding_bias(mask: Tensor, batch: Index, total: Index, penalty: float) -> Tensor:
    """From lengths, from ends followed by starts, or from ones and zeros for each key or each query and key."""
    if mask.rank == 1:
        has_starts = not guards.equal(mask.shape[0], batch)
        limits = one_for_each(mask, batch * (1 + has_starts), "a mask of lengths")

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
    penalty: float,
    scale: float,
    unidirectional: int,
) -> tuple[Stages, Tensor, Tensor]:
    q, new_k, new_v = qkv
    require(new_k.rank == 4, f"keys cannot have shape {guards.show(new_k.shape)}")
    k, v = with_past(new_k, new_v, *past)
    padding = None if mask is None else _padding_bias(mask, q.shape[0], k.shape[2], penalty)
    [earlier] = window(k.shape[2] - new_k.shape[2], right=0)

    def causal(n: Index, i: Index, j: Index) -> Expr:
        """The last query sees every key, even where there are more keys than queries."""
        return earlier(n, i, j) | below(q.shape[2] - 2, i)

    return attend(q, k, v, scale or None, [padding, bias], [causal] if unidirectional else []), k, v


def _attend_to_self(
    projected: Tensor,
    past: Tensor | None,
    mask: Tensor | None,
    bias: Tensor | None,
    sizes: Sequence[int],
    heads: int,
    penalty: float,
    scale: float,
    unidirectional: int,
) -> tuple[Tensor, ...]:
    """`past`, and the present that follows the output, hold keys and values along their first axis."""
    require(projected.rank == 3 and len(sizes) in (0, 3), "it needs an input of rank 3, and sizes for Q, K and V")
    qkv = [split_heads(x, heads) for x in _split(projected, sizes or [guards.fixed(projected.shape[2]) // 3] * 3)]
    earlier = (None, None) if past is None else _unstacked(past, 2, 0)
    stages, k, v = _attend_with_padding(qkv, earlier, mask, bias, penalty, scale, unidirectional)
    present = [concat([reshape(x, (1, *x.shape)) for x in (k, v)], 0)] if k.shape[3] == v.shape[3] else []
    return merge_heads(stages.output), *present


@microsoft("Attention", widen=True)
def attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_length: Tensor | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = -10000,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    rotary_embedding_dim: int = 0,
    scale: float = 0,
    unidirectional: int = 0,
) -> tuple[Tensor, ...]:
    _refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    projected = _plus(matmul(x, weights), bias)
    return _attend_to_self(
        projected, past, mask, attention_bias, qkv_hidden_sizes, num_heads, mask_filter_value, scale, unidirectional
    )


@microsoft("QAttention", widen=True)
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
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = -10000,
    past_present_share_buffer: int = 0,
    scale: float = 0,
    unidirectional: int = 0,
) -> tuple[Tensor, ...]:
    _refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    projected = matmul_integer_to_float(x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    return _attend_to_self(projected, past, mask, None, (), num_heads, mask_filter_value, scale, unidirectional)


@microsoft("MultiHeadAttention", widen=True)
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
    mask_filter_value: float = -10000,
    scale: float = 0,
    unidirectional: int = 0,
) -> tuple[Tensor, ...]:
    _refuse(past_sequence_length=past_length, cache_indirection=cache_indirection)
    qkv = [x for x in (q, k, v) if x is not None]
    if qkv[-1].rank == 5:  # (batch, sequence, heads, those that are packed, size)
        parts = _unstacked(qkv.pop(), 3 - len(qkv), 3)
        qkv += (merge_heads(transpose(part, (0, 2, 1, 3))) for part in parts)
    require(len(qkv) == 3 and qkv[0].rank == 3, "it needs queries, keys and values, separate or packed")
    if bias is not None:  # keys and values that come split into heads already have theirs
        width = guards.fixed(qkv[0].shape[2])
        biases = _split(bias, [width, width, guards.fixed(bias.size) - 2 * width])
        qkv = [x if x.rank == 4 else _plus(x, part) for x, part in zip(qkv, biases, strict=True)]
    qkv = [x if x.rank == 4 else split_heads(x, num_heads) for x in qkv]
    stages, k, v = _attend_with_padding(
        qkv, (past_key, past_value), mask, attention_bias, mask_filter_value, scale, unidirectional
    )
    return merge_heads(stages.output), k, v, stages.masked


def _counting_from(starts: Tensor, length: Index) -> Tensor:
    return tabulate((starts.shape[0], length), lambda n, t: starts[n].cast(I64) + t)


def _cached(new: Tensor, past: Tensor | None, starts: Tensor, capacity: Index) -> Tensor:
    """For each item of the batch: the past up to its start, then what is new, then zeros."""
    fits = past is None or (past.rank == 4 and guards.same_shape(replaced(past.shape, 2), replaced(new.shape, 2)))
    require(fits, f"its cache does not fit keys and values of shape {guards.show(new.shape)}")

    def element(n: Index, head: Index, t: Index, feature: Index) -> Expr:
        fresh = padded_at(new, (n, head, t - as_index(starts[n]), feature), 0)
        if past is None:
            return fresh
        return branch(from_index(t) < starts[n], padded_at(past, (n, head, t, feature), 0), fresh)

    return tabulate(replaced(new.shape, 2, capacity), element)


@microsoft("GroupQueryAttention")
def group_query_attention(
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    last_positions: Tensor,
    total_length: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    positions: Tensor | None = None,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
    *more: Tensor | None,
    kv_num_heads: int,
    num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    local_window_size: int = -1,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0,
    smooth_softmax: int = 0,
    softcap: float = 0,
) -> tuple[Tensor, ...]:
    """A cache may be longer than what it holds: `last_positions` says where each item of the batch ends."""
    if more:
        raise Unsupported("quantised caches, normalisation weights and query_seqlens are not supported")
    if qk_output == 1:
        raise Unsupported("qk_output=1 is not supported")
    require((k is None) == (v is None) and (past_key is None) == (past_value is None), "keys need values beside them")
    require(guards.equal(total_length.size, 1), "total_sequence_length must be one integer")
    require(local_window_size != 0, "local_window_size cannot be 0")
    if k is None or v is None:
        q, k, v = _split(split_heads(q, num_heads + 2 * kv_num_heads), [num_heads, kv_num_heads, kv_num_heads], 1)
    else:
        q, k, v = split_heads(q, num_heads), split_heads(k, kv_num_heads), split_heads(v, kv_num_heads)
    (batch, _, length, _), [total] = q.shape, total_length.sizes()
    if not guards.equal(k.shape[2], length):
        raise Unsupported("keys that differ from the queries in length are not supported")
    stored = 0 if past_key is None or past_key.rank < 3 else past_key.shape[2]
    capacity = stored if guards.less(total, stored) else total
    is_prompt = guards.equal(length, total)
    require(not guards.less(total, length), "total_sequence_length cannot be less than the queries' length")
    ends = one_for_each(last_positions, batch, "seqlens_k") + 1

    def start(end: Expr) -> Expr:
        first = const(0, I64) if is_prompt else end - length
        valid = (first >= 0) & (first <= stored) & (end > 0) & (end <= total)
        return check(first, valid, "seqlens_k does not fit the cache, the queries or total_sequence_length")

    starts = elementwise(start, ends)
    if do_rotary:
        if cos is None or sin is None:
            raise InvalidGraph("do_rotary needs cos_cache and sin_cache")
        if positions is None or is_prompt:
            first = starts if positions is None else gather(reshape(positions, [positions.size]), Constant([0]))
            positions = _counting_from(first, length)
        q, k = (rotary(x, positions, cos, sin, interleaved=rotary_interleaved) for x in (q, k))
    present = _cached(k, past_key, starts, capacity), _cached(v, past_value, starts, capacity)
    if bias is not None and bias.rank == 4 and guards.less(total, bias.shape[3]):
        bias = section(bias, 3, 0, total)
    if sinks is None and smooth_softmax == 1:
        sinks = full([1], 0, q.dtype)
    rules = [up_to(ends), *window(starts, local_window_size - 1, 0 if causal else -1)]
    k, v = (section(x, 2, 0, total) for x in present)
    stages = attend(q, k, v, scale or None, [bias], rules, softcap, sinks)
    return merge_heads(stages.output), *present, *([stages.weights] if qk_output else [])


@microsoft("RotaryEmbedding")
def rotary(
    x: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1,
) -> Tensor:
    """The caches say how much of a head turns. One position alone is that of the first token."""
    require(x.rank in (3, 4) and cos.rank == 2, "it needs an input of rank 3 or 4 and caches of rank 2")
    _refuse(scale=scale != 1)
    width = rotary_embedding_dim or 2 * guards.fixed(cos.shape[1])
    if positions.rank < 2:
        positions = _counting_from(one_for_each(positions, 1, "position_ids of rank 1"), x.shape[-2])
    if guards.less(width // 2, cos.shape[1]) and guards.same_shape(cos.shape, sin.shape):
        cos, sin = (section(cache, 1, 0, width // 2) for cache in (cos, sin))
    heads = num_heads or guards.fixed(x.shape[-1]) // max(width, 1)
    return rotary_embedding(
        x, cos, sin, positions, interleaved=interleaved, num_heads=heads, rotary_embedding_dim=width
    )


@microsoft("EmbedLayerNormalization", widen=True)
def embed_layer_normalization(
    ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    places: Tensor,
    segments: Tensor | None,
    scale: Tensor,
    bias: Tensor,
    mask: Tensor | None = None,
    positions: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Tensor, ...]:
    require(ids.rank == 2, f"input_ids must have rank 2, not shape {guards.show(ids.shape)}")
    positions = tabulate(ids.shape[1:], from_index) if positions is None else positions
    total = _plus(gather(words, ids), gather(places, positions))
    if segment_ids is not None and segments is not None:
        total = _plus(total, gather(segments, segment_ids))
    ones = full(ids.shape, 0, I32) if mask is None else stretchable(mask, ids.shape).equals(1).cast(I32)
    lengths = reduce_axes(ones, "add", [ones.rank - 1], keep=False)
    return layer_normalization(total, scale, bias, epsilon=epsilon)[0], lengths, total


@microsoft("SkipLayerNormalization", widen=True)
def skip_layer_normalization(
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Tensor, ...]:
    total = _plus(_plus(x, skip), bias)
    return *layer_normalization(total, scale, shift, epsilon=epsilon), total


@microsoft("SkipSimplifiedLayerNormalization", widen=True)
def skip_simplified_layer_normalization(
    x: Tensor, skip: Tensor, scale: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> tuple[Tensor, ...]:
    total = _plus(_plus(x, skip), bias)
    y, inverse = simplified_layer_normalization(total, scale, epsilon=epsilon)
    return y, full(inverse.shape, 0, inverse.dtype), inverse, total
