"""`sardonyx run`: one inference, from files to files."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np

from ...errors import InvalidArgument, printable
from ..display import json_option, remark, shape_text, status, to_json
from ..io import formats, images
from ..io.inputs import Inputs, input_options, split_name
from ..io.sessions import named_outputs, open_session, precision_option, threads_option, timed
from ..io.sources import model_argument
from ..io.staging import staged


@click.command("run")
@model_argument
@input_options
@click.option(
    "-o",
    "--output",
    "wanted",
    multiple=True,
    metavar="[NAME=]FILE",
    help="Save all outputs to .npz or .json, or one to .npy, .pb or an image.",
)
@threads_option
@precision_option
@click.option("--time", "timing", is_flag=True, help="Run again, and report that run's time too.")
@json_option
def run_command(
    model: Path, inputs: Inputs, wanted: Sequence[str], threads: int, precision: str, timing: bool, as_json: bool
) -> None:
    """Run MODEL once and show its outputs.

    \b
    Examples:
      sardonyx run model.onnx
      sardonyx run model.onnx -i inputs.npz -o outputs.npz
      sardonyx run model.onnx -i cat.jpg --mean .485,.456,.406 --std .229,.224,.225
      sardonyx run model.onnx -i 'input_ids=[[101, 2023, 102]]' --random --json
    """
    status(f"Loading {model}")
    began = time.perf_counter()
    session = open_session(model, threads, precision=precision)
    times = {"load": time.perf_counter() - began}
    destinations = [_destination(text, [port.name for port in session.get_outputs()]) for text in wanted]
    with staged([path for path, _ in destinations], model, inputs.files()) as drafts:
        feed = inputs.feed(session)
        began = time.perf_counter()
        outputs = named_outputs(session, feed)
        times["first run"] = time.perf_counter() - began
        for draft, (_, names) in zip(drafts, destinations, strict=True):
            _save(draft, {name: outputs[name] for name in names}, inputs.pixels)
    if timing:
        times["second run"] = timed(session, feed)
    click.echo(to_json(outputs) if as_json else "\n".join(_summary(name, value) for name, value in outputs.items()))
    remark(", ".join(f"{name} {seconds * 1e3:,.2f} ms" for name, seconds in times.items()).capitalize())


def _destination(text: str, names: list[str]) -> tuple[Path, list[str]]:
    name, rest = split_name(text, names)
    path = Path(rest)
    if name is None and "=" in path.name:
        raise InvalidArgument(f"the model has no output {text.partition('=')[0]!r}: its outputs are {names}")
    if path.suffix.lower() not in (*formats.SUFFIXES, *images.SUFFIXES):
        raise formats.unknown_format(rest)
    if name is None and len(names) != 1 and path.suffix.lower() not in formats.BUNDLES:
        raise InvalidArgument(f"{rest!r} holds one output: pass -o NAME=FILE for one of {names}, or use .npz or .json")
    return path, names if name is None else [name]


def _save(path: Path, values: Mapping[str, Any], pixels: images.Pixels) -> None:
    if path.suffix.lower() in images.SUFFIXES:
        [(name, value)] = values.items()
        images.write_image(path, formats.tensor_only(name, value), pixels)
    else:
        formats.write(path, values)


def _summary(name: str, value: Any) -> str:
    if not isinstance(value, np.ndarray):
        text = to_json(value)
        return f"{printable(name)}: {text[:200]}{'...' * (len(text) > 200)}"
    line = f"{printable(name)}: {'string' if value.dtype == object else value.dtype} {shape_text(value.shape)}"
    if value.size > 1 and value.dtype.kind not in "Oc":
        numbers = value.astype(np.float64)
        place = shape_text(map(int, np.unravel_index(numbers.argmax(), value.shape)))
        with np.errstate(all="ignore"):
            line += f"  min {numbers.min():.6g}  mean {numbers.mean():.6g}  max {numbers.max():.6g} at {place}"
    return f"{line}\n  {np.array2string(value.ravel(), 118, threshold=16, edgeitems=3, prefix='  ')}"
