"""`sardonyx compile`: fill the compile cache ahead of time."""

import json
import time
from dataclasses import replace
from pathlib import Path

import click

from ..api.options import GraphOptimizationLevel, SessionOptions
from ..api.runner import Runner
from ..api.session import node_arg
from ..cache import folder
from ..cache.model import wait_for_writes


def _sizes(_: click.Context, __: click.Parameter, texts: tuple[str, ...]) -> dict[str, int]:
    pairs = [text.rpartition(":") for text in texts]
    if not all(name and size.isdecimal() for name, _, size in pairs):
        raise click.BadParameter("give a name, a colon and a whole number, such as batch:8")
    return {name: int(size) for name, _, size in pairs}


def _shapes(_: click.Context, __: click.Parameter, texts: tuple[str, ...]) -> dict[str, tuple[int, ...]]:
    pairs = [text.rpartition(":") for text in texts]
    if not all(name and all(size.isdecimal() for size in shape.split("x")) for name, _, shape in pairs):
        raise click.BadParameter("give an input's name, a colon and its sizes, such as image:1x3x224x224")
    return {name: tuple(map(int, shape.split("x"))) for name, _, shape in pairs}


@click.command("compile")
@click.argument("model", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option(
    "--size", "sizes", multiple=True, callback=_sizes, metavar="NAME:N", help="A free dimension's usual size."
)
@click.option("--shape", "shapes", multiple=True, callback=_shapes, metavar="INPUT:NxN", help="An input's usual shape.")
@click.option("--stored-inputs", "stored", is_flag=True, help="Run the input_N.pb files in folders beside the model.")
@click.option(
    "--level",
    type=click.Choice([str(x.value) for x in GraphOptimizationLevel]),
    default="99",
    help="The graph_optimization_level that sessions will use.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def compile_command(
    model: Path, sizes: dict[str, int], shapes: dict[str, tuple[int, ...]], stored: bool, level: str, as_json: bool
) -> None:
    """Compile MODEL into the cache. Free sizes stay free: the usual ones, by default 1, only guide the compiler."""
    from .inputs import generated_inputs, stored_inputs

    if not folder.is_enabled():
        raise click.ClickException("the cache is turned off by SARDONYX_CACHE")
    began = time.monotonic()
    runner = Runner(model, SessionOptions(graph_optimization_level=GraphOptimizationLevel(int(level))))
    ports = list(map(node_arg, runner.inputs.values()))
    free = {size for port in ports for size in port.shape if isinstance(size, str)}
    for kind, given, known in ("free dimension", sizes, free), ("input", shapes, set(runner.inputs)):
        if unknown := sorted(given.keys() - known):
            raise click.ClickException(f"the model has no {kind} {unknown[0]!r}: it has {sorted(known)}")
    if not runner.usual.variants:
        usual = [
            replace(
                x, shape=list(shapes.get(x.name) or (sizes.get(n, n) if isinstance(n, str) else n for n in x.shape))
            )
            for x in ports
        ]
        for feed in stored_inputs(model, ports) if stored else [generated_inputs(usual, seed=0)]:
            runner.run(feed)
    wait_for_writes()
    if problem := runner.supplier.cache_problem:
        raise click.ClickException(f"the model was compiled, but it is not in the cache: {problem}")
    seconds, location = time.monotonic() - began, str(folder.location())
    summary = {"model": str(model), "folder": location, "programs": len(runner.usual.variants), "seconds": seconds}
    click.echo(json.dumps(summary) if as_json else f"{model} is in {location} ({seconds:.1f} s)")
