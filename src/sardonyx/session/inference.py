"""Types and shapes that a model leaves undeclared. They describe results, and no compiled code relies on them."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace

import onnx
import onnx_ir as ir
from onnx import helper

from ..graph.functions import opset_of
from ..graph.load import port_of
from ..ops.registry import defined_operator
from ..ports import Port

_LARGEST_READ = 1024  # Inference reads shapes and axes, and never a tensor of more elements than this.
_LOOPS = {"Loop", "Scan"}
_OPAQUE = "sardonyx.opaque"  # ONNX infers nothing about nodes of this domain.

# Each of ONNX Runtime's own operators maps to a standard one whose first output has the same type and shape.
_LOOKALIKES = {
    "FusedConv": "Conv",
    "FusedGemm": "Gemm",
    **dict.fromkeys(("Gelu", "BiasGelu", "FastGelu", "QuickGelu", "RotaryEmbedding"), "Identity"),
    **dict.fromkeys(("LayerNormalization", "SimplifiedLayerNormalization"), "Identity"),
    **dict.fromkeys(("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"), "Identity"),
}


def complete_outputs(model: ir.Model, inputs: Sequence[Port], outputs: Sequence[Port]) -> tuple[Port, ...]:
    """Fill the gaps in `outputs`. Loop bodies' outputs are filled in place, for loops that run no iteration."""
    has_loops = any(node.op_type in _LOOPS for node in model.graph.all_nodes())
    if not has_loops and all(map(_is_complete, outputs)):
        return tuple(outputs)
    skeleton = _skeleton(model.graph, model.opset_imports)
    by_name = {value.name: value for value in skeleton.input}
    for port in inputs:
        for dim, size in zip(by_name[port.name].type.tensor_type.shape.dim, port.shape or (), strict=False):
            if isinstance(size, int):
                dim.dim_value = size
    opsets = [helper.make_opsetid(*entry) for entry in {**model.opset_imports, _OPAQUE: 1}.items()]
    # A model that cannot be inferred may still run, and if not, compiling says why.
    with contextlib.suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        skeleton = onnx.shape_inference.infer_shapes(helper.make_model(skeleton, opset_imports=opsets)).graph
    _annotate_bodies(model.graph, skeleton)
    known = {value.name: value for value in (*skeleton.output, *skeleton.input)}
    names = {size for port in inputs for size in port.shape or () if isinstance(size, str)}
    return tuple(_merged(port, port_of(known[port.name]), names) for port in outputs)


def _is_complete(port: Port) -> bool:
    return bool(port.type) and (not port.is_tensor or (port.shape is not None and None not in port.shape))


def _merged(declared: Port, inferred: Port, names: set[str]) -> Port:
    """What is declared wins. An inferred name of a size is kept only if an input has it too."""
    if _is_complete(declared) or declared.type not in ("", inferred.type):
        return declared
    shape = inferred.shape and tuple(
        size if isinstance(size, int) or size in names else None for size in inferred.shape
    )
    if declared.shape is None:
        return replace(inferred, shape=shape)
    if shape is None or len(shape) != len(declared.shape):
        return declared
    return replace(declared, shape=tuple(b if a is None else a for a, b in zip(declared.shape, shape, strict=True)))


def _skeleton(graph: ir.Graph, opsets: Mapping[str, int]) -> onnx.GraphProto:
    """Returns the graph without the contents of its weights."""
    inputs, outputs = (list(map(ir.serde.serialize_value, side)) for side in (graph.inputs, graph.outputs))
    weights = [
        _outline(value.const_value, name)
        for name, value in graph.initializers.items()
        if value.const_value is not None and not value.is_graph_input()
    ]
    return helper.make_graph([_node(node, opsets) for node in graph], "skeleton", inputs, outputs, weights)


def _outline(tensor: ir.TensorProtocol, name: str) -> onnx.TensorProto:
    if tensor.size > _LARGEST_READ:
        return onnx.TensorProto(name=name, data_type=tensor.dtype, dims=tensor.shape.numpy())
    proto = ir.serde.serialize_tensor(tensor)
    proto.name = name
    return proto


def _node(node: ir.Node, opsets: Mapping[str, int]) -> onnx.NodeProto:
    inputs, outputs = ([(value and value.name) or "" for value in side] for side in (node.inputs, node.outputs))
    proto = helper.make_node(node.op_type, inputs, outputs, domain=node.domain)
    key, opset = (node.domain, node.op_type), opsets.get(node.domain, 1)
    if node.domain not in opsets or defined_operator(*key, opset) is not defined_operator(*key, opset_of(node, opsets)):
        proto.domain = _OPAQUE
    elif node.domain in ("", "com.microsoft") and not onnx.defs.has(node.op_type, opset, node.domain):
        proto.domain, proto.op_type = ("", _LOOKALIKES[key[1]]) if key[1] in _LOOKALIKES else (_OPAQUE, key[1])
    for name, attribute in node.attributes.items():
        if attribute.type == ir.AttributeType.GRAPH:
            proto.attribute.append(helper.make_attribute(name, _skeleton(attribute.value, opsets)))
        elif attribute.type == ir.AttributeType.TENSOR:
            proto.attribute.append(helper.make_attribute(name, _outline(attribute.value, "")))
        else:
            proto.attribute.append(ir.serde.serialize_attribute(attribute))
    return proto


def _annotate_bodies(graph: ir.Graph, inferred: onnx.GraphProto) -> None:
    for node, twin in zip(graph, inferred.node, strict=True):
        for attribute in (attribute for attribute in twin.attribute if attribute.HasField("g")):
            body = node.attributes[attribute.name].as_graph()
            _annotate_bodies(body, attribute.g)
            for value, info in zip(body.outputs, attribute.g.output, strict=True):
                port = port_of(info)
                if node.op_type in _LOOPS and port.is_tensor and port.dtype is not None and value.graph is body:
                    value.type = ir.TensorType(ir.DataType(info.type.tensor_type.elem_type))
                    value.shape = None if port.shape is None else ir.Shape(port.shape)
