"""Operators by domain, name and opset, and the binding of a node to its operator."""

from __future__ import annotations

import functools
import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir

from ..errors import Error, InvalidGraph, Unsupported
from ..graph.load import describe
from ..graph.tensors import array_of
from ..plan.dtypes import F32, HALVES
from ..plan.tensor import Constant, Tensor
from ..runtime.interpreter import call_host
from .expansion import expansion
from .tracer import Tracer

Definition = TypeVar("Definition", bound=Callable[..., Any])

_OUTPUT_COUNT = "outputs"  # a definition with this keyword is told how many outputs its node has
_IGNORED_ATTRIBUTES = {"consumed_inputs"}


@dataclass(frozen=True)
class Operator:
    domain: str
    name: str
    since: int
    function: Callable[..., Any]
    host: bool
    widen: bool
    random: bool

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    @property
    def traces(self) -> bool:
        """Whether it needs a `Tracer`. Then it is given every kind of value as it is, and is never folded."""
        return "tracer" in self.signature.parameters


OPERATORS: dict[tuple[str, str], dict[int, Operator]] = defaultdict(dict)


def op(
    name: str, since: int = 1, *, domain: str = "", host: bool = False, widen: bool = False, random: bool = False
) -> Callable[[Definition], Definition]:
    """Register a function as an operator's meaning, from opset `since` until its next definition.

    Inputs are positional and attributes are keywords. It maps tensors to a tensor or a tuple of them, or with `host`,
    NumPy arrays and Python containers to the same. With `widen`, 16-bit floats reach it as float32, and its float32
    results are rounded back. A `random` one is never folded.
    """

    def register(function: Definition) -> Definition:
        assert since not in OPERATORS[domain, name], f"{name} is defined twice"
        OPERATORS[domain, name][since] = Operator(domain, name, since, function, host, widen, random)
        return function

    return register


@dataclass(frozen=True)
class Call:
    """An operator with a node's attributes."""

    operator: Operator
    attributes: Mapping[str, Any]

    def lower(self, inputs: Sequence[Any], tracer: Tracer | None = None) -> list[Any]:
        half = None
        if self.operator.widen:
            half = next((x.dtype for x in inputs if isinstance(x, Tensor) and x.dtype in HALVES), None)
            inputs = [x.cast(F32) if isinstance(x, Tensor) and x.dtype in HALVES else x for x in inputs]
        results = self.operator.function(
            *inputs, **self.attributes, **({"tracer": tracer} if self.operator.traces else {})
        )
        results = list(results) if isinstance(results, tuple) else [results]
        return (
            results
            if half is None
            else [y.cast(half) if isinstance(y, Tensor) and y.dtype == F32 else y for y in results]
        )

    def evaluate(self, inputs: Sequence[Any]) -> list[Any]:
        """The outputs for NumPy inputs, computed in NumPy."""
        if self.operator.host:
            return call_host(self.operator.function, inputs, self.attributes)
        results = self.lower([Constant(x) if isinstance(x, np.ndarray) else x for x in inputs])
        return [y.value() if isinstance(y, Tensor) else y for y in results]


def evaluate_by_name(*inputs: Any, operator: tuple[str, str, int], attributes: Mapping[str, Any]) -> tuple[Any, ...]:
    """`Call.evaluate` as a host function, for values that generated code cannot hold, such as strings."""
    domain, name, since = operator
    return tuple(Call(OPERATORS[domain, name][since], attributes).evaluate(inputs))


def bind(node: ir.Node, opsets: Mapping[str, int]) -> Call:
    try:
        return _bind(node, opsets)
    except Error as error:
        raise error.at(describe(node)) from None


def _bind(node: ir.Node, opsets: Mapping[str, int]) -> Call:
    versions, opset = OPERATORS.get((node.domain, node.op_type), {}), opsets.get(node.domain, 1)
    if not versions and (definition := expansion(node, opset)):
        versions = {1: Operator(node.domain, node.op_type, 1, definition, host=False, widen=False, random=False)}
    if not versions:
        raise Unsupported("this operator is not supported")
    if min(versions) > opset:
        raise Unsupported(f"this operator is supported from opset {min(versions)}, but the model uses opset {opset}")
    operator = versions[max(since for since in versions if since <= opset)]
    parameters = operator.signature.parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    attributes = {
        name: _python_value(value) for name, value in node.attributes.items() if name not in _IGNORED_ATTRIBUTES
    }
    for name in attributes:
        if not takes_any and (name not in parameters or parameters[name].kind is not inspect.Parameter.KEYWORD_ONLY):
            raise Unsupported(f"the attribute {name!r} is not supported")
    if _OUTPUT_COUNT in parameters:
        attributes[_OUTPUT_COUNT] = len(node.outputs)
    try:
        bound = operator.signature.bind(
            *given_inputs(node), **attributes, **({"tracer": None} if operator.traces else {})
        )
    except TypeError as error:
        raise InvalidGraph(f"its inputs or attributes do not fit the operator: {error}") from None
    for name, value in bound.arguments.items():
        if (
            value is None
            and name != "tracer"
            and parameters[name].default is inspect.Parameter.empty
            and "None" not in str(parameters[name].annotation)
        ):
            raise InvalidGraph(f"its input {name!r} is required")
    return Call(operator, attributes)


def given_inputs(node: ir.Node) -> list[ir.Value | None]:
    """Without the omitted ones at the end."""
    inputs = list(node.inputs)
    while inputs and inputs[-1] is None:
        inputs.pop()
    return inputs


def _python_value(attribute: ir.Attr) -> Any:
    if attribute.type == ir.AttributeType.TENSOR:
        return array_of(attribute.value)
    if attribute.type == ir.AttributeType.TENSORS:
        return [array_of(tensor) for tensor in attribute.value]
    return list(attribute.value) if isinstance(attribute.value, tuple) else attribute.value
