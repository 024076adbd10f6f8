"""Commands that look inside one model, kernel by kernel."""

import math
from collections import Counter
from statistics import median

import click

from . import operators, sequences
from .cases import ZOO, Case
from .engines import feed_of, open_session
from .networks import FRESH, TUNED, network_case
from .quantized import PAIRS
from .report import Table, batch_option, threads_option
from .speed import model_cases

_CORES = 16, 64

precision_option = click.option("--precision", type=click.Choice(["exact", "fast"]), default="exact", show_default=True)
runs_option = click.option("--runs", default=9, show_default=True)


def _cases(name: str, batch: int) -> list[Case]:
    if name in FRESH:
        raise click.BadParameter(f"{name} is of the fresh set, which stays fresh only if nobody profiles it")
    if name in TUNED:
        return [network_case(name, batch)]
    if name in PAIRS:
        return [pair.quantized for pair in PAIRS[name]()]
    if name in sequences.SUITES:
        return sequences.SUITES[name]()
    if name in operators.FAMILIES:
        return [next(operators.sweep([name]))[1]["large"]]
    return model_cases([name])


def _profiles(case: Case, threads: int, precision: str, runs: int) -> list:
    session = open_session("sardonyx", case.path, threads, precision)
    feed = feed_of(session, case.inputs())
    session.run(None, feed)
    return [session.profile_kernels(feed) for _ in range(runs)]


@click.command(epilog=f"Models: {', '.join([*ZOO, *TUNED, *PAIRS, *sequences.SUITES])}.")
@click.argument("name")
@threads_option
@batch_option
@precision_option
@runs_option
@click.option("--case", "number", default=0, help="Which of the model's cases.")
def profile(name: str, threads: int, batch: int, precision: str, runs: int, number: int) -> None:
    """Time, GFLOP/s and GB/s of each kernel of a model, or of an operator family's large case.

    Equal kernels share a row. A convolution's operations are counted as if it were direct, and bytes are the sizes of
    the buffers that a kernel touches.
    """
    from sardonyx.cli.report.kernels import kernel_rows, kernel_table

    cases = _cases(name, batch)
    if not 0 <= number < len(cases):
        raise click.BadParameter(f"{name} has the cases {dict(enumerate(case.name for case in cases))}")
    print(kernel_table(kernel_rows(_profiles(cases[number], threads, precision, runs), merge_equal=True)))


def seconds_on(cores: int, seconds: float, tasks: int) -> float:
    """Of a kernel that takes `seconds` on one core, if its tasks are equal. A kernel with no work has none."""
    return seconds * math.ceil(tasks / cores) / tasks if tasks else seconds


@click.command()
@click.argument("names", nargs=-1)
@batch_option
@precision_option
@runs_option
def tasks(names: tuple[str, ...], batch: int, precision: str, runs: int) -> None:
    """The speed-up over one core that the split into tasks allows, and the kernels that limit it.

    This is an upper bound from times on one core: it leaves out memory bandwidth and the cost of waiting.
    """
    most = max(_CORES)
    table = Table("Model", "Kernels", *(f"{cores} cores" for cores in _CORES), f"Idle share of the time on {most}")
    for case in (case for name in names or ZOO for case in _cases(name, batch) if case.counted):
        steps = zip(*_profiles(case, 1, precision, runs), strict=True)
        kernels = [step[0]._replace(seconds=median(timing.seconds for timing in step)) for step in steps]
        spent = {cores: sum(seconds_on(cores, k.seconds, k.tasks) for k in kernels) for cores in (1, *_CORES)}
        idle = Counter()
        for k in kernels:
            idle[f"{k.label} ({k.tasks} tasks)"] += seconds_on(most, k.seconds, k.tasks) - k.seconds / most
        table.row(
            case.name,
            str(sum(k.tasks > 0 for k in kernels)),
            *(f"{spent[1] / spent[cores]:.1f}" for cores in _CORES),
            "; ".join(f"{seconds / spent[most]:.0%} {kernel}" for kernel, seconds in idle.most_common(3)),
        )
