"""Remove nodes that do nothing."""

from typing import override

import onnx_ir as ir

from .folding import ConstantFolding
from .rules import Rule
from .site import Declined, Site


class IdentityElimination(Rule):
    op_types = ("Identity",)

    @override
    def apply(self, node: ir.Node, site: Site) -> None:
        if len(node.inputs) != 1 or len(node.outputs) != 1 or node.inputs[0] is None:
            raise Declined("it is malformed")
        site.bypass(node, node.inputs[0])


class UnsqueezeElimination(ConstantFolding):
    """An Unsqueeze of a weight becomes a weight."""

    op_types = ("Unsqueeze",)
