"""The models that `tools.replay` compiles. Between them they reach every kind of kernel and every micro-kernel."""

from collections.abc import Callable, Iterator
from functools import partial
from unittest import mock

import numpy as np
import onnx
from onnx import helper, numpy_helper

from bench import operators, standins
from bench.encoder import encoder, tokens

type Feed = dict[str, np.ndarray]
type Case = tuple[onnx.ModelProto, Feed]

# Replay runs nothing, so it leaves out the operators that Python takes part in.
_ON_HOST = {"NonZero", "DFT"}


def _model(nodes: list[onnx.NodeProto], feed: Feed, weights: dict[str, object], free: tuple[int, ...] = ()) -> Case:
    ports = [
        helper.make_tensor_value_info(
            name,
            helper.np_dtype_to_tensor_dtype(x.dtype),
            [f"size{axis}" if axis in free else size for axis, size in enumerate(x.shape)],
        )
        for name, x in feed.items()
    ]
    constants = [numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items()]
    graph = helper.make_graph(nodes, "replay", ports, [onnx.ValueInfoProto(name="y")], constants)
    opsets = [helper.make_opsetid(*pair) for pair in (("", 21), ("com.microsoft", 1), ("ai.onnx.ml", 3))]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feed


def _normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def _codes(dtype: type, *shape: int) -> np.ndarray:
    return np.clip(_normal(*shape) * 25 + 128 * (dtype is np.uint8), np.iinfo(dtype).min, 127).astype(dtype)


def _layer(kind: str, x: np.ndarray, w: np.ndarray, free: tuple[int, ...] = (), **attributes: object) -> Case:
    nodes = [helper.make_node(kind, ["x", "w"], ["sums"], **attributes), helper.make_node("Relu", ["sums"], ["y"])]
    return _model(nodes, {"x": x}, {"w": w}, free)


def _four_bits(rows: int, level: int) -> Case:
    attributes = {"K": 512, "N": 384, "bits": 4, "block_size": 32, "accuracy_level": level}
    node = helper.make_node("MatMulNBits", ["x", "w", "s"], ["y"], domain="com.microsoft", **attributes)
    weights = {"w": _codes(np.uint8, 384, 16, 16), "s": abs(_normal(384 * 16))}
    return _model([node], {"x": _normal(rows, 512)}, weights, free=(0,))


def _stumps() -> Case:
    trees = range(20)
    node = helper.make_node(
        "TreeEnsembleRegressor",
        ["x"],
        ["y"],
        domain="ai.onnx.ml",
        n_targets=1,
        nodes_treeids=[tree for tree in trees for _ in range(3)],
        nodes_nodeids=[0, 1, 2] * 20,
        nodes_featureids=[tree % 8 for tree in trees for _ in range(3)],
        nodes_modes=["BRANCH_LEQ", "LEAF", "LEAF"] * 20,
        nodes_values=_normal(60).tolist(),
        nodes_truenodeids=[1, 0, 0] * 20,
        nodes_falsenodeids=[2, 0, 0] * 20,
        target_treeids=[tree for tree in trees for _ in range(2)],
        target_nodeids=[1, 2] * 20,
        target_ids=[0] * 40,
        target_weights=_normal(40).tolist(),
    )
    return _model([node], {"x": _normal(100, 8)}, {}, free=(0,))


def _zoo(build: Callable[[], onnx.ModelProto], *shape: int) -> Case:
    model = build()
    weights = {tensor.name for tensor in model.graph.initializer}
    return model, {port.name: _normal(*shape) for port in model.graph.input if port.name not in weights}


def _single(family: str, size: int) -> Case:
    with mock.patch.object(operators, "_rng", np.random.default_rng(0)):  # Its weights must not depend on the order.
        node = operators.FAMILIES[family](size)
    return node.model(), {f"x{n}": x for n, x in enumerate(node.fed)}


def cases() -> Iterator[tuple[str, Callable[[], Case]]]:
    image, padded = (0, 2, 3), {"pads": [1] * 4}
    in_bfloat16 = (_normal(512, 768).view(np.int32) & -1 << 16).view(np.float32)
    yield "super-resolution", lambda: _zoo(standins.super_resolution, 1, 1, 224, 224)
    yield "shufflenet-v2", lambda: _zoo(standins.shufflenet_v2, 1, 3, 224, 224)
    yield "encoder", lambda: (encoder(layers=1, words=500), tokens(2, 40, words=500))
    yield "deep 3x3", lambda: _layer("Conv", _normal(1, 256, 66, 66), _normal(256, 256, 3, 3), image)
    yield "small 3x3", lambda: _layer("Conv", _normal(1, 256, 13, 13), _normal(256, 256, 3, 3), **padded)
    yield "strided 3x3", lambda: _layer("Conv", _normal(1, 64, 105, 105), _normal(128, 64, 3, 3), strides=[2, 2])
    yield "grouped 3x3", lambda: _layer("Conv", _normal(1, 96, 40, 40), _normal(96, 24, 3, 3), group=4, **padded)
    yield "grouped 1x1", lambda: _layer("Conv", _normal(1, 160, 28, 28), _normal(160, 40, 1, 1), image, group=4)
    yield "few filters", lambda: _layer("Conv", _normal(1, 64, 40, 40), _normal(3, 64, 3, 3), **padded)
    yield "free depthwise", lambda: _layer("Conv", _normal(2, 48, 20, 20), _normal(48, 1, 5, 5), image, group=48)
    yield "tall product", lambda: _layer("MatMul", _normal(4000, 256), _normal(256, 1024))
    yield "deep product", lambda: _layer("MatMul", _normal(16, 20_000), _normal(20_000, 32), (0,))
    yield "bfloat16 weights", lambda: _layer("MatMul", _normal(9, 512), in_bfloat16, (0,))
    yield "int8 product", lambda: _layer("MatMulInteger", _codes(np.int8, 64, 384), _codes(np.int8, 384, 200), (0,))
    yield "int8 3x3", lambda: _layer("ConvInteger", _codes(np.uint8, 1, 64, 30, 30), _codes(np.int8, 64, 64, 3, 3))
    yield "4-bit product", lambda: _four_bits(1, 0)
    yield "4-bit product of bytes", lambda: _four_bits(40, 4)
    yield "trees", _stumps
    for family in (family for family in operators.FAMILIES if family not in _ON_HOST):
        for name, size in operators.SIZES.items():
            yield f"{family}, {name}", partial(_single, family, size)
