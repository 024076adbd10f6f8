"""Small models that stand for the layers of real ones, compiled for a given record of costs."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from unittest import mock

import numpy as np
from onnx import TensorProto, ValueInfoProto, helper, numpy_helper

import sardonyx
from sardonyx.processors import target as targets

from ..engines import open_session

type Operator = tuple[str, list[np.ndarray], dict[str, object]]  # These are its type, constants and attributes.

_rng = np.random.default_rng(0)


@dataclass(frozen=True)
class Chain:
    """A model in which each operator takes the result of the one before."""

    model: bytes
    feed: dict[str, np.ndarray]

    def session(self, target: targets.Target, threads: int) -> sardonyx.InferenceSession:
        with (
            mock.patch.object(targets, "current_target", lambda: target),
            mock.patch.dict(os.environ, SARDONYX_CACHE="0"),
        ):
            session = open_session("sardonyx", self.model, threads)
            session.run(None, self.feed)
        return session

    def runner(self, target: targets.Target, threads: int) -> Callable[[], object]:
        return partial(self.session(target, threads).run, None, self.feed)


def chain(shape: tuple[int, ...], *operators: Operator) -> Chain:
    nodes, constants = [], []
    for n, (op_type, arrays, attributes) in enumerate(operators):
        own = [numpy_helper.from_array(array, f"constant{n}_{i}") for i, array in enumerate(arrays)]
        nodes.append(helper.make_node(op_type, [f"x{n}", *(x.name for x in own)], [f"x{n + 1}"], **attributes))
        constants += own
    given, result = helper.make_tensor_value_info("x0", TensorProto.FLOAT, shape), ValueInfoProto(name=f"x{len(nodes)}")
    graph = helper.make_graph(nodes, "chain", [given], [result], constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    return Chain(model.SerializeToString(), {"x0": _rng.standard_normal(shape, np.float32)})


def weights(*shape: int, terms: int = 1) -> np.ndarray:
    """The scale keeps a sum of that many `terms` near 1, so that a long chain neither overflows nor vanishes."""
    return _rng.standard_normal(shape, np.float32) / math.sqrt(terms)


def products(rows: int, width: int, count: int = 1) -> Chain:
    return chain((rows, width), *(("MatMul", [weights(width, width, terms=width)], {}) for _ in range(count)))


def convolutions(height: int, width: int, channels: int, taps: int = 3, count: int = 1, groups: int = 1) -> Chain:
    """The image comes and goes with its channels last, as it lies inside a network."""
    shape, attributes = (channels, channels // groups, taps, taps), {"pads": [taps // 2] * 4, "group": groups}
    layers = (("Conv", [weights(*shape, terms=math.prod(shape[1:]))], attributes) for _ in range(count))
    first, last = (("Transpose", [], {"perm": order}) for order in ([0, 3, 1, 2], [0, 2, 3, 1]))
    return chain((1, height, width, channels), first, *layers, last)
