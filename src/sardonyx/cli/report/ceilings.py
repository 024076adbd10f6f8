"""What this machine can do, measured by running two small models."""

from typing import NamedTuple, override

import numpy as np
from onnx import numpy_helper, parser

from ..io.sessions import open_session, timed

_SIDE = 1024  # The matrix product is this large along each axis.
_STREAM = 16384, 8192  # These 512 MiB of floats are well beyond a last-level cache.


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
    header = '<ir_version: 10, opset_import: ["": 21]>'
    model = parser.parse_model(f"{header} ceiling (float{list(x.shape)} x) => (y) {{ y = {operator}(x, constant) }}")
    model.graph.initializer.append(numpy_helper.from_array(constant, "constant"))
    session = open_session(model.SerializeToString(), threads)
    return min(timed(session, {"x": x}) for _ in range(runs))
