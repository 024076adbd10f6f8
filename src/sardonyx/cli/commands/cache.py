"""`sardonyx cache`: show or clear the compile cache."""

import shutil
from datetime import datetime
from typing import Any

import click

from ...cache import folder, lifetime
from ...cache.model import describe
from ...errors import printable
from ..display import json_option, table, to_json


@click.command("cache")
@click.option("--clear", is_flag=True, help="Remove every entry first.")
@json_option
def cache_command(clear: bool, as_json: bool) -> None:
    """Show or clear the compile cache.

    \b
    Examples:
      sardonyx cache
      sardonyx cache --clear
    """
    location = folder.location()
    lifetime.sweep(location)
    try:
        for usage in folder.entries(location) if clear else ():
            shutil.rmtree(usage.path)
    except OSError as error:
        raise click.ClickException(f"cannot clear the cache: {error}") from error
    present = folder.entries(location)
    models: list[dict[str, Any]] = []
    for usage in reversed(present):
        if found := describe(usage.path):
            used = datetime.fromtimestamp(usage.used).astimezone().isoformat(timespec="seconds")
            models.append({"model": found[0], "programs": found[1], "bytes": usage.size, "used": used})
    size, limit, enabled = sum(usage.size for usage in present), folder.size_limit(), folder.is_enabled()
    if as_json:
        summary = {"folder": str(location), "enabled": enabled, "bytes": size, "limit_bytes": limit, "entries": models}
        click.echo(to_json(summary))
        return
    click.echo(printable(f"{location}: {size / 1e6:.1f} of {limit // 10**6} MB{'' if enabled else ' (turned off)'}"))
    if models:
        rows = [(x["model"], x["programs"], f"{x['bytes'] / 1e6:.1f}", x["used"]) for x in models]
        click.echo(table(("Model", "Programs", "MB", "Last used"), rows, right=(1, 2)))
