"""Start-up, memory and idle cost. Each figure comes from a process of its own."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
import numpy as np
import onnx
from onnx import helper, numpy_helper

from . import sequences
from .cases import ZOO, Case, zoo_cases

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
    return runtime.InferenceSession(path, options)

began = time.process_time()
session = new_session()
feed = {port.name: np.load(file) for port, file in zip(session.get_inputs(), files)}
session.run(None, feed)
figures = {"clock": time.time(), "compiling": time.process_time() - began, "peak": megabytes("VmHWM")}
"""

_GROWTH = """
for lap in range(int(count)):
    if lap == int(count) // 10:
        figures["before"] = megabytes("VmRSS")
    {}.run(None, feed)
figures["after"] = megabytes("VmRSS")
"""

_IDLE = """
session.run(None, feed)
began = time.process_time()
time.sleep(0.5)
figures["idle"] = time.process_time() - began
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

    def __call__(self, engine: str = "sardonyx", then: str = "", count: int = 0, cache: str = "") -> dict[str, float]:
        """`cache` names a cache folder; without one the cache is off."""
        program = f"{_PRELUDE}{then}\nprint(json.dumps(figures))"
        command = [sys.executable, "-c", program, engine, self._path, str(self._threads), str(count), *self._files]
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
    first, last = ([helper.make_tensor_value_info(f"x{n}", onnx.TensorProto.FLOAT, (8, 32))] for n in (0, nodes // 4))
    graph = helper.make_graph(steps, "chain", first, last, weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10), path)
    return path


def _starts(name: str, probe: _Probe, rounds: int) -> None:
    cold = probe(cache="cache")
    pairs = [(probe(cache="cache"), probe("onnxruntime")) for _ in range(rounds)]
    (warm, peak), (peer, peer_peak) = (
        [statistics.median(run[figure] for run in runs) for figure in ("first", "peak")]
        for runs in zip(*pairs, strict=True)
    )
    idle, peer_idle = (probe(engine, _IDLE, cache="cache")["idle"] * 1e3 for engine in ("sardonyx", "onnxruntime"))
    times = f"{warm:.2f} | {peer:.2f} | {warm / peer:.2f} | {cold['first']:.1f} | {cold['exit']:.1f}"
    print(f"| {name} | {times} | {peak:.0f} | {peer_peak:.0f} | {idle:.1f} | {peer_idle:.1f} |", flush=True)


@click.command("startup")
@click.argument("names", nargs=-1, type=click.Choice(MODELS))
@click.option("--threads", default=2, show_default=True)
@click.option("--rounds", default=7, show_default=True)
@click.option("--nodes", default=10_000, show_default=True, help="The larger graph; the other has a tenth of it.")
@click.option("--runs", default=100_000, show_default=True)
@click.option("--sessions", default=200, show_default=True)
def startup(names: tuple[str, ...], threads: int, rounds: int, nodes: int, runs: int, sessions: int) -> None:
    """Whole processes from start to first result, their memory, and their CPU in the half second after a run."""
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        print("| Model | Warm s | ORT s | Warm / ORT | Cold s | Cold to exit s |", end="")
        print(" Warm peak MB | ORT peak MB | Idle ms | ORT idle ms |\n" + "| --- " * 10 + "|")
        for name in names or MODELS:
            case = _case(name)
            _starts(name, _Probe(case.path, case.inputs(), folder, threads), rounds)

        def chain(size: int) -> _Probe:
            return _Probe(_chain(size, folder / f"{size}.onnx"), [np.ones((8, 32), np.float32)], folder, threads)

        fixed = chain(4)()["compiling"]  # importing the compiler and starting LLVM
        print("\n| Nodes | CPU s more than for 4 nodes | ms for each node |\n| --- | --- | --- |")
        for size in nodes // 10, nodes:
            seconds = chain(size)()["compiling"] - fixed
            print(f"| {size} | {seconds:.2f} | {seconds / size * 1e3:.2f} |", flush=True)

        print("\n| Repeated, on 100 nodes | MB after a tenth | MB at the end |\n| --- | --- | --- |")
        for title, subject, count, cache in (
            ("runs", "session", runs, ""),
            ("sessions compiled and dropped", "new_session()", sessions, ""),
            ("sessions from the cache, dropped", "new_session()", sessions, "cache"),
        ):
            probe = chain(100)
            probe(cache=cache)
            figures = probe(then=_GROWTH.format(subject), count=count, cache=cache)
            print(f"| {count} {title} | {figures['before']:.1f} | {figures['after']:.1f} |", flush=True)
