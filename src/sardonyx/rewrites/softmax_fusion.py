"""Recognise a LogSoftmax that is written out."""

from typing import override

import onnx_ir as ir

from .rules import Rule
from .site import Declined, Site, producer_of


def _producer(value: ir.Value | None, op_type: str, user: ir.Node) -> ir.Node:
    node = producer_of(value, op_type)
    if node is None or node.graph is not user.graph or not node.inputs:
        raise Declined(f"it lacks the {op_type} of a LogSoftmax")
    return node


def _operands(subtraction: ir.Node) -> tuple[ir.Value | None, ir.Value | None]:
    if len(subtraction.inputs) != 2 or len(subtraction.outputs) != 1:
        raise Declined("it is malformed")
    return subtraction.inputs[0], subtraction.inputs[1]


def _kept_axes(reduction: ir.Node, site: Site) -> list[int]:
    if not reduction.attributes.get_int("keepdims", 1):
        raise Declined("a reduction drops its axis")
    if len(reduction.inputs) > 1:
        return list(map(int, site.constant(reduction.inputs[1]).flat))
    return list(reduction.attributes.get_ints("axes") or ())


class LogSoftmaxFusion(Rule):
    """Fuses `s - log(sum(exp(s)))` with `s = x - max(x)`, which rounds the logarithm of a near certainty to 0."""

    op_types = ("Sub",)

    @override
    def apply(self, node: ir.Node, site: Site) -> None:
        shifted, logarithm = _operands(node)
        log = _producer(logarithm, "Log", node)
        total = _producer(log.inputs[0], "ReduceSum", node)
        exp = _producer(total.inputs[0], "Exp", node)
        shift = _producer(shifted, "Sub", node)
        x, top = _operands(shift)
        largest = _producer(top, "ReduceMax", node)
        axes = _kept_axes(total, site)
        if exp.inputs[0] is not shifted or largest.inputs[0] is not x or _kept_axes(largest, site) != axes:
            raise Declined("its parts do not work on the same rows")
        if len(axes) != 1 or site.opsets[""] < 13:
            raise Declined("LogSoftmax takes a single axis, and only from opset 13")
        site.bypass(node, site.add_node(node, "LogSoftmax", [x], axis=axes[0]))
        for part in log, total, exp, shift, largest:
            if not any(value.uses() or value.is_graph_output() for value in part.outputs):
                site.remove(part)
