"""The kernel language: running a generator in Python writes the LLVM IR text of a function.

An instruction with no effect is placed in the outermost scope that has its operands, and only once. So generators state
each address where it is used, and still get loop-invariant code.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from ..processors.target import Target
from ..symbolic.dtypes import BOOL, I32, I64, U8, U64
from ..symbolic.index import Atom, Axis, Compound, Index, LocalSize, Monomial, bounds, ceil_div, terms_of
from .values import POINTER, Emitter, Value, suffix, type_name

_RARELY = '!{!"branch_weights", i32 1, i32 2000}'


@dataclass(frozen=True)
class Lanes:
    """How many adjacent elements an access covers, and with a `mask`, which of them exist."""

    width: int = 1
    mask: Value | None = None


ONE = Lanes()


@dataclass(frozen=True)
class Pointer:
    """The address that is `offset` elements past `base`. The offset stays symbolic until it is used."""

    base: Value
    dtype: np.dtype
    offset: Index = 0

    def __add__(self, offset: Index) -> Pointer:
        return Pointer(self.base, self.dtype, self.offset + offset)

    @property
    def function(self) -> Function:
        assert isinstance(self.base.function, Function)
        return self.base.function

    def of(self, dtype: np.dtype) -> Pointer:
        """Returns the same address, for elements of another type."""
        return Pointer(self.address(), dtype)

    def address(self, resolve: Callable[[Atom], Value] | None = None) -> Value:
        k, address = self.function, self.base
        for part in k.index_parts(self.offset, resolve):
            address = k.step(address, self.dtype.itemsize, part)
        return address

    def load(self, lanes: Lanes = ONE, invariant: bool = False) -> Value:
        """An `invariant` load reads memory that this function does not write, and may leave the loops around it."""
        k, address = self.function, self.address()
        stored = U8 if self.dtype == BOOL else self.dtype
        if lanes.mask is None:
            text = f"load {type_name(stored, lanes.width)}, {address}, align 1"
            if invariant:
                return k.pure(text, stored, lanes.width, address, reads=True).cast(self.dtype)
            value = k.effect(text, stored, lanes.width)
        else:
            name = _masked_intrinsic("gather" if address.width > 1 else "load", stored, lanes, address)
            value = k.call(name, stored, lanes.width, address, lanes.mask, k.zeros(stored, lanes.width))
        return value.cast(self.dtype)

    def store(self, value: Value, lanes: Lanes | None = None) -> None:
        k, address = self.function, self.address()
        lanes = lanes or Lanes(value.width)
        value = (value.cast(U8) if self.dtype == BOOL else value).spread(lanes.width)
        if lanes.mask is None:
            k.write(f"store {value}, {address}, align 1")
        else:
            name = _masked_intrinsic("scatter" if address.width > 1 else "store", value.dtype, lanes, address)
            k.call(name, None, 1, value, address, lanes.mask)

    def prefetch(self) -> None:
        """Prefetch the cache line. Any address is safe."""
        k = self.function
        read, locality, data = (k.const(n, I32) for n in (0, 4 - k.target.costs.prefetch_level, 1))
        k.call("llvm.prefetch.p0", None, 1, self.address(), read, locality, data)

    def atomic(self, instruction: str, *operands: Value) -> Value:
        """Do an atomic `load`, `xchg`, `add` or `cmpxchg` on an int64, and return the old value."""
        k, address = self.function, self.address()
        if instruction == "load":
            return k.effect(f"load atomic i64, {address} seq_cst, align 8", I64)
        if instruction == "cmpxchg":
            pair = k.effect(f"cmpxchg {address}, {operands[0]}, {operands[1]} seq_cst seq_cst", I64)
            return k.effect(f"extractvalue {{i64, i1}} {pair.name}, 0", I64)
        return k.effect(f"atomicrmw {instruction} {address}, {operands[0]} seq_cst", I64)


def _masked_intrinsic(access: str, dtype: np.dtype, lanes: Lanes, address: Value) -> str:
    return f"llvm.masked.{access}.{suffix(dtype, lanes.width)}.{suffix(POINTER, address.width)}"


class Variable:
    """A mutable value. It is written as a stack slot, which LLVM promotes to a register."""

    def __init__(self, initial: Value) -> None:
        self._k, self.dtype, self.width = initial.function, initial.dtype, initial.width
        self._slot = self._k.in_entry(f"alloca {initial.type}")
        self.set(initial)

    def get(self) -> Value:
        return self._k.effect(f"load {type_name(self.dtype, self.width)}, {self._slot}", self.dtype, self.width)

    def set(self, value: Value) -> None:
        self._k.write(f"store {value.spread(self.width)}, {self._slot}")


class Function(Emitter):
    """One native function under construction, with its index arithmetic and its loops."""

    def __init__(self, target: Target, parameters: Sequence[np.dtype]) -> None:
        super().__init__(target)
        self._bound: dict[Atom, Value] = {}
        self._terms: dict[tuple[Monomial, int], Value] = {}
        self._addresses: dict[tuple[str, int, str], Value] = {}
        self.parameters = [Value(self, f"%p{n}", dtype, 1, self._scopes[0]) for n, dtype in enumerate(parameters)]

    def text(self, name: str, result: Value | None = None) -> str:
        """Returns the finished function, without the `declarations` that it needs."""
        parameters = ", ".join(map(str, self.parameters))
        header = f"define {'void' if result is None else result.type} @{name}({parameters}) nounwind {{"
        return "\n".join([header, *self._scopes[0].lines, f"ret {'void' if result is None else result}", "}\n"])

    def module(self, name: str, result: Value | None = None) -> str:
        return self.text(name, result) + "\n".join(self.declarations.values())

    def local(self, count: int, dtype: np.dtype) -> Pointer:
        """Reserve a few elements on the stack."""
        return Pointer(self.stack_bytes(count * dtype.itemsize), dtype)

    # Indices

    def bind(self, value: Value, extent: Index = 1 << 62) -> Axis:
        """Returns an atom that stands for `value` in indices. The value must lie in `[0, extent)`."""
        axis = Axis(extent)
        self._bound[axis] = value
        return axis

    def _opaque(self, x: Index) -> Value:
        """Hide `x` from LLVM's loop optimiser, which would otherwise recompute a minimum in each inner loop."""
        value = self.index(x)
        return self.pure(f"freeze {value}", I64, 1, value)

    def assign(self, atom: Index, x: Index) -> None:
        """Gives the value `x` to an index that a schedule has left open. One that is not an atom needs none."""
        if isinstance(atom, Atom) and atom not in self._bound and atom != x:
            self._bound[atom] = self._opaque(x)

    def size(self, x: Index, most: int) -> LocalSize:
        """Compute `x`, which must lie in `[1, most]`, for use as an extent."""
        share = LocalSize(most)
        self._bound[share] = self._opaque(x)
        return share

    def let(self, x: Index, extent: Index) -> Index:
        """Compute `x`, which must lie in `[0, extent)`, into one atom, so that indices made from it simplify."""
        if isinstance(x, int) or extent == 1:
            return x if isinstance(x, int) else 0
        return self.bind(self._opaque(x), extent)

    def index(self, x: Index, resolve: Callable[[Atom], Value] | None = None) -> Value:
        return functools.reduce(Value.__add__, self.index_parts(x, resolve) or [self.const(0)])

    def index_parts(self, x: Index, resolve: Callable[[Atom], Value] | None = None) -> list[Value]:
        """Returns values that sum to `x`, ordered so that as many partial sums as possible are loop-invariant."""
        terms = terms_of(x)
        parts = [self._term(monomial, factor, resolve) for monomial, factor in terms.items() if monomial]
        parts.sort(key=lambda value: (value.width, value.scope.depth))
        return [*parts, self._term((), terms[()], None)] if terms.get(()) else parts

    def _term(self, monomial: Monomial, factor: int, resolve: Callable[[Atom], Value] | None) -> Value:
        if (monomial, factor) in self._terms:
            return self._terms[monomial, factor]
        factors = [resolve(atom) if resolve else self.atom(atom) for atom in monomial]
        factors += [self.const(factor)] * (factor != 1 or not monomial)
        value = functools.reduce(Value.__mul__, sorted(factors, key=lambda value: value.scope.depth))
        if resolve is None:  # The value then depends only on loop counters, and is valid wherever they are.
            self._terms[monomial, factor] = value
        return value

    def step(self, address: Value, size: int, count: Value) -> Value:
        """Returns `address` moved by `count` elements of `size` bytes."""
        key = address.name, size, count.name
        if key not in self._addresses:
            text = f"getelementptr i{8 * size}, {address}, {count}"
            self._addresses[key] = self.pure(text, POINTER, max(address.width, count.width), address, count)
        return self._addresses[key]

    def atom(self, atom: Atom, resolve: Callable[[Atom], Value] | None = None) -> Value:
        if not isinstance(atom, Compound):
            return self._bound[atom]
        a, b = self.index(atom.left, resolve), self.index(atom.right, resolve)
        if atom.kind in ("min", "max"):
            return a.apply(atom.kind, b)
        divisor = b.bitcast(U64) if b.constant is None else self.const(b.constant, U64)
        if bounds(atom.left)[0] >= 0:
            return a.bitcast(U64).apply("div" if atom.kind == "//" else "rem", divisor).bitcast(I64)
        sign = a >> 63  # For a negative `a`, the floor of a / b is ~(~a / b).
        quotient = ((a ^ sign).bitcast(U64) / divisor).bitcast(I64) ^ sign
        return quotient if atom.kind == "//" else a - quotient * b

    def below(self, a: Index, b: Index) -> Value:
        return self.index(a) < self.index(b)

    def first_lanes(self, count: Index, width: int) -> Lanes:
        """Returns the lanes of a vector that is masked to its first `count`."""
        return Lanes(width, self.ramp(width, I32) < self.index(count).max(0).min(width).cast(I32))

    # Control flow

    def either(self, condition: Value) -> Iterator[bool]:
        """Use as `for holds in k.either(condition)`, which traces both sides. The condition should rarely hold."""
        then, otherwise, done = self._label(), self._label(), self._label()
        with self._nested(conditional=False):  # What either side hoists then goes before the branch.
            self.write(f"br {condition}, label %{then}, label %{otherwise}, !prof {_RARELY}")
            for holds, label in (True, then), (False, otherwise):
                with self._nested(conditional=True):
                    self.write(f"{label}:")
                    yield holds
                    self.write(f"br label %{done}")
            self.write(f"{done}:")

    @contextmanager
    def repeat(self) -> Iterator[Callable[[Value], None]]:
        """Open an endless loop. It yields `go_on(condition)`, which leaves the loop unless the condition holds."""
        top, done = self._label(), self._label()
        with self._nested(conditional=True):
            self.write(f"br label %{top}\n{top}:")
            yield lambda condition: self._branch(condition, done)
            self.write(f"br label %{top}\n{done}:")

    def loop(self, start: Index, stop: Index, step: int = 1) -> Iterator[Index]:
        """Use as `for i in k.loop(...)`. The body is traced once, or not at all if it can never run."""
        trips = ceil_div(stop - start, step)
        if isinstance(trips, int) and trips <= 1:
            yield from [start] * trips
            return
        count, counter = self.index(trips), Variable(self.const(0))
        top, done = self._label(), self._label()
        with self._nested(conditional=False):
            self._branch(count > 0, done)
            self.write(f"br label %{top}\n{top}:")
            trip = counter.get()
            yield start + self.bind(trip, trips) * step
            following = self.effect(f"add nuw nsw {trip}, 1", I64)
            counter.set(following)
            self.write(f"br {following < count}, label %{top}, label %{done}\n{done}:")

    def grid(self, ranges: Sequence[tuple[Index, Index]]) -> Iterator[tuple[Index, ...]]:
        """Open a loop for each range, with the first outermost."""
        if not ranges:
            yield ()
            return
        for i in self.loop(*ranges[0]):
            for rest in self.grid(ranges[1:]):
                yield i, *rest

    def vector_loop(
        self, start: Index, stop: Index, width: int, remainder: int | None = None
    ) -> Iterator[tuple[Index, Lanes]]:
        """Loop over whole vectors and then the tail. If the tail is known to be `remainder` or 0, it needs no mask."""
        count = stop - start
        end = start + count // width * width
        for i in self.loop(0, count // width):
            yield start + i * width, Lanes(width)
        left = count % width
        if isinstance(left, int):
            yield from [(end, Lanes(left))] * (left > 0)
        elif remainder != 0:
            with self.when(self.below(0, left)):
                yield end, Lanes(remainder) if remainder else self.first_lanes(left, width)
