"""The command that measures a `Costs` record on this machine."""

from dataclasses import fields, replace

import click

from ..report import Table, rounds_option


@click.command()
@click.option("--threads", type=click.IntRange(min=1), help="The default is every processor that the process may use.")
@rounds_option(15)
@click.option("--quick", is_flag=True, help="Measure the machine, but skip the search of the other fields.")
def calibrate(threads: int | None, rounds: int, quick: bool) -> None:
    """Measure this processor's tuning constants, and print its entry for FAMILIES in processors/costs.py."""
    # The other commands time these imports in processes of their own, which load this module too.
    from sardonyx.processors.costs import Costs
    from sardonyx.processors.target import current_target
    from sardonyx.runtime.pool import default_threads

    from . import hardware, search, steps

    if rounds < 2:
        raise click.BadParameter("it takes at least 2 to measure the noise", param_hint="--rounds")
    target, threads = current_target(), threads or default_threads()
    current, hertz = target.costs, hardware.clock(target, rounds)
    print(f"{target.name} on {target.cpu} at {hertz / 1e9:.2f} GHz, with {threads} threads\n")

    table, kept = Table("Field", "Current", "Measured", "How"), [field.name for field in fields(Costs)]
    for measure in hardware.measure, steps.measure, *([] if quick else [search.improve]):
        for name, value, how in measure(target, hertz, threads, rounds):
            table.row(name, str(getattr(current, name)), str(value), how)
            target = replace(target, costs=replace(target.costs, **{name: value}))
            kept.remove(name)
    for name in kept:
        table.row(name, str(getattr(current, name)), "", "kept")

    # A target without LLVM's name for a processor takes the record of its architecture.
    print(f'\n"{target.architecture if target.cpu == "generic" else target.cpu}": Costs(')
    for field in fields(Costs):
        if (value := getattr(target.costs, field.name)) != field.default:
            print(f"    {field.name}={value},")
    print("),")
