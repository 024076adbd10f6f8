"""What commands print. Results go to standard output, and remarks and progress to standard error."""

import json
import math
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import click

from ..errors import printable

json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")


def table(header: Sequence[str], rows: Iterable[Sequence[object]], right: Collection[int] = ()) -> str:
    """The columns numbered in `right` are aligned to the right."""
    lines = [[printable(str(cell)) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join((cell.rjust if n in right else cell.ljust)(widths[n]) for n, cell in enumerate(line)).rstrip()
        for line in lines
    )


def shape_text(shape: Iterable[int | str | None] | None) -> str:
    return "?" if shape is None else f"[{', '.join('?' if size is None else str(size) for size in shape)}]"


def to_json(value: Any) -> str:
    return json.dumps(_plain(value), allow_nan=False)


def _plain(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become the strings "NaN", "Infinity" and "-Infinity"."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, complex):
        return str(value)
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value


def remark(text: str) -> None:
    click.echo(printable(text), err=True)


def status(text: str) -> None:
    """Say what is being waited for, if standard error is a terminal."""
    if sys.stderr.isatty():
        remark(f"{text}...")


def progress[Item](items: Iterable[Item], label: str, length: int | None = None) -> Iterator[Item]:
    with click.progressbar(items, length, label, hidden=not sys.stderr.isatty(), file=sys.stderr) as bar:
        yield from bar
