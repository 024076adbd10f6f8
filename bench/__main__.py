"""Race Sardonyx against its peers. Nothing else should run meanwhile."""

import click

from .checks import checks
from .clients import clients
from .kernels import profile, tasks
from .precision import fast, quantized
from .single_nodes import call, memory, sweep
from .speed import models, networks, sequence_models
from .startup import startup

main = click.Group(help=__doc__)
for command in models, networks, sequence_models, quantized, fast, sweep, memory, call, checks, profile, tasks:
    main.add_command(command)
main.add_command(clients)
main.add_command(startup)

if __name__ == "__main__":
    main()
