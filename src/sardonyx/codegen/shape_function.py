"""The native function that checks a program's guards and derives its sizes, so that a new shape costs microseconds."""

from collections.abc import Callable, Iterable, Sequence
from typing import override

from ..llvm.builder import Function, Pointer
from ..llvm.elements import Elements
from ..llvm.task_function import TaskFunction
from ..llvm.values import Value
from ..processors.target import Target
from ..symbolic.dtypes import BOOL, F64, I64
from ..symbolic.expr import Computed
from ..symbolic.guards import Guard
from ..symbolic.index import Atom, Index, Symbol, terms_of
from ..tensors.tensor import MAX_BYTES


class _ShapeFunction(TaskFunction):
    """Computes the sizes that a kernel would take as arguments."""

    def __init__(self, target: Target) -> None:
        super().__init__(target, "sizes")
        del self.parameters[2:]
        self._sizes: dict[Atom, Value] = {}

    @override
    def atom(self, atom: Atom, resolve: Callable[[Atom], Value] | None = None) -> Value:
        if atom not in self._sizes:
            if isinstance(atom, Symbol):
                self._sizes[atom] = Pointer(self.parameters[0], I64, atom.number).load(invariant=True)
            else:
                self._sizes[atom] = (
                    Elements(self, {})(atom.expr) if isinstance(atom, Computed) else Function.atom(self, atom)
                )
        return self._sizes[atom]


def generate(guards: Sequence[Guard], derived: Sequence[Index], counts: Iterable[Index], target: Target) -> str:
    """Returns the IR of a function `(sizes, derived)`, which returns 0 if a guard fails or a count is too large."""
    k = _ShapeFunction(target)
    holds = k.const(True, BOOL)
    for size, relation in guards:
        value = k.index(size)
        holds &= {"==": value.equals(0), "!=": ~value.equals(0), "<": value < 0, ">=": value >= 0}[relation]
    for count in counts:
        estimate = k.const(0, F64)  # A float cannot wrap round.
        for monomial, factor in terms_of(count).items():
            term = k.const(factor, F64)
            for atom in monomial:
                term *= k.atom(atom).cast(F64)
            estimate += term
        holds &= estimate <= 4.0 * MAX_BYTES
    for position, size in enumerate(derived):
        Pointer(k.parameters[1], I64, position).store(k.index(size))
    return k.module("unnamed", holds.cast(I64))
