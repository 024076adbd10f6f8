"""Time engines in interleaved rounds, and check their outputs in the same run."""

import statistics
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import numpy as np

from .cases import Case
from .engines import Engine


@dataclass(frozen=True)
class Result:
    seconds: dict[str, float]  # the median run
    first_result: dict[str, float]
    errors: dict[str, float]  # the largest relative L2 error of its outputs against ONNX Runtime's

    @property
    def error(self) -> float:
        return self.errors["sardonyx"]

    def speedup(self, peer: str, engine: str = "sardonyx") -> float:
        return self.seconds[peer] / self.seconds[engine]


@contextmanager
def started(names: Sequence[str], threads: int) -> Iterator[dict[str, Engine]]:
    with ExitStack() as stack:
        yield {name: stack.enter_context(Engine(name, threads)) for name in names}


def relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    actual, expected = np.asarray(actual), np.asarray(expected)
    if actual.shape != expected.shape:
        return np.inf
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    return float(np.linalg.norm(actual - expected) / (np.linalg.norm(expected) or 1))


def _largest_error(outputs: list[np.ndarray], expected: list[np.ndarray]) -> float:
    if len(outputs) != len(expected):
        return np.inf
    return float(np.max([relative_error(*pair) for pair in zip(outputs, expected, strict=True)]))


def race(
    case: Case, engines: dict[str, Engine], rounds: int, seconds: float, instead: dict[str, Case] | None = None
) -> Result:
    """An engine named in `instead` runs that case."""
    cases = dict.fromkeys(engines, case) | (instead or {})
    loaded = {name: engine.load(cases[name].path, cases[name].inputs()) for name, engine in engines.items()}
    times = {name: [] for name in engines}
    for _ in range(rounds):
        for name, engine in engines.items():
            times[name] += engine.time(seconds)
    return Result(
        {name: statistics.median(runs) for name, runs in times.items()},
        {name: first for name, (first, _) in loaded.items()},
        {name: _largest_error(outputs, loaded["onnxruntime"][1]) for name, (_, outputs) in loaded.items()},
    )
