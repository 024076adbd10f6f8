"""`sardonyx perf`: onnxruntime_perf_test's flags and result lines."""

import csv
import itertools
import resource
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import click

from ... import InferenceSession, SessionOptions
from ...errors import InvalidArgument
from ...runtime.pool import default_threads
from ..display import json_option, status, to_json
from ..io.folders import data_sets, numbered_files, stored_feed
from ..io.inputs import Feed, generated_inputs, named_sizes
from ..io.sessions import session_flags, timed
from ..io.sources import model_argument
from ..io.staging import refuse_inputs

_QUANTILES = {"Min": 0, "Max": 1, "P50": 0.5, "P90": 0.9, "P95": 0.95, "P99": 0.99, "P999": 0.999}
_MODE = "perf.mode"


def _selecting(mode: str | None) -> Callable[[click.Context, click.Parameter, Any], Any]:
    """Of -m, -t and -r, the last one given sets the mode."""

    def callback(context: click.Context, _: click.Parameter, value: Any) -> Any:
        if value is not None:
            context.meta[_MODE] = mode or value
        return value

    return callback


def _entries(_: click.Context, __: click.Parameter, text: str) -> dict[str, str]:
    pairs = [entry.partition("|") for entry in text.split()]
    if not all(key and value for key, _bar, value in pairs):
        raise click.BadParameter('it takes "KEY|VALUE KEY|VALUE"')
    return {key: value for key, _bar, value in pairs}


_count, _positive, _sizes = click.IntRange(min=0), click.IntRange(min=1), named_sizes(":")


@click.command("perf")
@model_argument
@click.argument("result_file", type=click.File("a", lazy=False), required=False)
@click.option("-m", type=click.Choice(["duration", "times"]), callback=_selecting(None), help="When to stop.")
@click.option(
    "-t",
    "seconds",
    type=click.FloatRange(0, min_open=True),
    callback=_selecting("duration"),
    help="Seconds to run for.  [default: 600]",
)
@click.option("-r", "repeats", type=_positive, callback=_selecting("times"), help="Runs to make.  [default: 1000]")
@click.option("-c", "concurrency", type=_positive, default=1, help="Simultaneous runs.")
@click.option("-x", "intra", type=_count, default=0, help="Threads for each run; 0 is every processor.")
@click.option("-y", "inter", type=_count, default=0, help="Inter-op threads.")
@click.option("-P", "parallel", is_flag=True, help="Use the parallel executor.")
@session_flags
@click.option("-u", "optimized", default="", metavar="PATH", help="Save the optimised model.")
@click.option("-p", "profile", default="", metavar="PREFIX", help="Write a profile.")
@click.option("-I", "generate", is_flag=True, help="Generate inputs; free dimensions are 1.")
@click.option("-S", "seed", type=click.IntRange(min=-1), default=-1, help="Seed for generated inputs.")
@click.option("-f", "by_name", multiple=True, callback=_sizes, metavar="NAME:SIZE", help="Fix a free dimension.")
@click.option("-F", "denoted", multiple=True, callback=_sizes, metavar="NAME:SIZE", help="The same by denotation.")
@click.option("-z", "flush", is_flag=True, help="Treat denormals as zero.")
@click.option("-D", "no_spinning", is_flag=True, help="Let idle threads sleep at once.")
@click.option("-C", "config", default="", callback=_entries, metavar="ENTRIES", help='Config entries: "k|v k|v".')
@click.option("-s", "statistics", is_flag=True, help="Print latency percentiles even with a result file.")
@click.option("-n", "only_create", is_flag=True, help="Stop once the session exists.")
@click.option("-v", "verbose", is_flag=True, help="Print each run's time.")
@json_option
def perf_command(model: Path, result_file: Any, **flags: Any) -> None:
    """Time MODEL as onnxruntime_perf_test does.

    Inputs are the input_N.pb files in the folders beside it. RESULT_FILE gains a line for each run.

    \b
    Examples:
      sardonyx perf yolov4/yolov4.onnx -e cpu -t 120
      sardonyx perf model.onnx -I -f batch:8 -r 100
    """
    written = [result_file and result_file.name, flags["optimized"]]
    refuse_inputs([Path(name) for name in written if name], model, list(model.parent.glob("*/*.pb")))
    report = _Report(flags["as_json"])
    began = time.perf_counter()
    session = InferenceSession(model, _options(flags), flags["providers"])
    report.add("Session creation time cost", time.perf_counter() - began, "s")
    if flags["only_create"]:
        report.finish()
        return
    seed = None if flags["seed"] < 0 else flags["seed"]
    feeds = [generated_inputs(session.get_inputs(), seed)] if flags["generate"] else _stored_feeds(model, session)
    report.add("First inference time cost", round(timed(session, feeds[0]) * 1e3), "ms")

    mode = click.get_current_context().meta.get(_MODE, "duration")
    flags["seconds"], flags["repeats"] = flags["seconds"] or 600, flags["repeats"] or 1000
    status(f"Running {flags['repeats']} times" if mode == "times" else f"Running for {flags['seconds']:g} s")
    began, busy_before = time.perf_counter(), time.process_time()
    latencies = _measure(session, feeds, flags, mode)
    elapsed = time.perf_counter() - began
    usage = round(100 * (time.process_time() - busy_before) / elapsed / default_threads())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    if flags["profile"]:
        session.end_profiling()
    total, count, ordered = sum(latencies), len(latencies), sorted(latencies)
    report.add("Total inference time cost", total, "s")
    report.add("Total inference requests", count)
    report.add("Average inference time cost", total / count * 1e3, "ms")
    report.add("Total inference run time", elapsed, "s")
    report.add("Number of inferences per second", count / elapsed)
    report.add("Avg CPU usage", usage, "%")
    report.add("Peak working set size", peak, "bytes")
    if flags["statistics"] or result_file is None:
        for name, share in _QUANTILES.items():
            report.add(f"{name} Latency", ordered[min(int(count * share), count - 1)], "s")
    report.finish()
    if result_file:
        name, writer = model.parent.resolve().name, csv.writer(result_file, lineterminator="\n")
        writer.writerows((name, f"{latency:g}", peak, usage, n) for n, latency in enumerate(latencies))


def _options(flags: dict[str, Any]) -> SessionOptions:
    options: SessionOptions = flags["options"]
    options.intra_op_num_threads, options.inter_op_num_threads = flags["intra"], flags["inter"]
    options.optimized_model_filepath = flags["optimized"]
    options.enable_profiling, options.profile_file_prefix = bool(flags["profile"]), flags["profile"]
    options.sizes_by_name = flags["by_name"]
    options.sizes_by_denotation = {denotation.lower(): size for denotation, size in flags["denoted"].items()}
    if flags["flush"]:
        options.add_session_config_entry("session.set_denormal_as_zero", "1")
    if flags["no_spinning"]:
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.config |= flags["config"]
    return options


def _stored_feeds(model: Path, session: InferenceSession) -> list[Feed]:
    if not session.get_inputs():
        return [{}]
    folders = [folder for folder in data_sets(model) if numbered_files(folder, "input")]
    if not folders:
        raise InvalidArgument(f"no folder beside {str(model)!r} has an input_0.pb: pass -I to generate inputs")
    return [stored_feed(folder, session) for folder in folders]


def _measure(session: InferenceSession, feeds: Sequence[Feed], flags: dict[str, Any], mode: str) -> list[float]:
    latencies: list[float] = []
    numbers, stopped, deadline = itertools.count(), threading.Event(), time.perf_counter() + flags["seconds"]

    def keep_running() -> None:
        for number in numbers:
            finished = number >= flags["repeats"] if mode == "times" else time.perf_counter() > deadline
            if stopped.is_set() or (finished and number > 0):
                return
            latencies.append(latency := timed(session, feeds[number % len(feeds)]))
            if flags["verbose"]:
                click.echo(f"iteration:{number + 1},time_cost:{latency:g}", err=flags["as_json"])

    with ThreadPoolExecutor(flags["concurrency"]) as pool:
        try:
            for runner in [pool.submit(keep_running) for _ in range(flags["concurrency"])]:
                runner.result()
        finally:
            stopped.set()
    return latencies


class _Report:
    """Prints lines as they come, or at the end one JSON object whose keys are their labels and units."""

    def __init__(self, as_json: bool) -> None:
        self._as_json = as_json
        self._figures: dict[str, float] = {}

    def add(self, label: str, value: float, unit: str = "") -> None:
        self._figures[f"{label} {unit.replace('%', 'percent')}".strip().lower().replace(" ", "_")] = value
        if not self._as_json:
            click.echo(f"{label}: {value:{'d' if isinstance(value, int) else 'g'}} {unit}".rstrip())

    def finish(self) -> None:
        if self._as_json:
            click.echo(to_json(self._figures))
