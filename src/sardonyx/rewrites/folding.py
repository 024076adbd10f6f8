"""Compute nodes whose inputs are all constants."""

from typing import override

import numpy as np
import onnx_ir as ir

from .rules import ANY_OPERATOR, Rule
from .site import Declined, Site


class ConstantFolding(Rule):
    """Replaces a node with its results, if they are at most `max_growth` bytes larger than its inputs."""

    op_types: tuple[str, ...] = (ANY_OPERATOR,)

    def __init__(self, max_growth: int = 1 << 20) -> None:
        self.max_growth = max_growth

    @override
    def apply(self, node: ir.Node, site: Site) -> None:
        if any(output.is_graph_output() for output in node.outputs):
            raise Declined("it produces a graph output")
        if node.op_type == "DequantizeLinear":
            raise Declined("quantised weights are used as they are")
        results = site.evaluate(node, self.max_growth)
        used = {output: array for output, array in zip(node.outputs, results, strict=False) if output.uses()}
        if not all(isinstance(array, np.ndarray) for array in used.values()):
            raise Declined("its result is not a tensor")
        for output, array in used.items():
            output.replace_all_uses_with(site.add_constant(node, array, output.name))
        site.remove(node)
