"""Compute a node in NumPy, by its operator's own definition. Nothing is compiled."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ..errors import Error, InvalidGraph
from ..graph.load import describe
from ..ops.registry import CustomOperator, bind, read_only
from ..symbolic.index import hint
from ..tensors.tensor import Constant, NeedsValue, Tensor


class NotEvaluated(Exception):
    """A valid node is better left to a compiled program. The message says why."""


def evaluate_node(
    node: ir.Node,
    inputs: Sequence[Any],
    opsets: Mapping[str, int],
    custom: Sequence[CustomOperator] = (),
    max_bytes: int | None = None,
) -> list[Any]:
    """Returns the node's outputs, which may share memory with `inputs`. Together they take at most `max_bytes`."""
    call = bind(node, opsets, custom)
    if call.operator.random or call.operator.traces:
        raise NotEvaluated("it is random" if call.operator.random else "it has a program of its own")
    tensors = [Constant(x) if isinstance(x, np.ndarray) else x for x in inputs]
    call = call.packed(node, tensors)
    try:
        results = call.evaluate(list(map(read_only, inputs))) if call.operator.host else call.lower(tensors)
        results = results[: len(node.outputs)]
        if any(value.uses() or value.is_graph_output() for value in node.outputs[len(results) :]):
            raise InvalidGraph("it has more outputs than the operator gives")
        # A large tensor is still only a formula here, so it is refused before it takes any memory.
        size = sum(hint(y.size) * y.dtype.itemsize for y in results if isinstance(y, Tensor | np.ndarray))
        if max_bytes is not None and size > max_bytes:
            raise NotEvaluated(f"its result would take {size} bytes, and the limit is {max_bytes}")
        return [y.value() if isinstance(y, Tensor) else y for y in results]
    except NeedsValue:
        raise NotEvaluated("it is too much work for NumPy") from None
    except Error as error:
        raise error.at(describe(node)) from error.__cause__
