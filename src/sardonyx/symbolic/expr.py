"""The value of one element, as an expression. Constructors fold constants and keep shape arithmetic as sizes."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, Protocol, override

import numpy as np

from ..errors import InvalidGraph
from . import guards, index
from .dtypes import BOOL, F32, HALVES, I32, I64, is_float, is_integer, is_native
from .functions import BIT_FUNCTIONS, COMPARISONS, FLOAT_FUNCTIONS, FUNCTIONS, convert
from .index import Atom, Axis, Compound, GuardLog, Index, Poly
from .operators import Operators


class Source(Protocol):
    """What a load reads. It is a tensor before planning, and a buffer afterwards."""

    dtype: np.dtype

    def element(self, indices: tuple[Index, ...]) -> Expr | None:
        """Returns the element if it is known without reading memory."""


class Expr(Operators):
    """A node of an expression. Besides the names in `FUNCTIONS`, `op` is one of:

    const     `detail` is a 0-d array
    index     the int64 value of `indices[0]`
    negative  whether `indices[0] < 0`
    load      the element of the source `detail` at `indices`
    total     stands for a reduction's result in its epilogue
    cast, bitcast
    select    condition, then, otherwise: all three are evaluated
    branch    the same, but the side not taken touches no memory and raises no error
    check     value, condition: the run fails with the message `detail` unless the condition holds
    """

    def __init__(
        self,
        op: str,
        dtype: np.dtype,
        operands: tuple[Expr, ...] = (),
        indices: tuple[Index, ...] = (),
        detail: Any = None,
    ) -> None:
        self.op, self.dtype, self.operands, self.indices, self.detail = op, dtype, operands, indices, detail
        self.axes: frozenset[Axis] = frozenset()
        self.varies: bool = op in ("load", "total")
        self.guards: GuardLog | None = None
        self.depth: int = 1 + max([operand.depth for operand in operands], default=0)
        parts: list[Expr | Atom] = [*operands, *(atom for i in indices for atom in index.atoms_of(i))]
        for part in parts:
            self.axes |= part.axes
            self.varies |= part.varies
            self.guards = self.guards or part.guards

    @override
    def __repr__(self) -> str:
        if self.op == "const":
            return str(self.detail)
        if self.op == "load":
            return f"{self.detail}{list(self.indices)}"
        return f"{self.op}({', '.join(map(repr, self.operands + self.indices))})"

    @override
    def call(self, function: str, *operands: Any) -> Expr:
        return call(function, *operands)

    def cast(self, dtype: np.dtype) -> Expr:
        if dtype == self.dtype:
            return self
        if self.op == "const":
            with np.errstate(all="ignore"):
                return const(convert(self.detail, dtype), dtype)
        if self.op == "cast" and (self.dtype, dtype) == (I32, I64):
            size = _as_size(self.operands[0])
            if size is not None and guards.less(size, 2**31) and not guards.less(size, -(2**31)):
                return self.operands[0]
        if F32 not in (self.dtype, dtype) and (self.dtype in HALVES or dtype in HALVES):
            return self.cast(F32).cast(dtype)
        return Expr("cast", dtype, (self,))

    def bitcast(self, dtype: np.dtype) -> Expr:
        if self.op == "const":
            return const(self.detail.view(dtype), dtype)
        return self if dtype == self.dtype else Expr("bitcast", dtype, (self,))


class Computed(Atom):
    """An int64 expression that is used as an index or a size."""

    def __init__(self, expr: Expr, extent: Index | None) -> None:
        super().__init__()
        self.expr, self.extent, self.axes, self.varies, self.guards = expr, extent, expr.axes, expr.varies, expr.guards
        self.low, self.high = (-math.inf, math.inf) if extent is None else (0, max(index.bounds(extent)[1] - 1, 0))

    @override
    def __repr__(self) -> str:
        return f"[{self.expr}]"


def const(value: Any, dtype: np.dtype) -> Expr:
    with np.errstate(all="ignore"):
        return Expr("const", dtype, detail=np.asarray(value, dtype))


def from_index(i: Index, dtype: np.dtype = I64) -> Expr:
    """Convert an index or a size to a value."""
    if isinstance(i, Poly):
        return (i.expr if isinstance(i, Computed) and i.varies else Expr("index", I64, indices=(i,))).cast(dtype)
    return const((int(i) + 2**63) % 2**64 - 2**63, I64).cast(dtype)


def as_index(x: Expr, extent: Index | None = None) -> Index:
    """Convert an integer value to an index. The caller guarantees that it lies in `[0, extent)`."""
    x = x.cast(I64)
    if x.op == "const":
        return int(x.detail)
    return x.indices[0] if x.op == "index" else Computed(x, extent)


def load(source: Source, indices: Sequence[Index]) -> Expr:
    known = source.element(tuple(indices))
    return Expr("load", source.dtype, indices=tuple(indices), detail=source) if known is None else known


def below(a: Index, b: Index) -> Expr:
    """Returns the condition `a < b`, which is a constant if ranges decide it."""
    if index.surely_less(a, b):
        return const(True, BOOL)
    return const(False, BOOL) if index.surely_less(b, a + 1) else Expr("negative", BOOL, indices=(a - b,))


def within(indices: Sequence[Index], shape: Sequence[Index]) -> Expr:
    """Returns the condition that `indices` lie inside `shape`."""
    inside = const(True, BOOL)
    for i, extent in zip(indices, shape, strict=True):
        inside = inside & below(-1, i) & below(i, extent)
    return inside


def one_type(dtypes: set[np.dtype]) -> np.dtype:
    if len(dtypes) != 1:
        raise InvalidGraph(f"operands must have one type, not {' and '.join(sorted(map(str, dtypes)))}")
    return next(iter(dtypes))


def _lift(operands: Sequence[Any]) -> tuple[Expr, ...]:
    """Give plain numbers and sizes the type of the expressions beside them."""
    dtype = one_type({operand.dtype for operand in operands if isinstance(operand, Expr)})
    return tuple(x if isinstance(x, Expr) else _number(x, dtype) for x in operands)


def _number(x: Any, dtype: np.dtype) -> Expr:
    return from_index(x, dtype) if isinstance(x, Poly) else const(x, dtype)


def select(condition: Expr, then: Any, otherwise: Any, op: str = "select") -> Expr:
    then, otherwise = _lift((then, otherwise))
    if condition.dtype != BOOL:
        raise InvalidGraph(f"a condition must be bool, not {condition.dtype}")
    if condition.op == "const":
        return then if condition.detail else otherwise
    return Expr(op, then.dtype, (condition, then, otherwise))


def branch(condition: Expr, then: Any, otherwise: Any) -> Expr:
    """Returns a `select` whose sides may load out of range where they are not taken."""
    return select(condition, then, otherwise, "branch")


def check(value: Expr, condition: Expr, message: str) -> Expr:
    if condition.op == "const" and condition.detail:
        return value
    return Expr("check", value.dtype, (value, condition), detail=message)


def call(function: str, *arguments: Any) -> Expr:
    operands = _lift(arguments)
    dtype = operands[0].dtype
    if dtype in HALVES:
        result = call(function, *(operand.cast(F32) for operand in operands))
        return result if function in COMPARISONS else result.cast(dtype)
    if not _is_defined(function, dtype):
        raise InvalidGraph(f"{function} is not defined for {dtype}")
    result_type = BOOL if function in COMPARISONS else dtype
    if all(operand.op == "const" for operand in operands):
        with np.errstate(all="ignore"):
            return const(FUNCTIONS[function](*(operand.detail for operand in operands)), result_type)
    if dtype == BOOL and function in ("and", "or"):
        for known, other in operands, operands[::-1]:
            if known.op == "const":
                return other if bool(known.detail) == (function == "and") else known
    if dtype == I64 and (simpler := _size_arithmetic(function, operands)) is not None:
        return simpler
    return Expr(function, result_type, operands)


def _is_defined(function: str, dtype: np.dtype) -> bool:
    if function in FLOAT_FUNCTIONS:
        return is_float(dtype)
    if function in BIT_FUNCTIONS:
        return is_integer(dtype) or dtype == BOOL
    if dtype == BOOL:
        return function in (*COMPARISONS, "min", "max")
    return is_float(dtype) or is_integer(dtype) or not is_native(dtype)


def _as_size(x: Expr) -> Index | None:
    return as_index(x) if x.op in ("const", "index") and x.dtype == I64 and not x.varies else None


def _size_arithmetic(function: str, operands: tuple[Expr, ...]) -> Expr | None:
    a, b = _as_size(operands[0]), _as_size(operands[-1])
    if a is None or b is None:
        return None
    match function:
        case "add" | "sub" | "mul":
            return from_index(getattr(operator, function)(a, b))
        case "neg":
            return from_index(-a)
        case "min" | "max":
            return from_index(index.COMPOUNDS[function](a, b))
        case "div" | "rem" if guards.less(0, b) and not guards.less(a, 0):
            return from_index(a // b if function == "div" else a % b)
        case "less" | "less_equal":
            return below(a, b + (function == "less_equal"))
        case "equal":
            return below(a, b + 1) & below(b, a + 1)
    return None


def walk(*roots: Expr) -> Iterator[Expr]:
    """Yields each distinct node under `roots`, including those that compute indices."""
    seen: set[int] = set()
    pending: list[Expr | Atom] = list(reversed(roots))
    while pending:
        item = pending.pop()
        if id(item) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, Expr):
            yield item
            pending += reversed(item.operands)
            pending += (atom for i in item.indices for atom in index.atoms_of(i) if atom.varies)
        elif isinstance(item, Computed):
            pending.append(item.expr)
        elif isinstance(item, Compound):
            pending += (atom for i in (item.left, item.right) for atom in index.atoms_of(i) if atom.varies)


def loads(*roots: Expr) -> list[Expr]:
    return [node for node in walk(*roots) if node.op == "load"]
