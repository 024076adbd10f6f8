"""Race Sardonyx against its peers. Nothing else should run meanwhile."""

import statistics
import sys
from pathlib import Path

import click

from . import operators, sequences
from .cases import ZOO, Case, archive_cases, zoo_cases
from .clients import clients
from .race import race, started
from .startup import startup

_TOLERANCE = 1e-4

threads_option = click.option("--threads", default=2, show_default=True)


@click.group(help=__doc__)
def main() -> None:
    pass


def _cases(names: tuple[str, ...]) -> list[Case]:
    if names and all(name in sequences.SUITES for name in names):
        return [case for name in names for case in sequences.SUITES[name]()]
    for name in names:
        if name not in ZOO and not any(Path(name).rglob("*.onnx")):
            raise click.BadParameter(f"{name!r} is neither a folder with a model nor one of {list(ZOO)}")
    return [case for name in names or ZOO for case in (zoo_cases(name) if name in ZOO else archive_cases(Path(name)))]


def _finish(errors: list[float]) -> None:
    if not all(error <= _TOLERANCE for error in errors):
        sys.exit(f"An output differs from ONNX Runtime's by more than {_TOLERANCE}.")


@main.command()
@click.argument("names", nargs=-1)
@threads_option
@click.option("--rounds", default=7, show_default=True)
def models(names: tuple[str, ...], threads: int, rounds: int) -> None:
    """Whole networks. NAMES are benchmark models, or folders of unpacked zoo archives."""
    peers, results = ("onnxruntime", "openvino"), {}
    print("| Model | Sardonyx ms | ONNX Runtime ms | OpenVINO ms | x ORT | x OpenVINO | Error | Cold s | ORT cold s |")
    print("| --- " * 9 + "|")
    for case in _cases(names):
        with started(("sardonyx", *peers), threads) as engines:
            result = results[case] = race(case, engines, rounds, 0.6)
        cells = [f"{seconds * 1e3:.2f}" for seconds in result.seconds.values()]
        cells += [*(f"{result.speedup(peer):.2f}" for peer in peers), f"{result.error:.0e}"]
        cells += [f"{result.first_result[name]:.1f}" for name in ("sardonyx", "onnxruntime")]
        print(f"| {case.name} | {' | '.join(cells)} |", flush=True)
    counted = [result for case, result in results.items() if case.counted]
    means = (statistics.geometric_mean(result.speedup(peer) for result in counted) for peer in peers)
    print("| Geometric mean | | | | {:.2f} | {:.2f} | | | |".format(*means))
    _finish([result.error for result in results.values()])


@main.command("sequences")
@click.argument("names", nargs=-1, type=click.Choice(list(sequences.SUITES)))
@threads_option
@click.option("--rounds", default=5, show_default=True)
def sequence_models(names: tuple[str, ...], threads: int, rounds: int) -> None:
    """Transformers, speech, recurrent layers and trees. The first run downloads and exports them."""
    results = {}
    print("| Model | Sardonyx ms | ONNX Runtime ms | x ORT | Error | Cold s | ORT cold s |\n" + "| --- " * 7 + "|")
    for case in _cases(names or tuple(sequences.SUITES)):
        with started(("sardonyx", "onnxruntime"), threads) as engines:
            result = results[case] = race(case, engines, rounds, 0.3)
        cells = [f"{seconds * 1e3:.4g}" for seconds in result.seconds.values()]
        cells += [f"{result.speedup('onnxruntime'):.2f}", f"{result.error:.0e}"]
        print(f"| {case.name} | {' | '.join(cells + [f'{s:.1f}' for s in result.first_result.values()])} |", flush=True)
    mean = statistics.geometric_mean(result.speedup("onnxruntime") for result in results.values())
    print(f"| Geometric mean | | | {mean:.2f} | | | |")
    _finish([result.error * _TOLERANCE / case.tolerance for case, result in results.items()])


@main.command("checks")
@click.argument("names", nargs=-1)
def sequence_checks(names: tuple[str, ...]) -> None:
    """New shapes, attention's memory, greedy tokens, and Kokoro on each side of its chaotic part."""
    from . import checks

    for name in names or checks.CHECKS:
        print(checks.in_a_fresh_process(name), flush=True)


@main.command("operators")
@click.argument("patterns", nargs=-1)
@threads_option
def sweep(patterns: tuple[str, ...], threads: int) -> None:
    """Single operators, small and large. PATTERNS pick families by part of their name."""
    names = [name for name in operators.FAMILIES if not patterns or any(pattern in name for pattern in patterns)]
    errors = []
    print("| Operator | Small µs | x ORT | Large µs | x ORT | Error |\n" + "| --- " * 6 + "|")
    with started(("sardonyx", "onnxruntime"), threads) as engines:
        for name, cases in operators.sweep(names):
            results = [race(case, engines, 5, 0.04) for case in cases.values()]
            errors.append(max(result.error for result in results))
            cells = (
                f"{result.seconds['sardonyx'] * 1e6:.0f} | {result.speedup('onnxruntime'):.2f}" for result in results
            )
            print(f"| {name} | {' | '.join(cells)} | {errors[-1]:.0e} |", flush=True)
    _finish(errors)


@main.command()
@threads_option
def memory(threads: int) -> None:
    """Large Transpose, Concat and Add, beside a plain copy of their inputs. GB/s count bytes read and written."""
    errors = []
    print("| Operator | Sardonyx GB/s | ONNX Runtime GB/s | Copy GB/s |\n" + "| --- " * 4 + "|")
    with started(("sardonyx", "onnxruntime", "copy"), threads) as engines:
        for name, make in operators.MOVEMENTS.items():
            node = make()
            result = race(operators.case_of(name, node), engines, 5, 0.1)
            errors.append(result.error)
            gigabytes = 2 * sum(x.nbytes for x in node.fed) / 1e9
            print(f"| {name} | {' | '.join(f'{gigabytes / s:.1f}' for s in result.seconds.values())} |", flush=True)
    _finish(errors)


@main.command()
@threads_option
def call(threads: int) -> None:
    """What `run` itself costs, on a model of one node."""
    with started(("sardonyx", "onnxruntime"), threads) as engines:
        result = race(operators.one_node(), engines, 9, 0.1)
    for name, seconds in result.seconds.items():
        print(f"{name}: {seconds * 1e6:.2f} µs")
    _finish([result.error])


@main.command()
@click.argument("name")
@threads_option
@click.option("--runs", default=9, show_default=True)
@click.option("--case", "number", default=0, help="Which of the model's cases.")
def profile(name: str, threads: int, runs: int, number: int) -> None:
    """Time, GFLOP/s and GB/s of each kernel of a model, or of an operator family's large case.

    Equal kernels share a row. A convolution's operations are counted as if it were direct, and bytes are the sizes of
    the buffers that a kernel touches.
    """
    import sardonyx
    from sardonyx.cli.kernels import kernel_rows, kernel_table

    case = next(operators.sweep([name]))[1]["large"] if name in operators.FAMILIES else _cases((name,))[number]
    options = sardonyx.SessionOptions()
    options.intra_op_num_threads = threads
    session = sardonyx.InferenceSession(case.path, options)
    feed = {port.name: array for port, array in zip(session.get_inputs(), case.inputs(), strict=True)}
    session.run(None, feed)
    print(kernel_table(kernel_rows((session.profile_kernels(feed) for _ in range(runs)), merge_equal=True)))


main.add_command(clients)
main.add_command(startup)


if __name__ == "__main__":
    main()
