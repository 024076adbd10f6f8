"""Random graphs of data movement, indexing, reductions and arithmetic, on tensors of any rank, between guard pages.

Values are small whole numbers, so that comparisons and orderings have no rounding to disagree about.
"""

import os

import numpy as np
import pytest
from onnx import TensorProto
from support import assert_close, import_oracle, make_model, node, oracle, session

peer = import_oracle("onnxruntime.capi.onnxruntime_pybind11_state")
PEER_ERRORS = peer.Fail, peer.InvalidArgument, peer.InvalidGraph, peer.NotImplemented, peer.RuntimeException


class Graph:
    """Grows by steps that ONNX Runtime accepts for every one of the `feeds`."""

    def __init__(self, rng, feeds, free):
        self.rng, self.feeds, self.free, self.nodes, self.weights = rng, feeds, free, [], {}
        self.values = {"x": [feed["x"] for feed in feeds]}

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def constant(self, array, dtype=np.int64):
        self.weights[name := f"w{len(self.weights)}"] = np.asarray(array, dtype)
        return name

    def numbers(self, *shape):
        return self.constant(self.rng.integers(-3, 4, shape), np.float32)

    def op(self, op_type, *inputs, outputs=1, **attributes):
        names = [f"v{len(self.nodes)}.{n}" for n in range(outputs)]
        self.nodes.append(node(op_type, " ".join(inputs), " ".join(names), **attributes))
        return self.pick(*names)

    def floats(self, x):
        return self.op("Cast", x, to=TensorProto.FLOAT)

    def model(self, outputs):
        return make_model(self.nodes, self.feeds[0], self.weights, outputs, free=self.free)

    def grow(self):
        count, x = len(self.nodes), self.pick(*list(self.values)[-3:])
        y = self.pick(self.move, self.move, self.index, self.combine, self.reduce)(x, self.values[x][0].shape)
        try:
            results = [oracle(self.model([y]), feed)[0] for feed in self.feeds]
            if all(1 < a.size < 20_000 and a.ndim < 6 and abs(a).max() < 2000 for a in results):
                self.values[y] = results
                return
        except PEER_ERRORS:
            pass
        del self.nodes[count:]

    def move(self, x, shape):
        rng, op, constant, pick, rank = self.rng, self.op, self.constant, self.pick, len(shape)
        axis = int(rng.integers(rank))
        match int(rng.integers(12)):
            case 0:
                return op("Transpose", x, perm=rng.permutation(rank).tolist())
            case 1:
                bounds = pick(0, 1, -2, -1, 99), pick(-99, -1, 1, 3, 99, 99), axis, pick(1, 1, 2, 3, -1, -2)
                return op("Slice", x, *(constant([n]) for n in bounds))
            case 2:
                mode = pick("constant", "edge", "reflect", "wrap")
                most = min(a.shape[axis] for a in self.values[x]) - 1 if mode in ("reflect", "wrap") else 3
                pads = rng.integers(-(mode == "constant"), min(most, 3) + 1, 2)
                return op("Pad", x, constant(pads), self.numbers(), constant([axis]), mode=mode)
            case 3:
                return op("Tile", x, constant(rng.choice([1, 1, 2, 3], rank)))
            case 4:
                return op("Concat", *(pick(x, op("Neg", x), self.like(x)) for _ in range(pick(2, 3))), axis=axis)
            case 5:
                return op("Split", x, outputs=2, num_outputs=2, axis=axis)
            case 6:
                return op("Reshape", x, constant([0] * axis + pick([-1], [-1, 2], [3, -1], [-1, shape[axis]])))
            case 7:
                return op("Flatten", x, axis=axis)
            case 8:
                sizes = [pick(1, 2, 17) if n == axis else 1 for n in range(rank + 1)]
                return op("Expand", op("Unsqueeze", x, constant([axis])), constant(sizes))
            case 9 if rank > 1:
                return op("Trilu", x, constant(pick(-2, 0, 1)), upper=pick(0, 1))
            case 10 if rank == 4:
                return op(pick("DepthToSpace", "SpaceToDepth"), x, blocksize=2)
            case _:
                scales = [pick(0.5, 2, 4) if n == axis else 1 for n in range(rank)]
                style = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
                return op("Resize", x, "_", constant(scales, np.float32), **style)

    def index(self, x, shape):
        rng, op, constant, pick = self.rng, self.op, self.constant, self.pick
        axis = int(rng.integers(len(shape)))
        least = np.min([a.shape for a in self.values[x]], axis=0)
        places = op("ArgMax", self.like(x), axis=axis, select_last_index=pick(0, 1))
        match int(rng.integers(8)):
            case 0:
                indices = rng.integers(-least[axis], least[axis], pick((), (5,), (2, 9)))
                return op("Gather", x, constant(indices), axis=axis)
            case 1:
                return op("GatherElements", x, places, axis=axis)
            case 2:
                return op("GatherND", x, constant(rng.integers(0, least[: axis + 1], (pick(2, 19), axis + 1))))
            case 3:
                updates = op("ReduceMin", x, constant([axis]))
                return op("ScatterElements", x, places, updates, axis=axis, reduction=pick("none", "add", "max"))
            case 4:
                rows = rng.permutation(least[0])[:3]
                return op("ScatterND", x, constant(rows[:, None]), op("Gather", op("Neg", x), constant(rows[::-1])))
            case 5:
                count = constant([rng.integers(least[axis]) + 1])
                return self.floats(op("TopK", x, count, outputs=2, axis=axis, largest=pick(0, 1)))
            case 6:
                return op("OneHot", places, constant(5), self.numbers(2), axis=pick(0, -1))
            case _:
                kept = op("Greater", x, self.numbers())
                flat = op("Reshape", kept, constant([-1]))
                return self.floats(op("NonZero", kept)) if pick(0, 1) else op("Compress", x, flat)

    def like(self, x):
        shapes = [a.shape for a in self.values[x]]
        return self.pick(*(name for name, arrays in self.values.items() if [a.shape for a in arrays] == shapes))

    def combine(self, x, shape):
        op, pick = self.op, self.pick
        other = pick(self.like(x), pick(*self.values), self.numbers(*(pick(1, n) for n in shape[pick(0, 1, 2) :])))
        match int(self.rng.integers(6)):
            case 0:
                return op(pick("Abs", "Neg", "Relu", "Sign"), x)
            case 1:
                return op(pick("Floor", "Ceil", "Round"), op("Mul", x, self.constant(0.25, np.float32)))
            case 2:
                return op("Where", op(pick("Less", "Equal", "GreaterOrEqual"), x, other), other, op("Neg", x))
            case 3:
                kind = pick(np.int32, np.int64, np.float64)
                a, b = op("CastLike", x, self.constant(0, kind)), self.constant(pick(3, -5), kind)
                return self.floats(op("Mod", a, b, fmod=1) if pick(0, 1) else op(pick("Mul", "Max"), a, b))
            case _:
                return op(pick("Add", "Sub", "Mul", "Min", "Max"), x, other)

    def reduce(self, x, shape):
        rng, op, constant, pick, rank = self.rng, self.op, self.constant, self.pick, len(shape)
        axes = rng.permutation(rank)[: pick(1, 1, 2)]
        match int(rng.integers(7)):
            case 0:
                return op("CumSum", x, constant(axes[0]), reverse=pick(0, 1), exclusive=pick(0, 1))
            case 1:
                return op("MatMul", x, self.numbers(shape[-1], pick(1, 7, 33)))
            case 2 if rank > 1:
                turned = op("Transpose", self.like(x), perm=[*range(rank - 2), rank - 1, rank - 2])
                return op("MatMul", *pick((x, turned), (turned, x)))
            case 3 if rank > 2:
                window = {"kernel_shape": [pick(2, 3)] * (rank - 2), "pads": [1] * (2 * rank - 4)}
                return op("MaxPool", x, strides=[pick(1, 2)] * (rank - 2), **window)
            case 4:
                return self.floats(op("ArgMin", x, axis=int(axes[0]), keepdims=pick(0, 1)))
            case _:
                kind = pick("ReduceSum", "ReduceMax", "ReduceMin", "ReduceL1")
                return op(kind, x, constant(axes), keepdims=pick(0, 1))


@pytest.mark.parametrize("case", range(int(os.environ.get("RANDOM_OPERATORS", 24))))
def test_agrees_with_onnx_runtime(rng, guard_pages, case):
    shape = rng.choice([1, 2, 3, 4, 6, 8, 17, 34], rng.integers(1, 5))
    shape = np.minimum(shape, 8) if shape.prod() > 5000 else shape
    free = np.flatnonzero(rng.random(len(shape)) < 0.6).tolist() if case % 2 else []
    shapes = [shape] + [[rng.integers(1, 12) if n in free else size for n, size in enumerate(shape)] for _ in free[:2]]
    graph = Graph(rng, [{"x": rng.integers(-9, 10, sizes).astype(np.float32)} for sizes in shapes], free)
    for _ in range(16):
        graph.grow()
    outputs = list(dict.fromkeys([*list(graph.values)[-3:], graph.pick(*graph.values)]))
    running = session(graph.model(outputs), optimize=case % 10 < 8)
    for number, feed in enumerate(graph.feeds):
        for name, actual in zip(outputs, running.run(None, feed), strict=True):
            assert_close(actual, graph.values[name][number], 0)
