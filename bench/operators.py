"""One small model for each family of operators, at a small and a large size."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
import onnx
from onnx import helper, numpy_helper

from .cases import Case, write_case

_rng = np.random.default_rng(0)


def _normal(*shape: int) -> np.ndarray:
    return _rng.standard_normal(shape, np.float32)


def _weights(*shape: int) -> np.ndarray:
    return _normal(*shape) / np.float32(np.prod(shape[1:]) ** 0.5)


def _below(limit: int, *shape: int) -> np.ndarray:
    return _rng.integers(0, limit, shape)


@dataclass(frozen=True)
class Node:
    """Its inputs are those `fed` in each run and then the `constant` ones, of which None is an omitted one."""

    op_type: str
    fed: list[np.ndarray]
    constant: list[object] = field(default_factory=list)
    attributes: dict[str, object] = field(default_factory=dict)
    outputs: int = 1

    def model(self) -> onnx.ModelProto:
        names = ["" if x is None else f"x{n}" for n, x in enumerate(self.fed + self.constant)]
        results = [f"y{n}" for n in range(self.outputs)]
        constants = zip(names[len(self.fed) :], self.constant, strict=True)
        graph = helper.make_graph(
            [helper.make_node(self.op_type, names, results, **self.attributes)],
            self.op_type,
            [
                helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
                for name, x in zip(names, self.fed, strict=False)
            ],
            [onnx.ValueInfoProto(name=name) for name in results],
            [numpy_helper.from_array(np.asarray(x), name) for name, x in constants if name],
        )
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)


def _image(n: int, channels: int = 64) -> np.ndarray:
    return _normal(1, channels, 4 * n, 4 * n)


def _tokens(n: int) -> np.ndarray:
    return _normal(n * n, 768)


SIZES = {"small": 2, "large": 32}
_3X3 = {"kernel_shape": [3, 3], "pads": [1] * 4}

# Each takes `n` of SIZES. At the large one, a tensor has about a million elements.
FAMILIES: dict[str, Callable[[int], Node]] = {
    "Add broadcast": lambda n: Node("Add", [_image(n), _normal(64, 1, 1)]),
    "Where": lambda n: Node("Where", [_tokens(n) > 0, _tokens(n), _tokens(n)]),
    "Pow": lambda n: Node("Pow", [np.abs(_tokens(n))], [np.float32(1.7)]),
    "Sigmoid": lambda n: Node("Sigmoid", [_tokens(n)]),
    "Tanh": lambda n: Node("Tanh", [_tokens(n)]),
    "Gelu": lambda n: Node("Gelu", [_tokens(n)]),
    "Sin": lambda n: Node("Sin", [_tokens(n)]),
    "Cast": lambda n: Node("Cast", [_tokens(n)], [], {"to": onnx.TensorProto.FLOAT16}),
    "QuantizeLinear": lambda n: Node("QuantizeLinear", [_tokens(n)], [np.float32(0.05), np.int8(3)]),
    "Transpose": lambda n: Node("Transpose", [_image(n)], [], {"perm": [0, 2, 3, 1]}),
    "Concat": lambda n: Node("Concat", [_image(n), _image(n, 32)], [], {"axis": 1}),
    "Slice": lambda n: Node("Slice", [_image(n)], [[0, 1], [999, 999], [2, 3], [2, 2]]),
    "Pad constant": lambda n: Node("Pad", [_image(n)], [[0, 0, 1, 1] * 2]),
    "Pad reflect": lambda n: Node("Pad", [_image(n)], [[0, 0, 3, 3] * 2], {"mode": "reflect"}),
    "Tile": lambda n: Node("Tile", [_image(n, 16)], [[1, 1, 2, 2]]),
    "DepthToSpace": lambda n: Node("DepthToSpace", [_image(n)], [], {"blocksize": 2}),
    "Gather": lambda n: Node("Gather", [_tokens(n), _below(n * n, n * n)]),
    "GatherElements": lambda n: Node("GatherElements", [_tokens(n), _below(768, n * n, 768)], [], {"axis": 1}),
    "GatherND": lambda n: Node("GatherND", [_tokens(n), _below(n * n, n * n, 1)]),
    "ScatterND": lambda n: Node("ScatterND", [_tokens(n), _rng.permutation(n * n)[:, None], _tokens(n)]),
    "ScatterElements": lambda n: Node(
        "ScatterElements", [_tokens(n), _below(768, n * n, 768), _tokens(n)], [], {"axis": 1, "reduction": "add"}
    ),
    "ReduceSum rows": lambda n: Node("ReduceSum", [_tokens(n)], [[1]]),
    "ReduceMax columns": lambda n: Node("ReduceMax", [_tokens(n)], [[0]]),
    "ReduceMean all": lambda n: Node("ReduceMean", [_tokens(n)]),
    "ArgMax": lambda n: Node("ArgMax", [_tokens(n)], [], {"axis": 1}),
    "CumSum": lambda n: Node("CumSum", [_tokens(n)], [1]),
    "TopK": lambda n: Node("TopK", [_tokens(n)], [[10]], outputs=2),
    "NonZero": lambda n: Node("NonZero", [_tokens(n) > 1]),
    "Softmax": lambda n: Node("Softmax", [_tokens(n)]),
    "Softmax channels": lambda n: Node("Softmax", [_image(n)], [], {"axis": 1}),
    "LayerNormalization": lambda n: Node("LayerNormalization", [_tokens(n)], [_normal(768), _normal(768)]),
    "InstanceNormalization": lambda n: Node("InstanceNormalization", [_image(n)], [_normal(64), _normal(64)]),
    "GroupNormalization": lambda n: Node(
        "GroupNormalization", [_image(n)], [_normal(64), _normal(64)], {"num_groups": 16}
    ),
    "BatchNormalization": lambda n: Node("BatchNormalization", [_image(n)], [np.abs(_normal(64)) + 1] * 4),
    "LRN": lambda n: Node("LRN", [_image(n)], [], {"size": 5}),
    "MatMul": lambda n: Node("MatMul", [_tokens(n)], [_weights(768, 768)]),
    "MatMul batched": lambda n: Node("MatMul", [_normal(12, 8 * n, 64), _normal(12, 64, 8 * n)]),
    "Einsum": lambda n: Node(
        "Einsum", [_normal(8 * n, 12, 64), _normal(8 * n, 12, 64)], [], {"equation": "qhd,khd->hqk"}
    ),
    "Conv 3x3": lambda n: Node("Conv", [_image(n)], [_weights(64, 64, 3, 3)], _3X3),
    "Conv 1x1": lambda n: Node("Conv", [_image(n)], [_weights(128, 64, 1, 1)]),
    "Conv depthwise": lambda n: Node("Conv", [_image(n)], [_weights(64, 1, 3, 3)], {"group": 64, **_3X3}),
    "Conv grouped": lambda n: Node("Conv", [_image(n)], [_weights(64, 4, 3, 3)], {"group": 16, **_3X3}),
    "Conv 1-D": lambda n: Node("Conv", [_normal(1, 128, 4 * n * n)], [_weights(128, 128, 7)], {"pads": [3, 3]}),
    "Conv 3-D": lambda n: Node("Conv", [_normal(1, 32, n, n, n)], [_weights(32, 32, 3, 3, 3)], {"pads": [1] * 6}),
    "ConvTranspose": lambda n: Node(
        "ConvTranspose", [_image(n)], [_weights(64, 32, 4, 4)], {"strides": [2, 2], "pads": [1] * 4}
    ),
    "MaxPool": lambda n: Node("MaxPool", [_image(n)], [], {"strides": [2, 2], **_3X3}),
    "AveragePool": lambda n: Node("AveragePool", [_image(n)], [], _3X3),
    "GlobalAveragePool": lambda n: Node("GlobalAveragePool", [_image(n)]),
    "Resize nearest": lambda n: Node("Resize", [_image(n, 16)], [None, np.float32([1, 1, 2, 2])]),
    "Resize linear": lambda n: Node("Resize", [_image(n, 16)], [None, np.float32([1, 1, 2, 2])], {"mode": "linear"}),
    "Resize cubic": lambda n: Node("Resize", [_image(n, 16)], [None, np.float32([1, 1, 1.5, 1.5])], {"mode": "cubic"}),
    "GridSample": lambda n: Node("GridSample", [_image(n), _normal(1, 4 * n, 4 * n, 2) / 2]),
    "LSTM": lambda n: Node(
        "LSTM", [_normal(3 * n, 1, 256)], [_weights(1024, 256)[None], _weights(1024, 256)[None]], {"hidden_size": 256}
    ),
    "DFT": lambda n: Node("DFT", [_normal(n * n, 512, 1)]),
}

# Each reads and writes 64 MB, well past the caches.
MOVEMENTS: dict[str, Callable[[], Node]] = {
    "Transpose of a matrix": lambda: Node("Transpose", [_normal(4096, 4096)]),
    "Transpose to channels last": lambda: Node("Transpose", [_normal(1, 64, 512, 512)], [], {"perm": [0, 2, 3, 1]}),
    "Transpose of heads": lambda: Node("Transpose", [_normal(16, 1024, 16, 64)], [], {"perm": [0, 2, 1, 3]}),
    "Concat of channels": lambda: Node("Concat", [_normal(4, 32, 256, 256) for _ in range(2)], [], {"axis": 1}),
    "Concat of columns": lambda: Node("Concat", [_normal(65536, 128) for _ in range(2)], [], {"axis": 1}),
    "Add of a row": lambda: Node("Add", [_normal(16384, 1024), _normal(1024)]),
    "Add of a column": lambda: Node("Add", [_normal(16384, 1024), _normal(16384, 1)]),
}


def case_of(name: str, node: Node) -> Case:
    return write_case(name, node.model(), node.fed)


def sweep(names: list[str]) -> Iterator[tuple[str, dict[str, Case]]]:
    for name in names:
        yield name, {size: case_of(f"{name} {size}", FAMILIES[name](n)) for size, n in SIZES.items()}


def one_node() -> Case:
    return case_of("one node", Node("Relu", [_normal(1, 8)]))
