"""The least time that a model could take on this machine. It is read off the graph, whatever our kernels do."""

import math

import numpy as np
import onnx
from onnx import helper, numpy_helper

from sardonyx.cli.report.ceilings import Ceilings, measure_ceilings

from .cases import Case
from .engines import in_a_fresh_process, runner

_PRODUCTS = {"Conv", "ConvTranspose", "Gemm", "MatMul", "GRU", "LSTM"}
_WINOGRAD_SAVING = 4  # F(4,3) on both axes: 36 multiplications in place of 144


def _multiplications(node: onnx.NodeProto, x: list[int], w: list[int], y: list[int]) -> float:
    attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    match node.op_type:
        case "Conv":
            plain = attributes.get("group", 1) == 1 and set(attributes.get("strides", [1])) == {1}
            if plain and len(w) == 3:  # along one axis, F(5,4) for every four taps or F(6,3) for three
                return math.prod(y) * w[1] * min(w[2], math.ceil(w[2] / 4) * 8 / 5, math.ceil(w[2] / 3) * 8 / 6)
            return math.prod(y) * math.prod(w[1:]) / (_WINOGRAD_SAVING if plain and w[2:] == [3, 3] else 1)
        case "ConvTranspose":
            return math.prod(x) * math.prod(w[1:])
        case "GRU" | "LSTM":
            directions, gates, given = w
            hidden = attributes["hidden_size"]
            return math.prod(x[:2]) * directions * gates * (given + hidden)
        case _:
            return math.prod(y) * x[0 if attributes.get("transA") else -1]


def operations(model: onnx.ModelProto, inputs: list[np.ndarray]) -> float:
    """Of the products in its main graph, at the shapes that they have in a run."""
    probed = onnx.ModelProto()
    probed.CopyFrom(model)
    nodes = [node for node in model.graph.node if node.op_type in _PRODUCTS]
    for n, name in enumerate(name for node in nodes for name in (*node.input[:2], node.output[0])):
        probed.graph.node.append(helper.make_node("Shape", [name], [f"probed shape {n}"]))
        probed.graph.output.add(name=f"probed shape {n}")
    shapes = runner("onnxruntime", probed.SerializeToString())(inputs)[len(model.graph.output) :]
    shapes = [shape.tolist() for shape in shapes]
    return 2 * sum(_multiplications(node, *shapes[3 * n : 3 * n + 3]) for n, node in enumerate(nodes))


def weight_bytes(model: onnx.ModelProto) -> int:
    """Without tables that are only looked up in, and at 16 bits where those lose nothing."""
    nodes = model.graph.node
    read = {name for node in nodes for name in node.input[node.op_type == "Gather" :]}
    tensors = {tensor.name: tensor for tensor in model.graph.initializer}
    tensors |= {node.output[0]: a.t for node in nodes for a in node.attribute if a.name == "value" and a.HasField("t")}
    arrays = (numpy_helper.to_array(tensor) for name, tensor in tensors.items() if name in read)
    return sum(array.nbytes // 2 if _fits_16_bits(array) else array.nbytes for array in arrays)


def _fits_16_bits(array: np.ndarray) -> bool:
    if array.dtype != np.float32:
        return False
    with np.errstate(over="ignore"):
        return not (array.view(np.uint32) & 0xFFFF).any() or np.array_equal(array.astype(np.float16), array)


def _work(case: Case) -> tuple[float, int]:
    model = onnx.load(case.path)
    return operations(model, case.inputs()), weight_bytes(model)


class Floors:
    """The larger of a model's arithmetic at the float32 ceiling, and its weights at the speed of memory."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self.ceilings = Ceilings(0, 0)

    def seconds(self, case: Case) -> float | None:
        """None for a model without products, such as a forest."""
        flops, moved = in_a_fresh_process(_work, case)
        # A shared machine's ceilings drift, and only the highest that it has reached gives a floor.
        self.ceilings = Ceilings(*map(max, self.ceilings, in_a_fresh_process(measure_ceilings, self._threads)))
        return self.ceilings.least_seconds(flops, moved) if flops else None
