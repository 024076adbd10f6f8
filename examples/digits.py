"""The model that the examples share: a small convolutional classifier with seeded weights and a free batch size.

`python -m examples.digits model.onnx` saves it.
"""

import sys

import numpy as np
import onnx

_GRAPH = """
<ir_version: 10, opset_import: ["" : 21]>
digits (float[batch, 1, 8, 8] image) => (float[batch, 10] chances) {
    convolved = Conv <pads = [1, 1, 1, 1]> (image, filters)
    features = Relu(convolved)
    flat = Flatten(features)
    scores = MatMul(flat, weights)
    chances = Softmax(scores)
}
"""


def model() -> bytes:
    proto, rng = onnx.parser.parse_model(_GRAPH), np.random.default_rng(0)
    for name, shape in {"filters": (16, 1, 3, 3), "weights": (16 * 8 * 8, 10)}.items():
        proto.graph.initializer.append(onnx.numpy_helper.from_array(rng.standard_normal(shape, np.float32) / 4, name))
    return proto.SerializeToString()


def images(count: int) -> np.ndarray:
    return np.random.default_rng(1).standard_normal((count, 1, 8, 8), np.float32)


if __name__ == "__main__":
    onnx.save(onnx.load_from_string(model()), sys.argv[1])
