"""Replace calls of a model's own functions by their bodies.

onnx-ir's inliner refuses omitted outputs, graphs as attributes, and any function of another opset than its model's.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping

import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, helper

from ..errors import InvalidGraph, Unsupported

_MAX_DEPTH = 100


def inline_functions(model: onnx.ModelProto) -> None:
    functions = {(function.domain, function.name, function.overload): function for function in model.functions}
    serials = itertools.count()

    def expanded(nodes: Iterable[NodeProto], depth: int) -> Iterator[NodeProto]:
        for node in nodes:
            function = functions.get((node.domain, node.op_type, node.overload))
            if function is None:
                for attribute in node.attribute:
                    if attribute.HasField("g"):
                        expand(attribute.g, depth)
                yield node
                continue
            if depth == _MAX_DEPTH:
                raise InvalidGraph(f"the function {function.name!r} calls itself, or is nested {_MAX_DEPTH} deep")
            _import_opsets(function, model)
            yield from expanded(_instance(function, node, f"{function.name}#{next(serials)}/"), depth + 1)

    def expand(graph: GraphProto, depth: int) -> None:
        nodes = list(expanded(graph.node, depth))
        graph.ClearField("node")
        graph.node.extend(nodes)

    if functions:
        expand(model.graph, 0)
        model.ClearField("functions")


def _import_opsets(function: FunctionProto, model: onnx.ModelProto) -> None:
    """The body will run at the model's opsets, so each of its operators must mean the same there."""

    def version(node: NodeProto, opset: int) -> int | None:
        known = onnx.defs.has(node.op_type, opset, node.domain)
        return onnx.defs.get_schema(node.op_type, opset, node.domain).since_version if known else None

    opsets = {_canonical(entry.domain): entry.version for entry in model.opset_import}
    for entry in function.opset_import:
        domain = _canonical(entry.domain)
        if domain not in opsets:
            model.opset_import.append(entry)
        elif opsets[domain] != entry.version:
            for node in _all_nodes(function):
                if node.domain == domain and version(node, entry.version) != version(node, opsets[domain]):
                    raise Unsupported(
                        f"the function {function.name!r} uses {node.op_type} of opset {entry.version}, "
                        f"which differs from that of the model's opset {opsets[domain]}"
                    )


def _canonical(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


def _all_nodes(body: FunctionProto | GraphProto) -> Iterator[NodeProto]:
    for node in body.node:
        yield node
        for attribute in node.attribute:
            yield from _all_nodes(attribute.g)


def _instance(function: FunctionProto, call: NodeProto, prefix: str) -> list[NodeProto]:
    """A copy of the body that reads and writes the values of `call`. Its own names start with `prefix`."""
    if len(call.input) > len(function.input) or len(call.output) > len(function.output):
        raise InvalidGraph(f"a call of the function {function.name!r} has more inputs or outputs than it takes")
    names = {"": "", **dict(itertools.zip_longest(function.input, call.input, fillvalue=""))}
    body = FunctionProto(node=function.node)
    aliases = []
    for formal, actual in zip(function.output, call.output, strict=False):
        if actual and names.setdefault(formal, actual) != actual:  # it returns an input, or one value twice
            aliases.append(helper.make_node("Identity", [names[formal]], [actual]))
    attributes = {attribute.name: attribute for attribute in (*function.attribute_proto, *call.attribute)}
    _specialize(body.node, names, attributes, prefix)
    return [*body.node, *aliases]


def _specialize(
    nodes: Iterable[NodeProto], names: Mapping[str, str], attributes: Mapping[str, AttributeProto], prefix: str
) -> None:
    for node in nodes:
        node.name = node.name and prefix + node.name
        for side in node.input, node.output:
            side[:] = [names.get(name, prefix + name) for name in side]
        for position, attribute in reversed(list(enumerate(node.attribute))):
            if attribute.ref_attr_name in attributes:
                name = attribute.name
                attribute.CopyFrom(attributes[attribute.ref_attr_name])
                attribute.name = name
            elif attribute.ref_attr_name:
                del node.attribute[position]
            elif attribute.HasField("g"):
                _specialize_graph(attribute.g, names, attributes, prefix)


def _specialize_graph(
    graph: GraphProto, names: Mapping[str, str], attributes: Mapping[str, AttributeProto], prefix: str
) -> None:
    given: list[onnx.ValueInfoProto | onnx.TensorProto] = [*graph.input, *graph.initializer]
    own = {*(value.name for value in given), *(name for node in graph.node for name in node.output if name)}
    visible = {name: actual for name, actual in names.items() if name not in own}
    for value in (*given, *graph.output):
        value.name = visible.get(value.name, prefix + value.name)
    _specialize(graph.node, visible, attributes, prefix)
