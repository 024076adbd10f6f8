"""Rebuild expressions with atoms or nodes replaced, simplifying on the way."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from . import guards
from .evaluate import hinted_value
from .expr import Computed, Expr, as_index, below, call, check, from_index, load, select
from .index import COMPOUNDS, Atom, Compound, Index, Poly, atoms_of, product, terms_of, varies

type Loader = Callable[[Any, Sequence[Index]], Expr]


class Substitution:
    """Replaces `atoms` and `nodes`, passes each load through `loader`, and prefixes error messages with `origin`."""

    def __init__(
        self,
        atoms: Mapping[Any, Index],
        loader: Loader = load,
        nodes: Mapping[Expr, Expr] | None = None,
        origin: str = "",
    ) -> None:
        self._atoms: dict[Atom, Index] = dict(atoms)
        self._nodes: dict[Expr, Expr] = dict(nodes or {})
        self._loader, self._origin = loader, origin

    def __call__(self, x: Expr) -> Expr:
        if x not in self._nodes:
            self._nodes[x] = self._rebuild(x) if x.varies else x
        return self._nodes[x]

    def index(self, x: Index) -> Index:
        if isinstance(x, Atom):
            return self._atom(x)
        if not isinstance(x, Poly) or all(self._atom(atom) is atom for atom in atoms_of(x)):
            return x
        return sum(product(map(self._atom, monomial)) * factor for monomial, factor in terms_of(x).items())

    def _atom(self, atom: Atom) -> Index:
        if atom not in self._atoms:
            result: Index = atom
            if atom.varies and isinstance(atom, Compound):
                result = COMPOUNDS[atom.kind](self.index(atom.left), self.index(atom.right))
            elif atom.varies and isinstance(atom, Computed):
                value = self(atom.expr)
                result = as_index(value, atom.extent) if value.varies else as_size(value)
            self._atoms[atom] = result
        return self._atoms[atom]

    def _rebuild(self, x: Expr) -> Expr:
        match x.op:
            case "total":
                return x
            case "load":
                return self._loader(x.detail, [self.index(i) for i in x.indices])
            case "index":
                return from_index(self.index(x.indices[0]))
            case "negative":
                return below(self.index(x.indices[0]), 0)
            case "select" | "branch":
                condition = self(x.operands[0])
                if condition.op == "const":
                    return self(x.operands[1 if condition.detail else 2])
                return select(condition, self(x.operands[1]), self(x.operands[2]), x.op)
            case "check":
                message = f"{self._origin}: {x.detail}" if self._origin else x.detail
                return check(self(x.operands[0]), self(x.operands[1]), message)
            case "cast":
                return self(x.operands[0]).cast(x.dtype)
            case "bitcast":
                return self(x.operands[0]).bitcast(x.dtype)
        return call(x.op, *map(self, x.operands))


def as_size(x: Expr) -> Index:
    """Convert an integer that is computed from sizes alone, such as `floor(height * 1.5)`, to a size."""
    size = as_index(x)
    if isinstance(size, Computed) and size.expr.op != "index" and size.low < 0 and not varies(size):
        size.hint = int(hinted_value(size.expr))
        if size.guards and not guards.less(size, 0):
            size.low = 0
    return size
