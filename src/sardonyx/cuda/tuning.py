"""Choose among a step's kernels by timing them on the card, at the sizes of the run being traced."""

from __future__ import annotations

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

_CALLS = 4  # in a graph, so that the time to launch it matters less
_ROUNDS = 3


def choose(steps: Sequence[Step], provider: Provider) -> Iterator[tuple[Generated, DeviceKernel]]:
    """A kernel that the card has room for, for each step."""
    device = provider.device
    timed = [provider.tuning and len(step.choices) > 1 and not step.choices[0].indirect for step in steps]
    wanted = (x.source for step, every in zip(steps, timed, strict=True) for x in step.choices[: None if every else 1])
    kernels = toolchain.compile_kernels(wanted, device.capability)
    fastest: dict[Hashable, int] = {}

    def fits(choice: Generated) -> bool:
        if choice.source not in kernels:
            kernels.update(toolchain.compile_kernels([choice.source], device.capability))
        return kernels[choice.source].shared_bytes <= device.shared_bytes

    for step, every in zip(steps, timed, strict=True):
        usable = filter(fits, step.choices)
        if (chosen := next(usable, None)) is None:
            raise NoDeviceForm
        if every and len(rivals := [chosen, *usable]) > 1:
            key = tuple(
                (x.source, hint(x.programs), *(hint(n) for n in x.arguments if isinstance(n, Atom))) for x in rivals
            )
            if key not in fastest:
                fastest[key] = _race(rivals, kernels, provider.memory)
            chosen = rivals[fastest[key]]
        yield chosen, kernels[chosen.source]


def _race(rivals: Sequence[Generated], kernels: Mapping[Source, DeviceKernel], memory: Memory) -> int:
    """Which is fastest, on memory full of zeros."""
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
            graphs.append(
                Graph(device, [Call(function, hint(rival.programs), words, range(n)[-1:]) for n in range(_CALLS)])
            )
        for block in blocks.values():
            stream.clear(block.address, block.size)
        seconds = stream.timed(graphs * _ROUNDS)
    return min(range(len(rivals)), key=lambda n: min(seconds[n :: len(rivals)]))
