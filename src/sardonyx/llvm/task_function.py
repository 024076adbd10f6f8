"""A function that the executor calls once for each task, and the arguments that it turns out to need."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import override

from ..plan.memory import Buffer, Storage
from ..processors.target import Target
from ..runtime.abi import Context
from ..runtime.system.pages import CACHE_LINE
from ..symbolic.dtypes import I64, U8
from ..symbolic.index import Atom, Index, Iteration, flatten, product, round_up, terms_where, unflatten
from .builder import Function, Pointer
from .values import POINTER, Value


@dataclass(frozen=True)
class Base:
    """An argument that says which of the run's base addresses a storage lies at."""

    storage: Storage


@dataclass(frozen=True)
class Offset:
    """An argument that holds the distance in bytes from a storage's base address to one of its elements."""

    storage: Storage
    elements: Index


@dataclass(frozen=True)
class Failure:
    """An argument that holds the number of an error message."""

    message: str


type Argument = Base | Offset | Failure | Atom


class TaskFunction(Function):
    """A kernel's function. Sizes and addresses are arguments, so that equal layers share one compiled function.

    Its five parameters are the table of arguments, the run's context, the thread's scratch, the task and the iteration.
    """

    def __init__(self, target: Target, label: str, flops: Index = 0) -> None:
        super().__init__(target, [POINTER, POINTER, POINTER, I64, I64])
        self.label, self.flops = label, flops
        self.tasks: Index = 1
        self.arguments: dict[Argument, int] = {}
        self.scratch_bytes: Index = 0
        self.changing: set[Storage] = set()  # The function writes these, so loads from them may not be hoisted.
        self._origins: dict[Buffer, Pointer] = {}
        self._scratch_offsets: dict[Storage, Index] = {}

    def task(self, counts: Sequence[Index]) -> tuple[Index, ...]:
        """Make one task for each point of a grid, and return this task's point. Neighbours tend to share a thread."""
        self.tasks = product(counts)
        return unflatten(0 if self.tasks == 1 else self.bind(self.parameters[3], self.tasks), counts)

    def _read(self, pointer: Pointer) -> Value:
        address = pointer.address()
        return self.pure(f"load {'ptr' if pointer.dtype == POINTER else 'i64'}, {address}", pointer.dtype, 1, address)

    def _argument(self, argument: Argument) -> Value:
        return self._read(Pointer(self.parameters[0], I64, self.arguments.setdefault(argument, len(self.arguments))))

    @override
    def atom(self, atom: Atom, resolve: Callable[[Atom], Value] | None = None) -> Value:
        if isinstance(atom, Iteration):
            return self.parameters[4]
        return super().atom(atom, resolve) if atom.varies or atom.is_local else self._argument(atom)

    def pointer(self, buffer: Buffer, indices: Sequence[Index]) -> Pointer:
        if buffer not in self._origins:
            self._origins[buffer] = self._origin(buffer)
        return self._origins[buffer] + flatten(indices, buffer.strides)

    def _origin(self, buffer: Buffer) -> Pointer:
        storage, address = buffer.storage, buffer.offset
        if storage.place == "scratch":
            if storage not in self._scratch_offsets:
                self._scratch_offsets[storage] = self.scratch_bytes
                self.scratch_bytes += round_up(storage.size * storage.dtype.itemsize, CACHE_LINE)
            first = Pointer(self.parameters[2], U8, self._scratch_offsets[storage])
            return Pointer(first.address(), storage.dtype, address)
        start = terms_where(address, lambda atom: not (atom.varies or atom.is_local))
        number = self.bind(self._argument(Base(storage)))
        base = self._read(Pointer(self.parameters[1], POINTER, Context.BASES + number))
        first = Pointer(base, U8, self.bind(self._argument(Offset(storage, start))))
        return Pointer(first.address(), storage.dtype, address - start)

    def pointer_or(self, condition: Value, pointer: Pointer, otherwise: Pointer) -> Pointer:
        return Pointer(condition.choose(pointer.address(), otherwise.address()), pointer.dtype)

    def fail(self, message: str) -> None:
        """Make the run end with an error. This task goes on, so what follows must still be safe."""
        stop = Pointer(self.parameters[1], I64, Context.STOP)
        stop.atomic("cmpxchg", self.const(0), self._argument(Failure(message)))
