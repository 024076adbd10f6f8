"""Compile a list of kernels into a segment that runs on a card."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence

from ..codegen import shape_function
from ..cpu.backend import Backend
from ..llvm.toolchain import Compiler, debug_level
from ..plan.kernels import Kernel
from ..plan.memory import Storage, share_arena
from ..runtime.program import Address, DeviceCall, DeviceKernel, DeviceSegment, KernelInfo, Number, Output, Ref
from ..symbolic.guards import Guard
from ..symbolic.index import Index, Poly, hint, product, round_up
from ..tensors.recurrence import Recurrence
from ..tensors.tensor import Tensor
from ..tensors.top_k import TopK
from ..tensors.tree_walk import TreeWalk
from ..tensors.updates import Update
from .generate import Step, generate_steps
from .kernels.halves import half_storages
from .kernels.source import Argument, Failure, Generated, NoDeviceForm
from .kernels.target import Target
from .runtime.launch import Provider
from .tuning import choose

_ALIGNMENT = 256  # bytes
_LONGEST_SCAN = 4096  # steps, each of which waits for memory


def needs_host(tensor: Tensor) -> bool:
    """Whether it is computed step by step, which suits only the CPU."""
    if isinstance(tensor, Update):
        return hint(product(axis.extent for axis in tensor.in_order)) > _LONGEST_SCAN
    return isinstance(tensor, TopK | Recurrence | TreeWalk)


def assemble(
    kernels: Sequence[Kernel],
    outputs: Mapping[int, Tensor],
    new_guards: Callable[[], Sequence[Guard]],
    backend: Backend,
    provider: Provider,
) -> DeviceSegment | None:
    """None if a kernel has no form for the card. Generating adds guards, so they are taken last."""
    target = Target(provider.device.multiprocessors, backend.fast, half_storages(kernels), backend.weights)
    try:
        steps = list(generate_steps(kernels, target))
        chosen = list(choose(steps, provider))
    except NoDeviceForm:
        return None
    return _Linker(backend, target).link(steps, chosen, outputs, new_guards())


def _orderings(calls: Sequence[Generated], regions: Mapping[Storage, int]) -> Iterator[tuple[int, ...]]:
    """For each call, the earlier ones that write what it touches, or read what it writes."""
    writer: dict[Hashable, int] = {}
    readers: dict[Hashable, list[int]] = {}
    for number, call in enumerate(calls):
        places = {x: (x.place, regions.get(x, x.slot)) for x in _storages(call) if x.place != "constant"}
        written = {places[x] for x in call.written}
        earlier = {writer[place] for place in places.values() if place in writer}
        earlier.update(reader for place in written for reader in readers.pop(place, ()))
        for place in set(places.values()) - written:
            readers.setdefault(place, []).append(number)
        writer.update(dict.fromkeys(written, number))
        yield tuple(sorted(earlier))


def _storages(call: Generated) -> list[Storage]:
    return [argument for argument in call.arguments if isinstance(argument, Storage)]


class _Linker:
    def __init__(self, backend: Backend, target: Target) -> None:
        self._backend, self._halves = backend, target.halves
        self._derived: dict[Index, int] = {}

    def _number(self, size: Index) -> Number:
        return Ref(self._derived.setdefault(size, len(self._derived))) if isinstance(size, Poly) else int(size)

    def _bytes(self, storage: Storage) -> Index:
        return storage.size * (2 if storage in self._halves else storage.dtype.itemsize)

    def _describe(self, step: Step, call: Generated) -> KernelInfo:
        if debug_level() >= 2:
            print(f"{step.label}, {hint(call.programs)} programs: {', '.join(step.origins)}", file=sys.stderr)
        moved = sum(map(self._bytes, _storages(call)))
        work = self._number(step.flops), self._number(moved)
        return KernelInfo(step.label, step.origins, *work, str(call.schedule), call.schedule.cycles)

    def link(
        self,
        steps: Sequence[Step],
        chosen: Sequence[tuple[Generated, DeviceKernel]],
        outputs: Mapping[int, Tensor],
        guards: Sequence[Guard],
    ) -> DeviceSegment:
        calls = [call for call, _ in chosen]
        storages = dict.fromkeys(storage for call in calls for storage in _storages(call))
        regions, region_bytes = share_arena(list(map(_storages, calls)))
        inputs = {x.slot: self._bytes(x) for x in storages if x.place == "slot" and x.slot not in outputs}
        slot_bytes = inputs | {slot: tensor.size * tensor.dtype.itemsize for slot, tensor in outputs.items()}
        sizes = (round_up(size, _ALIGNMENT) for size in (*slot_bytes.values(), *region_bytes))
        *starts, workspace_bytes = itertools.accumulate(sizes, initial=_ALIGNMENT)
        slot_starts = dict(zip(slot_bytes, starts, strict=False))
        arrays = {x: self._backend.weights.plain(x.array) for x in storages if x.array is not None}
        constants = {id(array): array for array in arrays.values()}
        constant_numbers = {key: number for number, key in enumerate(constants)}
        messages = (x.message for call in calls for x in call.arguments if isinstance(x, Failure))
        failures = list(dict.fromkeys(filter(None, messages)))

        def word(argument: Argument) -> Address | Number:
            if isinstance(argument, Failure):
                return len(failures) - failures.index(argument.message) if argument.message else Address(None)
            if not isinstance(argument, Storage):
                return self._number(argument)
            if argument in arrays:
                return Address(constant_numbers[id(arrays[argument])])
            start = starts[len(slot_bytes) + regions[argument]] if argument in regions else slot_starts[argument.slot]
            return Address(None, self._number(start))

        kernels = {call.source: kernel for call, kernel in chosen}
        numbers = {source: number for number, source in enumerate(kernels)}
        linked = tuple(
            DeviceCall(
                numbers[call.source],
                self._number(call.programs),
                tuple(map(word, call.arguments)),
                after,
                self._describe(step, call),
            )
            for step, call, after in zip(steps, calls, _orderings(calls, regions), strict=True)
        )
        shapes = tuple(Output(slot, x.dtype, tuple(map(self._number, x.shape))) for slot, x in outputs.items())
        places, workspace = tuple(map(self._number, slot_starts.values())), self._number(workspace_bytes)
        return DeviceSegment(
            shape_function=self._shape_function(guards, [storage.size for storage in storages]),
            derived=len(self._derived),
            kernels=tuple(kernels.values()),
            calls=linked,
            inputs=tuple(inputs),
            outputs=shapes,
            places=places,
            constants=tuple(constants.values()),
            workspace_bytes=workspace,
            failures=tuple(failures),
        )

    def _shape_function(self, guards: Sequence[Guard], counts: Sequence[Index]) -> tuple[str, bytes] | None:
        if not guards and not self._derived:
            return None
        free, processor = dict.fromkeys(size for size in counts if isinstance(size, Poly)), self._backend.target
        function, result = shape_function.generate(guards, list(self._derived), free, processor)
        compiler = Compiler(processor)
        name = compiler.add(function.module("unnamed", result))
        return name, compiler.finish()[name]
