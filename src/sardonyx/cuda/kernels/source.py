"""Build the text of one Triton kernel, and collect the arguments that it needs.

A value is the name of a variable. It is a scalar, or a tile of two dimensions that may be broadcast along either.
"""

import itertools
import re
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ...codegen.schedule import Schedule
from ...plan.memory import Storage
from ...symbolic.dtypes import F16, I32, I64
from ...symbolic.expr import Computed, Expr
from ...symbolic.index import Atom, Axis, Compound, Index, bounds, product, terms_of, unflatten
from .maths import PRELUDE, stored_type, type_name
from .ranges import fits, index_type

_NAME = re.compile(r"\b[apv]\d+\b")  # The letters stand for accumulator, parameter and value.

type Resolver = Callable[[Expr], str]


class NoDeviceForm(Exception):
    """This work can only be done on the CPU."""


@dataclass(frozen=True)
class Failure:
    """This argument is the error code of `message`. With no message, it is the address where codes are reported."""

    message: str | None


type Argument = Storage | Atom | Failure


class Source(NamedTuple):
    """The text is a Python module that defines `kernel`. Every parameter is a pointer or an int64."""

    text: str
    signature: tuple[tuple[str, str], ...]
    warps: int
    stages: int


@dataclass(frozen=True)
class TileSchedule(Schedule):
    """Each program works on a tile of (rows, columns), with this many warps. All three are powers of two."""

    tile: tuple[int, int]
    warps: int


@dataclass(frozen=True)
class Generated:
    """A kernel that is `indirect` reads indices from memory, so it is safe to run only on its real inputs."""

    schedule: Schedule
    source: Source
    programs: Index
    arguments: tuple[Argument, ...]
    written: frozenset[Storage]
    indirect: bool


class _Line(NamedTuple):
    """A line is dropped if nothing reads the variable or storage that it `serves`. With None, it is always kept."""

    text: str
    serves: str | Storage | None


class Function:
    """Builds a kernel line by line, eliminating common subexpressions and dead code.

    A store to a `private` storage is dead unless a load reads it from memory. The `halves` are held as float16.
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
        """Returns the axes of the lanes that an expression varies along."""
        return frozenset().union(*(self._spans.get(name, ()) for name in _NAME.findall(text)))

    def let(self, text: str, spans: Iterable[Axis] | None = None) -> str:
        """Name an expression's value. Equal expressions share a name, unless they read an accumulator."""
        if _NAME.fullmatch(text) and text[0] != "a":
            return text
        if text not in self.in_scope or any(name[0] == "a" for name in _NAME.findall(text)):
            self.in_scope[text] = name = f"v{next(self._numbers)}"
            self._spans[name] = self.spans(text) if spans is None else frozenset(spans)
            self.emit(f"{name} = {text}", name)
        return str(self.in_scope[text])

    def accumulator(self, shape: Sequence[int], first: str, spans: Iterable[Axis]) -> str:
        """Declare a variable that loops may assign to."""
        name = f"a{next(self._numbers)}"
        self._spans[name] = frozenset(spans)
        self.emit(f"{name} = tl.broadcast_to({first}, {list(shape)})")
        return name

    def parameter(self, argument: Argument) -> str:
        return self._parameters.setdefault(argument, f"p{len(self._parameters)}")

    def grid(self, counts: Sequence[Index]) -> tuple[Index, ...]:
        """Launch one program for each point of a grid, and return this program's coordinates."""
        self._programs = product(counts)
        return unflatten(0 if self._programs == 1 else self._bind(self._programs, "tl.program_id(0)"), counts)

    def named(self, x: Index, extent: Index) -> Axis:
        """Returns an axis that stands for `x`, which the caller knows to lie in `[0, extent)`."""
        return self._bind(extent, self.exact(x))

    def _bind(self, extent: Index, text: str) -> Axis:
        axis, dtype = Axis(extent), index_type(extent)
        self._bound[axis] = self.let(f"tl.cast({text}, {type_name(dtype)})"), dtype
        return axis

    def lanes(self, extent: Index, block: Index, width: int, dimension: int) -> Axis:
        """Returns an axis for the `width` indices of a block, along one dimension. Those past `extent` are masked."""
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
        """Returns the mask of the lanes that are in range and meet the condition, or None if all do."""
        axes = sorted({*spans, *self.spans(condition or "")}, key=lambda axis: axis.serial)
        parts = [self._masks[axis] for axis in axes if axis in self._masks] + ([condition] if condition else [])
        return self.let(" & ".join(parts)) if parts else None

    @contextmanager
    def loop(self, count: Index, most: Index | None = None) -> Iterator[Index]:
        """Loop `count` times. If that differs between programs, `most` must bound it."""
        if count == 1:
            yield 0
            return
        counter, most = f"i{next(self._numbers)}", count if most is None else most
        self.emit(f"for {counter} in range({self.index(count, index_type(most))}):")
        self.in_scope = self.in_scope.new_child()
        self.emit("pass")  # Every other line of the body may turn out to be dead.
        yield self._bind(most, counter)
        self.in_scope = self.in_scope.parents

    def store(self, storage: Storage, pointer: str, value: str, mask: str | None) -> None:
        self.written.add(storage)
        self.emit(f"tl.store({pointer}, {value}, {mask})", storage if storage in self._private else None)

    def barrier(self, storage: Storage) -> None:
        """Synchronise the program's threads, if any of them loads from `storage`."""
        self.emit("tl.debug_barrier()", storage)

    def index(self, x: Index, dtype: np.dtype, resolve: Resolver | None = None) -> str:
        """Compute `x` in `dtype`, where it may wrap. `resolve` generates the indices that are read from tensors."""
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
        """Compute `x` in the narrowest type that holds it."""
        return self.index(x, index_type(x), resolve)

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

    def finish(self, schedule: TileSchedule, stages: int = 1) -> Generated:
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
        source = Source(text, signature, schedule.warps, stages)
        return Generated(schedule, source, self._programs, tuple(parameters), written, self._indirect)

    def _type_of(self, argument: Argument) -> str:
        if isinstance(argument, Storage):
            return f"*{stored_type(F16 if argument in self.halves else argument.dtype)}"
        return "*i32" if argument == Failure(None) else "i64"


def power_of_two(count: int) -> int:
    """Round `count` up to a power of two."""
    return 1 << max(count - 1, 0).bit_length()
