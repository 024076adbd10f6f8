"""What the classical models of `ai.onnx.ml` share: rows of features going in, scores and labels coming out."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ...errors import require
from ...symbolic import guards
from ...symbolic.dtypes import F32, F64, I64, STRING
from ...symbolic.expr import Expr, select
from ...tensors.reductions import reduce_axes
from ...tensors.tensor import Constant, Tensor, elementwise
from ...tensors.views import concat, reshape
from ..array.indexing import gather
from ..math.activations import sigmoid
from ..math.ranking import arg_extreme
from ..nn.normalization import softmax
from ..registry import op
from ..tracer import Tracer

ml = partial(op, domain="ai.onnx.ml")


def real(x: Tensor) -> Tensor:
    """Keep float64, and cast every other type to float32."""
    return x if x.dtype == F64 else x.cast(F32)


def as_rows(x: Any) -> Tensor:
    require(isinstance(x, Tensor) and x.dtype != STRING, "its input must be a tensor of numbers")
    require(x.rank in (1, 2), f"its input must have shape [C] or [N, C], not {guards.show(x.shape)}")
    return reshape(x, (1, *x.shape)[-2:])


def _softmax_of_nonzero(scores: Tensor) -> Tensor:
    top = reduce_axes(scores, "max", [1])
    powers = elementwise(lambda x, most: select(abs(x) > 1e-7, (x - most).apply("exp"), 0), scores, top)
    return powers / reduce_axes(powers, "add", [1])


def _probit(p: Expr) -> Expr:
    """Use Winitzki's approximation of the inverse error function, because other runtimes' results come from it."""
    x = p * 2 - 1
    log = ((1 - x) * (1 + x)).apply("log")
    middle = log / 2 + 2 / (np.pi * 0.147)
    size = (((middle * middle - log / 0.147).apply("sqrt") - middle).max(0) * 2).apply("sqrt")
    return select(x < 0, -size, size)


TRANSFORMS: dict[str, Callable[[Tensor], Tensor]] = {  # in the order of TreeEnsemble's codes
    "NONE": lambda scores: scores,
    "SOFTMAX": softmax,
    "LOGISTIC": sigmoid,
    "SOFTMAX_ZERO": _softmax_of_nonzero,
    "PROBIT": lambda scores: elementwise(_probit, scores),
}


def transformed(scores: Tensor, post_transform: str, dtype: np.dtype = F32) -> Tensor:
    require(post_transform in TRANSFORMS, f"{post_transform!r} is not a post_transform")
    return TRANSFORMS[post_transform](scores).cast(dtype)


def two_sided(score: Tensor, total: int = 0) -> Tensor:
    """Derive both classes' scores from the second's. They add up to `total`: 0 for margins, 1 for probabilities."""
    return concat([total - score, score], 1)


def class_labels(integers: Sequence[int], strings: Sequence[str]) -> np.ndarray:
    require(bool(integers) != bool(strings), "it needs class labels, either integers or strings")
    return np.array(strings, STRING) if strings else np.array(integers, I64)


def best_labels(scores: Tensor, labels: np.ndarray, tracer: Tracer) -> Any:
    """Returns the label of each row's highest score. The first wins a tie."""
    require(guards.equal(scores.shape[1], len(labels)), f"its scores do not fit its {len(labels)} class labels")
    places = reshape(arg_extreme(scores, 1, "max"), scores.shape[:1])
    if labels.dtype == STRING:
        return tracer.call(pick_labels, [places], 1, labels=labels)[0]
    return gather(Constant(labels), places)


def pick_labels(places: np.ndarray, *, labels: np.ndarray) -> np.ndarray:
    return labels[places]
