"""A function that the executor calls once for each task, and the arguments that it turns out to need."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import override

from ..plan.memory import CACHE_LINE, Buffer, Storage
from ..processors.target import Target
from ..runtime.abi import Context
from ..symbolic.dtypes import I64, U8
from ..symbolic.index import Atom, Index, Iteration, flatten, from_terms, product, round_up, terms_of, unflatten
from .builder import Function, Pointer
from .values import POINTER, Value


@dataclass(frozen=True)
class Base:
    """An argument that holds the number of a storage's base."""

    storage: Storage


@dataclass(frozen=True)
class Offset:
    """An argument that holds the bytes from that base to an element."""

    storage: Storage
    elements: Index


@dataclass(frozen=True)
class Failure:
    """An argument that holds the number of an error message."""

    message: str


type Argument = Base | Offset | Failure | Atom


class TaskFunction(Function):
    """Sizes and addresses are arguments, so that equal layers share one compiled function."""

    def __init__(self, target: Target, label: str, flops: Index = 0) -> None:
        super().__init__(target, [POINTER, POINTER, POINTER, I64, I64])
        self.label, self.flops = label, flops
        self.tasks: Index = 1
        self.arguments: dict[Argument, int] = {}
        self.scratch_bytes: Index = 0
        self.changing: set[Storage] = set()  # written and maybe read back, so loads from them must stay in place
        self._origins: dict[Buffer, Pointer] = {}
        self._scratch_offsets: dict[Storage, Index] = {}

    def task(self, counts: Sequence[Index]) -> tuple[Index, ...]:
        """Have one task for each point of a grid, and return this task's. Neighbouring tasks tend to share a thread."""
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
            return Pointer(
                Pointer(self.parameters[2], U8, self._scratch_offsets[storage]).address(), storage.dtype, address
            )
        start = from_terms(
            {m: c for m, c in terms_of(buffer.offset).items() if not any(a.varies or a.is_local for a in m)}
        )
        base = self._read(
            Pointer(self.parameters[1], POINTER, Context.BASES + self.bind(self._argument(Base(storage))))
        )
        first = Pointer(base, U8, self.bind(self._argument(Offset(storage, start))))
        return Pointer(first.address(), storage.dtype, address - start)

    def pointer_or(self, condition: Value, pointer: Pointer, otherwise: Pointer) -> Pointer:
        return Pointer(condition.choose(pointer.address(), otherwise.address()), pointer.dtype)

    def fail(self, message: str) -> None:
        """Make the run end with an error. This task goes on, so what follows must still be safe."""
        Pointer(self.parameters[1], I64, Context.STOP).atomic(
            "cmpxchg", self.const(0), self._argument(Failure(message))
        )
