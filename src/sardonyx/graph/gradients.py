"""A Gradient node names a part of the graph around it. Give it that part as a subgraph of its own."""

import onnx_ir as ir

from ..errors import InvalidGraph, printable


def attach_bodies(graph: ir.Graph) -> None:
    for node in graph:
        if (node.domain, node.op_type) == ("ai.onnx.preview.training", "Gradient") and "body" not in node.attributes:
            names = [*(node.attributes.get_strings("xs") or ()), *(node.attributes.get_strings("zs") or ())]
            try:
                body = ir.convenience.extract(graph, names, [node.attributes.get_string("y") or ""])
            except ValueError as error:
                raise InvalidGraph(
                    f"a Gradient node's xs and zs do not determine its y: {printable(str(error))}"
                ) from error
            node.attributes["body"] = ir.AttrGraph("body", body)
