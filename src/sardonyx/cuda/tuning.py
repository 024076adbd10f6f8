"""Choose among a step's kernels by timing them on the card, at the sizes of the run being traced."""

from collections.abc import Hashable, Iterator, Mapping, Sequence

from ..plan.memory import Storage
from ..runtime.program import DeviceKernel
from ..symbolic.index import Atom, hint
from . import toolchain
from .generate import Step
from .kernels.source import Failure, Generated, NoDeviceForm, Source
from .runtime.device import Call, Function, Graph, Stream
from .runtime.launch import Provider
from .runtime.memory import Memory

_CALLS = 4  # Each timed graph repeats its kernel, so that the time to launch it matters less.
_ROUNDS = 3


def choose(steps: Sequence[Step], provider: Provider) -> Iterator[tuple[Generated, DeviceKernel]]:
    """Yields a choice for each step that fits the card's shared memory: the fastest if tuning, and else the first."""
    device = provider.device
    entrants = [x.choices if provider.tuning and not x.choices[0].indirect else x.choices[:1] for x in steps]
    kernels = toolchain.compile_kernels((x.source for choices in entrants for x in choices), device.capability)
    fastest: dict[Hashable, int] = {}

    def fits(choice: Generated) -> bool:
        if choice.source not in kernels:
            kernels.update(toolchain.compile_kernels([choice.source], device.capability))
        return kernels[choice.source].shared_bytes <= device.shared_bytes

    for step, choices in zip(steps, entrants, strict=True):
        if (chosen := next(filter(fits, step.choices), None)) is None:
            raise NoDeviceForm
        if len(rivals := list(filter(fits, choices))) > 1:
            key = tuple(
                (x.source, hint(x.programs), *(hint(n) for n in x.arguments if isinstance(n, Atom))) for x in rivals
            )
            if key not in fastest:
                fastest[key] = _race(rivals, kernels, provider.memory)
            chosen = rivals[fastest[key]]
        yield chosen, kernels[chosen.source]


def _race(rivals: Sequence[Generated], kernels: Mapping[Source, DeviceKernel], memory: Memory) -> int:
    """Returns the number of the rival that runs fastest on memory full of zeros."""
    device = memory.device
    pointers = {x for rival in rivals for x in rival.arguments if isinstance(x, Storage) or x == Failure(None)}
    blocks = {x: memory.blocks.take(hint(x.size) * x.dtype.itemsize if isinstance(x, Storage) else 0) for x in pointers}
    with device:
        stream, graphs = Stream(device), []
        for rival in rivals:
            function = Function(device, kernels[rival.source])
            words = [
                blocks[x].address if x in blocks else hint(x) if isinstance(x, Atom) else 0 for x in rival.arguments
            ]
            chain = [Call(function, hint(rival.programs), words, [n - 1] if n else []) for n in range(_CALLS)]
            graphs.append(Graph(device, chain))
        for block in blocks.values():
            stream.clear(block.address, block.size)
        seconds = stream.timed(graphs * _ROUNDS)
    return min(range(len(rivals)), key=lambda n: min(seconds[n :: len(rivals)]))
