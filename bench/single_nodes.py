"""Commands that race models of one node."""

import click

from . import operators
from .race import race, started
from .report import Table, finish, threads_option


@click.command("operators")
@click.argument("patterns", nargs=-1)
@threads_option
def sweep(patterns: tuple[str, ...], threads: int) -> None:
    """Single operators, small and large. PATTERNS pick families by part of their name."""
    names = [name for name in operators.FAMILIES if not patterns or any(pattern in name for pattern in patterns)]
    errors = []
    table = Table("Operator", "Small µs", "x ORT", "Large µs", "x ORT", "Error")
    with started(("sardonyx", "onnxruntime"), threads) as engines:
        for name, cases in operators.sweep(names):
            results = [race(case, engines, 5, 0.04) for case in cases.values()]
            errors.append(max(result.error for result in results))
            cells = (
                f"{result.seconds['sardonyx'] * 1e6:.0f} | {result.speedup('onnxruntime'):.2f}" for result in results
            )
            table.row(name, *cells, f"{errors[-1]:.0e}")
    finish(errors)


@click.command()
@threads_option
def memory(threads: int) -> None:
    """Large Transpose, Concat and Add, beside a plain copy of their inputs. GB/s count bytes read and written."""
    errors = []
    table = Table("Operator", "Sardonyx GB/s", "ONNX Runtime GB/s", "Copy GB/s")
    with started(("sardonyx", "onnxruntime", "copy"), threads) as engines:
        for name, make in operators.MOVEMENTS.items():
            node = make()
            result = race(operators.case_of(name, node), engines, 5, 0.1)
            errors.append(result.error)
            gigabytes = 2 * sum(x.nbytes for x in node.fed) / 1e9
            table.row(name, *(f"{gigabytes / seconds:.1f}" for seconds in result.seconds.values()))
    finish(errors)


@click.command()
@threads_option
def call(threads: int) -> None:
    """What `run` itself costs, on a model of one node."""
    with started(("sardonyx", "onnxruntime"), threads) as engines:
        result = race(operators.one_node(), engines, 9, 0.1)
    for name, seconds in result.seconds.items():
        print(f"{name}: {seconds * 1e6:.2f} µs")
    finish([result.error])
