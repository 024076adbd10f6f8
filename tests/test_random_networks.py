"""Random graphs exercise the planner: fusion, layout, placement and the arena, at sizes other than the traced ones."""

import os

import numpy as np
import pytest
from support import assert_close, make_model, node, normal, oracle, session


class Network:
    """Values are (batch, channels, height, width). Those of one `scale` have the same height and width."""

    def __init__(self, rng, channels):
        self.rng, self.nodes, self.weights = rng, [], {}
        self.values = [("x", channels, 0)]

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def constant(self, array):
        self.weights[f"w{len(self.weights)}"] = array
        return f"w{len(self.weights) - 1}"

    def op(self, op_type, *inputs, **attributes):
        self.nodes.append(node(op_type, " ".join(inputs), f"v{len(self.nodes)}", **attributes))
        return f"v{len(self.nodes) - 1}"

    def grow(self):
        x, channels, scale = self.pick(*self.values[-3:])
        other, other_channels, _ = self.pick(*(value for value in self.values if value[2] == scale))
        rng, op, constant = self.rng, self.op, self.constant
        match int(rng.integers(17)):
            case 0 | 1 | 2:
                size, stride, group = self.pick(1, 3), self.pick(1, 1, 1, 2), self.pick(1, 1, channels)
                filters = channels if group > 1 else self.pick(4, 16, 18, 32, channels)
                w = normal(rng, filters, channels // group, size, size) / np.float32(size * (channels // group) ** 0.5)
                window = {"pads": [size // 2] * 4, "strides": [stride] * 2, "group": group}
                y = op("Conv", x, constant(w), constant(normal(rng, filters)), **window)
                channels, scale = filters, scale + stride - 1
            case 3:
                y = op(self.pick("Relu", "Tanh", "Sigmoid", "LeakyRelu"), x)
            case 4:
                y = op(
                    self.pick("Add", "Mul", "Max"),
                    x,
                    other if other_channels == channels else constant(normal(rng, channels, 1, 1)),
                )
            case 5:
                y, channels = op("Concat", x, other, axis=1), channels + other_channels
            case 6:
                start, step = int(rng.integers(channels)) // 2, self.pick(1, 1, 2)
                y = op("Slice", x, *(constant([n]) for n in (start, channels, 1, step)))
                channels = len(range(start, channels, step))
            case 7:
                y = op(self.pick("MaxPool", "AveragePool"), x, kernel_shape=[3, 3], pads=[1] * 4)
            case 8:
                y = op("Mul", x, op("Sigmoid", op("ReduceMean", x, constant(self.pick([2, 3], [1], [3])))))
            case 9:
                y = op("Softmax", x, axis=self.pick(1, 2, 3))
            case 10:
                w = normal(rng, channels, self.pick(5, 32)) / np.float32(channels**0.5)
                rows = op("MatMul", op("Transpose", x, perm=[0, 2, 3, 1]), constant(w))
                y, channels = (
                    op("Transpose", op("Softmax", rows) if self.pick(0, 1) else rows, perm=[0, 3, 1, 2]),
                    w.shape[1],
                )
            case 11:
                flat = op("Reshape", x, constant([0, self.pick(1, 2 - channels % 2, channels), -1]))
                y = op("Reshape", op("Sub", flat, op("ReduceMax", flat, constant([2]))), op("Shape", x))
            case 12:
                halves = op("Concat", constant([0, 2 - channels % 2, -1]), op("Shape", x, start=2), axis=0)
                y = op("Reshape", op("Transpose", op("Reshape", x, halves), perm=[0, 2, 1, 3, 4]), op("Shape", x))
            case 13:
                padded = op("Pad", x, constant([0, 0, 0, 2, 0, 0, 2, 0]))
                y = op("Conv", padded, constant(normal(rng, channels, channels, 3, 3) / np.float32(3 * channels**0.5)))
            case 14 | 15:  # a densely connected block
                y = x
                for _ in range(3):
                    w = normal(rng, 8, channels, 1, 1) / np.float32(channels**0.5)
                    y, channels = op("Concat", y, op("Conv", op("Relu", y), constant(w)), axis=1), channels + 8
            case _:
                sizes = op("Concat", op("Shape", other, end=2), op("Shape", "x", start=2), axis=0)
                y, channels, scale = op("Resize", other, "_", "_", sizes, mode="linear"), other_channels, 0
        self.values.append((y, channels, scale))


@pytest.mark.parametrize("case", range(int(os.environ.get("RANDOM_NETWORKS", 40))))
def test_agrees_with_onnx_runtime(rng, guard_pages, case):
    channels = int(rng.choice([3, 16, 26]))
    network = Network(rng, channels)
    for _ in range(12):
        network.grow()
    images = [normal(rng, rng.integers(1, 3), channels, *rng.integers(1, 30, 2)) for _ in range(3 if case % 2 else 1)]
    outputs = dict.fromkeys(name for name, _, _ in (*network.values[-2:], network.pick(*network.values[1:])))
    model = make_model(network.nodes, {"x": images[0]}, network.weights, outputs, free=(0, 2, 3) if case % 2 else ())
    running = session(model, optimize=case % 10 < 8)
    for x in images:
        for actual, expected in zip(running.run(None, {"x": x}), oracle(model, {"x": x}), strict=True):
            assert_close(actual, expected, 1e-4)
