"""Integer expressions for sizes and indices: polynomials over symbols and loop axes, simplified by their ranges.

A constant is a plain `int`. `==` compares structure; to ask about values, see `guards`.
"""

from __future__ import annotations

import itertools
import math
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal, Protocol, override

from ..runtime.abi import LARGEST_SIZE

type Index = int | Poly
type Monomial = tuple[Atom, ...]
type Relation = Literal["==", "!=", "<", ">="]

_serials = itertools.count()
_by_serial, _axes, _varies, _guards = map(operator.attrgetter, ("serial", "axes", "varies", "guards"))


class GuardLog(Protocol):
    """Records what a trace assumes about its symbols. Each symbol points to the log of its trace."""

    def assume(self, size: Index, relation: Relation) -> None: ...


class Poly:
    """A sum of products of atoms, with integer coefficients."""

    __array_ufunc__ = None  # NumPy's scalars then defer to our operators.

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms

    @override
    def __hash__(self) -> int:
        return hash(frozenset(self.terms.items()))

    @override
    def __eq__(self, other: object) -> bool:
        return type(other) is Poly and self.terms == other.terms

    def __bool__(self) -> bool:
        raise TypeError(f"the value of {self} is not known while compiling: ask with `equal` or `less`")

    @override
    def __repr__(self) -> str:
        products = ([str(c)] * (c != 1 or not m) + [repr(atom) for atom in m] for m, c in self.terms.items())
        return " + ".join("*".join(factors) for factors in products).replace("+ -", "- ")

    def __add__(self, other: Index) -> Index:
        if type(other) is int and not other:
            return self
        terms = self.terms.copy()
        for monomial, factor in terms_of(other).items():
            terms[monomial] = terms.get(monomial, 0) + factor
        return from_terms(terms)

    def __mul__(self, other: Index) -> Index:
        if isinstance(other, int):
            return self if other == 1 else from_terms({m: factor * other for m, factor in self.terms.items()})
        terms: dict[Monomial, int] = {}
        for (left, a), (right, b) in itertools.product(self.terms.items(), terms_of(other).items()):
            monomial = tuple(sorted(left + right, key=_by_serial)) if right else left
            terms[monomial] = terms.get(monomial, 0) + a * b
        return from_terms(terms)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Index:
        return self * -1

    def __sub__(self, other: Index) -> Index:
        return self + -other

    def __rsub__(self, other: Index) -> Index:
        return -self + other

    def __floordiv__(self, other: Index) -> Index:
        return _divide(self, other)[0]

    def __rfloordiv__(self, other: Index) -> Index:
        return _divide(other, self)[0]

    def __mod__(self, other: Index) -> Index:
        return _divide(self, other)[1]

    def __rmod__(self, other: Index) -> Index:
        return _divide(other, self)[1]


class Atom(Poly):
    """A factor that is not itself a sum or a product. Atoms are equal only if identical."""

    low: float = 0
    high: float = math.inf
    axes: frozenset[Axis] = frozenset()
    varies = False  # An atom that varies differs between elements. One that does not is a size.
    is_static = False  # A static atom is a function of axes and numbers alone.
    is_local = False  # A local size is computed by the kernel, and is not passed to it.
    hint = 0  # This is a size's value in the run being traced.
    extent: Index | None = None  # If it is set, the atom lies in `[0, extent)`.
    guards: GuardLog | None = None

    def __init__(self) -> None:
        self.serial = next(_serials)
        super().__init__({(self,): 1})

    __hash__ = object.__hash__

    @override
    def __eq__(self, other: object) -> bool:
        return self is other


class Symbol(Atom):
    """A size that each run supplies."""

    high = LARGEST_SIZE

    def __init__(self, number: int, hint: int, guards: GuardLog) -> None:
        super().__init__()
        self.number, self.hint, self.guards = number, hint, guards

    @override
    def __repr__(self) -> str:
        return f"s{self.number}"


class LocalSize(Atom):
    """The part of an axis that one task covers. It lies between 1 and `most`, and nearly always equals `most`."""

    low, is_local = 1, True

    def __init__(self, most: int) -> None:
        super().__init__()
        self.hint = self.high = most


class Iteration(Atom):
    """The number of times that the body of a `Repeat` has already run."""

    is_local = True


class Axis(Atom):
    """A loop index, from 0 up to `extent`."""

    extent: Index
    varies = is_static = True

    def __init__(self, extent: Index) -> None:
        super().__init__()
        self.extent, self.high, self.axes = extent, max(bounds(extent)[1] - 1, 0), frozenset([self])

    @override
    def __repr__(self) -> str:
        return f"i{self.serial}"


class Compound(Atom):
    """A floor division, remainder, minimum or maximum that does not simplify. Divisors are positive."""

    def __init__(self, kind: str, left: Index, right: Index) -> None:
        super().__init__()
        self.kind, self.left, self.right = kind, left, right
        self.axes, self.varies = axes_of(left) | axes_of(right), varies(left) or varies(right)
        self.is_static = all(atom.is_static for x in (left, right) for atom in atoms_of(x))
        self.is_local = any(atom.is_local for x in (left, right) for atom in atoms_of(x))
        (a, b), (c, d) = bounds(left), bounds(right)
        if kind == "//":
            c, d = max(c, 1), max(d, 1)
            self.low = _floor_ratio(a, d if a >= 0 else c)
            self.high = _floor_ratio(b, c if b >= 0 else d)
        elif kind == "%":
            self.high = max(min(d - 1, b) if a >= 0 else d - 1, 0)
        else:
            pick = min if kind == "min" else max
            self.low, self.high = pick(a, c), pick(b, d)
        if not self.varies:
            self.guards = guards_of(left) or guards_of(right)
            self.hint = hint(COMPOUNDS[kind](hint(left), max(hint(right), 1) if kind in ("//", "%") else hint(right)))

    @override
    def __repr__(self) -> str:
        if self.kind.isalpha():
            return f"{self.kind}({self.left}, {self.right})"
        return f"(({self.left}) {self.kind} ({self.right}))"


def terms_of(x: Index) -> dict[Monomial, int]:
    return x.terms if isinstance(x, Poly) else {(): operator.index(x)}


def from_terms(terms: dict[Monomial, int]) -> Index:
    if 0 in terms.values():
        terms = {monomial: factor for monomial, factor in terms.items() if factor}
    if len(terms) > 1:
        return Poly(terms)
    monomial, factor = next(iter(terms.items()), ((), 0))
    if not monomial:
        return factor
    return monomial[0] if len(monomial) == factor == 1 else Poly(terms)


def terms_where(x: Index, holds: Callable[[Atom], bool]) -> Index:
    """Returns the sum of those terms of `x` whose atoms all pass a test."""
    return from_terms({monomial: factor for monomial, factor in terms_of(x).items() if all(map(holds, monomial))})


def atoms_of(x: Index) -> Iterator[Atom]:
    return itertools.chain.from_iterable(x.terms if isinstance(x, Poly) else ())


def axes_of(x: Index) -> frozenset[Axis]:
    return x.axes if isinstance(x, Atom) else frozenset().union(*map(_axes, atoms_of(x)))


def varies(x: Index) -> bool:
    return isinstance(x, Poly) and any(map(_varies, atoms_of(x)))


def guards_of(x: Index) -> GuardLog | None:
    return next(filter(None, map(_guards, atoms_of(x))), None)


def hint(size: Index) -> int:
    """Returns a size's value in the run being traced. It may affect speed, but never results."""
    if isinstance(size, int):
        return size
    total = 0
    for monomial, factor in terms_of(size).items():
        for atom in monomial:
            factor *= atom.hint
        total += factor
    return total


def static(size: Index) -> int:
    """Returns a size that the model itself fixes, such as a dimension of its weights."""
    assert isinstance(size, int), f"{size} depends on the run"
    return size


def typical(size: Index) -> int:
    """Returns a size to tune for. A first run is often a tiny warm-up, so a free size counts as at least 64."""
    return max(hint(size), 64 if guards_of(size) else 0)


def product(factors: Iterable[Index]) -> Index:
    return math.prod(factors)


def ceil_div(x: Index, divisor: Index) -> Index:
    return (x + divisor - 1) // divisor


def round_up(x: Index, multiple: int) -> Index:
    return ceil_div(x, multiple) * multiple


def bounds(x: Index) -> tuple[float, float]:
    """Returns inclusive lower and upper bounds of `x`."""
    if isinstance(x, int):
        return x, x
    low: float = 0
    high: float = 0
    for monomial, factor in terms_of(x).items():
        ends: Sequence[float] = (factor, factor)
        if len(monomial) == 1:
            ends = (factor * monomial[0].low, factor * monomial[0].high)[:: 1 if factor > 0 else -1]
        else:
            for atom in monomial:
                corners = [a * b if a and b else 0 for a in ends for b in (atom.low, atom.high)]
                ends = min(corners), max(corners)
        low, high = low + ends[0], high + ends[1]
    return low, high


def _floor_ratio(a: float, b: float) -> float:
    """Returns `a // b` for a positive `b`, where either may be infinite."""
    if abs(a) == math.inf:
        return a
    return -(a < 0) if b == math.inf else a // b


def _largest(atom: Atom) -> Index:
    if atom.extent is not None:
        return atom.extent - 1
    if isinstance(atom, Compound) and atom.varies and not varies(atom.right):
        if atom.kind == "%":
            return atom.right - 1
        if atom.kind == "//":
            return _upper(atom.left) // atom.right
        if atom.kind == "min":
            return atom.right
    return atom


def _upper(x: Index) -> Index:
    """Returns an upper bound in terms of sizes. It can prove `i < n` where numeric bounds cannot."""
    total: Index = 0
    for monomial, factor in terms_of(x).items():
        if any(atom.low < 0 for atom in monomial) or not any(atom.varies for atom in monomial):
            total += from_terms({monomial: factor})
        elif factor > 0:
            total += product(map(_largest, monomial)) * factor
    return total


def surely_less(a: Index, b: Index) -> bool:
    """Returns whether `a < b` follows from ranges alone, with no guard."""
    gap = a - b
    return bounds(gap)[1] < 0 or (varies(gap) and bounds(_upper(gap))[1] < 0)


def minimum(a: Index, b: Index) -> Index:
    if surely_less(a, b + 1):
        return a
    return b if surely_less(b, a + 1) else _compound("min", a, b)


def maximum(a: Index, b: Index) -> Index:
    if surely_less(a, b + 1):
        return b
    return a if surely_less(b, a + 1) else _compound("max", a, b)


COMPOUNDS: dict[str, Callable[[Index, Index], Index]] = {
    "//": operator.floordiv,
    "%": operator.mod,
    "min": minimum,
    "max": maximum,
}
_interned: weakref.WeakValueDictionary[tuple[object, ...], Compound] = weakref.WeakValueDictionary()


def _compound(kind: str, left: Index, right: Index) -> Compound:
    # Keys hold serial numbers, not atoms, so the table keeps nothing alive.
    key = kind, *(frozenset((tuple(map(_by_serial, m)), c) for m, c in terms_of(x).items()) for x in (left, right))
    found = _interned.get(key)
    return _interned.setdefault(key, Compound(kind, left, right)) if found is None else found


def opaque(size: Index) -> Atom:
    """Wrap `size` in one atom, which a kernel takes as an argument even if the size is a constant."""
    atom = _compound("min", size, size)
    if isinstance(size, int) and size > 0:  # No simplification may depend on which number it is.
        atom.low, atom.high = 1, max(size, LARGEST_SIZE)
    return atom


def _without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    """Returns `monomial` divided by `factors`, or None if it lacks one of them."""
    rest = list(monomial)
    for atom in factors:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)


def _long_division(x: Index, divisor: Index) -> tuple[Index, Index]:
    """Returns `q` and `r` with `x == q * divisor + r`. Each term that the divisor's leading term divides enters `q`."""
    lead, scale = max(terms_of(divisor).items(), key=lambda term: (len(term[0]), [atom.serial for atom in term[0]]))
    quotient: Index = 0
    while True:
        parts = ((_without(monomial, lead), factor) for monomial, factor in terms_of(x).items())
        terms = {rest: c // scale for rest, c in parts if rest is not None and (c % scale == 0 or not lead + rest)}
        if (step := from_terms(terms)) == 0:
            return quotient, x
        quotient, x = quotient + step, x - step * divisor


def _divide(x: Index, divisor: Index) -> tuple[Index, Index]:
    """Returns the floor quotient and the remainder, simplified as far as ranges allow."""
    if divisor == 0:  # This happens only in the index of an empty tensor, which is never evaluated.
        return 0, 0
    if isinstance(x, int) and isinstance(divisor, int):
        return divmod(x, divisor)
    quotient, rest = _long_division(x, divisor)
    if rest == -1:
        return quotient - 1, divisor - 1
    if rest == 0 or (bounds(rest)[0] >= 0 and surely_less(rest, divisor)):
        return quotient, rest
    if bounds(rest)[0] < 0 <= bounds(x)[0]:
        quotient, rest = 0, x
    # (g*a + b) // (g*d) is a // d when b < g.
    for common in _common_factors(rest, divisor):
        coarse, fine = _long_division(rest, common)
        if fine == 0 or (bounds(fine)[0] >= 0 and surely_less(fine, common)):
            q, r = _divide(coarse, _long_division(divisor, common)[0])
            return quotient + q, r * common + fine
    remainder = _compound("%", rest, divisor)
    offset = terms_of(rest).get((), 0)
    inner = rest - offset
    if isinstance(inner, Compound) and inner.kind == "//":
        return quotient + (inner.left + offset * inner.right) // (inner.right * divisor), remainder
    return quotient + _compound("//", rest, divisor), remainder


def _common_factors(x: Index, divisor: Index) -> Iterator[Index]:
    if len(terms_of(divisor)) == 1:
        [(sizes, scale)] = terms_of(divisor).items()
        for monomial, factor in terms_of(x).items():
            shared = tuple(atom for atom in dict.fromkeys(sizes) if atom in monomial and atom.low >= 0)
            common = from_terms({shared: math.gcd(factor, scale)})
            if monomial and common not in (1, divisor):
                yield common


def flatten(indices: Sequence[Index], strides: Sequence[Index]) -> Index:
    """Returns the sum of each index times its stride, with `x // d * d + x % d` put back together as `x`."""
    total: Index = sum(index * stride for index, stride in zip(indices, strides, strict=True))

    def divisions(x: Index) -> set[Compound]:
        return {atom for atom in atoms_of(x) if isinstance(atom, Compound) and atom.varies}

    while True:
        before = divisions(total)
        for atom in sorted(before, key=_by_serial):
            scale = coefficient(total, atom) if atom.kind == "%" else None
            if scale is not None:
                joined = total + scale * (atom.left - atom.left // atom.right * atom.right - atom)
                if len(divisions(joined) - divisions(atom.left)) < len(before) - 1:
                    total = joined
                    break
        else:
            return total


def unflatten(position: Index, shape: Sequence[Index]) -> tuple[Index, ...]:
    """Returns the row-major indices of a position within `shape`."""
    indices: list[Index] = []
    for extent in reversed(shape[1:]):
        position, index = _divide(position, extent)
        indices.append(index)
    return (position, *reversed(indices)) if shape else ()


def dense_strides(shape: Sequence[Index]) -> tuple[Index, ...]:
    return tuple(product(shape[axis + 1 :]) for axis in range(len(shape)))


def coefficient(x: Index, atom: Atom) -> Index | None:
    """Returns the size that multiplies `atom` in `x`, or None if another varying factor multiplies it too."""
    terms: dict[Monomial, int] = {}
    for monomial, factor in terms_of(x).items():
        rest = _without(monomial, (atom,))
        if rest is not None:
            if any(other.varies for other in rest):
                return None
            terms[rest] = factor
    return from_terms(terms)


def stride(x: Index, axis: Axis) -> Index | None:
    """Returns how far `x` moves for each step along `axis`, or None if `x` is not affine in that axis."""
    if any(axis in atom.axes and atom is not axis for atom in atoms_of(x)):
        return None
    return coefficient(x, axis)


def hinted_stride(x: Index, axis: Axis) -> int:
    """Returns the stride at the hinted sizes, or 0 if there is none."""
    step = stride(x, axis)
    return 0 if step is None else hint(step)
