"""The layers of `com.microsoft` that decoders are built from: GroupQueryAttention and its rotary embedding."""

from ...errors import InvalidGraph, Unsupported, require
from ...symbolic import guards
from ...symbolic.dtypes import I64
from ...symbolic.expr import Expr, as_index, branch, check, const, from_index
from ...symbolic.index import Index
from ...tensors.tensor import Constant, Tensor, elementwise, tabulate
from ...tensors.views import full, padded_at, replaced, reshape, section
from ..array.indexing import gather
from .microsoft import microsoft, refuse, split_into
from .standard import attend, integer_vector, merge_heads, rotary_embedding, split_heads, up_to, window


def _counting_from(starts: Tensor, length: Index) -> Tensor:
    return tabulate((starts.shape[0], length), lambda n, t: starts[n].cast(I64) + t)


def _cached(new: Tensor, past: Tensor | None, starts: Tensor, capacity: Index) -> Tensor:
    """Returns the new cache: for each item of the batch, the past up to its start, the new entries, then zeros."""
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
        q, k, v = split_into(split_heads(q, num_heads + 2 * kv_num_heads), [num_heads, kv_num_heads, kv_num_heads], 1)
    else:
        q, k, v = split_heads(q, num_heads), split_heads(k, kv_num_heads), split_heads(v, kv_num_heads)
    (batch, _, length, _), [total] = q.shape, total_length.sizes()
    if not guards.equal(k.shape[2], length):
        raise Unsupported("keys that differ from the queries in length are not supported")
    stored = 0 if past_key is None or past_key.rank < 3 else past_key.shape[2]
    capacity = stored if guards.less(total, stored) else total
    is_prompt = guards.equal(length, total)
    require(not guards.less(total, length), "total_sequence_length cannot be less than the queries' length")
    ends = integer_vector(last_positions, batch, "seqlens_k") + 1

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
    """The caches' width decides how many features are rotated. A single position is that of the first token."""
    require(x.rank in (3, 4) and cos.rank == 2, "it needs an input of rank 3 or 4 and caches of rank 2")
    refuse(scale=scale != 1)
    width = rotary_embedding_dim or 2 * guards.fixed(cos.shape[1])
    if positions.rank < 2:
        positions = _counting_from(integer_vector(positions, 1, "position_ids of rank 1"), x.shape[-2])
    if guards.less(width // 2, cos.shape[1]) and guards.same_shape(cos.shape, sin.shape):
        cos, sin = (section(cache, 1, 0, width // 2) for cache in (cos, sin))
    heads = num_heads or guards.fixed(x.shape[-1]) // max(width, 1)
    return rotary_embedding(
        x, cos, sin, positions, interleaved=interleaved, num_heads=heads, rotary_embedding_dim=width
    )
