"""From the timings of several runs to a table of kernels."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from ...runtime.segment import Timing
from ..display import table
from .ceilings import Ceilings

HEADER = ("kernel", "calls", "ms", "share", "GFLOP/s", "GB/s", "of ceiling", "nodes")
NUMERIC_COLUMNS = range(1, 7)


class Row(NamedTuple):
    """A row holds the sums over a kernel's calls, in the run where its time was the median."""

    kernel: str
    nodes: tuple[str, ...]
    calls: int
    seconds: float
    flops: int
    bytes: int


def kernel_rows(runs: Iterable[Sequence[Timing]], merge_equal: bool = False) -> list[Row]:
    """Returns the rows, slowest first. With `merge_equal`, equal kernels from different nodes share a row."""
    samples: dict[Hashable, list[Row]] = defaultdict(list)
    for timings in runs:
        groups: dict[Hashable, list[Timing]] = defaultdict(list)
        for timing in timings:
            if timing.tasks:
                groups[timing.label, _operators(timing.origins) if merge_equal else timing.origins].append(timing)
        for key, group in groups.items():
            nodes = tuple(dict.fromkeys(origin for timing in group for origin in timing.origins))
            sums = (sum(getattr(timing, name) for timing in group) for name in ("seconds", "flops", "bytes"))
            samples[key].append(Row(group[0].label, nodes, len(group), *sums))
    rows = [sorted(taken, key=lambda row: row.seconds)[len(taken) // 2] for taken in samples.values()]
    return sorted(rows, key=lambda row: -row.seconds)


def _operators(nodes: Iterable[str]) -> str:
    return "+".join(dict.fromkeys(node.partition(" ")[0] for node in nodes))


def figures(row: Row, total: float, ceilings: Ceilings | None) -> list[str]:
    """Returns the cells of `NUMERIC_COLUMNS`."""
    seconds = max(row.seconds, 1e-9)
    return [
        str(row.calls),
        f"{row.seconds * 1e3:.3f}",
        f"{row.seconds / max(total, 1e-9):.1%}",
        f"{row.flops / seconds / 1e9:.0f}" if row.flops else "",
        f"{row.bytes / seconds / 1e9:.0f}",
        f"{ceilings.least_seconds(row.flops, row.bytes) / seconds:.0%}" if ceilings else "",
    ]


def kernel_table(rows: Sequence[Row], ceilings: Ceilings | None = None, top: int = 0) -> str:
    """Tabulate the `top` rows, or all. A kernel's nodes are shown as their operators and the first one's name."""

    def source(nodes: Sequence[str]) -> str:
        first = nodes[0].partition(" node ")[2].removeprefix("producing ") if nodes else ""
        return f"{_operators(nodes)} {first}" + (f" and {len(nodes) - 1} more" if len(nodes) > 1 else "")

    total, rest = sum(row.seconds for row in rows), rows[top:] if top else []
    cells = [(row.kernel, *figures(row, total, ceilings), source(row.nodes)) for row in rows[: top or None]]
    others = f"\n{len(rest)} more kernels take {sum(row.seconds for row in rest) * 1e3:.3f} ms." if rest else ""
    return table(HEADER, cells, right=NUMERIC_COLUMNS) + others
