"""Operators with no definition of ours, expanded from the function bodies in ONNX's schemas."""

from collections.abc import Callable
from typing import Any

import onnx
import onnx_ir as ir
from onnx import helper

from ..errors import Unsupported
from ..graph.load import load
from ..plan.tensor import Tensor
from .tracer import Tracer


def expansion(node: ir.Node, opset: int) -> Callable[..., Any] | None:
    """A definition for this one node, if its schema has a body."""
    if not onnx.defs.has(node.op_type, opset, node.domain):
        return None
    schema = onnx.defs.get_schema(node.op_type, opset, node.domain)
    plain, contextual = schema.function_opset_versions, schema.context_dependent_function_opset_versions  # type: ignore[attr-defined]
    if not plain and not contextual:
        return None
    version = max((v for v in (*plain, *contextual) if v <= opset), default=min(*plain, *contextual, 1 << 30))

    def definition(*inputs: Any, tracer: Tracer, **_: Any) -> tuple[Any, ...]:
        call = ir.serde.serialize_node(node)
        call.input[:] = ["" if x is None else f"input{n}" for n, x in enumerate(inputs)]
        given = {attribute.name for attribute in call.attribute}
        call.attribute.extend(
            a.default_value for name, a in schema.attributes.items() if name not in given and a.default_value.name
        )
        if version in contextual:
            types = [_type_of(x).SerializeToString() for x in inputs]
            text = schema.get_context_dependent_function_with_opset_version(version, call.SerializeToString(), types)  # type: ignore[attr-defined]
        else:
            text = schema.get_function_with_opset_version(version)  # type: ignore[attr-defined]
        body = onnx.FunctionProto.FromString(text)
        if not body.node:
            raise Unsupported("this form of the operator is not supported")
        body.domain = call.domain = "sardonyx.expansion"
        inputs_given, outputs = (
            [onnx.ValueInfoProto(name=name) for name in names if name] for names in (call.input, call.output)
        )
        opsets = [*body.opset_import, helper.make_opsetid(body.domain, 1)]
        wrapper = helper.make_model(
            helper.make_graph([call], node.op_type, inputs_given, outputs), functions=[body], opset_imports=opsets
        )
        model = load(wrapper.SerializeToString()).model
        results = iter(tracer.inline(model.graph, [x for x in inputs if x is not None], model.opset_imports))
        return tuple(next(results) if name else None for name in call.output)

    return definition


def _type_of(value: Any) -> onnx.TypeProto:
    if not isinstance(value, Tensor):
        return onnx.TypeProto()
    shape = [size if isinstance(size, int) else None for size in value.shape]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), shape)
