"""Scaled dot-product attention and rotary embeddings. Queries, keys and values are (batch, heads, sequence, size)."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ...errors import InvalidGraph, require
from ...graph.tensors import dtype_of
from ...symbolic import guards
from ...symbolic.dtypes import BOOL, F32, F64, I64, computed_as, is_float
from ...symbolic.expr import Expr, below, from_index, select
from ...symbolic.index import Index
from ...tensors.contraction import matmul
from ...tensors.reductions import reduce_axes
from ...tensors.tensor import Tensor, broadcastable, elementwise, tabulate
from ...tensors.views import concat, pad, replaced, reshape, section, transpose
from ..array.indexing import gather
from ..nn.normalization import softmax
from ..registry import op
from ..tracer import Tracer

type MaskRule = Callable[[Index, Index, Index], Expr]  # whether, in an item of the batch, a query may attend to a key


class Stages(NamedTuple):
    """The intermediate results of attention. Those that nothing reads are never stored."""

    scores: Tensor
    capped: Tensor
    masked: Tensor
    weights: Tensor
    output: Tensor


def split_heads(x: Tensor, heads: Index) -> Tensor:
    """Turn (batch, sequence, heads * size) into (batch, heads, sequence, size)."""
    fits = x.rank == 3 and guards.less(0, heads) and guards.equal(x.shape[2] % heads, 0)
    require(fits, f"cannot split {guards.show(x.shape)} into {heads} heads")
    return transpose(reshape(x, (*x.shape[:2], heads, guards.fixed(x.shape[2]) // heads)), (0, 2, 1, 3))


def merge_heads(x: Tensor) -> Tensor:
    batch, heads, length, size = x.shape
    return reshape(transpose(x, (0, 2, 1, 3)), (batch, length, heads * size))


def with_past(k: Tensor, v: Tensor, past_k: Tensor | None, past_v: Tensor | None) -> tuple[Tensor, Tensor]:
    require((past_k is None) == (past_v is None), "past keys and past values must be given together")
    return (k, v) if past_k is None or past_v is None else (concat([past_k, k], 2), concat([past_v, v], 2))


def integer_vector(x: Tensor, count: Index, name: str) -> Tensor:
    """Returns `x` as an int64 vector of `count` elements."""
    require(guards.equal(x.size, count), f"{name} must have shape {guards.show([count])}, not {guards.show(x.shape)}")
    return reshape(x, [count]).cast(I64)


def window(start: Index | Tensor, left: int = -1, right: int = -1) -> list[MaskRule]:
    """Let query `i`, at position `start + i`, see `left` and `right` keys around it. A negative count means all."""

    def at_most(limit: int, sign: int) -> MaskRule:
        if isinstance(start, Tensor):
            return lambda n, i, j: (from_index(j - i) - start[n]) * sign <= limit
        return lambda _, i, j: below((j - i - start) * sign, limit + 1)

    return [at_most(limit, sign) for limit, sign in ((left, -1), (right, 1)) if limit >= 0]


def up_to(lengths: Tensor) -> MaskRule:
    return lambda n, _, j: from_index(j) < lengths[n]


def _check_operands(q: Tensor, k: Tensor, v: Tensor) -> None:
    fits = (
        q.rank == k.rank == v.rank == 4
        and guards.same_shape((q.shape[0], q.shape[3], *k.shape[:3]), (k.shape[0], k.shape[3], *v.shape[:3]))
        and guards.less(0, k.shape[1])
        and guards.fixed(q.shape[1]) % guards.fixed(k.shape[1]) == 0
    )
    shapes = ", ".join(guards.show(x.shape) for x in (q, k, v))
    require(fits, f"queries, keys and values of shapes {shapes} do not fit together")
    if not all(is_float(x.dtype) for x in (q, k, v)):
        raise InvalidGraph("queries, keys and values must be floating point")


def _grouped_product(a: Tensor, b: Tensor) -> Tensor:
    """Multiply head by head, where each head of `b` serves a group of consecutive heads of `a`."""
    heads, groups = guards.fixed(a.shape[1]), guards.fixed(b.shape[1])
    if heads == groups:
        return matmul(a, b)
    return matmul(a, tabulate(replaced(b.shape, 1, heads), lambda n, head, *i: b[n, head // (heads // groups), *i]))


def _scores(q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
    _check_operands(q, k, v)
    wide = computed_as(q.dtype)
    factor = max(guards.fixed(q.shape[3]), 1) ** -0.5 if scale is None else scale
    return _grouped_product(q.cast(wide), transpose(k.cast(wide), (0, 1, 3, 2))) * factor


def _masked(scores: Tensor, masks: Sequence[Tensor], rules: Sequence[MaskRule]) -> Tensor:
    fitted = [broadcastable(mask, scores.shape) for mask in masks]

    def element(n: Index, head: Index, i: Index, j: Index) -> Expr:
        entries = [mask.broadcast_at((n, head, i, j)) for mask in fitted]
        score = sum((x.cast(scores.dtype) for x in entries if x.dtype != BOOL), scores[n, head, i, j])
        for allowed in (*(x for x in entries if x.dtype == BOOL), *(rule(n, i, j) for rule in rules)):
            score = select(allowed, score, -np.inf)
        return score

    return tabulate(scores.shape, element) if masks or rules else scores


def _weights(scores: Tensor, sinks: Tensor | None) -> Tensor:
    """Softmax in which a fully masked row gives zeros. A sink is an extra score that only adds to the denominator."""
    top = reduce_axes(scores, "max", [3])
    top = elementwise(lambda x: select(x.equals(-np.inf), 0, x), top if sinks is None else top.max(sinks))
    powers = (scores - top).apply("decay")
    total = reduce_axes(powers, "add", [3])
    total = total if sinks is None else total + (sinks - top).apply("exp")
    return powers * elementwise(lambda x: select(x.equals(0), 0, 1 / x), total)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None,
    masks: Sequence[Tensor | None] = (),
    rules: Sequence[MaskRule] = (),
    softcap: float = 0,
    sinks: Tensor | None = None,
    precision: np.dtype = F32,
) -> Stages:
    """Boolean masks select scores, and other masks are added to them. Nothing is computed in less than float32."""
    scores = _scores(q, k, v, scale)
    capped = (scores / softcap).apply("tanh") * softcap if softcap > 0 else scores
    masked = _masked(capped, [mask for mask in masks if mask is not None], rules)
    exact = masked.cast(F64) if precision == F64 else masked
    if sinks is not None:
        sinks = reshape(sinks.cast(exact.dtype), (sinks.size, 1, 1))
    weights = _weights(exact, sinks).cast(scores.dtype)
    output = _grouped_product(weights, v.cast(weights.dtype))
    return Stages(*(x.cast(q.dtype) for x in (scores, capped, masked, weights, output)))


@op("Attention", since=23)
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    lengths: Tensor | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0,
    softmax_precision: int = 1,
) -> tuple[Tensor, ...]:
    require(0 <= qk_matmul_output_mode <= 3, f"qk_matmul_output_mode cannot be {qk_matmul_output_mode}")
    require(min(left_window_size, right_window_size) >= -1, "a window size must be -1 or more")
    require(lengths is None or past_key is None, "nonpad_kv_seqlen cannot be combined with past keys")
    merged = q.rank == 3
    if merged:
        q, k, v = split_heads(q, q_num_heads), split_heads(k, kv_num_heads), split_heads(v, kv_num_heads)
    _check_operands(q, k, v)
    k, v = with_past(k, v, past_key, past_value)
    start: Index | Tensor = 0 if past_key is None else past_key.shape[2]
    rules = []
    if lengths is not None:
        lengths = integer_vector(lengths, q.shape[0], "nonpad_kv_seqlen")
        start, rules = lengths - q.shape[2], [up_to(lengths)]
    rules += window(start, left_window_size, 0 if is_causal else right_window_size)
    if mask is not None and mask.dtype != BOOL:
        mask = mask if is_float(mask.dtype) else mask.cast(q.dtype)
    if mask is not None and mask.rank and guards.less(mask.shape[-1], k.shape[2]):
        after = [*[0] * (mask.rank - 1), k.shape[2] - mask.shape[-1]]
        mask = pad(mask, [0] * mask.rank, after, False if mask.dtype == BOOL else -np.inf)
    stages = attend(q, k, v, scale, [mask], rules, softcap, precision=dtype_of(softmax_precision))
    return merge_heads(stages.output) if merged else stages.output, k, v, stages[qk_matmul_output_mode]


@op("FlexAttention", domain="ai.onnx.preview")
def flex_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    tracer: Tracer,
    prob_mod: ir.Graph | None = None,
    scale: float | None = None,
    score_mod: ir.Graph | None = None,
    softmax_precision: int | None = None,
) -> Tensor:
    def modified(x: Tensor, graph: ir.Graph | None) -> Tensor:
        if graph is None:
            return x
        require(len(graph.inputs) == len(graph.outputs) == 1, "a modifier must have one input and one output")
        [y] = tracer.inline(graph, [x])
        require(isinstance(y, Tensor) and guards.same_shape(y.shape, x.shape), "a modifier must keep its input's shape")
        return y

    scores = _scores(q, k, v, scale)
    seen = modified(scores.cast(dtype_of(softmax_precision) if softmax_precision else scores.dtype), score_mod)
    weights = modified(softmax(seen.cast(computed_as(seen.dtype))).cast(seen.dtype), prob_mod)
    return _grouped_product(weights.cast(scores.dtype), v.cast(scores.dtype)).cast(q.dtype)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: int) -> Tensor:
    """Rotate pairs of the leading features of each head. `cos` and `sin` are (batch, sequence, pairs)."""
    require(x.rank == 4 and cos.rank == sin.rank == 3, "its input or its caches have the wrong rank")
    pairs, size = guards.fixed(cos.shape[2]), guards.fixed(x.shape[3])
    require(0 < 2 * pairs <= size, f"caches for {pairs} pairs do not fit heads of size {size}")
    require(guards.same_shape(cos.shape, sin.shape), "its two caches differ in shape")
    wide = computed_as(x.dtype)
    cos, sin = (broadcastable(angles, (x.shape[0], x.shape[2], pairs)).cast(wide) for angles in (cos, sin))

    def element(n: Index, head: Index, t: Index, outer: Index, inner: Index) -> Expr:
        pair, side = (outer, inner) if interleaved else (inner, outer)
        own, other = (x[n, head, t, pair * 2 + s if interleaved else s * pairs + pair] for s in (side, 1 - side))
        cross_term = other.cast(wide) * sin[n, t, pair]
        return (own.cast(wide) * cos[n, t, pair] + select(below(side, 1), -cross_term, cross_term)).cast(x.dtype)

    rotated = tabulate((*x.shape[:3], *((pairs, 2) if interleaved else (2, pairs))), element)
    return concat([reshape(rotated, (*x.shape[:3], 2 * pairs)), section(x, 3, 2 * pairs, size - 2 * pairs)], 3)


@op("RotaryEmbedding", since=23)
def rotary_embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    heads = x if x.rank == 4 else split_heads(x, num_heads)
    if positions is not None:
        cos, sin = gather(cos, positions), gather(sin, positions)
    width = rotary_embedding_dim or heads.shape[3]
    fits = cos.rank > 0 and guards.equal(cos.shape[-1] * 2, width)
    require(fits, f"its caches must have half of {guards.show([width])} as their last size")
    y = rotate(heads, cos, sin, interleaved)
    return y if x.rank == 4 else merge_heads(y)
