"""The names in a model, which may hold any bytes."""

from collections import ChainMap
from collections.abc import Sequence
from typing import Any

import onnx

from ..errors import InvalidArgument, InvalidGraph, printable


def described(domain: str, op_type: str, name: str | None, outputs: Sequence[str | None]) -> str:
    """A node, for messages."""
    kind = printable(f"{domain}.{op_type}" if domain else op_type)
    unnamed = not name or name.startswith(f"node_{op_type}_")
    return f"{kind} node producing {outputs[0]!r}" if unnamed and outputs else f"{kind} node {name!r}"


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
    """Those of its inputs, its initialisers and its own nodes' outputs."""
    given: list[onnx.ValueInfoProto | onnx.TensorProto] = [*graph.input, *graph.initializer]
    return {value.name for value in given} | {name for node in graph.node for name in node.output if name}


def check_defined(graph: onnx.GraphProto, outer: ChainMap[str, None] | None = None) -> None:
    """Before onnx-ir sees the graph: it would make up the missing values, and log their names as they are."""
    defined = (outer or ChainMap()).new_child(dict.fromkeys(["", *defined_names(graph)]))
    for node in graph.node:
        for name in node.input:
            if name not in defined:
                subject = described(node.domain, node.op_type, node.name, node.output)
                raise InvalidArgument(f"{subject} reads {name!r}, which nothing produces")
        for attribute in node.attribute:
            if attribute.HasField("g"):
                check_defined(attribute.g, defined)
    for output in graph.output:
        if not output.name or output.name not in defined:
            raise InvalidGraph(f"nothing produces the output {output.name!r}")
