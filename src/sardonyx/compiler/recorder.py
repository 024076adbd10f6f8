"""Builds a program step by step. It runs the steps so far only where a size or a structure depends on data."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..cpu.backend import Backend
from ..ops.tracer import NeedsData
from ..plan.fusion import is_given
from ..plan.kernels import Kernel
from ..plan.planner import plan_kernels
from ..runtime.abi import LARGEST_SIZE
from ..runtime.interpreter import for_native_code, is_tensor
from ..runtime.program import DeviceSegment, Drop, Expect, HostCall, Match, Number, Program, Put, Ref, Segment, Step
from ..runtime.segment import Settings
from ..symbolic import guards
from ..symbolic.dtypes import is_native
from ..symbolic.index import Index, Symbol, hint
from ..tensors.tensor import Constant, Input, Tensor, ancestry, from_sizes
from .first_run import FirstRun


@dataclass(frozen=True)
class HostValue:
    """A value that only Python handles: strings, a sequence, a map or an empty optional."""

    slot: int


class Recorder:
    """Without a `run`, nothing may depend on data. `live` lists the values that later nodes may read."""

    def __init__(
        self,
        backend: Backend,
        settings: Settings,
        input_count: int,
        run: FirstRun | None,
        live: Callable[[], Iterable[Any]],
    ) -> None:
        self._backend, self._settings, self._live, self._run = backend, settings, live, run
        self._guards = guards.Guards()
        self._steps: list[Step] = []
        self._input_count = self._slot_count = input_count
        self._named: dict[tuple[str, int], Symbol] = {}
        self.has_device = settings.device is not None
        self._fresh: set[int] = set()  # slots whose arrays nothing else refers to

    def _new_slot(self) -> int:
        self._slot_count += 1
        return self._slot_count - 1

    def peek(self, slot: int) -> Any:
        if self._run is None:
            raise NeedsData
        return self._run.peek(slot, self._steps)

    def _match(self, slot: int, dtype: np.dtype, sizes: Sequence[Index], contents: bool = False) -> None:
        numbers: list[Number] = [Ref(size.number) if isinstance(size, Symbol) else hint(size) for size in sizes]
        self._steps.append(Match(slot, dtype, tuple(numbers), contents))

    def declared(self, slot: int, dtype: np.dtype, shape: Sequence[int]) -> Tensor:
        self._match(slot, dtype, shape)
        return Input(shape, dtype, slot)

    def admit(self, slot: int, declared: Sequence[int | str | None] | None = None) -> Tensor | HostValue:
        """What is in a slot. Its sizes are symbols, but for those `declared`; sizes of one name and value share one."""
        value = self.peek(slot)
        if not is_tensor(value):
            self._steps.append(Expect(slot, None))
            return HostValue(slot)
        shape: list[Index] = []
        for size, name in zip(
            value.shape, declared if declared and len(declared) == value.ndim else [None] * value.ndim, strict=True
        ):
            if isinstance(name, str) and (name, size) not in self._named:
                self._named[name, size] = self._guards.symbol(size)
            shape.append(
                self._named[name, size]
                if isinstance(name, str)
                else size
                if name == size
                else self._guards.symbol(size)
            )
        self._match(slot, value.dtype, shape)
        return Input(shape, value.dtype, slot)

    def contents(self, tensor: Tensor, as_sizes: bool) -> Tensor:
        """A stand-in for `tensor` whose elements are known while compiling, as new symbols or as constants."""
        [slot] = self._to_slots([tensor])
        assert slot is not None
        array = self.peek(slot)
        if not as_sizes:
            self._steps.append(Expect(slot, array.copy()))
            return Constant(array.copy())
        sizes = [self._guards.symbol(size) if 0 <= size <= LARGEST_SIZE else size for size in array.ravel().tolist()]
        self._match(slot, array.dtype, sizes, contents=True)
        return from_sizes(sizes, [guards.fixed(size) for size in tensor.shape]).cast(tensor.dtype)

    def call(
        self,
        function: Callable[..., Any],
        attributes: Mapping[str, Any],
        inputs: Sequence[Any],
        wanted: Sequence[bool],
        origin: str,
    ) -> list[Any]:
        """Call a module-level function on the host. Each of its outputs that is not `wanted` is None."""
        if self._run is None:
            raise NeedsData
        slots = self._to_slots(inputs)
        outputs = tuple(self._new_slot() if is_wanted else None for is_wanted in wanted)
        self._steps.append(
            HostCall(f"{function.__module__}:{function.__qualname__}", attributes, tuple(slots), outputs, origin)
        )
        return [None if slot is None else self.admit(slot) for slot in outputs]

    def _to_slots(self, values: Sequence[Any]) -> list[int | None]:
        if self._run is None:
            raise NeedsData
        outputs = {self._new_slot(): tensor for tensor in _worth_keeping(values, self._live())}
        self._segment(outputs)
        for slot, tensor in outputs.items():
            tensor.slot = slot
        return [None if x is None else self._put(x.value()) if x.slot is None else x.slot for x in values]

    def _put(self, array: np.ndarray) -> int:
        slot = self._new_slot()
        self._steps.append(Put(slot, for_native_code(array)))
        return slot

    def _segment(self, outputs: Mapping[int, Tensor]) -> None:
        if self._settings.device:
            self._share_with_device(dict(outputs))
        else:
            self._on_host(outputs, plan_kernels(outputs, self._backend.optimizing))
        self._fresh.update(outputs)

    def _on_host(self, outputs: Mapping[int, Tensor], kernels: Sequence[Kernel]) -> None:
        new_guards = self._guards.take_new()
        if outputs or new_guards:
            self._steps.append(self._backend.assemble(kernels, outputs, new_guards))

    def _share_with_device(self, outputs: dict[int, Tensor]) -> None:
        """Each tensor that has no form for the device cuts the segment, and is computed by the CPU in between."""
        from ..cuda.backend import assemble, needs_host

        def compute(part: Mapping[int, Tensor], on_device: bool) -> None:
            kernels, segment = plan_kernels(part, self._backend.optimizing), None
            if on_device and kernels:
                segment = assemble(kernels, part, self._guards.take_new, self._backend, self._settings.device)
            self._steps.append(segment) if segment else self._on_host(part, kernels)

        def keep(tensors: Sequence[Tensor], on_device: bool) -> None:
            wanted = {tensor: slot for slot, tensor in outputs.items()}
            part = {wanted[x] if x in wanted else self._new_slot(): x for x in tensors}
            compute(part, on_device)
            for slot, tensor in part.items():
                tensor.slot = slot
                outputs.pop(slot, None)

        for tensor in ancestry(outputs.values(), stop=is_given):
            if not is_given(tensor) and needs_host(tensor):
                keep(_worth_keeping(tensor.sources, outputs.values()), on_device=True)
                keep([tensor], on_device=False)
        compute(outputs, on_device=True)

    def finish(self, results: Sequence[Any], detached: bool = True) -> Program:
        """The program that returns `results`.

        Each is in memory of its own, but for what only Python holds if not `detached`: a loop that carries a growing
        sequence must not copy it in every trip.
        """
        slots: list[int] = []
        outputs: dict[int, Tensor] = {}
        for x in results:
            if isinstance(x, HostValue) and not detached:
                slot = x.slot
            elif not isinstance(x, Tensor) or not is_native(x.dtype):
                slot = self._new_slot()
                source = None if x is None else self._put(x.value()) if x.slot is None else x.slot
                self._steps.append(HostCall("sardonyx.runtime.interpreter:detach", {}, (source,), (slot,), "an output"))
            elif x.slot is not None and x.slot in self._fresh and x.slot not in slots:
                slot = x.slot
            else:
                outputs[slot := self._new_slot()] = x
            slots.append(slot)
        self._segment(outputs)
        return Program(self._with_drops(slots), tuple(slots))

    def _with_drops(self, kept: Iterable[int]) -> tuple[Step, ...]:
        """Free each array after its last use."""
        seen, result = {*kept, *range(self._input_count)}, list[Step]()
        for step in reversed(self._steps):
            used = (
                step.inputs
                if isinstance(step, Segment | DeviceSegment | HostCall)
                else ()
                if isinstance(step, Drop)
                else (step.slot,)
            )
            last = tuple({slot for slot in used if slot is not None} - seen)
            seen.update(last)
            if last and result:
                result.append(Drop(last))
            result.append(step)
        return tuple(result[::-1])


def _worth_keeping(values: Sequence[Any], later: Iterable[Any]) -> list[Tensor]:
    """Those of `values` that must be computed, and what `later` ones share with them, lest it be computed twice."""
    pending = [x for x in values if isinstance(x, Tensor) and x.slot is None and not x.is_constant]
    if not pending:
        return []
    needed = set(ancestry(pending, stop=is_given))
    rest = ancestry((x for x in later if isinstance(x, Tensor)), stop=lambda x: is_given(x) or x in needed)
    shared = [x for x in rest if x in needed and not is_given(x) and x.sources and not x.is_constant]
    return list(dict.fromkeys(pending + shared))
