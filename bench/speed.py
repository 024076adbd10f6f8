"""Commands that race whole models in float32."""

import statistics
from collections.abc import Iterable
from pathlib import Path

import click

from . import sequences
from .cases import ZOO, Case, archive_cases, zoo_cases
from .floor import Floors
from .networks import FRESH, TUNED, network_case
from .race import race, started
from .report import TOLERANCE, Table, batch_option, finish, milliseconds, rounds_option, threads_option

_PEERS = {"onnxruntime": ("ONNX Runtime ms", "x ORT"), "openvino": ("OpenVINO ms", "x OpenVINO")}


def model_cases(names: Iterable[str]) -> list[Case]:
    for name in names:
        if name not in ZOO and not any(Path(name).rglob("*.onnx")):
            raise click.BadParameter(f"{name!r} is neither a folder with a model nor one of {list(ZOO)}")
    return [case for name in names or ZOO for case in (zoo_cases(name) if name in ZOO else archive_cases(Path(name)))]


def _compare(cases: list[Case], peers: list[str], threads: int, rounds: int, seconds: float) -> None:
    floors, results = Floors(threads), {}
    times, ratios = zip(*(_PEERS[peer] for peer in peers), strict=True)
    table = Table("Model", "Floor ms", "Sardonyx ms", *times, *ratios, "Error", "Cold s", "ORT cold s")
    for case in cases:
        with started(("sardonyx", *peers), threads) as engines:
            result = results[case] = race(case, engines, rounds, seconds)
        floor = floors.seconds(case)
        table.row(
            case.name,
            milliseconds(floor) if floor else "",
            *map(milliseconds, result.seconds.values()),
            *(f"{result.speedup(peer):.2f}" for peer in peers),
            f"{result.error:.0e}",
            *(f"{result.first_result[name]:.1f}" for name in ("sardonyx", "onnxruntime")),
        )
    counted = [result for case, result in results.items() if case.counted]
    table.means({_PEERS[peer][1]: statistics.geometric_mean(r.speedup(peer) for r in counted) for peer in peers})
    print(f"\nCeilings: {floors.ceilings}")
    finish(result.error * TOLERANCE / case.tolerance for case, result in results.items())


@click.command()
@click.argument("names", nargs=-1)
@threads_option
@rounds_option(7)
def models(names: tuple[str, ...], threads: int, rounds: int) -> None:
    """The four benchmark models. NAMES are some of them, or folders of unpacked zoo archives."""
    _compare(model_cases(names), list(_PEERS), threads, rounds, 0.6)


@click.command()
@click.argument("patterns", nargs=-1)
@click.option("--fresh", is_flag=True, help="The set that nobody tuned for.")
@batch_option
@threads_option
@rounds_option(5)
def networks(patterns: tuple[str, ...], fresh: bool, batch: int, threads: int, rounds: int) -> None:
    """Networks of many kinds. PATTERNS pick them by part of their name. The first run exports them."""
    known = FRESH if fresh else TUNED
    for pattern in patterns:
        if not any(pattern in name for name in known):
            raise click.BadParameter(f"{pattern!r} is in none of {list(known)}")
    names = [name for name in known if not patterns or any(pattern in name for pattern in patterns)]
    _compare([network_case(name, batch) for name in names], list(_PEERS), threads, rounds, 0.3)


@click.command("sequences")
@click.argument("names", nargs=-1, type=click.Choice(list(sequences.SUITES)))
@threads_option
@rounds_option(5)
def sequence_models(names: tuple[str, ...], threads: int, rounds: int) -> None:
    """Transformers, speech, recurrent layers and trees. The first run downloads and exports them."""
    cases = [case for name in names or sequences.SUITES for case in sequences.SUITES[name]()]
    _compare(cases, ["onnxruntime"], threads, rounds, 0.3)
