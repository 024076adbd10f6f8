"""`sardonyx test`: onnx_test_runner's folders, flags and summary."""

from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import click
import numpy as np

from ... import InferenceSession
from ...errors import Error, InvalidArgument, Unsupported, printable
from ..display import json_option, progress, to_json
from ..io.folders import data_sets, stored_feed, stored_values
from ..io.paths import exists
from ..io.sessions import named_outputs, session_flags
from ..report.differences import Unlike, gaps, is_discrete, paired

_SUCCEEDED, _NOT_IMPLEMENTED, _FAILED = "succeeded", "not implemented", "failed"
_positive, _tolerance = click.IntRange(min=1), click.FloatRange(min=0)


class Result(NamedTuple):
    name: str
    data: str
    outcome: str
    reason: str = ""


@click.command("test")
@click.argument("folders", nargs=-1, required=True, type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("-n", "names", multiple=True, metavar="NAME", help="Run only the test of this name.")
@click.option("-a", "absolute", type=_tolerance, default=1e-3, show_default=True, help="Absolute tolerance.")
@click.option("-t", "relative", type=_tolerance, default=1e-3, show_default=True, help="Relative tolerance.")
@click.option("-j", "jobs", type=_positive, default=1, help="Models to test at once.")
@click.option("-c", "concurrency", type=_positive, default=1, help="Simultaneous runs of each model.")
@click.option("-r", "repeats", type=_positive, default=1, help="Times to run each data set.")
@session_flags
@click.option("-x", "parallel", is_flag=True, help="Use the parallel executor.")
@click.option("-v", "verbose", is_flag=True, help="List the cases that succeed too.")
@json_option
def test_command(folders: Sequence[Path], names: Sequence[str], as_json: bool, **flags: Any) -> None:
    """Run each model under FOLDERS on the data beside it, as onnx_test_runner does.

    A test is a folder with an .onnx file and subfolders of input_N.pb and output_N.pb files. The exit status is 1
    unless every case succeeds.

    \b
    Examples:
      sardonyx test models/
      sardonyx test models/ -n resnet50 -t 1e-4 -v
    """
    models = _find_models(folders, names)
    pool = ThreadPoolExecutor(flags["jobs"])
    try:
        tested = pool.map(lambda model: _test_model(model, flags), models)
        results = [result for some in progress(tested, "Testing", len(models)) for result in some]
    finally:
        pool.shutdown(cancel_futures=True)
    counts = Counter(result.outcome for result in results)
    if as_json:
        totals = {outcome.replace(" ", "_"): counts[outcome] for outcome in (_SUCCEEDED, _NOT_IMPLEMENTED, _FAILED)}
        click.echo(to_json({"models": len(models), **totals, "cases": [result._asdict() for result in results]}))
    else:
        for result in results:
            if flags["verbose"] or result.outcome != _SUCCEEDED:
                click.echo(printable(": ".join(filter(None, [result.data, result.outcome, result.reason]))))
        click.echo(f"result: \n\tModels: {len(models)}\n\tTotal test cases: {len(results)}")
        for outcome in _SUCCEEDED, _NOT_IMPLEMENTED, _FAILED:
            click.echo(f"\t\t{outcome.capitalize()}: {counts[outcome]}")
        failed = sorted({result.name for result in results if result.outcome != _SUCCEEDED})
        click.echo(f"Failed Test Cases:{printable(', '.join(failed))}")
    if counts[_SUCCEEDED] < len(results):
        raise click.exceptions.Exit(1)


def _name(model: Path) -> str:
    return model.parent.resolve().name.removeprefix("test_")


def _find_models(folders: Sequence[Path], names: Sequence[str]) -> list[Path]:
    """A file that is listed but cannot be reached is kept, so that its test fails with the reason."""
    models = [
        path
        for folder in folders
        for path in sorted(folder.rglob("*.[oO][nN][nN][xX]"))
        if (path.is_file() or not path.exists())
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    ]
    if not models:
        raise InvalidArgument(f"there is no .onnx file under {', '.join(repr(str(folder)) for folder in folders)}")
    wanted = {name.removeprefix("test_") for name in names}
    if unknown := wanted - set(map(_name, models)):
        raise InvalidArgument(f"there is no test named {min(unknown)!r}")
    return [model for model in dict.fromkeys(models) if not wanted or _name(model) in wanted]


def _test_model(model: Path, flags: dict[str, Any]) -> list[Result]:
    def failure(place: Path, error: Exception) -> Result:
        """Whatever goes wrong with one model, the others are still tested."""
        outcome = _NOT_IMPLEMENTED if isinstance(error, Unsupported) else _FAILED
        reason = error.reason if isinstance(error, Error) else f"{type(error).__name__}: {error}"
        return Result(_name(model), str(place), outcome, reason)

    def test_case(folder: Path) -> Result:
        try:
            reason = _mismatch(session, folder, *tolerances)
        except Exception as error:
            return failure(folder, error)
        return Result(_name(model), str(folder), _FAILED if reason else _SUCCEEDED, reason)

    folders: list[Path] = []
    try:
        if not (folders := data_sets(model)):
            raise InvalidArgument("no folder beside it has input_N.pb or output_N.pb files")
        tolerances = _tolerances(model.with_name("config.txt"), flags["absolute"], flags["relative"])
        session = InferenceSession(model, flags["options"], flags["providers"])
    except Exception as error:
        return [failure(place, error) for place in folders or [model]]
    with ThreadPoolExecutor(flags["concurrency"]) as pool:
        results = list(pool.map(test_case, folders * flags["repeats"]))
    repeats = (results[number :: len(folders)] for number in range(len(folders)))
    return [min(runs, key=lambda result: result.outcome == _SUCCEEDED) for runs in repeats]


def _tolerances(config: Path, absolute: float, relative: float) -> tuple[float, float]:
    """The tolerances in a test's own file, in lines of `key: value`, override the command's."""
    try:
        lines = config.read_text("utf-8-sig").splitlines() if exists(config) else []
        entries = {key.strip(): value for key, _, value in (line.partition(":") for line in lines)}
        return (
            float(entries.get("per_sample_tolerance", absolute)),
            float(entries.get("relative_per_sample_tolerance", relative)),
        )
    except ValueError as error:
        raise InvalidArgument(f"cannot read the tolerances in {str(config)!r}: {error}") from error


def _mismatch(session: InferenceSession, folder: Path, absolute: float, relative: float) -> str:
    """Returns what is wrong with the outputs, or ""."""
    expected = stored_values(folder, "output", session.get_outputs())
    if not expected:
        return "it has no output_N.pb file to check against"
    actual = named_outputs(session, stored_feed(folder, session))
    for name, value in expected.items():
        try:
            for ours, theirs in paired(actual[name], value):
                errors, sizes = gaps(ours, theirs)
                wrong = np.flatnonzero(errors > (0 if is_discrete(ours.dtype) else absolute + relative * sizes))
                if wrong.size:
                    example = f"element {wrong[0]} is {ours.flat[wrong[0]]!s}, not {theirs.flat[wrong[0]]!s}"
                    return f"the output {name!r} differs in {wrong.size} of {ours.size} elements: {example}"
        except Unlike as reason:
            return f"the output {name!r} differs: {reason}"
    return ""
