"""Decide which indices fit in 32 bits, which a GPU handles several times faster. Free sizes add a guard."""

import numpy as np

from ...symbolic import guards
from ...symbolic.dtypes import I32, I64
from ...symbolic.expr import Computed
from ...symbolic.index import Atom, Axis, Compound, Index, bounds, maximum, terms_of, varies

NARROW = 1 << 30  # This leaves room for the lanes past the end of a last block.


def fits(x: Index) -> bool:
    low, high = bounds(x)
    if low > -NARROW and high < NARROW:
        return True
    reach = _reach(x)
    return reach is not None and guards.less(reach, NARROW)


def index_type(x: Index) -> np.dtype:
    return I32 if fits(x) else I64


def _reach(x: Index) -> Index | None:
    """Returns a size that the magnitude of `x` never exceeds, or None if there is none."""
    total: Index = 0
    for monomial, factor in terms_of(x).items():
        term: Index = abs(factor)
        for atom in monomial:
            if (reach := _atom_reach(atom)) is None:
                return None
            term *= reach
        total += term
    return total


def _atom_reach(atom: Atom) -> Index | None:
    if not atom.varies:
        return atom if atom.low >= 0 else maximum(atom, -atom)
    if isinstance(atom, Axis | Computed):
        return atom.extent
    assert isinstance(atom, Compound)
    left, right = _reach(atom.left), _reach(atom.right)
    if atom.kind == "%" or (atom.kind == "min" and atom.low >= 0):
        return right
    if left is None or right is None:
        return None
    if atom.kind == "//":
        return left if varies(atom.right) else left // atom.right + 1
    return left + right
