"""Commands that race models in fewer bits, and measure what that costs in accuracy."""

import statistics
import sys
from collections.abc import Iterator
from pathlib import Path

import click

from . import samples, sequences
from .cases import exported
from .engines import in_a_fresh_process, openvino_precisions
from .quantized import PAIRS
from .race import race, relative_error, started
from .report import Table, finish, milliseconds, rounds_option, threads_option
from .speed import model_cases

_DISTANCE_RATIO = 1.1
_FAST_TOLERANCE = 2e-3


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(PAIRS)))
@threads_option
@rounds_option(5)
@click.option("--no-distance", is_flag=True, help="Only time them.")
def quantized(names: tuple[str, ...], threads: int, rounds: int, no_distance: bool) -> None:
    """Quantised models, beside ONNX Runtime on the same file and our own float32.

    A distance is the relative L2 error against the float32 model, over 32 real pictures or sentences.
    """
    distances = () if no_distance else ("Distance", "ORT's distance", "Ratio")
    table = Table("Model", "Sardonyx ms", "ONNX Runtime ms", "Float32 ms", "x ORT", "x float32", *distances)
    peers, counted, ratios = {"x ORT": "onnxruntime", "x float32": "sardonyx float32"}, [], []
    for pair in (pair for name in names or PAIRS for pair in PAIRS[name]()):
        with started(("sardonyx", *peers.values()), threads) as engines:
            result = race(pair.quantized, engines, rounds, 0.3, instead={"sardonyx float32": pair.original})
            cells = [*map(milliseconds, result.seconds.values()), *(f"{result.speedup(p):.2f}" for p in peers.values())]
            if distances:
                inputs = pair.samples()
                truth = engines["onnxruntime"].first_outputs(pair.original.path, inputs)
                ours, theirs = (
                    relative_error(engines[name].first_outputs(pair.quantized.path, inputs), truth)
                    for name in ("sardonyx", "onnxruntime")
                )
                ratios.append(ours / theirs)
                cells += [f"{ours:.3f}", f"{theirs:.3f}", f"{ratios[-1]:.2f}"]
        table.row(pair.quantized.name, *cells)
        counted += [result] * pair.quantized.counted
    table.means({column: statistics.geometric_mean(r.speedup(peer) for r in counted) for column, peer in peers.items()})
    if not all(ratio <= _DISTANCE_RATIO for ratio in ratios):
        sys.exit(f"A distance is more than {_DISTANCE_RATIO} times ONNX Runtime's.")


def _trained() -> Iterator[tuple[str, Path, samples.Samples]]:
    yield "ResNet-50", exported("trained_resnet"), samples.pictures()
    yield "ViT-B16", sequences.vit_path(), samples.pictures(mean=0.5, deviation=0.5)
    yield "MiniLM", sequences.minilm_path(), samples.minilm_sentences()


def _trained_errors(peers: dict[str, str], threads: int) -> None:
    table = Table(f"Trained model, over {samples.COUNT} inputs", "Fast error", *(f"{name} error" for name in peers))
    with started(("onnxruntime", "sardonyx fast", *peers.values()), threads) as engines:
        for name, path, inputs in _trained():
            truth, *outputs = (engine.first_outputs(path, inputs) for engine in engines.values())
            table.row(name, *(f"{relative_error(output, truth):.1e}" for output in outputs))


@click.command()
@click.argument("names", nargs=-1)
@threads_option
@rounds_option(7)
def fast(names: tuple[str, ...], threads: int, rounds: int) -> None:
    """Fast precision, beside exact precision and OpenVINO's default. Errors are against ONNX Runtime's float32.

    NAMES are benchmark models, folders of unpacked zoo archives, or `trained` for the errors of trained models.
    """
    default, has_bfloat16 = in_a_fresh_process(openvino_precisions)
    print(f"OpenVINO's default here is {default}" + ("." if has_bfloat16 else ", and it cannot compute in bfloat16."))
    timed, results = [name for name in names if name != "trained"], {}
    if timed or not names:
        print()
        peers = {"x exact": "sardonyx", "x OpenVINO": "openvino default", "x ORT": "onnxruntime"}
        times = "Fast ms", "Exact ms", "OpenVINO ms", "ONNX Runtime ms"
        table = Table("Model", *times, *peers, "Fast error", "OpenVINO error")
        for case in (case for case in model_cases(timed) if case.counted):
            with started(("sardonyx fast", *peers.values()), threads) as engines:
                result = results[case] = race(case, engines, rounds, 0.6)
            table.row(
                case.name,
                *map(milliseconds, result.seconds.values()),
                *(f"{result.speedup(peer, 'sardonyx fast'):.2f}" for peer in peers.values()),
                *(f"{result.errors[name]:.1e}" for name in ("sardonyx fast", "openvino default")),
            )
        table.means(
            {
                column: statistics.geometric_mean(r.speedup(peer, "sardonyx fast") for r in results.values())
                for column, peer in peers.items()
            }
        )
    if "trained" in names or not names:
        print()
        columns = {"OpenVINO": "openvino default"}
        if not has_bfloat16:
            columns["Simulated bfloat16"] = "simulated bfloat16"
        elif default != "bf16":
            columns["OpenVINO bfloat16"] = "openvino bfloat16"
        _trained_errors(columns, threads)
    finish((result.errors["sardonyx fast"] for result in results.values()), _FAST_TOLERANCE)
