"""Open and time sessions."""

import functools
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from ... import ExecutionMode, GraphOptimizationLevel, InferenceSession, SessionOptions
from ...session.environment import CPU_PROVIDER, CUDA_PROVIDER, choose_providers
from ...session.options import PRECISIONS
from ..display import progress
from .inputs import Feed

_PROVIDERS = {"cpu": CPU_PROVIDER, "cuda": CUDA_PROVIDER}

level_option = click.option("-o", "level", type=click.Choice([0, 1, 2, 3, 99]), default=99, help="Optimisation level.")
threads_option = click.option(
    "--threads", type=click.IntRange(min=0), default=0, metavar="N", help="Threads.  [default: every processor]"
)
precision_option = click.option(
    "--precision",
    type=click.Choice(PRECISIONS),
    default=PRECISIONS[0],
    show_default=True,
    help="With fast, float32 products may keep only about four digits.",
)
runs_option = click.option(
    "--runs", type=click.IntRange(min=1), default=10, show_default=True, metavar="N", help="Runs to time."
)


def session_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Add the flags that `test` and `perf` share, and pass them with the command's `parallel` as `options`."""

    @click.option("-e", "provider", type=click.Choice(list(_PROVIDERS)), default="cpu", help="Execution provider.")
    @level_option
    @precision_option
    @click.option("-A", "no_arena", is_flag=True, help="Disable the memory arena.")
    @click.option("-M", "no_pattern", is_flag=True, help="Disable the memory pattern.")
    @functools.wraps(command)
    def gathered(provider: str, **flags: Any) -> None:
        choose_providers(providers := [_PROVIDERS[provider]], None)  # It says what is missing.
        options = SessionOptions(
            execution_mode=ExecutionMode.ORT_PARALLEL if flags.pop("parallel") else ExecutionMode.ORT_SEQUENTIAL,
            graph_optimization_level=flags.pop("level"),
            enable_cpu_mem_arena=not flags.pop("no_arena"),
            enable_mem_pattern=not flags.pop("no_pattern"),
            precision=flags.pop("precision"),
        )
        command(options=options, providers=providers, **flags)

    return gathered


def open_session(
    model: Path | bytes, threads: int = 0, optimizing: bool = True, precision: str = PRECISIONS[0]
) -> InferenceSession:
    options = SessionOptions(intra_op_num_threads=threads, precision=precision)
    if not optimizing:
        options.graph_optimization_level = GraphOptimizationLevel.ORT_DISABLE_ALL
    return InferenceSession(model, options)


def named_outputs(session: Any, feed: Feed) -> dict[str, Any]:
    return dict(zip((port.name for port in session.get_outputs()), session.run(None, feed), strict=True))


def timed(session: Any, feed: Feed) -> float:
    began = time.perf_counter()
    session.run(None, feed)
    return time.perf_counter() - began


def median_seconds(session: Any, feed: Feed, runs: int, label: str = "Timing") -> float:
    return statistics.median(timed(session, feed) for _ in progress(range(runs), label))
