"""What the commands share: options, Markdown tables, and failing on a wrong answer."""

import sys
from collections.abc import Iterable

import click

TOLERANCE = 1e-4

threads_option = click.option("--threads", default=2, show_default=True)
batch_option = click.option("--batch", default=1, show_default=True, help="Of the networks with a free batch size.")


def rounds_option(default: int):
    return click.option("--rounds", default=default, show_default=True)


class Table:
    """Printed row by row, since each takes a while."""

    def __init__(self, *header: str) -> None:
        self._header = header
        self.row(*header)
        self.row(*["---"] * len(header))

    def row(self, *cells: str) -> None:
        print(f"| {' | '.join(cells)} |", flush=True)

    def means(self, columns: dict[str, float]) -> None:
        self.row("Geometric mean", *(f"{columns[name]:.2f}" if name in columns else "" for name in self._header[1:]))


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.4g}" if seconds < 1 else f"{seconds * 1e3:.0f}"


def finish(errors: Iterable[float], tolerance: float = TOLERANCE) -> None:
    if not all(error <= tolerance for error in errors):
        sys.exit(f"An output differs from ONNX Runtime's by more than {tolerance}.")
