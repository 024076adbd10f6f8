"""Race Sardonyx against its peers. Nothing else should run meanwhile."""

import click

from .calibrate import calibrate
from .checks import checks
from .clients import clients
from .kernels import profile, tasks
from .precision import fast, quantized
from .single_nodes import call, memory, sweep
from .speed import models, networks, sequence_models
from .startup import startup

_RACES = models, networks, sequence_models, quantized, fast, sweep, memory, call, clients
main = click.Group(commands=[*_RACES, startup, checks, profile, tasks, calibrate], help=__doc__)

if __name__ == "__main__":
    main()
