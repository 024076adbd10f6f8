"""One step of gradient descent: the operators of the training preview."""

from collections.abc import Callable
from typing import Any

from ...errors import InvalidGraph
from ...symbolic.dtypes import F64
from ...symbolic.expr import Expr, const, select
from ...tensors.tensor import Tensor, elementwise
from ..operands import scalar
from ..registry import forwards, op

type Updated = tuple[Tensor, ...]  # one variable's new value, then its new states


def _optimizer(name: str, kinds: int, step: Callable[..., Updated]) -> None:
    """Register `step(rate, count, variable, gradient, *states)`, which takes `kinds` tensors for one variable."""

    @op(name, domain="ai.onnx.preview.training")
    @forwards(step)
    def definition(
        rate: Tensor, count: Tensor, *tensors: Tensor, norm_coefficient: float = 0, **attributes: Any
    ) -> tuple[Tensor, ...]:
        r, t = scalar(rate, "the learning rate").cast(F64), scalar(count, "the update count").cast(F64)
        variables, extra = divmod(len(tensors), kinds)
        if extra or not variables:
            raise InvalidGraph(f"it needs {kinds} tensors for each variable, but has {len(tensors)} in all")
        # Inputs and outputs are listed by kind: every variable, then every gradient, then each kind of state.
        groups = (tensors[n::variables] for n in range(variables))
        results = [step(r, t, x, norm_coefficient * x + g, *states, **attributes) for x, g, *states in groups]
        return tuple(y for kind in zip(*results, strict=True) for y in kind)


def _times(factor: Expr, x: Tensor) -> Tensor:
    return elementwise(lambda value: factor.cast(value.dtype) * value, x)


def _adagrad(
    r: Expr, t: Expr, x: Tensor, gradient: Tensor, squares: Tensor, *, decay_factor: float = 0, epsilon: float = 1e-6
) -> Updated:
    squares = squares + gradient * gradient
    return x - _times(r / (1 + t * decay_factor), gradient) / (squares.apply("sqrt") + epsilon), squares


def _adam(
    r: Expr,
    t: Expr,
    x: Tensor,
    gradient: Tensor,
    mean: Tensor,
    squares: Tensor,
    *,
    alpha: float = 0.9,
    beta: float = 0.999,
    epsilon: float = 1e-6,
    norm_coefficient_post: float = 0,
) -> Updated:
    first, second = (1 - const(decay, F64).apply("pow", t) for decay in (alpha, beta))
    corrected = select(t > 0, r * second.apply("sqrt") / first, r)
    mean = alpha * mean + (1 - alpha) * gradient
    squares = beta * squares + (1 - beta) * gradient * gradient
    x = x - _times(corrected, mean) / (squares.apply("sqrt") + epsilon)
    return (1 - norm_coefficient_post) * x, mean, squares


def _momentum(
    r: Expr, t: Expr, x: Tensor, gradient: Tensor, velocity: Tensor, *, alpha: float, beta: float, mode: str
) -> Updated:
    if mode not in ("standard", "nesterov"):
        raise InvalidGraph(f"the mode must be standard or nesterov, not {mode!r}")
    velocity = alpha * velocity + _times(select(t > 0, const(beta, F64), 1), gradient)
    return x - _times(r, gradient + alpha * velocity if mode == "nesterov" else velocity), velocity


_optimizer("Adagrad", 3, _adagrad)
_optimizer("Adam", 4, _adam)
_optimizer("Momentum", 3, _momentum)
