"""The command group."""

from typing import Any

import click

from .. import __version__
from ..errors import Error
from .exec import exec_command
from .perf import perf_command


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except Error as error:
            if ctx.invoked_subcommand == "exec":  # the script's own failure, with its traceback
                raise
            raise click.ClickException(error.reason) from error


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def main() -> None:
    """Run ONNX models on generated machine code."""


main.add_command(exec_command)
main.add_command(perf_command)
