"""The layer normalisations of `com.microsoft` that first add embeddings or a skip connection."""

from ...errors import require
from ...symbolic import guards
from ...symbolic.dtypes import I32
from ...symbolic.expr import from_index
from ...tensors.reductions import reduce_axes
from ...tensors.tensor import Tensor, broadcastable, tabulate
from ...tensors.views import full
from ..array.indexing import gather
from ..nn.normalization import layer_normalization, simplified_layer_normalization
from ..operands import plus
from .microsoft import microsoft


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
    total = plus(gather(words, ids), gather(places, positions))
    if segment_ids is not None and segments is not None:
        total = plus(total, gather(segments, segment_ids))
    ones = full(ids.shape, 0, I32) if mask is None else broadcastable(mask, ids.shape).equals(1).cast(I32)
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
    total = plus(plus(x, skip), bias)
    return *layer_normalization(total, scale, shift, epsilon=epsilon), total


@microsoft("SkipSimplifiedLayerNormalization", widen=True)
def skip_simplified_layer_normalization(
    x: Tensor, skip: Tensor, scale: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> tuple[Tensor, ...]:
    total = plus(plus(x, skip), bias)
    y, inverse = simplified_layer_normalization(total, scale, epsilon=epsilon)
    return y, full(inverse.shape, 0, inverse.dtype), inverse, total
