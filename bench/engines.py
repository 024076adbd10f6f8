"""Each engine in a process of its own, which is stopped while another is timed: idle threads spin."""

import importlib
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np

Runner = Callable[[], list[np.ndarray]]


def _session(engine: str, path: Path, inputs: list[np.ndarray], threads: int) -> Runner:
    runtime = importlib.import_module(engine)
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = runtime.InferenceSession(str(path), options)
    feed = {port.name: array for port, array in zip(session.get_inputs(), inputs, strict=True)}
    return lambda: session.run(None, feed)


def _openvino(_: str, path: Path, inputs: list[np.ndarray], threads: int) -> Runner:
    sys.modules["openvino.tools.ovc"] = None  # or the import calls a telemetry client
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    model.reshape({port: list(array.shape) for port, array in zip(model.inputs, inputs, strict=True)})
    config = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY"}
    request = core.compile_model(model, "CPU", config).create_infer_request()
    return lambda: list(request.infer(inputs, share_inputs=True).values())


def _copy(_: str, __: Path, inputs: list[np.ndarray], ___: int) -> Runner:
    """The yardstick for work that only moves memory: NumPy's one-thread copy of the inputs."""
    return lambda: [array.copy() for array in inputs]


ENGINES = {"sardonyx": _session, "onnxruntime": _session, "openvino": _openvino, "copy": _copy}


def _serve(engine: str, threads: int, pipe: Connection) -> None:
    os.environ["SARDONYX_CACHE"] = "0"  # the time to the first result is a cold one
    run = None
    while True:
        request = pipe.recv()
        if isinstance(request, tuple):
            run, began = None, time.perf_counter()
            run = ENGINES[engine](engine, *request, threads)
            outputs = run()
            pipe.send((time.perf_counter() - began, outputs))
            del outputs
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
        return self._ask((path, inputs))

    def time(self, seconds: float) -> list[float]:
        """The times of runs for that long, after one to warm the caches."""
        return self._ask(seconds)

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.join()
