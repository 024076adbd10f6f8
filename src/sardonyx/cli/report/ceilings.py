"""What this machine can do, measured by running two small models."""

from typing import NamedTuple, override

import numpy as np
from onnx import TensorProto, ValueInfoProto, helper, numpy_helper

from ..io.sessions import open_session, timed

_SIDE = 1024  # of a matrix product
_STREAM = 16384, 8192  # 512 MiB of floats, well beyond a last-level cache


class Ceilings(NamedTuple):
    flops_per_second: float
    bytes_per_second: float

    def least_seconds(self, flops: float, moved: float) -> float:
        return max(flops / self.flops_per_second, moved / self.bytes_per_second)

    @override
    def __str__(self) -> str:
        return f"{self.flops_per_second / 1e9:,.0f} GFLOP/s in float32, {self.bytes_per_second / 1e9:,.0f} GB/s"


def measure_ceilings(threads: int) -> Ceilings:
    matrix = np.random.default_rng(0).random((_SIDE, _SIDE), np.float32)
    stream = np.ones(_STREAM, np.float32)
    return Ceilings(
        2 * _SIDE**3 / _best_seconds("MatMul", matrix, matrix, threads, runs=40),
        stream.nbytes / _best_seconds("ReduceSum", stream, np.array([1], np.int64), threads, runs=8),
    )


def _best_seconds(operator: str, x: np.ndarray, constant: np.ndarray, threads: int, runs: int) -> float:
    graph = helper.make_graph(
        [helper.make_node(operator, ["x", "constant"], ["y"])],
        "ceiling",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, x.shape)],
        [ValueInfoProto(name="y")],
        [numpy_helper.from_array(constant, "constant")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)])
    session = open_session(model.SerializeToString(), threads)
    return min(timed(session, {"x": x}) for _ in range(runs))
