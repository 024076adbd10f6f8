"""Start-up, memory, idle cost, and speed in hard conditions. Each figure comes from a process of its own."""

import compileall
import contextlib
import importlib.util
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import click
import numpy as np
import onnx
from onnx import helper, numpy_helper

from . import sequences
from .cases import ZOO, Case, zoo_cases
from .report import Table, milliseconds, rounds_option, threads_option

# It imports nothing but NumPy and the engine, so that the time is theirs.
_PRELUDE = """
import importlib, json, os, sys, time
import numpy as np

engine, path, threads, count, *files = sys.argv[1:]
runtime = importlib.import_module(engine)

def megabytes(field):
    with open("/proc/self/status") as lines:
        return next(int(line.split()[1]) * 1024 / 1e6 for line in lines if line.startswith(field))

def new_session():
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = int(threads), 3
    options.add_session_config_entry("sardonyx.cache_keep", "1")  # some of the models lie in the temporary folder
    return runtime.InferenceSession(path, options)

began = time.process_time()
session = new_session()
feed = {port.name: np.load(file) for port, file in zip(session.get_inputs(), files)}
session.run(None, feed)
figures = {"clock": time.time(), "compiling": time.process_time() - began, "peak": megabytes("VmHWM")}
"""

_GROWTH = """
for iteration in range(int(count)):
    if iteration == int(count) // 10:
        figures["before"] = megabytes("VmRSS")
    {}.run(None, feed)
figures["after"] = megabytes("VmRSS")
"""

_STORED = """
session.wait_for_cache()
figures["stored"] = megabytes("VmHWM")
"""

_IDLE = """
session.run(None, feed)
began = time.process_time()
time.sleep(0.5)
figures["idle"] = time.process_time() - began
"""

_STEADY = """
times, end = [], time.perf_counter() + 1
while len(times) < 3 or time.perf_counter() < end:
    began = time.perf_counter()
    session.run(None, feed)
    times.append(time.perf_counter() - began)
figures["mean"] = sum(times) / len(times)  # a median would hide stalls
"""

_BUSY = """
import os
parent = os.getppid()
while os.getppid() == parent:
    sum(range(100_000))
"""

MODELS = [*ZOO, "minilm"]


class _Probe:
    """Runs one model in new processes."""

    def __init__(self, path: Path, inputs: list[np.ndarray], folder: Path, threads: int) -> None:
        self._path, self._threads = path, threads
        self._folder = Path(tempfile.mkdtemp(dir=folder))
        self._files = [self._folder / f"{number}.npy" for number in range(len(inputs))]
        for file, array in zip(self._files, inputs, strict=True):
            np.save(file, array)

    def __call__(
        self, engine: str = "sardonyx", then: str = "", count: int = 0, cache: str = "", threads: int = 0
    ) -> dict[str, float]:
        """`cache` names a cache folder; without one the cache is off."""
        program = f"{_PRELUDE}{then}\nprint(json.dumps(figures))"
        command = [sys.executable, "-c", program, engine, self._path, str(threads or self._threads), str(count)]
        command += self._files
        settings = {"SARDONYX_CACHE": "1" if cache else "0", "SARDONYX_CACHE_DIR": str(self._folder / cache)}
        began = time.time()
        figures = json.loads(subprocess.check_output(command, env=os.environ | settings))
        return figures | {"first": figures["clock"] - began, "exit": time.time() - began}


def _case(name: str) -> Case:
    return sequences.minilm()[0] if name == "minilm" else zoo_cases(name)[0]


def _chain(nodes: int, path: Path) -> Path:
    """Residual layers of four nodes, each with weights of its own."""
    rng, steps, weights = np.random.default_rng(0), [], []
    for n in range(nodes // 4):
        for name, shape in (f"w{n}", (32, 32)), (f"b{n}", (32,)):
            weights.append(numpy_helper.from_array(rng.standard_normal(shape, np.float32) / 8, name))
        steps += [
            helper.make_node("MatMul", [f"x{n}", f"w{n}"], [f"p{n}"]),
            helper.make_node("Add", [f"p{n}", f"b{n}"], [f"s{n}"]),
            helper.make_node("Tanh", [f"s{n}"], [f"t{n}"]),
            helper.make_node("Add", [f"t{n}", f"x{n}"], [f"x{n + 1}"]),
        ]
    return _saved(steps, weights, (8, 32), path)


def _layers(kind: str, shape: tuple[int, ...], filters: tuple[int, ...], path: Path, **attributes: object) -> Path:
    """Eight with no bias, which keep the scale of their input: if that is denormal, so is every activation."""
    rng, depth = np.random.default_rng(0), math.prod(filters[1:])
    weights = [
        numpy_helper.from_array(rng.standard_normal(filters, np.float32) / depth**0.5, f"w{n}") for n in range(8)
    ]
    steps = [helper.make_node(kind, [f"x{n}", f"w{n}"], [f"x{n + 1}"], **attributes) for n in range(8)]
    return _saved(steps, weights, shape, path)


def _saved(steps: list[onnx.NodeProto], weights: list[onnx.TensorProto], shape: tuple[int, ...], path: Path) -> Path:
    ends = steps[0].input[0], steps[-1].output[0]
    first, last = ([helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)] for name in ends)
    graph = helper.make_graph(steps, "chain", first, last, weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10), path)
    return path


def _starts(probe: _Probe, rounds: int) -> list[str]:
    cold = probe(then=_STORED, cache="cache")
    pairs = [(probe(cache="cache"), probe("onnxruntime")) for _ in range(rounds)]
    (warm, peak), (peer, peer_peak) = (
        [statistics.median(run[figure] for run in runs) for figure in ("first", "peak")]
        for runs in zip(*pairs, strict=True)
    )
    idle, peer_idle = (probe(engine, _IDLE, cache="cache")["idle"] * 1e3 for engine in ("sardonyx", "onnxruntime"))
    times = f"{warm:.2f}", f"{peer:.2f}", f"{warm / peer:.2f}", f"{cold['first']:.1f}", f"{cold['exit']:.1f}"
    peaks = cold["stored"], 1.3 * peer_peak + 150, peak, peer_peak
    return [*times, *(f"{megabytes:.0f}" for megabytes in peaks), f"{idle:.1f}", f"{peer_idle:.1f}"]


@contextlib.contextmanager
def _busy_neighbour() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", _BUSY]) as neighbour:
        try:
            yield
        finally:
            neighbour.kill()


def _steady(conditions: list[Callable[..., dict[str, float]]], rounds: int) -> list[float]:
    """The seconds of a run in each condition, from interleaved rounds."""
    means = [[condition(then=_STEADY)["mean"] for condition in conditions] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*means, strict=True)]


def _conditions(probes: dict[str, _Probe], rounds: int) -> None:
    crowd = 4 * len(os.sched_getaffinity(0))
    hard = ["Beside a busy process ms", f"{crowd} threads ms"]
    table = Table("Model", "Compiled ms", "From the cache ms", *hard, "ORT ms", *(f"ORT {x.lower()}" for x in hard))
    for name, probe in probes.items():
        ours, peer = partial(probe, cache="cache"), partial(probe, "onnxruntime")
        crowded = [partial(engine, threads=crowd) for engine in (ours, peer)]
        compiled, hit, alone, our_crowd, peer_crowd = _steady([probe, ours, peer, *crowded], rounds)
        with _busy_neighbour():
            our_busy, peer_busy = _steady([ours, peer], rounds)
        table.row(name, *map(milliseconds, (compiled, hit, our_busy, our_crowd, alone, peer_busy, peer_crowd)))


def _denormals(folder: Path, threads: int, rounds: int) -> None:
    table = Table("Eight layers", "Normal ms", "Denormal ms", "ORT normal ms", "ORT denormal ms")
    for kind, shape, filters, attributes in (
        ("Conv", (1, 64, 56, 56), (64, 64, 3, 3), {"pads": [1] * 4}),
        ("MatMul", (128, 512), (512, 512), {}),
    ):
        path = _layers(kind, shape, filters, folder / f"{kind}.onnx", **attributes)
        x = np.random.default_rng(0).standard_normal(shape, np.float32)
        probes = [_Probe(path, [x * scale], folder, threads) for scale in (1, 1e-39)]
        conditions = [partial(probe, engine) for engine in ("sardonyx", "onnxruntime") for probe in probes]
        table.row(kind, *map(milliseconds, _steady(conditions, rounds)))


@click.command("startup")
@click.argument("names", nargs=-1, type=click.Choice(MODELS))
@threads_option
@rounds_option(7)
@click.option("--nodes", default=10_000, show_default=True, help="The larger graph; the other has a tenth of it.")
@click.option("--runs", default=100_000, show_default=True)
@click.option("--sessions", default=200, show_default=True)
def startup(names: tuple[str, ...], threads: int, rounds: int, nodes: int, runs: int, sessions: int) -> None:
    """Whole processes from start to first result, their memory, and their CPU in the half second after a run.

    The limit on the peak of a process that compiles is 1.3 times ONNX Runtime's peak, plus 150 MB.

    Then steady speed: from the cache, beside a busy process, with too many threads, and on denormal numbers.
    """
    # Installing compiles a package's bytecode, as it did the peer's, but a checkout may have none.
    compileall.compile_dir(Path(importlib.util.find_spec("sardonyx").origin).parent, quiet=1)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        times = "Warm s", "ORT s", "Warm / ORT", "Cold s", "Cold to exit s"
        peaks = "Cold peak MB", "Limit MB", "Warm peak MB", "ORT peak MB"
        table = Table("Model", *times, *peaks, "Idle ms", "ORT idle ms")
        probes = {}
        for name in names or MODELS:
            case = _case(name)
            probes[name] = _Probe(case.path, case.inputs(), folder, threads)
            table.row(name, *_starts(probes[name], rounds))
        print()
        _conditions(probes, min(rounds, 3))
        print()
        _denormals(folder, threads, min(rounds, 3))

        def chain(size: int) -> _Probe:
            return _Probe(_chain(size, folder / f"{size}.onnx"), [np.ones((8, 32), np.float32)], folder, threads)

        fixed = chain(4)()["compiling"]  # importing the compiler and starting LLVM
        print()
        table = Table("Nodes", "CPU s more than for 4 nodes", "ms for each node")
        for size in nodes // 10, nodes:
            seconds = chain(size)()["compiling"] - fixed
            table.row(str(size), f"{seconds:.2f}", f"{seconds / size * 1e3:.2f}")

        print()
        table = Table("Repeated, on 100 nodes", "MB after a tenth", "MB at the end")
        for title, subject, count, cache in (
            ("runs", "session", runs, ""),
            ("sessions compiled and dropped", "new_session()", sessions, ""),
            ("sessions from the cache, dropped", "new_session()", sessions, "cache"),
        ):
            probe = chain(100)
            probe(cache=cache)
            figures = probe(then=_GROWTH.format(subject), count=count, cache=cache)
            table.row(f"{count} {title}", f"{figures['before']:.1f}", f"{figures['after']:.1f}")
