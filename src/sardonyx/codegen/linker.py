"""Number what a segment's steps refer to: derived sizes, regions of the arena, inputs, constants and failures."""

import sys
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence

from ..llvm.toolchain import Compiler, debug_level
from ..plan.memory import Storage, share_arena
from ..runtime.program import KernelInfo, LinkedSegment, Number, Output, Ref
from ..symbolic.guards import Guard
from ..symbolic.index import Index, Poly, hint
from ..tensors.tensor import Tensor
from . import shape_function
from .weights import Weights


class Linker:
    """`uses` lists the storages of each step, and `loops` the ranges of steps that repeat."""

    def __init__(
        self, uses: Sequence[list[Storage]], outputs: Mapping[int, Tensor], weights: Weights, loops: Iterable[range]
    ) -> None:
        self._uses, self._outputs = uses, outputs
        self._derived: dict[Index, int] = {}
        self._infos: list[KernelInfo] = []
        self._failures: dict[str, int] = {}
        self._storages = dict.fromkeys(storage for used in uses for storage in used)
        live = list(uses)
        for loop in loops:  # What one iteration uses, the next may read.
            live[loop[0]] = live[loop[-1]] = [storage for step in loop for storage in live[step]]
        self.regions, self.region_bytes = share_arena(live)
        self.inputs = {x.slot: x for x in self._storages if x.place == "slot" and x.slot not in outputs}
        arrays = {x: weights.plain(x.array) for x in self._storages if x.array is not None}
        self._arrays = {id(array): array for array in arrays.values()}
        numbers = {key: number for number, key in enumerate(self._arrays)}
        self.constants = {storage: numbers[id(array)] for storage, array in arrays.items()}

    def number(self, size: Index) -> Number:
        """Returns a fixed size as it is, and has the shape function derive any other."""
        return Ref(self._derived.setdefault(size, len(self._derived))) if isinstance(size, Poly) else int(size)

    def failure(self, message: str) -> int:
        """Returns the message's number, counted from 1."""
        return self._failures.setdefault(message, len(self._failures) + 1)

    def describe(
        self, label: str, nodes: tuple[str, ...], tasks: Index, flops: Index, moved: Index, schedule: str, cycles: float
    ) -> KernelInfo:
        """Record the next step for the profile."""
        if debug_level() >= 2:
            print(f"{label}, {hint(tasks)} tasks: {', '.join(nodes)}", file=sys.stderr)
        self._infos.append(info := KernelInfo(label, nodes, self.number(flops), self.number(moved), schedule, cycles))
        return info

    def dependencies(self, writes: Iterable[Iterable[Storage]]) -> Iterator[tuple[int, ...]]:
        """Yields for each step the nearest earlier ones that write memory that it uses, or read what it writes."""
        writer: dict[Hashable, int] = {}
        readers: dict[Hashable, list[int]] = {}
        for step, (used, stored) in enumerate(zip(self._uses, writes, strict=True)):
            places = {x: (x.place, self.regions.get(x, x.slot)) for x in used if x.place != "constant"}
            written = {places[x] for x in stored if x in places}
            earlier = {writer[place] for place in places.values() if place in writer}
            earlier.update(reader for place in written for reader in readers.pop(place, ()))
            for place in set(places.values()) - written:
                readers.setdefault(place, []).append(step)
            writer.update(dict.fromkeys(written, step))
            yield tuple(sorted(earlier))

    def finish(self, guards: Sequence[Guard], compiler: Compiler) -> LinkedSegment:
        """Add the shape function to the compiler's code. Every size must have been numbered by now."""
        outputs = tuple(Output(slot, x.dtype, tuple(map(self.number, x.shape))) for slot, x in self._outputs.items())
        name = None
        if guards or self._derived:
            counts = dict.fromkeys(x.size for x in self._storages if isinstance(x.size, Poly))
            name = compiler.add(shape_function.generate(guards, list(self._derived), counts, compiler.target))
        return LinkedSegment(
            code=compiler.finish(),
            shape_function=name,
            derived=len(self._derived),
            steps=tuple(self._infos),
            inputs=tuple(self.inputs),
            outputs=outputs,
            constants=tuple(self._arrays.values()),
            failures=tuple(self._failures),
        )
