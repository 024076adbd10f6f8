"""Operators by domain, name and opset, and the binding of a node to its operator."""

from __future__ import annotations

import functools
import hashlib
import inspect
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import onnx
import onnx_ir as ir

from ..errors import Error, Fail, InvalidGraph, Unsupported
from ..graph.functions import opset_of
from ..graph.load import describe
from ..graph.tensors import array_of
from ..runtime.interpreter import call_host
from ..symbolic.dtypes import HALVES
from ..tensors.tensor import Constant, NeedsValue, Tensor
from .expansion import expansion
from .tracer import NeedsData, Tracer

_OUTPUT_COUNT = "outputs"  # a definition with this keyword is told how many outputs its node has
_IGNORED_ATTRIBUTES = {"consumed_inputs"}
_PACKED = "packed"  # the keyword that takes what an operator's `pack` made
_SUPPLIED = {_OUTPUT_COUNT, _PACKED, "tracer"}  # keywords that no node may set
_WIDER = {ir.AttributeType.INT: ir.AttributeType.FLOAT, ir.AttributeType.INTS: ir.AttributeType.FLOATS}


@dataclass(frozen=True)
class Operator:
    domain: str
    name: str
    since: int
    function: Callable[..., Any]
    host: bool = False
    widen: bool = False
    random: bool = False
    pack: Callable[..., Any] | None = None
    stepwise: bool = False

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    @functools.cached_property
    def check_arguments(self) -> Callable[[tuple[object, ...], tuple[str, ...]], None]:
        return functools.lru_cache(16)(functools.partial(_check_arguments, self.signature))

    @property
    def traces(self) -> bool:
        """Whether it takes a `Tracer`. Such an operator receives every kind of value as it is, and is never folded."""
        return "tracer" in self.signature.parameters


class CustomOperator(Protocol):
    """A user's operator, which only the sessions that are given it know."""

    def bind(self, node: ir.Node, opset: int) -> Call | None:
        """Returns None unless this is the node's operator at this version of its domain."""


OPERATORS: dict[tuple[str, str], dict[int, Operator]] = defaultdict(dict)


def op[Definition: Callable[..., Any]](
    name: str,
    since: int = 1,
    *,
    domain: str = "",
    host: bool = False,
    widen: bool = False,
    random: bool = False,
    stepwise: bool = False,
) -> Callable[[Definition], Definition]:
    """Register a function as an operator's meaning, from opset `since` until its next definition.

    Inputs are positional and attributes are keywords. It maps tensors to a tensor or a tuple of them, or with `host`,
    NumPy arrays and Python containers to the same. With `widen`, 16-bit floats reach it as float32, and its float32
    results are rounded back. A `random` one is never folded. A `stepwise` one has jumps, so its 16-bit inputs are
    rounded even in the middle of a chain of arithmetic.
    """

    def register(function: Definition) -> Definition:
        assert since not in OPERATORS[domain, name], f"{name} is defined twice"
        OPERATORS[domain, name][since] = Operator(domain, name, since, function, host, widen, random, stepwise=stepwise)
        return function

    return register


def forwards[Definition: Callable[..., Any]](target: Callable[..., Any]) -> Callable[[Definition], Definition]:
    """Declare that a function passes its `**keywords` on to `target`, so that it takes `target`'s attributes too."""

    def declare(function: Definition) -> Definition:
        own, shared = (inspect.signature(f).parameters for f in (function, target))
        parameters = [p for p in own.values() if p.kind is not p.VAR_KEYWORD]
        parameters += [p for p in shared.values() if p.kind is p.KEYWORD_ONLY and p.name not in own]
        vars(function)["__signature__"] = inspect.Signature(parameters)
        return function

    return declare


@contextmanager
def _explained() -> Iterator[None]:
    """Turn an exception that a definition did not foresee into one of our errors, so that its node is named."""
    try:
        yield
    except (Error, NeedsValue, NeedsData):
        raise
    except Exception as error:
        raise Fail(f"it cannot take these inputs and attributes ({type(error).__name__}: {error})") from error


@dataclass(frozen=True)
class Call:
    """An operator with a node's attributes."""

    operator: Operator
    attributes: Mapping[str, Any]

    def lower(self, inputs: Sequence[Any], tracer: Tracer | None = None) -> list[Any]:
        half = None
        if self.operator.stepwise:
            inputs = [x.rounded() if isinstance(x, Tensor) else x for x in inputs]
        if self.operator.widen:
            half = next((x.dtype for x in inputs if isinstance(x, Tensor) and x.dtype in HALVES), None)
            inputs = [x.widened() if isinstance(x, Tensor) else x for x in inputs]
        with _explained():
            results = self.operator.function(
                *inputs, **self.attributes, **({"tracer": tracer} if self.operator.traces else {})
            )
        results = list(results) if isinstance(results, tuple) else [results]
        return results if half is None else [y.narrowed(half) if isinstance(y, Tensor) else y for y in results]

    def evaluate(self, inputs: Sequence[Any]) -> list[Any]:
        """Compute the outputs for NumPy inputs, in NumPy."""
        if self.operator.host:
            return call_host(self.operator.function, inputs, self.attributes)
        results = self.lower([Constant(x) if isinstance(x, np.ndarray) else x for x in inputs])
        return [y.value() if isinstance(y, Tensor) else y for y in results]

    def on_host(self) -> tuple[Callable[..., Any], Mapping[str, Any]]:
        """Returns a module-level function that evaluates this call, and its keywords. A built-in's can be cached."""
        operator = self.operator
        if OPERATORS.get((operator.domain, operator.name), {}).get(operator.since) is not operator:
            return evaluate_call, {"call": self}
        if operator.host:
            return operator.function, self.attributes
        name = operator.domain, operator.name, operator.since
        return evaluate_by_name, {"operator": name, "attributes": self.attributes}

    def packed(self, node: ir.Node, inputs: Sequence[Any]) -> Call:
        """Add the result of the operator's `pack` to the attributes. The node keeps it for later compilations."""
        if self.operator.pack is None:
            return self
        constants = [x.value() if isinstance(x, Tensor) and x.is_constant else None for x in inputs]
        made, key = node.meta.setdefault(_PACKED, {}), tuple(map(_contents, constants))
        if key not in made:
            attributes = {name: value for name, value in self.attributes.items() if name not in _SUPPLIED}
            try:
                with _explained():
                    made[key] = self.operator.pack(*map(read_only, constants), **attributes)
            except Error as error:
                raise error.at(describe(node)) from error.__cause__
        return replace(self, attributes={**self.attributes, _PACKED: made[key]})


def _contents(array: np.ndarray | None) -> Hashable:
    if array is None:
        return None
    data = repr(array.tolist()).encode() if array.dtype == object else array.tobytes()
    return array.shape, array.dtype, hashlib.sha256(data).digest()


def read_only(value: Any) -> Any:
    """Returns a view for users' code, which must change neither a feed nor a weight."""
    if not isinstance(value, np.ndarray):
        return list(map(read_only, value)) if isinstance(value, list) else value
    view = value.view()
    view.flags.writeable = False
    return view


def evaluate_call(*inputs: Any, call: Call) -> tuple[Any, ...]:
    return tuple(call.evaluate(list(map(read_only, inputs))))


def evaluate_by_name(*inputs: Any, operator: tuple[str, str, int], attributes: Mapping[str, Any]) -> tuple[Any, ...]:
    """Run `Call.evaluate` as a host function, for values that generated code cannot hold, such as strings."""
    domain, name, since = operator
    return tuple(Call(OPERATORS[domain, name][since], attributes).evaluate(inputs))


def bind(node: ir.Node, opsets: Mapping[str, int], custom: Sequence[CustomOperator] = ()) -> Call:
    """Find a node's operator and check its attributes. Of the `custom` ones, the last that fits wins."""
    opset = opset_of(node, opsets)
    try:
        for candidate in reversed(custom):
            if call := candidate.bind(node, opset):
                return call
        _check_attributes(node, opset)
        return fit(node, _operator(node, opset))
    except Error as error:
        raise error.at(describe(node)) from error.__cause__


def defined_operator(domain: str, name: str, opset: int) -> Operator | None:
    versions = OPERATORS.get((domain, name), {})
    return versions.get(max((since for since in versions if since <= opset), default=0))


def _operator(node: ir.Node, opset: int) -> Operator:
    """Errors have ONNX Runtime's classes, which tell a missing definition from an operator that does not exist."""
    if operator := defined_operator(node.domain, node.op_type, opset):
        return operator
    if definition := expansion(node, opset):
        return Operator(node.domain, node.op_type, 1, definition)
    versions = OPERATORS.get((node.domain, node.op_type))
    reason = "this operator is not supported"
    if versions:
        reason = f"this operator is supported from opset {min(versions)}, but the model uses opset {opset}"
    if onnx.defs.has(node.op_type, opset, node.domain) or node.domain.startswith("com.microsoft"):
        raise Unsupported(reason)
    if node.domain in ("", "ai.onnx.ml"):
        raise InvalidGraph(reason if versions else f"{reason}, nor does ONNX define it at opset {opset}")
    raise Fail(f"{reason}: see SessionOptions.register_custom_operator for opset {opset} of {node.domain!r}")


@functools.lru_cache(maxsize=1024)
def _schema_attributes(domain: str, name: str, opset: int) -> Mapping[str, tuple[bool, ir.AttributeType]] | None:
    """Returns whether each attribute of the schema is required, and its type."""
    if not onnx.defs.has(name, opset, domain):
        return None
    declared: Mapping[str, Any] = onnx.defs.get_schema(name, opset, domain).attributes
    return {key: (formal.required, ir.AttributeType[formal.type.name]) for key, formal in declared.items()}


def _check_attributes(node: ir.Node, opset: int) -> None:
    """Check a node against its schema. An attribute that the schema lacks passes if the definition takes it."""
    declared = _schema_attributes(node.domain, node.op_type, opset)
    if declared is None:
        return
    attributes = dict(node.attributes.items())
    for name, (required, kind) in declared.items():
        given = attributes.get(name)
        if given is None and required:
            raise InvalidGraph(f"its attribute {name!r} is required")
        if given is not None and kind not in (given.type, _WIDER.get(given.type)):
            raise InvalidGraph(f"its attribute {name!r} must be of type {kind.name}, not {given.type.name}")
    for name in attributes:
        if name not in declared and name not in _IGNORED_ATTRIBUTES:
            operator = defined_operator(node.domain, node.op_type, opset)
            if operator is None or not _takes(operator, name):
                raise InvalidGraph(f"the attribute {name!r} is not supported: the operator has none of that name")


def _takes(operator: Operator, attribute: str) -> bool:
    return attribute not in _SUPPLIED and any(
        parameter.kind is parameter.VAR_KEYWORD or (name == attribute and parameter.kind is parameter.KEYWORD_ONLY)
        for name, parameter in operator.signature.parameters.items()
    )


def fit(node: ir.Node, operator: Operator) -> Call:
    """Check a node's inputs and attributes against a definition's signature."""
    parameters = operator.signature.parameters
    attributes = {
        name: _python_value(value) for name, value in node.attributes.items() if name not in _IGNORED_ATTRIBUTES
    }
    for name in attributes:
        if not _takes(operator, name):
            raise Unsupported(f"the attribute {name!r} is not supported")
    if _OUTPUT_COUNT in parameters:
        attributes[_OUTPUT_COUNT] = len(node.outputs)
    later = [name for name, is_given in (("tracer", operator.traces), (_PACKED, operator.pack)) if is_given]
    operator.check_arguments(tuple(None if x is None else () for x in given_inputs(node)), (*attributes, *later))
    return Call(operator, attributes)


def _check_arguments(signature: inspect.Signature, inputs: tuple[object, ...], keywords: tuple[str, ...]) -> None:
    """`inputs` holds None for each omitted input, and a placeholder for the others."""
    parameters = signature.parameters
    try:
        bound = signature.bind(*inputs, **dict.fromkeys(keywords, ()))
    except TypeError as error:
        raise InvalidGraph(f"its inputs or attributes do not fit the operator: {error}") from None
    for name, value in bound.arguments.items():
        if (
            value is None
            and parameters[name].default is inspect.Parameter.empty
            and "None" not in str(parameters[name].annotation)
        ):
            raise InvalidGraph(f"its input {name!r} is required")


def given_inputs(node: ir.Node) -> list[ir.Value | None]:
    """Returns a node's inputs without the omitted ones at the end."""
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
