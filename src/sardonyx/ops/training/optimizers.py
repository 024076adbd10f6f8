"""One step of gradient descent: the operators of the training preview."""

from collections.abc import Callable, Sequence

from ...errors import InvalidGraph
from ...symbolic.dtypes import F64
from ...symbolic.expr import Expr, const, select
from ...tensors.tensor import Tensor, elementwise
from ..array.movement import scalar
from ..registry import op

_DOMAIN = "ai.onnx.preview.training"


def _stepped(tensors: Sequence[Tensor], kinds: int, step: Callable[..., tuple[Tensor, ...]]) -> tuple[Tensor, ...]:
    """Inputs and outputs are listed by kind: every variable, then every gradient, then each kind of state."""
    count, extra = divmod(len(tensors), kinds)
    if extra or not count:
        raise InvalidGraph(f"it needs {kinds} tensors for each variable, but has {len(tensors)} in all")
    results = [step(*tensors[variable::count]) for variable in range(count)]
    return tuple(y for kind in zip(*results, strict=True) for y in kind)


def _rate_and_count(rate: Tensor, count: Tensor) -> tuple[Expr, Expr]:
    return scalar(rate, "the learning rate").cast(F64), scalar(count, "the update count").cast(F64)


def _times(factor: Expr, x: Tensor) -> Tensor:
    return elementwise(lambda value: factor.cast(value.dtype) * value, x)


@op("Adagrad", domain=_DOMAIN)
def adagrad(
    rate: Tensor,
    count: Tensor,
    *tensors: Tensor,
    decay_factor: float = 0,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0,
) -> tuple[Tensor, ...]:
    r, t = _rate_and_count(rate, count)

    def step(x: Tensor, gradient: Tensor, squares: Tensor) -> tuple[Tensor, ...]:
        gradient = norm_coefficient * x + gradient
        squares = squares + gradient * gradient
        return x - _times(r / (1 + t * decay_factor), gradient) / (squares.apply("sqrt") + epsilon), squares

    return _stepped(tensors, 3, step)


@op("Adam", domain=_DOMAIN)
def adam(
    rate: Tensor,
    count: Tensor,
    *tensors: Tensor,
    alpha: float = 0.9,
    beta: float = 0.999,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0,
    norm_coefficient_post: float = 0,
) -> tuple[Tensor, ...]:
    r, t = _rate_and_count(rate, count)
    first, second = (1 - const(decay, F64).apply("pow", t) for decay in (alpha, beta))
    corrected = select(t > 0, r * second.apply("sqrt") / first, r)

    def step(x: Tensor, gradient: Tensor, mean: Tensor, squares: Tensor) -> tuple[Tensor, ...]:
        gradient = norm_coefficient * x + gradient
        mean = alpha * mean + (1 - alpha) * gradient
        squares = beta * squares + (1 - beta) * gradient * gradient
        x = x - _times(corrected, mean) / (squares.apply("sqrt") + epsilon)
        return (1 - norm_coefficient_post) * x, mean, squares

    return _stepped(tensors, 4, step)


@op("Momentum", domain=_DOMAIN)
def momentum(
    rate: Tensor, count: Tensor, *tensors: Tensor, alpha: float, beta: float, mode: str, norm_coefficient: float
) -> tuple[Tensor, ...]:
    if mode not in ("standard", "nesterov"):
        raise InvalidGraph(f"the mode must be standard or nesterov, not {mode!r}")
    r, t = _rate_and_count(rate, count)

    def step(x: Tensor, gradient: Tensor, velocity: Tensor) -> tuple[Tensor, ...]:
        gradient = norm_coefficient * x + gradient
        velocity = alpha * velocity + _times(select(t > 0, const(beta, F64), 1), gradient)
        return x - _times(r, gradient + alpha * velocity if mode == "nesterov" else velocity), velocity

    return _stepped(tensors, 3, step)
