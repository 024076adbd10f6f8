"""`sardonyx profile`: where a run's time goes."""

from pathlib import Path

import click

from ...session.profiling import ChromeTrace
from ..display import json_option, progress, status, to_json
from ..io.inputs import Inputs, input_options
from ..io.sessions import median_seconds, open_session, precision_option, runs_option, threads_option
from ..io.sources import model_argument
from ..io.staging import staged
from ..report.ceilings import measure_ceilings
from ..report.kernels import kernel_rows, kernel_table
from ..report.roofline import profile_page


@click.command("profile")
@model_argument
@input_options
@threads_option
@precision_option
@runs_option
@click.option("--top", type=click.IntRange(min=0), default=25, show_default=True, help="Rows to print; 0 is all.")
@click.option("--merge", is_flag=True, help="Let equal kernels share a row.")
@click.option("--trace", type=click.Path(path_type=Path), help="Write a Chrome trace of the runs.")
@click.option("--html", type=click.Path(path_type=Path), help="Write a page with a roofline plot.")
@json_option
def profile_command(
    model: Path,
    inputs: Inputs,
    threads: int,
    precision: str,
    runs: int,
    top: int,
    merge: bool,
    trace: Path | None,
    html: Path | None,
    as_json: bool,
) -> None:
    """Time each fused kernel of MODEL, against the ceilings measured on this machine.

    \b
    Examples:
      sardonyx profile model.onnx
      sardonyx profile model.onnx --dim batch=8 --html profile.html --trace trace.json
    """
    with staged([path for path in (trace, html) if path], model, inputs.files()) as drafts:
        status("Measuring this machine")
        ceilings = measure_ceilings(threads)
        status(f"Compiling {model}")
        session = open_session(model, threads, precision=precision)
        feed = inputs.feed(session)
        session.run(None, feed)
        seconds = median_seconds(session, feed, runs)
        events = ChromeTrace(str(drafts[0].with_name("trace"))) if trace else None
        timings = [session.profile_kernels(feed) for _ in progress(range(runs), "Profiling")]
        rows = kernel_rows(timings, merge)
        summary = (
            f"A run takes {seconds * 1e3:,.3f} ms, and its kernels, timed one by one, "
            f"{sum(row.seconds for row in rows) * 1e3:,.3f} ms (medians of {runs}). Ceilings: {ceilings}."
        )
        if events:
            events.add_kernels(timing for run in timings for timing in run)
            Path(events.save()).replace(drafts[0])
        if html:
            drafts[-1].write_text(profile_page(model.name, summary, rows, ceilings), encoding="utf-8")
    report = {"seconds": seconds, "ceilings": ceilings._asdict(), "kernels": [row._asdict() for row in rows]}
    click.echo(to_json(report) if as_json else f"{kernel_table(rows, ceilings, top)}\n{summary}")
