"""Replace calls of a model's own functions by their bodies.

onnx-ir's inliner refuses omitted outputs, graphs as attributes, and any function of another opset than its model's.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import onnx
import onnx_ir as ir
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, helper

from ..errors import InvalidGraph
from .limits import MAX_CALL_DEPTH, MAX_EXPANDED_BYTES, MAX_GRAPH_DEPTH, MAX_NODES, MAX_OPSET, within
from .names import all_nodes, defined_names, subgraphs

_Key = tuple[str, str, str]

_OPSET = "sardonyx.opset"  # This is a key of a node's metadata.
_MAX_PREFIX_LENGTH = 64


def inline_functions(model: onnx.ModelProto) -> None:
    functions = {(function.domain, function.name, function.overload): function for function in model.functions}
    serials, spent, imported = itertools.count(), _Size(), set[int]()

    def expanded(nodes: Iterable[NodeProto], depth: int, nesting: int) -> Iterator[NodeProto]:
        for node in nodes:
            function = functions.get((node.domain, node.op_type, node.overload))
            if function is None:
                for graph in subgraphs(node):
                    expand(graph, depth, nesting + 1)
                yield node
                continue
            _check_depth(function, depth)
            if id(function) not in imported:
                imported.add(id(function))
                _import_opsets(function, model)
            body = _instance(function, node, f"{function.name[:_MAX_PREFIX_LENGTH]}#{next(serials)}/")
            # Attributes that are passed on can make a body larger than was measured.
            spent.add(len(body), sum(part.ByteSize() for part in body))
            yield from expanded(body, depth + 1, nesting)

    def expand(graph: GraphProto, depth: int, nesting: int) -> None:
        within(nesting, MAX_GRAPH_DEPTH, "the nesting of subgraphs")
        nodes = list(expanded(graph.node, depth, nesting))
        graph.ClearField("node")
        graph.node.extend(nodes)

    if functions:
        _measure(model.graph, functions, {}, 0)
        expand(model.graph, 0, 0)
        model.ClearField("functions")


@dataclass
class _Size:
    """Counts the nodes and bytes that inlining makes, and refuses too many."""

    nodes: int = 0
    bytes: int = 0

    def add(self, nodes: int, size: int) -> None:
        self.nodes, self.bytes = self.nodes + nodes, self.bytes + size
        within(self.nodes, MAX_NODES, "the number of nodes that functions expand to")
        within(self.bytes, MAX_EXPANDED_BYTES, "the number of bytes that functions expand to")


def _measure(
    body: FunctionProto | GraphProto, functions: Mapping[_Key, FunctionProto], known: dict[_Key, _Size], depth: int
) -> _Size:
    """Refuse an expansion that is too large before making any of it. Each function is measured once."""
    total = _Size()
    for node in all_nodes(body):
        if function := functions.get(key := (node.domain, node.op_type, node.overload)):
            if key not in known:
                _check_depth(function, depth)
                known[key] = _measure(function, functions, known, depth + 1)
                known[key].add(len(function.node), function.ByteSize())
            total.add(known[key].nodes, known[key].bytes)
    return total


def _check_depth(function: FunctionProto, depth: int) -> None:
    if depth == MAX_CALL_DEPTH:
        raise InvalidGraph(f"the function {function.name!r} calls itself, or is nested {MAX_CALL_DEPTH} deep")


def _import_opsets(function: FunctionProto, model: onnx.ModelProto) -> None:
    """An operator that has changed between the function's opset and the model's is marked to keep the function's."""

    def version(node: NodeProto, opset: int) -> int | None:
        known = onnx.defs.has(node.op_type, opset, node.domain)
        return onnx.defs.get_schema(node.op_type, opset, node.domain).since_version if known else None

    opsets = {_canonical(entry.domain): entry.version for entry in model.opset_import}
    for entry in function.opset_import:
        domain = _canonical(entry.domain)
        if domain not in opsets:
            model.opset_import.append(entry)
        elif opsets[domain] != entry.version:
            for node in all_nodes(function):
                if node.domain == domain and version(node, entry.version) != version(node, opsets[domain]):
                    node.metadata_props.add(key=_OPSET, value=str(entry.version))


def opset_of(node: ir.Node, opsets: Mapping[str, int]) -> int:
    """Returns the version of the node's domain: the model's, unless the node came from a function with another."""
    own = node.metadata_props.get(_OPSET, "")
    return min(int(own), MAX_OPSET) if own.isdecimal() and len(own) < 20 else opsets.get(node.domain, 1)


def _canonical(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


def _instance(function: FunctionProto, call: NodeProto, prefix: str) -> list[NodeProto]:
    """Returns a copy of the body that reads and writes the values of `call`. Its own names start with `prefix`."""
    if len(call.input) > len(function.input) or len(call.output) > len(function.output):
        raise InvalidGraph(f"a call of the function {function.name!r} has more inputs or outputs than it takes")
    names = {"": "", **dict(itertools.zip_longest(function.input, call.input, fillvalue=""))}
    body = FunctionProto(node=function.node)
    aliases = []
    for formal, actual in zip(function.output, call.output, strict=False):
        if actual and names.setdefault(formal, actual) != actual:  # It returns an input, or one value twice.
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
    own = defined_names(graph)
    visible = {name: actual for name, actual in names.items() if name not in own}
    named: list[onnx.ValueInfoProto | onnx.TensorProto] = [*graph.input, *graph.initializer, *graph.output]
    for value in named:
        value.name = visible.get(value.name, prefix + value.name)
    _specialize(graph.node, visible, attributes, prefix)
