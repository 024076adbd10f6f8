"""`sardonyx exec`: run a script that was written for ONNX Runtime."""

import runpy
import sys
from pathlib import Path

import click

from ...alias import alias_onnxruntime


@click.command("exec", context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False})
@click.argument("script", type=click.Path(exists=True, dir_okay=False))
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def exec_command(script: str, arguments: tuple[str, ...]) -> None:
    """Run SCRIPT with ARGUMENTS, with Sardonyx standing in for `onnxruntime`."""
    try:
        alias_onnxruntime()
    except RuntimeError as error:
        raise click.ClickException(str(error)) from error
    sys.argv = [script, *arguments]
    sys.path.insert(0, str(Path(script).resolve().parent))
    runpy.run_path(script, run_name="__main__")
