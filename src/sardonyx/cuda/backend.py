"""Compile kernels into a segment that runs on a GPU."""

import itertools
from collections.abc import Mapping, Sequence

from ..codegen.backend import TakeGuards
from ..codegen.linker import Linker
from ..cpu.backend import CpuBackend
from ..llvm.toolchain import Compiler
from ..plan.kernels import Kernel
from ..plan.memory import Storage
from ..runtime.program import Address, DeviceCall, DeviceSegment, LinkedSegment, Number
from ..symbolic.index import Index, hint, product, round_up
from ..tensors.recurrence import Recurrence
from ..tensors.tensor import Tensor
from ..tensors.top_k import TopK
from ..tensors.tree_walk import TreeWalk
from ..tensors.updates import Update
from .generate import generate_steps
from .kernels.halves import half_storages
from .kernels.source import Argument, Failure, NoDeviceForm
from .kernels.target import Target
from .runtime.launch import Provider
from .tuning import choose

_ALIGNMENT = 256  # bytes
_LONGEST_SCAN = 4096  # Each step of a scan waits for memory, so a longer one is faster on the CPU.


class CudaBackend:
    rounds_float16 = True

    def __init__(self, provider: Provider, host: CpuBackend) -> None:
        self._provider, self.host, self.optimizing = provider, host, host.optimizing

    def supports(self, tensor: Tensor) -> bool:
        """Sequential work is left to the CPU."""
        if isinstance(tensor, Update):
            return hint(product(axis.extent for axis in tensor.in_order)) <= _LONGEST_SCAN
        return not isinstance(tensor, TopK | Recurrence | TreeWalk)

    def compile(
        self, kernels: Sequence[Kernel], outputs: Mapping[int, Tensor], take_guards: TakeGuards
    ) -> LinkedSegment | None:
        """If any kernel has no form for the GPU, the whole segment runs on the CPU."""
        try:
            return (self._for_device if kernels else self.host.compile)(kernels, outputs, take_guards)
        except NoDeviceForm:
            return self.host.compile(kernels, outputs, take_guards)

    def _for_device(
        self, planned: Sequence[Kernel], outputs: Mapping[int, Tensor], take_guards: TakeGuards
    ) -> DeviceSegment:
        device = self._provider.device
        target = Target(device.multiprocessors, self.host.fast, half_storages(planned), self.host.weights)
        steps = list(generate_steps(planned, target))
        chosen = list(choose(steps, self._provider))
        calls = [call for call, _ in chosen]
        uses = [[x for x in call.arguments if isinstance(x, Storage)] for call in calls]
        linker = Linker(uses, outputs, self.host.weights, loops=())

        def bytes_of(storage: Storage) -> Index:
            return storage.size * (2 if storage in target.halves else storage.dtype.itemsize)

        slot_bytes = {slot: bytes_of(storage) for slot, storage in linker.inputs.items()}
        slot_bytes |= {slot: tensor.size * tensor.dtype.itemsize for slot, tensor in outputs.items()}
        sizes = (round_up(size, _ALIGNMENT) for size in (*slot_bytes.values(), *linker.region_bytes))
        *starts, workspace_bytes = itertools.accumulate(sizes, initial=_ALIGNMENT)
        slot_starts, region_starts = dict(zip(slot_bytes, starts, strict=False)), starts[len(slot_bytes) :]
        messages = (x.message for call in calls for x in call.arguments if isinstance(x, Failure) and x.message)
        failure_count = max(map(linker.failure, messages), default=0)

        def word(x: Argument) -> Address | Number:
            if isinstance(x, Failure):  # The largest code is kept, so the earliest check gets it.
                return failure_count + 1 - linker.failure(x.message) if x.message else Address(None)
            if not isinstance(x, Storage):
                return linker.number(x)
            if x in linker.constants:
                return Address(linker.constants[x])
            start = region_starts[linker.regions[x]] if x in linker.regions else slot_starts[x.slot]
            return Address(None, linker.number(start))

        kernels = {call.source: kernel for call, kernel in chosen}
        numbers = {source: number for number, source in enumerate(kernels)}
        linked, dependencies = [], linker.dependencies(call.written for call in calls)
        for step, call, used, after in zip(steps, calls, uses, dependencies, strict=True):
            programs, arguments = linker.number(call.programs), tuple(map(word, call.arguments))
            linked.append(DeviceCall(numbers[call.source], programs, arguments, after))
            work = call.programs, step.flops, sum(map(bytes_of, used))
            linker.describe(step.label, step.origins, *work, str(call.schedule), call.schedule.cycles)
        places, workspace = tuple(map(linker.number, slot_starts.values())), linker.number(workspace_bytes)
        common = vars(linker.finish(take_guards(), Compiler(self.host.target)))
        return DeviceSegment(
            **common, kernels=tuple(kernels.values()), calls=tuple(linked), places=places, workspace_bytes=workspace
        )
