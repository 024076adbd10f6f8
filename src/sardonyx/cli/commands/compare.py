"""`sardonyx compare`: speed and results beside ONNX Runtime's."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from ...errors import Error, Fail, printable
from ...runtime.pool import default_threads
from ..display import json_option, remark, status, table, to_json
from ..extras import require
from ..io.inputs import Feed, Inputs, input_options
from ..io.sessions import median_seconds, named_outputs, open_session, precision_option, runs_option, threads_option
from ..io.sources import model_argument
from ..report.differences import difference
from ..report.divergence import first_divergence

_CAUSES = {
    "operator": "It differs with optimisation off too: the cause is the operator, or rounding that it magnifies.",
    "rewrite": "It agrees with optimisation off: a rewrite causes it.",
    "fusion": "It agrees with optimisation off, rewritten or not: a fusion or a choice of algorithm causes it.",
}


class _Peer:
    """Runs models in ONNX Runtime."""

    def __init__(self, threads: int) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        self._module, self._threads = require("onnxruntime", "compare", "`compare`"), threads
        self.version = self._module.__version__

    @contextlib.contextmanager
    def _session(self, model: Path | bytes, optimizing: bool) -> Iterator[Any]:
        options = self._module.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = self._threads, 4
        if not optimizing:
            options.graph_optimization_level = self._module.GraphOptimizationLevel.ORT_DISABLE_ALL
        try:
            yield self._module.InferenceSession(model, options, ["CPUExecutionProvider"])
        except Exception as error:  # Its errors share no base.
            raise Fail(f"ONNX Runtime cannot run the model: {' '.join(str(error).split())}") from error

    def outputs(self, model: Path | bytes, feed: Feed) -> dict[str, Any]:
        """The optimiser is off, since it changes results too."""
        with self._session(model, optimizing=False) as session:
            return named_outputs(session, feed)

    def seconds(self, model: Path, feed: Feed, runs: int) -> float:
        with self._session(model, optimizing=True) as session:
            session.run(None, feed)
            return median_seconds(session, feed, runs, "Timing ONNX Runtime")


@click.command("compare")
@model_argument
@input_options
@threads_option
@precision_option
@runs_option
@click.option(
    "--tolerance",
    type=click.FloatRange(min=0),
    default=1e-4,
    show_default=True,
    help="Largest relative L2 error that passes. Quantised and 16-bit models and fast precision need about 1e-2.",
)
@json_option
def compare_command(
    model: Path, inputs: Inputs, threads: int, precision: str, runs: int, tolerance: float, as_json: bool
) -> None:
    """Compare MODEL's speed and outputs with ONNX Runtime's.

    If an output differs, find the first node that does and whether a rewrite or a fusion causes it, and exit with 1.

    \b
    Examples:
      sardonyx compare model.onnx
      sardonyx compare model.int8.onnx -i inputs.npz --tolerance 1e-2
    """
    threads = threads or default_threads()
    peer = _Peer(threads)
    status(f"Compiling {model}")
    session = open_session(model, threads, precision=precision)
    feed = inputs.feed(session)
    actual = named_outputs(session, feed)
    ours = median_seconds(session, feed, runs, "Timing Sardonyx")  # The peer's idle threads would spin.
    theirs = peer.seconds(model, feed, runs)
    results = {name: difference(actual[name], value, tolerance) for name, value in peer.outputs(model, feed).items()}
    differs, found = any(result.differs for result in results.values()), None
    if differs:
        try:
            found = first_divergence(model, feed, peer.outputs, tolerance, threads, precision)
        except Error as error:
            remark(f"The search for the first node that differs failed: {error.reason}")
    if as_json:
        report = {
            "threads": threads,
            "onnxruntime_version": peer.version,
            "seconds": {"sardonyx": ours, "onnxruntime": theirs},
            "speedup": theirs / ours,
            "outputs": {name: result._asdict() for name, result in results.items()},
            "first_difference": found and found._asdict(),
        }
        click.echo(to_json(report))
    else:
        rows = [
            (name, f"{r.relative_error:.2e}", f"{r.max_error:.2e}", r.note or ("differs" if r.differs else "agrees"))
            for name, r in results.items()
        ]
        click.echo(table(("output", "relative error", "max error", ""), rows, right=[1, 2]))
        click.echo(
            f"\nSardonyx {ours * 1e3:,.3f} ms, ONNX Runtime {peer.version} {theirs * 1e3:,.3f} ms: "
            f"{theirs / ours:.2f} times its speed (medians of {runs} runs, threads: {threads})."
        )
        if found:
            first = f"First to differ: {found.node}, where {found.value!r} is off by {found.relative_error:.2e}."
            click.echo("\n".join(map(printable, ["", first, _CAUSES[found.cause], *found.details])))
    if differs:
        raise click.exceptions.Exit(1)
