"""From a file or bytes to a checked onnx-ir model. Like ONNX Runtime, it accepts more than `onnx.checker` does."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir
from onnx import AttributeProto

from ..errors import InvalidGraph, printable
from ..image import ModelImage
from ..ports import Port
from .files import Source, read_image
from .functions import inline_functions
from .gradients import attach_bodies
from .limits import MAX_GRAPH_DEPTH, MAX_NODES, within
from .names import check_defined, decode_names, described, subgraphs
from .tensors import array_of, densify, dtype_of, read_tensor, tensor_of


@dataclass(frozen=True)
class LoadedModel:
    """`overridable` are the inputs that have a default. No other declared type or shape is trusted."""

    model: ir.Model
    inputs: tuple[Port, ...]
    overridable: tuple[Port, ...]
    outputs: tuple[Port, ...]


def load(source: Source | ModelImage) -> LoadedModel:
    skeleton, blocks, _ = source if isinstance(source, ModelImage) else read_image(source)
    proto = onnx.ModelProto.FromString(skeleton.data)  # type: ignore[arg-type]
    _prepare(proto.graph, blocks)
    for function in proto.functions:
        _prepare(function, blocks)
    inline_functions(proto)
    within(sum(len(graph.node) for graph in _graphs(proto.graph)), MAX_NODES, "the number of nodes")
    check_defined(proto.graph)
    defaults = {tensor.name for tensor in proto.graph.initializer}
    ports = [port_of(value) for value in proto.graph.input]
    outputs = tuple(map(port_of, proto.graph.output))
    for graph in _graphs(proto.graph):
        del graph.value_info[:]
        for value in (*graph.input, *graph.output):
            if "map(" in _type_name(value.type):  # onnx-ir has no map type.
                value.ClearField("type")
    try:
        model = ir.serde.deserialize_model(proto)
        if "ai.onnx" in model.opset_imports:
            model.opset_imports.setdefault("", model.opset_imports.pop("ai.onnx"))
        model.graph.sort()
    except (ir.serde.SerdeError, ValueError) as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise InvalidGraph(f"the graph is malformed: {printable(str(cause))}") from error
    for part in model.graphs():
        _read_weights(part, blocks)
    attach_bodies(model.graph)
    # Before IR version 4 every initialiser had to be listed as an input, so being listed meant nothing.
    overridable = tuple(port for port in ports if port.name in defaults and proto.ir_version >= 4)
    return LoadedModel(model, tuple(port for port in ports if port.name not in defaults), overridable, outputs)


def _graphs(body: onnx.GraphProto | onnx.FunctionProto, depth: int = 0) -> Iterator[onnx.GraphProto]:
    within(depth, MAX_GRAPH_DEPTH, "the nesting of subgraphs")
    if isinstance(body, onnx.GraphProto):
        yield body
    for graph in subgraphs(*body.node):
        yield from _graphs(graph, depth + 1)


def _prepare(body: onnx.GraphProto | onnx.FunctionProto, blocks: Sequence[np.ndarray]) -> None:
    """Rewrite what onnx-ir cannot hold: sparse tensors, and names that are not text."""
    for part in (body, *_graphs(body)):
        if isinstance(part, onnx.GraphProto):
            part.initializer.extend(densify(sparse, blocks) for sparse in part.sparse_initializer)
            del part.sparse_initializer[:]
        decode_names(part)
        for attribute in (attribute for node in part.node for attribute in node.attribute):
            if attribute.type == AttributeProto.SPARSE_TENSOR and not attribute.ref_attr_name:
                name = attribute.name.removeprefix("sparse_")
                attribute.CopyFrom(onnx.helper.make_attribute(name, densify(attribute.sparse_tensor, blocks)))


def _read_weights(graph: ir.Graph, blocks: Sequence[np.ndarray]) -> None:
    """onnx-ir would copy an inline tensor at each use, and look for an external one in a file."""

    def read(tensor: ir.TensorProtocol | None, name: str | None) -> ir.TensorProtocol:
        assert tensor is not None
        is_block = isinstance(tensor, ir.ExternalTensor)
        return tensor_of(read_tensor(ir.serde.serialize_tensor(tensor), blocks) if is_block else array_of(tensor), name)

    for name, value in graph.initializers.items():
        value.const_value = read(value.const_value, name)
    for node in graph:
        for name, attribute in list(node.attributes.items()):
            if isinstance(attribute.value, ir.ExternalTensor):
                node.attributes[name] = ir.AttrTensor(name, read(attribute.value, attribute.value.name))


def describe(node: ir.Node) -> str:
    return described(node.domain, node.op_type, node.name, [output.name for output in node.outputs[:1]])


def _type_name(kind: onnx.TypeProto) -> str:
    def element(code: int) -> str:
        return onnx.TensorProto.DataType.Name(code).lower() if code in onnx.TensorProto.DataType.values() else str(code)

    match kind.WhichOneof("value"):
        case "tensor_type" | "sparse_tensor_type" as field:
            return f"{field.removesuffix('_type')}({element(getattr(kind, field).elem_type)})"
        case "sequence_type":
            return f"seq({_type_name(kind.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_type_name(kind.optional_type.elem_type)})"
        case "map_type":
            return f"map({element(kind.map_type.key_type)},{_type_name(kind.map_type.value_type)})"
    return ""


def port_of(value: onnx.ValueInfoProto) -> Port:
    kind = value.type
    while (wrapper := kind.WhichOneof("value")) in ("sequence_type", "optional_type"):
        kind = getattr(kind, wrapper).elem_type
    tensor = (kind.map_type.value_type if kind.HasField("map_type") else kind).tensor_type
    has_shape = kind.tensor_type.HasField("shape") and "seq(" not in _type_name(value.type)
    dims = tensor.shape.dim if has_shape else ()
    return Port(
        value.name,
        _type_name(value.type),
        dtype_of(tensor.elem_type) if tensor.elem_type else None,
        tuple(map(_size, dims)) if has_shape else None,
        tuple(dim.denotation for dim in dims),
    )


def _size(dim: onnx.TensorShapeProto.Dimension) -> int | str | None:
    return dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
