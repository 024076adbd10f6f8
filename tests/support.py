"""Build small models, run them, and compare results."""

import importlib
import os
import platform
import sys

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import sardonyx


def make_model(nodes, inputs, weights=None, outputs=("y",), opset=21, free=(), domains=None):
    """`inputs` maps names to example arrays. Their axes numbered in `free` (all, if True) are symbolic."""

    def port(name, array):
        shape = [f"{name}_{axis}" if free is True or axis in free else size for axis, size in enumerate(array.shape)]
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), shape)

    graph = helper.make_graph(
        nodes,
        "test",
        [port(name, array) for name, array in inputs.items()],
        [onnx.ValueInfoProto(name=name) for name in outputs],
        [numpy_helper.from_array(np.asarray(array), name) for name, array in (weights or {}).items()],
    )
    opsets = [helper.make_opsetid(domain, version) for domain, version in {"": opset, **(domains or {})}.items()]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def node(op_type, inputs, outputs="y", **attributes):
    """Names are separated by spaces, and `_` is an omitted one."""
    inputs, outputs = ([name.strip("_") for name in names.split()] for names in (inputs, outputs))
    return helper.make_node(op_type, inputs, outputs, **attributes)


def session(model, threads=2, optimize=True, precision="exact"):
    options = sardonyx.SessionOptions()
    options.intra_op_num_threads, options.precision = threads, precision
    if not optimize:
        options.graph_optimization_level = sardonyx.GraphOptimizationLevel.ORT_DISABLE_ALL
    return sardonyx.InferenceSession(model.SerializeToString(), options)


def run(nodes, inputs, weights=None, **options):
    """The outputs of a model made by `make_model`."""
    return session(make_model(nodes, inputs, weights, **options)).run(None, inputs)


def import_oracle(name="onnxruntime"):
    """ONNX Runtime has no build for Python 3.15, and crashes under qemu, so there its tests skip, and only there."""
    if platform.machine() == "aarch64" and "QEMU_CPU" in os.environ:
        pytest.skip("ONNX Runtime crashes on import under qemu")
    return pytest.importorskip(name) if sys.version_info >= (3, 15) else importlib.import_module(name)


def oracle(model, inputs):
    """ONNX Runtime's outputs, with its optimiser off."""
    onnxruntime = import_oracle()
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, inputs)


def labels(session, inputs):
    """What kernels a run consists of."""
    return [timing.label for timing in session.profile_kernels(inputs)]


def normal(rng, *shape):
    return rng.standard_normal(shape).astype(np.float32)


def assert_close(actual, expected, tolerance=1e-5):
    """Each element is within `tolerance` of the expected, relative to the largest finite one. Others match exactly."""
    expected = np.asarray(expected)
    assert actual.shape == expected.shape
    scale = np.abs(expected[np.isfinite(expected)].astype(np.float64)).max(initial=0)
    np.testing.assert_allclose(actual.astype(np.float64), expected.astype(np.float64), rtol=0, atol=tolerance * scale)
