"""`sardonyx cache`: show or clear the compile cache."""

import json
import shutil
from datetime import datetime
from typing import Any

import click

from ..cache import folder
from ..cache.model import describe


@click.command("cache")
@click.option("--clear", is_flag=True, help="Remove every entry first.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def cache_command(clear: bool, as_json: bool) -> None:
    """Show or clear the compile cache."""
    location = folder.location()
    try:
        for usage in folder.entries(location) if clear else ():
            shutil.rmtree(usage.path)
        present = folder.entries(location)
    except OSError as error:
        raise click.ClickException(f"cannot {'clear' if clear else 'read'} the cache: {error}") from error
    models: list[dict[str, Any]] = []
    for usage in reversed(present):
        if found := describe(usage.path):
            used = datetime.fromtimestamp(usage.used).astimezone().isoformat(timespec="seconds")
            models.append({"model": found[0], "programs": found[1], "bytes": usage.size, "used": used})
    size, limit, enabled = sum(usage.size for usage in present), folder.size_limit(), folder.is_enabled()
    if as_json:
        summary = {"folder": str(location), "enabled": enabled, "bytes": size, "limit_bytes": limit, "entries": models}
        click.echo(json.dumps(summary))
        return
    click.echo(f"{location}: {size / 1e6:.1f} of {limit // 10**6} MB{'' if enabled else ' (turned off)'}")
    for model in models:
        click.echo(
            f"{model['bytes'] / 1e6:9.1f} MB {model['programs']:3} programs  {model['used']}  {model['model']!r}"
        )
