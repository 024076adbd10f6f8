"""`sardonyx compile`: fill the compile cache ahead of time."""

import time
from pathlib import Path

import click

from ... import GraphOptimizationLevel, InferenceSession, SessionOptions
from ...cache import folder
from ...errors import Fail, printable
from ...session.program_source import CACHE_KEEP
from ..display import json_option, status, to_json
from ..io.inputs import Inputs, input_options
from ..io.sessions import level_option, precision_option
from ..io.sources import model_argument


@click.command("compile")
@model_argument
@input_options
@level_option
@precision_option
@json_option
def compile_command(model: Path, inputs: Inputs, level: int, precision: str, as_json: bool) -> None:
    """Compile MODEL into the cache, by running it once. Give it inputs of the usual size: free sizes stay free.

    \b
    Examples:
      sardonyx compile model.onnx
      sardonyx compile model.onnx --dim batch_size=1 --dim sequence_length=128
    """
    if not folder.is_enabled():
        raise Fail("the cache is turned off by SARDONYX_CACHE")
    status(f"Compiling {model}")
    began = time.monotonic()
    options = SessionOptions(graph_optimization_level=GraphOptimizationLevel(level), precision=precision)
    options.add_session_config_entry(CACHE_KEEP, "1")
    session = InferenceSession(model, options)
    session.run(None, inputs.feed(session))
    if problem := session.wait_for_cache():
        raise Fail(f"the model was compiled, but it is not in the cache: {problem}")
    seconds, location = time.monotonic() - began, folder.location()
    summary = {"model": str(model), "folder": str(location), "seconds": seconds}
    click.echo(to_json(summary) if as_json else printable(f"{model} is in {location} ({seconds:.1f} s)"))
