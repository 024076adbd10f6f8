"""Networks of many kinds, with seeded weights and a free batch size."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import onnx
from onnx import numpy_helper

from .cases import Case, case_with, exported, made

_LIGHT_MODELS = Path(onnx.__file__).parent / "backend/test/data/light"


@dataclass(frozen=True)
class Network:
    source: Literal["torchscript", "dynamo", "light"]  # one of PyTorch's exporters, or the onnx package
    shape: tuple[int, ...]  # of one sample
    tokens: bool = False

    def input(self, batch: int) -> np.ndarray:
        rng, shape = np.random.default_rng(0), (batch, *self.shape)
        return rng.integers(1000, 30000, shape) if self.tokens else rng.standard_normal(shape, np.float32)


TUNED = {
    "resnet50": Network("torchscript", (3, 256, 256)),
    "mobilenet_v2": Network("torchscript", (3, 192, 192)),
    "efficientnet_b0": Network("torchscript", (3, 240, 240)),
    "regnet_y": Network("dynamo", (3, 288, 288)),
    "densenet121": Network("light", (3, 192, 256)),
    "inception_v1": Network("light", (3, 224, 224)),  # its last pooling fixes the size
    "shufflenet": Network("light", (3, 224, 224)),  # its reshapes do
    "squeezenet": Network("light", (3, 299, 299)),
    "convnext_tiny": Network("dynamo", (3, 256, 256)),
    "swin": Network("torchscript", (3, 256, 256)),
    "unet": Network("dynamo", (3, 192, 192)),
    "retinanet": Network("dynamo", (3, 320, 320)),
    "roberta": Network("dynamo", (96,), tokens=True),
    "wav2vec2": Network("torchscript", (32000,)),
}

# These show what a network that nobody tuned for gets, for as long as nobody profiles them.
FRESH = {
    "resnet34": Network("dynamo", (3, 208, 272)),
    "mobilenet_v3": Network("torchscript", (3, 256, 256)),
    "vovnet27": Network("torchscript", (3, 200, 200)),
    "convmixer": Network("dynamo", (3, 196, 196)),
    "residual_unet": Network("torchscript", (3, 160, 208)),
    "csp_detector": Network("dynamo", (3, 384, 480)),
    "electra_small": Network("dynamo", (160,), tokens=True),
    "whisper_encoder": Network("torchscript", (80, 1000)),
}


def _seed_light_model(name: str, sample: tuple[int, ...], path: Path) -> None:
    """A light model fills each large weight with one number. Here every weight is seeded, and the batch is free."""
    model, rng = onnx.load(_LIGHT_MODELS / f"light_{name}.onnx"), np.random.default_rng(0)
    graph = model.graph
    given = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    shapes = {name: array.shape for name, array in given.items() if array.dtype == np.float32}
    shapes |= {node.output[0]: tuple(given[node.input[0]]) for node in graph.node if node.op_type == "ConstantOfShape"}
    nodes = [node for node in graph.node if node.op_type != "ConstantOfShape"]
    unsqueezed = {node.output[0]: node.input[0] for node in nodes if node.op_type == "Unsqueeze"}
    factors = {unsqueezed.get(node.input[1]) for node in nodes if node.op_type == "Mul"}
    factors |= {node.input[n] for node in nodes if node.op_type == "BatchNormalization" for n in (1, 4)}

    def seeded(name: str, shape: tuple[int, ...]) -> np.ndarray:
        if len(shape) == 1:
            return rng.uniform(0.8, 1.2, shape) if name in factors else rng.normal(0, 0.05, shape)
        summed = shape[-1] if shape[0] == 1 else math.prod(shape[1:])  # Inception keeps a matrix as [1, 1, N, K]
        return rng.normal(0, math.sqrt(1.5 / summed), shape)

    weights = {name: seeded(name, shape).astype(np.float32) for name, shape in shapes.items()}
    for node in nodes:
        if node.op_type == "Reshape":
            target = given[node.input[1]]
            weights[node.input[1]] = target if node.input[0] in shapes else np.array([0, *target[1:]])
    [x] = (value.name for value in graph.input if value.name not in given)
    logits = nodes.pop().input[0] if nodes[-1].op_type == "Softmax" else graph.output[0].name  # Softmax hides errors
    graph = onnx.helper.make_graph(
        nodes,
        name,
        [onnx.helper.make_tensor_value_info(x, onnx.TensorProto.FLOAT, ["batch", *sample])],
        [onnx.helper.make_tensor_value_info(logits, onnx.TensorProto.FLOAT, None)],
        [numpy_helper.from_array(array, name) for name, array in weights.items()],
    )
    onnx.save(onnx.helper.make_model(graph, opset_imports=model.opset_import, ir_version=4), path)


def network_case(name: str, batch: int) -> Case:
    network = (TUNED | FRESH)[name]
    light = network.source == "light"
    path = made(name, lambda path: _seed_light_model(name, network.shape, path)) if light else exported(name)
    shape = " x ".join(map(str, (batch, *network.shape)))
    return case_with(f"{name}, {shape}", path, [network.input(batch)])
