"""Evaluates expressions with NumPy, for whole tensors at once. Generated code must give the same results."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..errors import InvalidArgument
from .expr import Computed, Expr
from .functions import FUNCTIONS, convert
from .index import Atom, Axis, Compound, Index, Symbol, atoms_of, flatten, hint, hinted_stride, terms_of

_COMPOUNDS: dict[str, np.ufunc] = {"//": np.floor_divide, "%": np.mod, "min": np.minimum, "max": np.maximum}


class Grid:
    """Evaluates over every point of `axes`. A result has size 1 along each axis that it does not depend on.

    `read` gives the array behind a load. Checks fail only at points that are `active`, which a branch narrows.
    """

    def __init__(
        self, axes: Sequence[Axis], read: Callable[[Any], np.ndarray] | None = None, active: Any = True
    ) -> None:
        self._axes, self._read, self._active = axes, read, active
        self._known: dict[Expr | Atom, Any] = {}

    def value(self, x: Expr) -> np.ndarray:
        if x not in self._known:
            with np.errstate(all="ignore"):
                self._known[x] = np.asarray(self._compute(x), x.dtype)
        return self._known[x]

    def index(self, x: Index) -> Any:
        return sum(math.prod(map(self._atom, monomial)) * factor for monomial, factor in terms_of(x).items())

    def _atom(self, atom: Atom) -> Any:
        if atom not in self._known:
            if isinstance(atom, Axis):
                shape = [-1 if axis is atom else 1 for axis in self._axes]
                self._known[atom] = np.arange(hint(atom.extent)).reshape(shape)
            elif isinstance(atom, Computed):
                self._known[atom] = self.value(atom.expr)
            elif isinstance(atom, Compound):
                self._known[atom] = _COMPOUNDS[atom.kind](self.index(atom.left), self.index(atom.right))
            else:
                assert isinstance(atom, Symbol)
                self._known[atom] = atom.hint
        return self._known[atom]

    def _compute(self, x: Expr) -> Any:
        match x.op:
            case "const":
                return x.detail
            case "index":
                return self.index(x.indices[0])
            case "negative":
                return self.index(x.indices[0]) < 0
            case "load":
                return self._load(x)
            case "branch":
                taken = self.value(x.operands[0])
                then, otherwise = (Grid(self._axes, self._read, self._active & side) for side in (taken, ~taken))
                return np.where(taken, then.value(x.operands[1]), otherwise.value(x.operands[2]))
        operands = [self.value(operand) for operand in x.operands]
        match x.op:
            case "select":
                return np.where(*operands)
            case "cast":
                return convert(operands[0], x.dtype)
            case "bitcast":
                return operands[0].view(x.dtype)
            case "check":
                if np.any(self._active & ~operands[1]):
                    raise InvalidArgument(x.detail)
                return operands[0]
        return FUNCTIONS[x.op](*operands)

    def _load(self, x: Expr) -> Any:
        assert self._read
        array = self._read(x.detail)
        if array.size == 0:
            return np.zeros((), array.dtype)
        if self._active is True:
            offset = flatten(x.indices, array.strides)
            if all(isinstance(atom, Axis) for atom in atoms_of(offset)):  # An affine load needs no copy.
                corner: Any = (*(slice(i, i + 1) for i in self._origin(x.indices)), ...)
                first = array[corner]
                steps = [hinted_stride(offset, axis) for axis in self._axes]
                shape = [hint(axis.extent) if step else 1 for axis, step in zip(self._axes, steps, strict=True)]
                raw = first if array.dtype.kind in "biucOUS" else first.view(f"u{array.itemsize}")
                return np.lib.stride_tricks.as_strided(raw, shape, steps, writeable=False).view(array.dtype)
        return array[tuple(np.clip(self.index(i), 0, n - 1) for i, n in zip(x.indices, array.shape, strict=True))]

    def _origin(self, indices: Sequence[Index]) -> list[int]:
        corner = Grid(self._axes, self._read)
        corner._known.update(dict.fromkeys(self._axes, 0))
        return [int(np.ravel(corner.index(i))[0]) for i in indices]


def hinted_value(x: Expr) -> np.ndarray:
    """Returns the value that an expression of sizes has in the run being traced."""
    return Grid(()).value(x)
