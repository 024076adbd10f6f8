"""Each engine in a process of its own, which is stopped while another is timed: idle threads spin."""

import importlib
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np

from .samples import Samples

type Runner = Callable[[], list[np.ndarray]]


def open_session(engine: str, model: Path | bytes, threads: int, precision: str | None = None):
    runtime = importlib.import_module(engine)
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    if precision:
        options.precision = precision
    return runtime.InferenceSession(model, options)


def feed_of(session, inputs: list[np.ndarray]) -> dict[str, np.ndarray]:
    return {port.name: array for port, array in zip(session.get_inputs(), inputs, strict=True)}


def runner(engine: str, model: Path | bytes, threads: int = 2) -> Callable[[list[np.ndarray]], list[np.ndarray]]:
    """A model in this process."""
    session = open_session(engine, model, threads)
    names = [port.name for port in session.get_inputs()]
    return lambda inputs: session.run(None, dict(zip(names, inputs, strict=True)))


def _session(
    engine: str, path: Path | bytes, samples: Samples, threads: int, precision: str | None = None
) -> list[Runner]:
    session = open_session(engine, path, threads, precision)
    return [partial(session.run, None, feed_of(session, inputs)) for inputs in samples]


def _openvino_core():
    sys.modules["openvino.tools.ovc"] = None  # or the import calls a telemetry client
    import openvino

    return openvino.Core()


def openvino_precisions() -> tuple[str, bool]:
    """What OpenVINO computes in by default on this processor, and whether it can compute in bfloat16."""
    core = _openvino_core()
    default = core.get_property("CPU", "INFERENCE_PRECISION_HINT").get_type_name()
    return default, "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def _openvino(path: Path, samples: Samples, threads: int, precision: str | None = None) -> list[Runner]:
    core = _openvino_core()
    model = core.read_model(path)
    if len({tuple(array.shape for array in inputs) for inputs in samples}) == 1:  # it is fastest with fixed shapes
        model.reshape({port: list(array.shape) for port, array in zip(model.inputs, samples[0], strict=True)})
    config = {"INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY"}
    config |= {"INFERENCE_PRECISION_HINT": precision} if precision else {}
    request = core.compile_model(model, "CPU", config).create_infer_request()
    return [lambda inputs=inputs: list(request.infer(inputs, share_inputs=True).values()) for inputs in samples]


def _simulated_bfloat16(path: Path, samples: Samples, threads: int) -> list[Runner]:
    """Float32, with only each product's operands rounded: about the least error that bfloat16 can have."""
    import onnx.version_converter

    model, nodes = onnx.load(path), []
    if next(opset.version for opset in model.opset_import if not opset.domain) < 13:  # Cast had no bfloat16
        model = onnx.version_converter.convert_version(model, 13)
    for node in model.graph.node:
        for n in (0, 1) if node.op_type in ("Conv", "Gemm", "MatMul") else ():
            narrow, rounded = (f"{node.output[0]} {stage} {n}" for stage in ("narrow", "rounded"))
            nodes.append(onnx.helper.make_node("Cast", [node.input[n]], [narrow], to=onnx.TensorProto.BFLOAT16))
            nodes.append(onnx.helper.make_node("Cast", [narrow], [rounded], to=onnx.TensorProto.FLOAT))
            node.input[n] = rounded
        nodes.append(node)
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
    return _session("onnxruntime", model.SerializeToString(), samples, threads)


def _copy(_: Path, samples: Samples, __: int) -> list[Runner]:
    """The yardstick for work that only moves memory: NumPy's one-thread copy of the inputs."""
    return [lambda inputs=inputs: [array.copy() for array in inputs] for inputs in samples]


# Each loads a model, and gives a function for each sample that runs it.
ENGINES = {
    "sardonyx": partial(_session, "sardonyx"),
    "sardonyx float32": partial(_session, "sardonyx"),  # for the original of a quantised model, in the same race
    "sardonyx fast": partial(_session, "sardonyx", precision="fast"),
    "onnxruntime": partial(_session, "onnxruntime"),
    "openvino": partial(_openvino, precision="f32"),
    "openvino default": _openvino,
    "openvino bfloat16": partial(_openvino, precision="bf16"),
    "simulated bfloat16": _simulated_bfloat16,
    "copy": _copy,
}


def in_a_fresh_process(function: Callable, *arguments: object):
    """Which leaves no threads or memory behind."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _serve(engine: str, threads: int, pipe: Connection) -> None:
    os.environ["SARDONYX_CACHE"] = "0"  # the time to the first result is a cold one
    run = None
    while True:
        request = pipe.recv()
        if isinstance(request, tuple):
            run, began = None, time.perf_counter()
            run, *others = ENGINES[engine](*request, threads)
            outputs = run()
            pipe.send((time.perf_counter() - began, outputs, [other()[0] for other in others]))
            del outputs, others
            continue
        run()
        times, end = [], time.perf_counter() + request
        while not times or time.perf_counter() < end:
            began = time.perf_counter()
            run()
            times.append(time.perf_counter() - began)
        pipe.send(times)


class Engine:
    def __init__(self, name: str, threads: int) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(name, threads, theirs), daemon=True)
        self._process.start()
        theirs.close()

    def _ask(self, request: object):
        os.kill(self._process.pid, signal.SIGCONT)
        self._pipe.send(request)
        answer = self._pipe.recv()
        os.kill(self._process.pid, signal.SIGSTOP)
        return answer

    def load(self, path: Path, inputs: list[np.ndarray]) -> tuple[float, list[np.ndarray]]:
        """The seconds to the first result, which include the engine's import the first time, and that result."""
        return self._ask((path, [inputs]))[:2]

    def first_outputs(self, path: Path, samples: Samples) -> np.ndarray:
        """A model's first output for each sample, end to end."""
        _, outputs, others = self._ask((path, samples))
        return np.concatenate([output.ravel() for output in (outputs[0], *others)])

    def time(self, seconds: float) -> list[float]:
        """The times of runs for that long, after one to warm the caches."""
        return self._ask(seconds)

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.join()
