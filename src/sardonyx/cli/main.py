"""The command group."""

import importlib
from typing import Any, override

import click

from .. import __version__
from ..errors import Error, printable

# The command `x` is `x_command` in the module `commands.x`. Its summary is here, so that `--help` imports none of them.
_SUMMARIES = {
    "run": "Run a model on files or on random inputs.",
    "inspect": "Show a model's ports, operators, size and anything unsupported.",
    "optimize": "Apply the rewrite rules and save the model.",
    "profile": "Time each kernel against this machine's ceilings.",
    "compare": "Compare speed and results with ONNX Runtime.",
    "test": "Run folders in the ONNX test layout.",
    "perf": "Time a model as onnxruntime_perf_test does.",
    "compile": "Compile a model ahead of time.",
    "cache": "Show or clear the cache of compiled programs.",
    "exec": "Run a script that was written for ONNX Runtime.",
}


class _Commands(click.Group):
    @override
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_SUMMARIES)

    @override
    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _SUMMARIES:
            return None
        return getattr(importlib.import_module(f".commands.{cmd_name}", __package__), f"{cmd_name}_command")

    @override
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(_SUMMARIES.items()))

    @override
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (Error, OSError, MemoryError) as error:
            # A script's own failure keeps its traceback, and click ends quietly when a pipe closes.
            if ctx.invoked_subcommand == "exec" or isinstance(error, BrokenPipeError):
                raise
            reason = error.reason if isinstance(error, Error) else str(error) or "out of memory"
            raise click.ClickException(printable(reason)) from error


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def main() -> None:
    """Run ONNX models on generated machine code.

    MODEL is a path, or hf://OWNER/REPO/FILE. `sardonyx COMMAND --help` has options and examples.
    """
