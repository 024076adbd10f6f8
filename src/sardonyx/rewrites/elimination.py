"""Remove nodes that do nothing."""

import onnx_ir as ir

from .folding import ConstantFolding
from .rules import Declined, Rule, Site


def bypass(node: ir.Node, source: ir.Value, site: Site) -> None:
    """Remove a node whose output equals `source`. A graph output keeps its name."""
    [output] = node.outputs
    if output.is_graph_output():
        producer = source.producer()
        if producer is None or producer.graph is not node.graph or source.is_graph_output():
            raise Declined("it is all that gives a graph output its name")
        source.name, source.type, source.shape = output.name, output.type, output.shape
    output.replace_all_uses_with(source, replace_graph_outputs=True)
    site.remove(node)


class IdentityElimination(Rule):
    op_types = ("Identity",)

    def apply(self, node: ir.Node, site: Site) -> None:
        [source] = node.inputs
        assert source is not None
        bypass(node, source, site)


class UnsqueezeElimination(ConstantFolding):
    """An Unsqueeze of a weight becomes a weight."""

    op_types = ("Unsqueeze",)
