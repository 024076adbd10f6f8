"""A stand-in for MiniLM: a BERT encoder in its exporter's idioms, with seeded weights."""

import numpy as np
import onnx
from onnx import TensorProto, helper

from .standins import Net


def encoder(layers: int = 6, heads: int = 12, head: int = 32, words: int = 30522) -> onnx.ModelProto:
    net, width = Net(), heads * head
    op, const = net.op, net.const

    def dense(x, inputs, outputs):
        weights = net.rng.standard_normal((inputs, outputs), np.float32) / inputs**0.5
        return op("Add", op("MatMul", x, const(weights)), const(net.rng.normal(0, 0.05, outputs)))

    def normalized(x, name=""):
        centred = op("Sub", x, op("ReduceMean", x, axes=[-1]))
        spread = op("Sqrt", op("Add", op("ReduceMean", op("Pow", centred, const(2)), axes=[-1]), const(1e-12)))
        scaled = op("Mul", op("Div", centred, spread), const(net.rng.uniform(0.8, 1.2, width)))
        return op("Add", scaled, const(net.rng.normal(0, 0.1, width)), name=name)

    def by_head(x, order):
        return op("Transpose", op("Reshape", dense(x, width, width), net.ints([0, 0, heads, head])), perm=order)

    def embedded(count, indices):
        return op("Gather", const(net.rng.standard_normal((count, width), np.float32)), indices)

    places = op("Slice", const(net.rng.normal(0, 1, (512, width))), net.ints([0]), net.dims("input_ids", 1, 2))
    x = normalized(op("Add", op("Add", embedded(words, "input_ids"), embedded(2, "token_type_ids")), places))
    present = op("Cast", op("Unsqueeze", "attention_mask", axes=[1, 2]), to=TensorProto.FLOAT)
    mask = op("Mul", op("Sub", const(1), present), const(-10000))
    for layer in range(layers):
        scores = op("Div", op("MatMul", by_head(x, [0, 2, 1, 3]), by_head(x, [0, 2, 3, 1])), const(head**0.5))
        mixed = op("MatMul", op("Softmax", op("Add", scores, mask), axis=3), by_head(x, [0, 2, 1, 3]))
        mixed = op("Reshape", op("Transpose", mixed, perm=[0, 2, 1, 3]), net.ints([0, 0, width]))
        x = normalized(op("Add", dense(mixed, width, width), x))
        y = dense(x, width, 4 * width)
        y = op("Mul", op("Mul", y, op("Add", op("Erf", op("Div", y, const(2**0.5))), const(1))), const(0.5))
        x = normalized(op("Add", dense(y, 4 * width, width), x), "last_hidden_state" if layer == layers - 1 else "")
    model = net.model(11, {}, {"last_hidden_state": ["batch", "length", width]})
    for name in "input_ids", "attention_mask", "token_type_ids":
        model.graph.input.append(helper.make_tensor_value_info(name, TensorProto.INT64, ["batch", "length"]))
    return model


def tokens(batch: int, length: int, words: int = 30522) -> dict[str, np.ndarray]:
    """Later sentences are shorter, and padded."""
    ids = np.random.default_rng(0).integers(0, words, (batch, length))
    mask = np.arange(length) < np.linspace(length, length / 2, batch)[:, None]
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": ids % 2}
