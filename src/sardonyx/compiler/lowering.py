"""Walk a graph, turning each node into primitives or a host call."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import onnx_ir as ir

from ..errors import Error, InvalidGraph
from ..graph.load import describe
from ..graph.tensors import array_of
from ..ops.registry import Call, bind, evaluate_by_name, given_inputs
from ..plan.dtypes import is_native
from ..plan.tensor import Constant, NeedsValue, Tensor, ancestry
from .recorder import Hosted, Recorder

Scope = dict[ir.Value, Any]


class Lowering:
    """One trace of a graph."""

    recorder: Recorder

    def __init__(self, opsets: Mapping[str, int]) -> None:
        self._opsets = opsets
        self._scopes: list[Scope] = []
        self._contents: dict[tuple[Tensor, bool], Tensor] = {}

    def live(self) -> Iterator[Any]:
        return (value for scope in self._scopes for value in scope.values())

    def graph(self, graph: ir.Graph, given: Scope) -> list[Any]:
        """The graph's outputs, given its inputs and the outer values that it reads."""
        nodes = _needed_nodes(graph)
        uses = Counter(value for node in nodes for value in node.inputs) + Counter(graph.outputs)
        scope = dict(given)
        self._scopes.append(scope)

        def lookup(value: ir.Value | None) -> Any:
            if value is not None and value not in scope:
                assert value.const_value is not None
                scope[value] = Constant(array_of(value.const_value))
            return None if value is None else scope[value]

        for node in nodes:
            results = self._node(node, [lookup(value) for value in given_inputs(node)], [uses[value] > 0 for value in node.outputs])
            scope.update((value, result) for value, result in zip(node.outputs, results, strict=False) if uses[value])
            for value in node.inputs:
                uses[value] -= 1
                if value is not None and not uses[value]:
                    del scope[value]
        outputs = [lookup(value) for value in graph.outputs]
        self._scopes.pop()
        return outputs

    def _node(self, node: ir.Node, inputs: list[Any], wanted: Sequence[bool]) -> list[Any]:
        call, origin = bind(node, self._opsets), describe(node)
        operator = call.operator
        if operator.host:
            return self.recorder.call(operator.function, call.attributes, inputs, wanted, origin)
        constant = all(x is None or (isinstance(x, Tensor) and x.is_constant) for x in inputs)
        if constant or not any(map(_stays_in_python, inputs)):
            results = self._lower(call, inputs, origin)
            if any(is_wanted and y is None for is_wanted, y in zip(wanted, results + [None] * len(wanted), strict=False)):
                raise InvalidGraph(f"{origin}: it has more outputs than the operator gives")
            if constant or not any(map(_stays_in_python, results)):
                return results
        arguments = {"operator": (operator.domain, operator.name, operator.since), "attributes": call.attributes}
        return self.recorder.call(evaluate_by_name, arguments, inputs, wanted, origin)

    def _lower(self, call: Call, inputs: list[Any], origin: str) -> list[Any]:
        first = Constant(0).serial
        while True:
            try:
                results = call.lower(inputs)
            except NeedsValue as need:
                inputs = self._supply(need, inputs, first)
            except Error as error:
                raise error.at(origin) from None
            else:
                break
        for tensor in ancestry((y for y in results if isinstance(y, Tensor)), stop=lambda tensor: tensor.serial < first):
            if tensor.serial > first:
                tensor.origin = origin
        return results

    def _supply(self, need: NeedsValue, inputs: list[Any], first: int) -> list[Any]:
        """Replace the inputs that the needed tensor is made from by their contents in this run."""
        as_sizes = need.as_sizes and any(x is need.tensor for x in inputs)
        sources = [x for x in ancestry([need.tensor], stop=lambda x: x.serial < first) if any(x is y for y in inputs) and not x.is_constant]
        assert sources, "an operator needs the contents of a tensor that its inputs do not fix"
        for source in sources:
            if (source, as_sizes) not in self._contents:
                self._contents[source, as_sizes] = self.recorder.contents(source, as_sizes)
        return [self._contents[x, as_sizes] if any(x is source for source in sources) else x for x in inputs]


def _stays_in_python(value: Any) -> bool:
    return isinstance(value, Hosted) or (isinstance(value, Tensor) and not is_native(value.dtype))


def _needed_nodes(graph: ir.Graph) -> list[ir.Node]:
    needed: set[ir.Value | None] = set(graph.outputs)
    nodes = []
    for node in reversed(graph):
        if not needed.isdisjoint(node.outputs):
            nodes.append(node)
            needed.update(node.inputs)
    return nodes[::-1]
