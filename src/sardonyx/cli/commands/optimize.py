"""`sardonyx optimize`: rewrite a model and save it."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import click

from ...errors import printable
from ...rewrites import Outcome, basic_transformer
from ...session.models import open_model, save, transform
from ..display import json_option, status, table, to_json
from ..io.sources import model_argument, weight_files
from ..io.staging import staged

# Names are left out of the summary, so that like reasons add up.
_QUOTED_NAME = re.compile(r"""(?<!\w)('([^'\\]|\\.)*'|"([^"\\]|\\.)*")""")


@click.command("optimize")
@model_argument
@click.argument("output", type=click.Path(path_type=Path), required=False)
@click.option("-v", "--verbose", is_flag=True, help="List each node, not a count for each rule and reason.")
@json_option
def optimize_command(model: Path, output: Path | None, verbose: bool, as_json: bool) -> None:
    """Apply the rewrite rules to MODEL, say what each did or why it declined, and save standard ONNX as OUTPUT.

    Without OUTPUT, nothing is saved. External weights go to OUTPUT.data.

    \b
    Examples:
      sardonyx optimize model.onnx smaller.onnx
      sardonyx optimize model.onnx --verbose
    """
    with staged([output] if output else [], model) as drafts:
        status(f"Rewriting {model}")
        opened = open_model(model, ()).model
        before = len(list(opened.graph.all_nodes()))
        outcomes = transform(opened, [basic_transformer()])
        after = len(list(opened.graph.all_nodes()))
        for draft in drafts:
            save(opened, model, str(draft), f"{draft.name}.data" if weight_files(model) else None)
    if as_json:
        counts = {"nodes_before": before, "nodes_after": after, "saved": output and str(output)}
        click.echo(to_json(counts | {"outcomes": [outcome._asdict() for outcome in outcomes]}))
        return
    if outcomes:
        click.echo("\n".join(printable(str(outcome)) for outcome in outcomes) if verbose else _summary(outcomes))
    click.echo(f"{before} nodes became {after}. " + (f"Saved {output}." if output else "Name an OUTPUT to save it."))


def _summary(outcomes: Sequence[Outcome]) -> str:
    counts = Counter((outcome.rule, _QUOTED_NAME.sub("a value", outcome.declined or "")) for outcome in outcomes)
    rows = [(rule, n, f"declined: {reason}" if reason else "rewrote") for (rule, reason), n in sorted(counts.items())]
    return table(("rule", "nodes", "outcome"), rows, right=[1])
