"""The names in a model's protobuf, which may hold any bytes, and the graphs that define them."""

from collections import ChainMap
from collections.abc import Iterator, Sequence
from typing import Any

import onnx

from ..errors import InvalidArgument, InvalidGraph, printable


def described(domain: str, op_type: str, name: str | None, outputs: Sequence[str | None]) -> str:
    """Returns how messages refer to a node."""
    kind = printable(f"{domain}.{op_type}" if domain else op_type)
    unnamed = not name or name.startswith(f"node_{op_type}_")
    return f"{kind} node producing {outputs[0]!r}" if unnamed and outputs else f"{kind} node {name!r}"


def subgraphs(*nodes: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for node in nodes for attribute in node.attribute if attribute.HasField("g")]


def all_nodes(body: onnx.GraphProto | onnx.FunctionProto) -> Iterator[onnx.NodeProto]:
    yield from body.node
    for graph in subgraphs(*body.node):
        yield from all_nodes(graph)


def decode_names(body: onnx.GraphProto | onnx.FunctionProto) -> None:
    """Protobuf gives `bytes` for a name that is not UTF-8. Such models run, so spell its odd bytes as escapes."""
    if isinstance(body, onnx.GraphProto):
        for value in (*body.input, *body.output, *body.initializer):
            _decode(value, "name")
    parts: list[Any] = [*body.node, body] if isinstance(body, onnx.FunctionProto) else [*body.node]
    for part in parts:
        _decode(part, "name", "domain", "overload")
        for side in part.input, part.output:
            if bytes in map(type, side):
                side[:] = map(_text, side)
    for node in body.node:
        _decode(node, "op_type")
        for attribute in node.attribute:
            _decode(attribute, "name")


def _decode(message: Any, *fields: str) -> None:
    for field in fields:
        if isinstance(value := getattr(message, field), bytes):
            setattr(message, field, _text(value))


def _text(name: str | bytes) -> str:
    return name.decode(errors="backslashreplace") if isinstance(name, bytes) else name


def defined_names(graph: onnx.GraphProto) -> set[str]:
    """Returns the names of the graph's inputs, its initialisers and its own nodes' outputs."""
    given: list[onnx.ValueInfoProto | onnx.TensorProto] = [*graph.input, *graph.initializer]
    return {value.name for value in given} | {name for node in graph.node for name in node.output if name}


def check_defined(graph: onnx.GraphProto, outer: ChainMap[str, None] | None = None) -> None:
    """This runs before onnx-ir sees the graph, which would make up missing values and log their names unescaped."""
    defined = (outer or ChainMap()).new_child(dict.fromkeys(["", *defined_names(graph)]))
    for node in graph.node:
        for name in node.input:
            if name not in defined:
                subject = described(node.domain, node.op_type, node.name, node.output)
                raise InvalidArgument(f"{subject} reads {name!r}, which nothing produces")
        for subgraph in subgraphs(node):
            check_defined(subgraph, defined)
    for output in graph.output:
        if not output.name or output.name not in defined:
            raise InvalidGraph(f"nothing produces the output {output.name!r}")
