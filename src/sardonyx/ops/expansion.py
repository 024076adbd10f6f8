"""Operators with no definition of ours, expanded from the function bodies in ONNX's schemas."""

from collections.abc import Callable, Sequence
from typing import Any

import onnx
import onnx_ir as ir
from onnx import helper

from ..errors import InvalidGraph, Unsupported
from ..graph.load import load
from ..tensors.tensor import Tensor
from .tracer import Tracer

_DOMAIN = "sardonyx.expansion"


def expansion(node: ir.Node, opset: int) -> Callable[..., Any] | None:
    """Returns a definition for this one node, if its schema has a function body."""
    if not onnx.defs.has(node.op_type, opset, node.domain):
        return None
    schema: Any = onnx.defs.get_schema(node.op_type, opset, node.domain)
    if not schema.has_function and not schema.has_context_dependent_function:
        return None
    _check_against(schema, node)

    def definition(*inputs: Any, tracer: Tracer, **_: Any) -> tuple[Any, ...]:
        call = ir.serde.serialize_node(node)
        call.input[:] = ["" if x is None else f"input{n}" for n, x in enumerate(inputs)]
        given = {attribute.name for attribute in call.attribute}
        call.attribute.extend(
            a.default_value for name, a in schema.attributes.items() if name not in given and a.default_value.name
        )
        model = _inlined(_body(schema, opset, call, inputs), call)
        results = iter(tracer.inline(model.graph, [x for x in inputs if x is not None], model.opset_imports))
        return tuple(next(results) if name else None for name in call.output)

    return definition


def _check_against(schema: Any, node: ir.Node) -> None:
    if len(node.inputs) > schema.max_input or len(node.outputs) > schema.max_output:
        raise InvalidGraph("it has more inputs or outputs than the operator")
    for position, formal in enumerate(schema.inputs):
        absent = position >= len(node.inputs) or node.inputs[position] is None
        if absent and formal.option == onnx.defs.OpSchema.FormalParameterOption.Single:
            raise InvalidGraph(f"its input {formal.name!r} is required")


def _body(schema: Any, opset: int, call: onnx.NodeProto, inputs: Sequence[Any]) -> onnx.FunctionProto:
    contextual = schema.context_dependent_function_opset_versions
    versions = [*schema.function_opset_versions, *contextual]
    version = max((v for v in versions if v <= opset), default=min(versions))
    try:
        if version in contextual:
            types = [_type_of(x).SerializeToString() for x in inputs]
            text = schema.get_context_dependent_function_with_opset_version(version, call.SerializeToString(), types)
        else:
            text = schema.get_function_with_opset_version(version)
    except (RuntimeError, ValueError, onnx.shape_inference.InferenceError) as error:
        raise InvalidGraph(f"its inputs or attributes do not fit the operator: {error}") from error
    body = onnx.FunctionProto.FromString(text)
    if not body.node:
        raise Unsupported("this form of the operator is not supported")
    if all(entry.domain for entry in body.opset_import):  # bodies in other domains use standard operators unannounced
        body.opset_import.append(helper.make_opsetid("", onnx.defs.onnx_opset_version()))
    return body


def _inlined(body: onnx.FunctionProto, call: onnx.NodeProto) -> ir.Model:
    """Returns a model of `call` alone with `body` inlined. Omitted inputs and outputs are left out."""
    call.output[:] = [name and f"output{n}" for n, name in enumerate(call.output)]
    body.domain = call.domain = _DOMAIN
    inputs, outputs = ([onnx.ValueInfoProto(name=name) for name in side if name] for side in (call.input, call.output))
    opsets = [*body.opset_import, helper.make_opsetid(_DOMAIN, 1)]
    graph = helper.make_graph([call], call.op_type, inputs, outputs)
    return load(helper.make_model(graph, functions=[body], opset_imports=opsets).SerializeToString()).model


def _type_of(value: Any) -> onnx.TypeProto:
    if not isinstance(value, Tensor):
        return onnx.TypeProto()
    shape = [size if isinstance(size, int) else None for size in value.shape]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), shape)
