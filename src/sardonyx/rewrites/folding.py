"""Compute nodes whose inputs are all constants, by the operators' own definitions."""

import numpy as np
import onnx_ir as ir

from ..errors import Error
from ..ops.registry import bind, given_inputs
from ..plan.tensor import Constant, NeedsValue
from .rules import ANY_OPERATOR, Declined, Rule, Site

_GROWTH = 1 << 20  # bytes by which a result may exceed what it is made from


class ConstantFolding(Rule):
    op_types = (ANY_OPERATOR,)

    def apply(self, node: ir.Node, site: Site) -> None:
        inputs = [None if value is None else site.constant(value) for value in given_inputs(node)]
        if any(output.is_graph_output() for output in node.outputs):
            raise Declined("it produces a graph output")
        try:
            call = bind(node, site.opsets)
            if call.operator.random or call.operator.traces:
                raise Declined("it is random, or has a program of its own")
            results = (
                call.evaluate(inputs)
                if call.operator.host
                else call.lower([x if x is None else Constant(x) for x in inputs])
            )
        except (Error, NeedsValue) as error:  # a run reports it, if one ever reaches this node
            raise Declined(str(error)) from error
        arrays = [y.array if isinstance(y, Constant) else y for y in results[: len(node.outputs)]]
        if len(arrays) < len(node.outputs) or not all(isinstance(array, np.ndarray) for array in arrays):
            raise Declined("its result is not a tensor that is cheap to compute")
        if inputs and sum(array.nbytes for array in arrays) > _GROWTH + sum(x.nbytes for x in inputs if x is not None):
            raise Declined("its result is much larger than its inputs")
        used = {output: array for output, array in zip(node.outputs, arrays, strict=True) if output.uses()}
        for output, array in used.items():
            output.replace_all_uses_with(site.add_constant(node, array, output.name))
        site.remove(node)
