"""What graphs define, and what nodes and subgraphs read, counting values from outer scopes."""

import onnx_ir as ir


def defined_values(graph: ir.Graph) -> list[ir.Value]:
    return [*graph.inputs, *graph.initializers.values(), *(value for node in graph for value in node.outputs)]


def reads(node: ir.Node) -> list[ir.Value]:
    graphs = [attribute.value for attribute in node.attributes.values() if attribute.type == ir.AttributeType.GRAPH]
    captured = [value for graph in graphs for value in outer_values(graph)]
    return [value for value in node.inputs if value is not None] + captured


def outer_values(graph: ir.Graph) -> list[ir.Value]:
    values = [*(value for node in graph for value in reads(node)), *graph.outputs]
    return list(dict.fromkeys(value for value in values if value.graph is not graph))


def needed_nodes(graph: ir.Graph) -> list[ir.Node]:
    """Returns the nodes that the outputs depend on, in order."""
    needed, nodes = set(graph.outputs), []
    for node in reversed(graph):
        if not needed.isdisjoint(node.outputs):
            nodes.append(node)
            needed.update(reads(node))
    return nodes[::-1]
