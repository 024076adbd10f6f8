"""One Triton kernel as text, and the arguments that it turns out to need.

A value is the name of a variable. It is a scalar, or has two dimensions, each of size 1 or as wide as some `lanes`.
"""

from __future__ import annotations

import itertools
import re
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ...plan.memory import Storage
from ...symbolic.dtypes import F16, I32, I64
from ...symbolic.expr import Computed, Expr
from ...symbolic.index import Atom, Axis, Compound, Index, bounds, product, terms_of, unflatten
from .maths import PRELUDE, stored_type, type_name
from .ranges import fits, index_type

_NAME = re.compile(r"\b[apv]\d+\b")  # accumulators, parameters and values

type Resolver = Callable[[Expr], str]


class NoDeviceForm(Exception):
    """This work can only be done on the CPU."""


@dataclass(frozen=True)
class Failure:
    """An argument that holds an error message's code, or with None the address that the code goes to."""

    message: str | None


type Argument = Storage | Atom | Failure


class Source(NamedTuple):
    """A module that defines `kernel`, and how to compile it. Every parameter is a pointer or an int64."""

    text: str
    signature: tuple[tuple[str, str], ...]
    warps: int
    stages: int


@dataclass(frozen=True)
class Generated:
    """One that is `indirect` takes indices from memory, so it is safe only on its real inputs."""

    source: Source
    programs: Index
    arguments: tuple[Argument, ...]
    written: frozenset[Storage]
    indirect: bool


class _Line(NamedTuple):
    """It is kept only if something reads what it `serves`, unless that is None."""

    text: str
    serves: str | Storage | None


class Function:
    """Stores to `private` storages are left out where no later load has to read them from memory.

    The float32 storages in `halves` are held as float16.
    """

    def __init__(self, halves: Set[Storage], private: Iterable[Storage] = ()) -> None:
        self.halves, self._private = halves, set(private)
        self._lines: list[_Line] = []
        self._numbers = itertools.count()
        self._parameters: dict[Argument, str] = {}
        self._spans: dict[str, frozenset[Axis]] = {}
        self._bound: dict[Atom, tuple[str, np.dtype]] = {}
        self._masks: dict[Axis, str] = {}
        self._programs: Index = 1
        self._indirect = False
        self.in_scope: ChainMap[Hashable, Any] = ChainMap()
        self.loaded: set[Storage] = set()
        self.written: set[Storage] = set()

    def emit(self, text: str, serves: str | Storage | None = None) -> None:
        self._lines.append(_Line("    " * len(self.in_scope.maps) + text, serves))

    def spans(self, text: str) -> frozenset[Axis]:
        """The lanes that an expression varies along."""
        return frozenset().union(*(self._spans.get(name, ()) for name in _NAME.findall(text)))

    def let(self, text: str, spans: Iterable[Axis] | None = None) -> str:
        """The name of an expression's value. Equal expressions have one, unless they read an accumulator."""
        if _NAME.fullmatch(text) and text[0] != "a":
            return text
        if text not in self.in_scope or any(name[0] == "a" for name in _NAME.findall(text)):
            self.in_scope[text] = name = f"v{next(self._numbers)}"
            self._spans[name] = self.spans(text) if spans is None else frozenset(spans)
            self.emit(f"{name} = {text}", name)
        return str(self.in_scope[text])

    def accumulator(self, shape: Sequence[int], first: str, spans: Iterable[Axis]) -> str:
        """A variable that loops may assign to."""
        name = f"a{next(self._numbers)}"
        self._spans[name] = frozenset(spans)
        self.emit(f"{name} = tl.broadcast_to({first}, {list(shape)})")
        return name

    def parameter(self, argument: Argument) -> str:
        return self._parameters.setdefault(argument, f"p{len(self._parameters)}")

    def grid(self, counts: Sequence[Index]) -> tuple[Index, ...]:
        """Have one program for each point of a grid, and return this program's."""
        self._programs = product(counts)
        return unflatten(0 if self._programs == 1 else self._bind(self._programs, "tl.program_id(0)"), counts)

    def named(self, x: Index, extent: Index) -> Axis:
        """An index that the caller knows to lie in `[0, extent)`."""
        return self._bind(extent, self.exact(x))

    def _bind(self, extent: Index, text: str) -> Axis:
        axis, dtype = Axis(extent), index_type(extent)
        self._bound[axis] = self.let(f"tl.cast({text}, {type_name(dtype)})"), dtype
        return axis

    def lanes(self, extent: Index, block: Index, width: int, dimension: int) -> Axis:
        """The `width` indices of a block, along one dimension. Those past `extent` touch no memory."""
        key = extent, block, width, dimension
        if key not in self.in_scope:
            dtype, axis = index_type(extent), Axis(extent)
            ramp = f"tl.arange(0, {width})[{'None, :' if dimension else ':, None'}]"
            name = f"v{next(self._numbers)}"
            self._spans[name] = frozenset([axis])
            self.emit(f"{name} = {ramp}.to({type_name(dtype)}) + {self.index(block * width, dtype)}", name)
            self._bound[axis] = name, dtype
            if extent % width != 0:
                self._masks[axis] = self.let(f"{name} < {self.index(extent, dtype)}")
            self.in_scope[key] = axis
        found: Axis = self.in_scope[key]
        return found

    def mask(self, spans: Iterable[Axis], condition: str | None = None) -> str | None:
        """Which of these lanes are in range and meet the condition, or None if all are."""
        axes = sorted({*spans, *self.spans(condition or "")}, key=lambda axis: axis.serial)
        parts = [self._masks[axis] for axis in axes if axis in self._masks] + ([condition] if condition else [])
        return self.let(" & ".join(parts)) if parts else None

    @contextmanager
    def loop(self, count: Index, most: Index | None = None) -> Iterator[Index]:
        """A `count` that differs between programs comes with the `most` that it can be."""
        if count == 1:
            yield 0
            return
        counter, most = f"i{next(self._numbers)}", count if most is None else most
        self.emit(f"for {counter} in range({self.index(count, index_type(most))}):")
        self.in_scope = self.in_scope.new_child()
        self.emit("pass")  # every other line may turn out to be unused
        yield self._bind(most, counter)
        self.in_scope = self.in_scope.parents

    def store(self, storage: Storage, pointer: str, value: str, mask: str | None) -> None:
        self.written.add(storage)
        self.emit(f"tl.store({pointer}, {value}, {mask})", storage if storage in self._private else None)

    def barrier(self, storage: Storage) -> None:
        """Order the program's threads, if any of them loads from `storage`."""
        self.emit("tl.debug_barrier()", storage)

    def index(self, x: Index, dtype: np.dtype, resolve: Resolver | None = None) -> str:
        """A name or a literal, right modulo the type's range. `resolve` generates indices that are data."""
        half = 1 << 8 * dtype.itemsize - 1
        groups: dict[frozenset[Axis], list[str]] = {}
        for monomial, factor in sorted(terms_of(x).items(), key=lambda term: [atom.serial for atom in term[0]]):
            sizes_first = sorted(monomial, key=lambda atom: atom.varies)
            factors = [str((factor + half) % (2 * half) - half)] * (factor != 1 or not monomial)
            term = " * ".join(factors + [self._atom(atom, dtype, resolve) for atom in sizes_first])
            groups.setdefault(self.spans(term), []).append(term)
        # Each dimension is summed on its own, so that only the last addition is made for the whole tile.
        sums = [" + ".join(groups[spans]) for spans in sorted(groups, key=len)]
        total = sums[0] if len(sums) == 1 else " + ".join(f"({part})" for part in sums)
        return self.let(total) if _NAME.search(total) else f"({total})"

    def exact(self, x: Index, resolve: Resolver | None = None) -> str:
        """An index in the narrowest type that holds it."""
        return self.index(x, I32 if fits(x) else I64, resolve)

    def _atom(self, atom: Atom, dtype: np.dtype, resolve: Resolver | None) -> str:
        if atom.is_local:
            raise NoDeviceForm
        own: np.dtype = I64
        if not atom.varies:
            name = self.parameter(atom)
        elif isinstance(atom, Computed):
            assert resolve
            name, self._indirect = resolve(atom.expr), True
        elif isinstance(atom, Compound):
            own = I32 if fits(atom.left) and fits(atom.right) else I64
            name = self._compound(atom, own, resolve)
        else:
            name, own = self._bound[atom]
        return name if own == dtype else self.let(f"{name}.to({type_name(dtype)})")

    def _compound(self, atom: Compound, dtype: np.dtype, resolve: Resolver | None) -> str:
        a, b = (self.index(side, dtype, resolve) for side in (atom.left, atom.right))
        if atom.kind in ("min", "max"):
            return self.let(f"tl.{atom.kind}imum({a}, {b})")
        if bounds(atom.left)[0] >= 0:
            return self.let(f"{a} {atom.kind} {b}")
        # Triton rounds towards zero, and its analysis of vectors takes a dividend to be positive.
        sign = self.let(f"{a} >> {8 * dtype.itemsize - 1}")
        quotient = self.let(f"(({a} ^ {sign}) // {b}) ^ {sign}")
        return quotient if atom.kind == "//" else self.let(f"{a} - {quotient} * {b}")

    def finish(self, warps: int, stages: int = 1) -> Generated:
        used: set[str | Storage] = set(self.loaded)
        kept = []
        for line in reversed(self._lines):
            if line.serves is None or line.serves in used:
                used.update(_NAME.findall(line.text))
                kept.append(line.text)
        parameters = {argument: name for argument, name in self._parameters.items() if name in used}
        text = "\n".join([PRELUDE, "@triton.jit", f"def kernel({', '.join(parameters.values())}):", *kept[::-1], ""])
        signature = tuple((name, self._type_of(argument)) for argument, name in parameters.items())
        written = frozenset(storage for storage in self.written if storage in parameters)
        return Generated(
            Source(text, signature, warps, stages), self._programs, tuple(parameters), written, self._indirect
        )

    def _type_of(self, argument: Argument) -> str:
        if isinstance(argument, Storage):
            return f"*{stored_type(F16 if argument in self.halves else argument.dtype)}"
        return "*i32" if argument == Failure(None) else "i64"


def power_of_two(count: int) -> int:
    """The least that is not below `count`."""
    return 1 << max(count - 1, 0).bit_length()
