"""Questions about sizes that change a program's structure.

Each is answered from the run being traced and recorded as a guard. The program then serves only those sizes that give
the same answers.
"""

from collections.abc import Sequence
from typing import NamedTuple

from .index import Index, Relation, Symbol, bounds, guards_of, hint, varies


class Guard(NamedTuple):
    """The claim that `size <relation> 0`."""

    size: Index
    relation: Relation


class Guards:
    """The symbols of one trace, and what has been assumed about them."""

    def __init__(self) -> None:
        self.symbols: list[Symbol] = []
        self._checked: dict[Guard, bool] = {}

    def symbol(self, value: int) -> Symbol:
        self.symbols.append(Symbol(len(self.symbols), value, self))
        return self.symbols[-1]

    def assume(self, size: Index, relation: Relation) -> None:
        self._checked.setdefault(Guard(size, relation), False)

    def take_new(self) -> list[Guard]:
        """Returns the guards that no step of the program checks yet. The caller must check them."""
        new = [guard for guard, checked in self._checked.items() if not checked]
        self._checked.update(dict.fromkeys(new, True))
        return new


def _assume(size: Index, relation: Relation) -> None:
    guards = guards_of(size)
    assert guards and not varies(size), "only sizes can be guarded"
    guards.assume(size, relation)


def equal(a: Index, b: Index) -> bool:
    gap = a - b
    low, high = bounds(gap)
    answer = hint(gap) == 0
    if low <= 0 <= high and low != high:
        _assume(gap, "==" if answer else "!=")
    return answer


def less(a: Index, b: Index) -> bool:
    gap = a - b
    low, high = bounds(gap)
    answer = hint(gap) < 0
    if low < 0 <= high:
        _assume(gap, "<" if answer else ">=")
    return answer


def fixed(size: Index) -> int:
    """Returns a size as a number, and guards on it. Each other value of the size costs a compilation."""
    equal(size, hint(size))
    return hint(size)


def clamp(size: Index, low: Index, high: Index) -> Index:
    if less(size, low):
        return low
    return high if less(high, size) else size


def same_shape(a: Sequence[Index], b: Sequence[Index]) -> bool:
    return len(a) == len(b) and all(map(equal, a, b))


def show(shape: Sequence[Index]) -> str:
    """Format a shape for a message, with the sizes of the run being traced."""
    return str([hint(size) for size in shape])
