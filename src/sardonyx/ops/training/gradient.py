"""The training domain's Gradient, by differentiating the primitives in reverse. It favours brevity over speed."""

from collections.abc import Callable, Sequence
from functools import partial

import onnx_ir as ir

from ...errors import Unsupported
from ...symbolic.dtypes import is_float
from ...symbolic.expr import Expr, const, loads, select
from ...symbolic.index import Index
from ...symbolic.substitute import Substitution
from ...tensors.tensor import Map, Reduce, Tensor, ancestry, tabulate
from ...tensors.updates import update
from ...tensors.views import full
from ..registry import op
from ..tracer import Tracer

# Each rule takes an expression, its operands and their derivatives, and returns the expression's derivative.
_RULES: dict[str, Callable[..., Expr]] = {
    "add": lambda y, a, b, da, db: da + db,
    "sub": lambda y, a, b, da, db: da - db,
    "mul": lambda y, a, b, da, db: da * b + a * db,
    "div": lambda y, a, b, da, db: (da - y * db) / b,
    "max": lambda y, a, b, da, db: select(a > b, da, db),
    "min": lambda y, a, b, da, db: select(a < b, da, db),
    "neg": lambda y, a, da: -da,
    "exp": lambda y, a, da: y * da,
    "decay": lambda y, a, da: y * da,
    "log": lambda y, a, da: da / a,
    "sqrt": lambda y, a, da: da / (2 * y),
    "tanh": lambda y, a, da: (1 - y * y) * da,
}


def _derivative(y: Expr, x: Expr) -> Expr:
    if y is x or x not in loads(y):
        return const(y is x, x.dtype)
    if y.op not in _RULES:
        raise Unsupported(f"the derivative of {y.op!r} is not supported")
    return _RULES[y.op](y, *y.operands, *(_derivative(operand, x) for operand in y.operands))


def _add_share(
    tensor: Map, adjoint: Tensor, node: Expr, current: Tensor, point: list[Index]
) -> tuple[Sequence[Index], Expr]:
    at = Substitution(dict(zip(tensor.all_axes, point, strict=True)))
    indices = [at.index(i) for i in node.indices]
    return indices, current[indices] + adjoint[point[: tensor.rank]] * at(_derivative(tensor.body, node))


@op("Gradient", domain="ai.onnx.preview.training")
def gradient(
    *inputs: Tensor, body: ir.Graph, xs: Sequence[str], y: str, tracer: Tracer, zs: Sequence[str] = ()
) -> tuple[Tensor, ...]:
    """`body` computes `y` from `xs` and `zs`. Loading adds it to the node."""
    # Fresh tensors tell apart inputs that happen to be the same one.
    leaves = [tabulate(x.shape, lambda *i, x=x: x[i]) for x in inputs[: len(xs)]]
    if any(x.is_constant or not is_float(x.dtype) for x in leaves):
        raise Unsupported("only gradients with respect to floats that are not constants are supported")
    [result] = tracer.inline(body, [*leaves, *inputs[len(xs) :]])
    tensors, affected = ancestry([result], stop=lambda x: x in leaves), set(leaves)
    for tensor in tensors:
        if not affected.isdisjoint(tensor.sources):
            affected.add(tensor)

    adjoints = {x: full(x.shape, x is result, x.dtype) for x in affected}
    for tensor in reversed([x for x in tensors if x in affected and x not in leaves]):
        summed = not isinstance(tensor, Reduce) or (tensor.combine == "add" and not loads(tensor.start))
        if not isinstance(tensor, Map) or not summed:
            raise Unsupported(f"the derivative of the {tensor.origin} is not supported")
        extents = [axis.extent for axis in tensor.all_axes]
        for node in tensor.loads:
            if node.detail in affected:
                share = partial(_add_share, tensor, adjoints[tensor], node)
                adjoints[node.detail] = update(adjoints[node.detail], extents, range(len(extents)), share)
    return tuple(adjoints[x] for x in leaves)
