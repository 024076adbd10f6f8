"""Fold a scale or a shift of each output channel into the convolution before it."""

from typing import override

import numpy as np
import onnx_ir as ir

from .rules import Rule
from .site import Declined, Site, producer_of


class _Conv:
    """A convolution with constant weights, whose output only `user` reads."""

    def __init__(self, value: ir.Value | None, user: ir.Node, site: Site) -> None:
        node = producer_of(value, "Conv")
        if value is None or node is None or node.graph is not user.graph:
            raise Declined("its input is not a convolution's output")
        if len(value.uses()) > 1 or value.is_graph_output():
            raise Declined("the convolution's output is needed elsewhere")
        self._node, self._user, self._site = node, user, site
        self.weights = site.constant(node.inputs[1])
        has_bias = len(node.inputs) > 2 and node.inputs[2] is not None
        self.bias = site.constant(node.inputs[2]) if has_bias else np.zeros(self.weights.shape[:1], self.weights.dtype)
        if self.weights.ndim < 3 or self.bias.shape != self.weights.shape[:1]:
            raise Declined("the convolution is malformed")

    def per_channel(self, array: np.ndarray) -> np.ndarray:
        """Returns the value that `array` broadcasts onto each output channel."""
        shape = (1,) * (self.weights.ndim - array.ndim) + array.shape
        if (
            len(shape) > self.weights.ndim
            or array.size != shape[1]
            or shape[1] not in (1, len(self.bias))
            or array.dtype != self.bias.dtype
        ):
            raise Declined("its operand is not one value for each channel")
        return array.ravel().astype(np.float64)

    def absorb(self, scale: np.ndarray | None, shift: np.ndarray | float) -> None:
        dtype, node = self.weights.dtype, self._node
        with np.errstate(all="ignore"):
            changed = {2: (self.bias.astype(np.float64) * (1 if scale is None else scale) + shift).astype(dtype)}
            if scale is not None:
                factors = scale.reshape(-1, *[1] * (self.weights.ndim - 1)).astype(np.promote_types(dtype, np.float32))
                changed[1] = (self.weights * factors).astype(dtype, copy=False)
        if not all(np.isfinite(array).all() for array in changed.values()):
            raise Declined("the folded weights would not be finite")
        node.resize_inputs(3)
        for position, array in changed.items():
            old = node.inputs[position]
            node.replace_input_with(
                position, self._site.add_constant(node, array, old.name if old is not None else "bias")
            )
            self._site.release(old)
        self._site.bypass(self._user, node.outputs[0])


def _conv_and_operand(node: ir.Node, site: Site) -> tuple[_Conv, np.ndarray]:
    if node.attributes:
        raise Declined("it broadcasts in the manner of an old opset")
    first, second = sorted(node.inputs, key=lambda value: producer_of(value, "Conv") is None)
    conv = _Conv(first, node, site)
    return conv, conv.per_channel(site.constant(second))


class ConvMulFusion(Rule):
    op_types = ("Mul",)

    @override
    def apply(self, node: ir.Node, site: Site) -> None:
        conv, scale = _conv_and_operand(node, site)
        conv.absorb(scale, 0)


class ConvAddFusion(Rule):
    op_types = ("Add",)

    @override
    def apply(self, node: ir.Node, site: Site) -> None:
        conv, shift = _conv_and_operand(node, site)
        conv.absorb(None, shift)


class ConvBatchNormalizationFusion(Rule):
    op_types = ("BatchNormalization",)

    @override
    def apply(self, node: ir.Node, site: Site) -> None:
        conv = _Conv(node.inputs[0], node, site)
        if len(node.outputs) > 1 or node.attributes.get_int("training_mode"):
            raise Declined("it is in training mode")
        gain, offset, mean, variance = parameters = [
            site.constant(value).astype(np.float64) for value in node.inputs[1:]
        ]
        if any(parameter.shape != conv.bias.shape for parameter in parameters):
            raise Declined("its parameters are not one value for each channel")
        with np.errstate(all="ignore"):
            scale = gain / np.sqrt(variance + node.attributes.get_float("epsilon", 1e-5))
        conv.absorb(scale, offset - mean * scale)
