"""What a rule may know of the model around a node, and the edits that it may make."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ..errors import Error
from ..graph.scopes import defined_values
from ..graph.tensors import array_of, tensor_of
from ..ops.registry import CustomOperator, given_inputs, read_only
from .evaluation import NotEvaluated, evaluate_node

_CUSTOM = "sardonyx.custom_operators"


class Declined(Exception):
    """A rule left a node alone. The message says why."""


def attach_operators(model: ir.Model, custom: Sequence[CustomOperator]) -> None:
    """Let every transformer of this model, and of its clones, evaluate a session's own operators."""
    model.graph.meta[_CUSTOM] = tuple(custom)


def producer_of(value: ir.Value | None, op_type: str) -> ir.Node | None:
    """Returns the node that computes `value`, if that is the standard operator `op_type`."""
    node = None if value is None else value.producer()
    return node if node is not None and (node.domain, node.op_type) == ("", op_type) else None


def _is_constant(value: ir.Value) -> bool:
    """Returns whether no run can change the value. An initialiser that is also a graph input can be overridden."""
    return producer_of(value, "Constant") is not None or (value.is_initializer() and not value.is_graph_input())


class Site:
    def __init__(self, model: ir.Model) -> None:
        self.opsets = model.opset_imports
        self._custom = model.graph.meta.get(_CUSTOM, ())
        self._names = {value.name for graph in model.graphs() for value in defined_values(graph)}

    def constant(self, value: ir.Value | None) -> np.ndarray:
        """Returns a constant's array, and declines any other value. The array may be shared, so it is read-only."""
        if value is None or not _is_constant(value):
            raise Declined(f"{'an omitted input' if value is None else repr(value.name)} is not a constant")
        node = value.producer()
        if node is not None:
            return read_only(self.evaluate(node)[0])
        assert value.const_value is not None
        return read_only(array_of(value.const_value))

    def evaluate(self, node: ir.Node, max_growth: int | None = None) -> list[Any]:
        """Compute a node whose inputs are constants. The outputs may be `max_growth` bytes larger than the inputs."""
        inputs = [None if value is None else self.constant(value) for value in given_inputs(node)]
        given = sum(x.nbytes for x in inputs if x is not None)
        limit = None if max_growth is None or node.op_type == "Constant" else given + max_growth
        try:
            return evaluate_node(node, inputs, self.opsets, self._custom, limit)
        except (Error, NotEvaluated) as error:  # a run reports an error, if one ever reaches this node
            raise Declined(str(error)) from error

    def _new_name(self, stem: str) -> str:
        name, number = stem, len(self._names)
        while name in self._names:
            name, number = f"{stem}_{number}", number + 1
        self._names.add(name)
        return name

    def add_constant(self, node: ir.Node, array: np.ndarray, stem: str | None = None) -> ir.Value:
        """Add an initialiser to the node's graph."""
        name = self._new_name(stem or "constant")
        value = ir.Value(name=name, const_value=tensor_of(np.asarray(array), name))
        assert node.graph is not None
        node.graph.register_initializer(value)
        return value

    def add_node(
        self, before: ir.Node, op_type: str, inputs: Sequence[ir.Value | None], domain: str = "", **attributes: Any
    ) -> ir.Value:
        """Insert a node with one output, and return that output."""
        node = ir.node(op_type, inputs, attributes, domain=domain, name=self._new_name(op_type))
        node.outputs[0].name = self._new_name(f"{node.name}_output")
        self.opsets.setdefault(domain, 1)
        before.prepend(node)
        return node.outputs[0]

    def bypass(self, node: ir.Node, source: ir.Value) -> None:
        """Remove a node whose one output equals `source`. A graph output keeps its name."""
        [output] = node.outputs
        if output.is_graph_output():
            producer = source.producer()
            if producer is None or producer.graph is not node.graph or source.is_graph_output():
                raise Declined("it is all that gives a graph output its name")
            source.name, source.type, source.shape = output.name, output.type, output.shape
        output.replace_all_uses_with(source, replace_graph_outputs=True)
        self.remove(node)

    def remove(self, node: ir.Node) -> None:
        """Remove a node whose outputs nothing reads."""
        inputs = node.inputs
        assert node.graph is not None
        node.graph.remove(node, safe=True)
        for value in dict.fromkeys(inputs):
            self.release(value)

    def release(self, value: ir.Value | None) -> None:
        """Drop a constant that has lost its last user."""
        if value is None or not _is_constant(value) or value.uses() or value.is_graph_output():
            return
        if (node := value.producer()) is not None:
            self.remove(node)
        else:
            assert value.graph is not None and value.name is not None
            del value.graph.initializers[value.name]
