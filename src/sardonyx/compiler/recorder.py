"""Build a program step by step. It runs the steps so far only where a size or a structure depends on data."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..codegen.backend import Backend
from ..ops.tracer import NeedsData
from ..plan.fusion import is_given
from ..plan.planner import plan_kernels
from ..runtime.abi import LARGEST_SIZE
from ..runtime.interpreter import for_native_code, is_tensor
from ..runtime.program import Drop, Expect, HostCall, LinkedSegment, Match, Number, Program, Put, Ref, Step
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
        self, backend: Backend, input_count: int, run: FirstRun | None, live: Callable[[], Iterable[Any]]
    ) -> None:
        self.backend, self._live, self._run = backend, live, run
        self._guards = guards.Guards()
        self._steps: list[Step] = []
        self._input_count = self._slot_count = input_count
        self._named: dict[tuple[str, int], Symbol] = {}
        self._fresh: set[int] = set()  # Nothing else refers to the arrays in these slots.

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
        """Returns a stand-in for what is in a slot, and records a check of its type and shape for later runs."""
        value = self.peek(slot)
        if not is_tensor(value):
            self._steps.append(Expect(slot, None))
            return HostValue(slot)
        names = declared if declared and len(declared) == value.ndim else [None] * value.ndim
        shape = list(map(self._size, names, value.shape))
        self._match(slot, value.dtype, shape)
        return Input(shape, value.dtype, slot)

    def _size(self, declared: int | str | None, size: int) -> Index:
        """A size that is not as `declared` becomes a symbol. Sizes of one name and one value share theirs."""
        if not isinstance(declared, str):
            return size if declared == size else self._guards.symbol(size)
        if (declared, size) not in self._named:
            self._named[declared, size] = self._guards.symbol(size)
        return self._named[declared, size]

    def contents(self, tensor: Tensor, as_sizes: bool) -> Tensor:
        """Returns a stand-in for `tensor` whose elements are known while compiling, as new symbols or as constants."""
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
        """Each tensor that the backend does not support cuts the segment, and is computed by the host in between."""
        pending = dict(outputs)
        for tensor in ancestry(outputs.values(), stop=is_given):
            if not is_given(tensor) and not self.backend.supports(tensor):
                self._compute_early(_worth_keeping(tensor.sources, pending.values()), pending, self.backend)
                self._compute_early([tensor], pending, self.backend.host)
        self._compile(pending, self.backend)
        self._fresh.update(outputs)

    def _compute_early(self, tensors: Sequence[Tensor], pending: dict[int, Tensor], backend: Backend) -> None:
        """Put the tensors in slots. One that is a `pending` output goes to its own slot, and is pending no more."""
        wanted = {tensor: slot for slot, tensor in pending.items()}
        outputs = {wanted[x] if x in wanted else self._new_slot(): x for x in tensors}
        self._compile(outputs, backend)
        for slot, tensor in outputs.items():
            tensor.slot = slot
            pending.pop(slot, None)

    def _compile(self, outputs: Mapping[int, Tensor], backend: Backend) -> None:
        if segment := backend.compile(plan_kernels(outputs, backend.optimizing), outputs, self._guards.take_new):
            self._steps.append(segment)

    def finish(self, results: Sequence[Any], detached: bool = True) -> Program:
        """Returns the program that gives `results`, each in memory of its own.

        Unless `detached`, host values are not copied: a loop that carries a growing sequence would be quadratic.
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
            assert not isinstance(step, Drop)
            used = step.inputs if isinstance(step, LinkedSegment | HostCall) else (step.slot,)
            last = tuple({slot for slot in used if slot is not None} - seen)
            seen.update(last)
            if last and result:
                result.append(Drop(last))
            result.append(step)
        return tuple(result[::-1])


def _worth_keeping(values: Sequence[Any], later: Iterable[Any]) -> list[Tensor]:
    """Returns the `values` still to be computed, and what `later` ones share with them, to compute that only once."""
    pending = [x for x in values if isinstance(x, Tensor) and x.slot is None and not x.is_constant]
    if not pending:
        return []
    needed = set(ancestry(pending, stop=is_given))
    rest = ancestry((x for x in later if isinstance(x, Tensor)), stop=lambda x: is_given(x) or x in needed)
    shared = [x for x in rest if x in needed and not is_given(x) and x.sources and not x.is_constant]
    return list(dict.fromkeys(pending + shared))
