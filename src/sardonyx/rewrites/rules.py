"""Rules, and the transformer that applies them."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from ..graph.tensors import array_of, tensor_of

ANY_OPERATOR = "*"


class Declined(Exception):
    """Why a rule left a node alone."""


class Site:
    """What a rule may know of the model around a node, and the edits that it may make."""

    def __init__(self, model: ir.Model) -> None:
        self.opsets = model.opset_imports
        graphs = list(model.graphs())
        values = [value for graph in graphs for value in (*graph.inputs, *graph.initializers.values())]
        self._names = {value.name for value in values} | {
            value.name for graph in graphs for node in graph for value in node.outputs
        }

    def constant(self, value: ir.Value | None) -> np.ndarray:
        """Declines unless no run can change the value. The array may be shared: do not write to it."""
        if value is None or value.const_value is None or not value.is_initializer() or value.is_graph_input():
            raise Declined(f"{value and value.name!r} is not a constant")
        return array_of(value.const_value)

    def add_constant(self, node: ir.Node, array: np.ndarray, stem: str | None) -> ir.Value:
        """A new initialiser in the node's graph."""
        name = stem or "constant"
        while name in self._names:
            name = f"{stem}_{len(self._names)}" if name == stem else name + "_"
        self._names.add(name)
        value = ir.Value(name=name, const_value=tensor_of(array, name))
        assert node.graph is not None
        node.graph.register_initializer(value)
        return value

    def remove(self, node: ir.Node) -> None:
        inputs = node.inputs
        assert node.graph is not None
        node.graph.remove(node, safe=True)
        for value in inputs:
            self.release(value)

    def release(self, value: ir.Value | None) -> None:
        """Drop an initialiser that has lost its last user."""
        if (
            value is not None
            and value.is_initializer()
            and not (value.uses() or value.is_graph_input() or value.is_graph_output())
        ):
            assert value.graph is not None
            assert value.name is not None
            del value.graph.initializers[value.name]


class Rule:
    """Rewrites nodes of the default domain whose type is in `op_types`."""

    op_types: tuple[str, ...]

    def apply(self, node: ir.Node, site: Site) -> None:
        """Change the graph, or raise `Declined` and leave it as it was."""
        raise NotImplementedError


class RuleBasedTransformer:
    """Offers each node, in order, to the rules for its type."""

    def __init__(self, rules: Iterable[Rule] = ()) -> None:
        self._rules: dict[str, list[Rule]] = defaultdict(list)
        for rule in rules:
            self.register(rule)

    def register(self, rule: Rule) -> None:
        for op_type in rule.op_types:
            self._rules[op_type].append(rule)

    def __call__(self, model: ir.Model) -> None:
        site = Site(model)
        for node in list(model.graph.all_nodes()):
            for rule in (
                *self._rules.get(node.op_type if node.domain == "" else "", ()),
                *self._rules.get(ANY_OPERATOR, ()),
            ):
                if node.graph is not None:
                    with contextlib.suppress(Declined):
                        rule.apply(node, site)
