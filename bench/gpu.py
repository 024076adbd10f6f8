"""Race the CUDA provider against ONNX Runtime's, or where that is missing against PyTorch with cuDNN.

Each engine has the same graph with fixed shapes, the same precision, and its inputs and outputs on the card.
"""

import importlib.util
import math
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import click
import numpy as np
import onnx
from onnx import numpy_helper

import sardonyx

from .cases import ZOO
from .encoder import encoder, tokens
from .race import relative_error

CUDA = "CUDAExecutionProvider"
MODELS = [*ZOO, "minilm"]
_TOLERANCES = {"exact": 1e-4, "fast": 1e-2}

type Feed = dict[str, np.ndarray]


class Contender(NamedTuple):
    run: Callable[[], object]  # returns once the card has finished
    outputs: Callable[[], list[np.ndarray]]


def batches(name: str) -> tuple[int, int]:
    return 1, 4 if name.startswith("fcn") else 32


def case(name: str, batch: int) -> tuple[onnx.ModelProto, Feed]:
    if name == "minilm":
        model, feed = encoder(), tokens(batch, 128)
    else:
        build, shape = ZOO[name]
        model = build()
        feed = {model.graph.input[0].name: np.random.default_rng(0).random((batch, *shape[1:]), np.float32)}
    shapes = {node.input[1] for node in model.graph.node if node.op_type == "Reshape"}
    for tensor in model.graph.initializer:  # ShuffleNet has its batch of 1 written in
        if tensor.name in shapes and (sizes := numpy_helper.to_array(tensor))[0] == 1:
            tensor.CopyFrom(numpy_helper.from_array(np.array([batch, *sizes[1:]]), tensor.name))
    for port in model.graph.input:
        for dimension, size in zip(port.type.tensor_type.shape.dim, feed[port.name].shape, strict=True):
            dimension.dim_value = size
    for port in model.graph.output:
        port.type.tensor_type.shape.dim[0].dim_value = batch
    return model, feed


def _bound(runtime, session, feed: Feed, expected: list[np.ndarray]) -> Contender:
    binding = session.io_binding()
    inputs = {name: runtime.OrtValue.ortvalue_from_numpy(array, "cuda", 0) for name, array in feed.items()}
    outputs = [runtime.OrtValue.ortvalue_from_numpy(np.zeros_like(array), "cuda", 0) for array in expected]
    for name, value in inputs.items():
        binding.bind_ortvalue_input(name, value)
    for port, value in zip(session.get_outputs(), outputs, strict=True):
        binding.bind_ortvalue_output(port.name, value)

    def run(_alive: object = inputs) -> None:
        session.run_with_iobinding(binding)

    return Contender(run, lambda: [value.numpy() for value in outputs])


def _onnx_runtime(model: onnx.ModelProto, feed: Feed, expected: list[np.ndarray], fast: bool) -> Iterator[Contender]:
    import onnxruntime

    onnxruntime.preload_dlls()
    for graphs in 0, 1:
        options = {"use_tf32": int(fast), "enable_cuda_graph": graphs}
        session = onnxruntime.InferenceSession(model.SerializeToString(), providers=[(CUDA, options)])
        if CUDA not in session.get_providers():
            sys.exit("ONNX Runtime could not start its CUDA provider.")
        yield _bound(onnxruntime, session, feed, expected)


def _pytorch(model: onnx.ModelProto, feed: Feed, _: list[np.ndarray], fast: bool) -> Iterator[Contender]:
    from .torch_graph import eager_and_replayed

    return (Contender(*pair) for pair in eager_and_replayed(model, feed, fast))


def _baseline() -> tuple[str, Callable[..., Iterator[Contender]]]:
    if importlib.util.find_spec("onnxruntime"):
        import onnxruntime

        if CUDA in onnxruntime.get_available_providers():
            return f"ONNX Runtime {onnxruntime.__version__}", _onnx_runtime
    if not importlib.util.find_spec("torch"):
        sys.exit("The baseline needs onnxruntime-gpu or torch.")
    return "PyTorch", _pytorch


def _median_seconds(contenders: list[Contender], rounds: int) -> list[float]:
    times = [[] for _ in contenders]
    for _ in range(rounds):
        for contender, found in zip(contenders, times, strict=True):
            for _ in range(3):  # graphs are captured, and algorithms chosen, in the first runs
                contender.run()
            end = time.perf_counter() + 0.2
            while (began := time.perf_counter()) < end:
                contender.run()
                found.append(time.perf_counter() - began)
    return list(map(statistics.median, times))


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(MODELS))
@click.option("--precision", type=click.Choice(list(_TOLERANCES)), default="exact", show_default=True)
@click.option("--rounds", default=5, show_default=True)
def gpu(names: tuple[str, ...], precision: str, rounds: int) -> None:
    if CUDA not in sardonyx.get_available_providers():
        sys.exit("The CUDA provider is not available.")
    peer, baseline = _baseline()
    ratios, errors = {}, []
    print(f"{sardonyx.cuda.open_device(0).device.name}, {precision} precision, against {peer}\n")
    print("| Model | Batch | Sardonyx ms | Eager ms | Graphs ms | x eager | x graphs | Error | Peer's error | Cold s |")
    print("| --- " * 10 + "|")
    for name in names or MODELS:
        for batch in batches(name):
            model, feed = case(name, batch)
            data = model.SerializeToString()
            expected, began = sardonyx.InferenceSession(data).run(None, feed), time.perf_counter()
            session = sardonyx.InferenceSession(data, sardonyx.SessionOptions(precision=precision), [CUDA])
            cold = time.perf_counter() - began
            contenders = [
                _bound(sardonyx, session, feed, expected),
                *baseline(model, feed, expected, precision == "fast"),
            ]
            ours, *theirs = seconds = _median_seconds(contenders, rounds)
            error, *others = (np.max(list(map(relative_error, x.outputs(), expected))) for x in contenders)
            errors.append(error)
            ratios[name, batch] = [other / ours for other in theirs]
            cells = [*(f"{x * 1e3:.3f}" for x in seconds), *(f"{x:.2f}" for x in ratios[name, batch])]
            print(
                f"| {name} | {batch} | {' | '.join(cells)} | {error:.0e} | {max(others):.0e} | {cold:.0f} |", flush=True
            )
            del session, contenders
    eager, graphs = map(statistics.geometric_mean, zip(*(x for (_, n), x in ratios.items() if n == 1), strict=True))
    worst = min((min(x) for (_, batch), x in ratios.items() if batch > 1), default=math.nan)
    print(f"\nBatch 1, geometric mean: {eager:.2f}x eager (target 2), {graphs:.2f}x graphs (target 1.3).")
    print(f"Large batch, least: {worst:.2f}x (target 1).")
    if not all(error <= _TOLERANCES[precision] for error in errors):
        sys.exit(f"An output differs from the CPU provider's by more than {_TOLERANCES[precision]}.")


if __name__ == "__main__":
    gpu()
