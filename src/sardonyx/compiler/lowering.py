"""Walk a graph, turning each node into primitives or a host call."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import onnx_ir as ir

from ..errors import Error, InvalidGraph
from ..graph.load import describe
from ..graph.scopes import needed_nodes, outer_values, reads
from ..graph.tensors import array_of
from ..ops.registry import Call, CustomOperator, bind, given_inputs
from ..ports import Port
from ..runtime.control import Subprogram
from ..symbolic.dtypes import is_native
from ..tensors.tensor import Constant, NeedsValue, Tensor, ancestry
from .recorder import HostValue, Recorder

type Scope = dict[ir.Value, Any]
type Body = Callable[[Lowering, list[Any]], Sequence[Any]]


def graph_body(
    graph: ir.Graph, opsets: Mapping[str, int], outer: Sequence[ir.Value] = (), known: Scope | None = None
) -> Body:
    """Returns a graph as a function of its inputs and then of the `outer` values that are not `known`."""
    return lambda lowering, inputs: lowering.graph(
        graph, opsets, dict(zip([*graph.inputs, *outer], inputs, strict=True)) | (known or {})
    )


class Lowering:
    """The `Tracer` that operators see during one trace. `nest` makes the subprograms that they ask for."""

    recorder: Recorder

    def __init__(
        self, nest: Callable[[Body, Sequence[Port]], Subprogram], custom: Sequence[CustomOperator] = ()
    ) -> None:
        self._nest, self._custom = nest, custom
        self._frames: list[tuple[Scope, Mapping[str, int]]] = []
        self._origin = ""
        self._contents: dict[tuple[Tensor, bool], Tensor] = {}

    def live(self) -> Iterator[Any]:
        return (value for scope, _ in self._frames for value in scope.values())

    def graph(self, graph: ir.Graph, opsets: Mapping[str, int], scope: Scope) -> list[Any]:
        """Returns the graph's outputs, given its inputs and the outer values that it reads."""
        nodes = needed_nodes(graph)
        uses = Counter(value for node in nodes for value in reads(node)) + Counter(graph.outputs)
        self._frames.append((scope, opsets))
        for node in nodes:
            inputs = [None if value is None else self._lookup(value) for value in given_inputs(node)]
            call = bind(node, opsets, self._custom).packed(node, inputs)
            results = self._node(node, call, inputs, [uses[value] > 0 for value in node.outputs])
            scope.update((value, result) for value, result in zip(node.outputs, results, strict=False) if uses[value])
            for value in reads(node):
                uses[value] -= 1
                if not uses[value]:
                    scope.pop(value, None)
        outputs = [self._lookup(value) for value in graph.outputs]
        self._frames.pop()
        return outputs

    def _lookup(self, value: ir.Value) -> Any:
        scope = self._frames[-1][0]
        if value not in scope:
            assert value.const_value is not None
            scope[value] = Constant(array_of(value.const_value))
        return scope[value]

    def _node(self, node: ir.Node, call: Call, inputs: list[Any], wanted: Sequence[bool]) -> list[Any]:
        origin, operator = describe(node), call.operator
        if operator.host:
            return self.recorder.call(*call.on_host(), inputs, wanted, origin)
        settled = operator.traces or all(x is None or (isinstance(x, Tensor) and x.is_constant) for x in inputs)
        if settled or not any(map(_stays_in_python, inputs)):
            results = self._lower(call, inputs, origin)
            if any(wanted[len(results) :]):
                raise InvalidGraph(f"{origin}: it has more outputs than the operator gives")
            if settled or not any(map(_stays_in_python, results)):
                return results
        return self.recorder.call(*call.on_host(), inputs, wanted, origin)

    def _lower(self, call: Call, inputs: list[Any], origin: str) -> list[Any]:
        first, results = Constant(0).serial, None
        outer_origin, self._origin = self._origin, origin
        while results is None:
            try:
                results = call.lower(inputs, self)
            except NeedsValue as need:
                inputs = self._supply(need, inputs, first)
            except Error as error:
                raise error.at(origin) from error.__cause__
        self._origin = outer_origin
        for tensor in ancestry((y for y in results if isinstance(y, Tensor)), stop=lambda x: x.serial < first):
            if tensor.serial > first and not tensor.origin:
                tensor.origin = origin
        if self.recorder.backend.rounds_float16:
            for result in results:
                if isinstance(result, Tensor):
                    result.unrounded = None
        return results

    def _supply(self, need: NeedsValue, inputs: list[Any], first: int) -> list[Any]:
        """Replace the inputs that the needed tensor is made from by their contents in this run."""
        given = {x for x in inputs if isinstance(x, Tensor) and not x.is_constant}
        as_sizes = need.as_sizes and need.tensor in given
        sources = [x for x in ancestry([need.tensor], stop=lambda x: x.serial < first) if x in given]
        assert sources, "an operator needs the contents of a tensor that its inputs do not fix"
        for source in sources:
            if (source, as_sizes) not in self._contents:
                self._contents[source, as_sizes] = self.recorder.contents(source, as_sizes)
        return [self._contents[x, as_sizes] if x in sources else x for x in inputs]

    def call(self, function: Callable[..., Any], inputs: Sequence[Any], outputs: int, **attributes: Any) -> list[Any]:
        return self.recorder.call(function, attributes, inputs, [True] * outputs, self._origin)

    def inline(self, graph: ir.Graph, inputs: Sequence[Any], opsets: Mapping[str, int] | None = None) -> list[Any]:
        scope = {value: self._lookup(value) for value in outer_values(graph)}
        return self.graph(graph, opsets or self._frames[-1][1], scope | dict(zip(graph.inputs, inputs, strict=False)))

    def subgraph(self, graph: ir.Graph, shapes: Sequence[Sequence[Any] | None]) -> tuple[Subprogram, list[Any]]:
        if len(graph.inputs) != len(shapes):
            raise InvalidGraph(f"its subgraph must have {len(shapes)} inputs, not {len(graph.inputs)}")
        outer = {value: self._lookup(value) for value in outer_values(graph)}
        known = {value: Constant(x.value()) for value, x in outer.items() if isinstance(x, Tensor) and x.is_constant}
        passed = {value: x for value, x in outer.items() if value not in known}
        ports = _ports([*shapes, *(x.shape if isinstance(x, Tensor) else None for x in passed.values())])
        return self._nest(graph_body(graph, self._frames[-1][1], list(passed), known), ports), list(passed.values())


def _ports(shapes: Sequence[Sequence[Any] | None]) -> list[Port]:
    return [Port("", shape=tuple(n if isinstance(n, int) else None for n in shape or ())) for shape in shapes]


def _stays_in_python(value: Any) -> bool:
    return isinstance(value, HostValue) or (isinstance(value, Tensor) and not is_native(value.dtype))
