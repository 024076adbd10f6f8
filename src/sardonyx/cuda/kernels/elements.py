"""Generate an expression for a tile of elements."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from ...plan.kernels import Store
from ...symbolic.dtypes import BOOL, F16, F32, I64, U8
from ...symbolic.expr import Expr
from ...symbolic.functions import FUNCTIONS
from ...symbolic.index import Axis, Index, unflatten
from ...symbolic.substitute import Substitution
from . import maths
from .ranges import index_type
from .source import Failure, Function, NoDeviceForm

type Position = dict[Axis, Index]


def spread(flat: Index, axes: Sequence[Axis]) -> Position:
    """Returns the point of `axes` that has the number `flat` in row-major order."""
    return dict(zip(axes, unflatten(flat, [axis.extent for axis in axes]), strict=True))


class Elements:
    """Generates expressions with their axes bound to `position`, whose indices may differ between lanes.

    `totals` has the value of each `total` node, by its `detail`. Lanes that fail `condition` touch no memory.
    """

    def __init__(
        self,
        k: Function,
        position: Mapping[Axis, Index],
        totals: Mapping[Any, str] | None = None,
        condition: str | None = None,
    ) -> None:
        self._k, self._totals, self._condition = k, totals or {}, condition
        self._place = Substitution(position)
        self._known: dict[Expr, str] = {}

    def __call__(self, x: Expr) -> str:
        return self._value(self._place(x))

    def store(self, store: Store, lanes: Iterable[Axis], after_reading: bool = False) -> None:
        """With `after_reading`, the store waits until every thread has read the target."""
        k, storage, value = self._k, store.target.storage, self(store.value)
        pointer = self._pointer(self._place(store.target[store.indices]))
        k.in_scope["stored", pointer] = value
        if after_reading:
            k.barrier(storage)
        if store.value.dtype == BOOL:
            value = k.let(maths.cast(value, BOOL, U8))
        elif storage in k.halves:
            value = k.let(maths.cast(value, F32, F16))
        mask = k.mask(lanes)
        k.store(storage, self._covering(pointer, value, mask), value, mask)

    def _covering(self, pointer: str, *others: str | None) -> str:
        """Triton broadcasts a mask and a value to a pointer's shape, but not the other way."""
        k = self._k
        for other in filter(None, others):
            if not k.spans(other) <= k.spans(pointer):
                pointer = k.let(f"{pointer} + tl.full({other}.shape, 0, tl.int32)")
        return pointer

    def _value(self, x: Expr) -> str:
        if x not in self._known:
            self._known[x] = self._k.let(self._generate(x))
        return self._known[x]

    def _generate(self, x: Expr) -> str:
        k = self._k
        match x.op:
            case "const":
                return maths.literal(x.detail, x.dtype)
            case "total":
                return self._totals[x.detail]
            case "index":
                return k.index(x.indices[0], I64, self._value)
            case "negative":
                return f"{k.exact(x.indices[0], self._value)} < 0"
            case "load":
                return self._load(x)
            case "branch":
                taken = self._value(x.operands[0])
                then, otherwise = self._side(taken), self._side(k.let(f"~{taken}"))
                return f"tl.where({taken}, {then._value(x.operands[1])}, {otherwise._value(x.operands[2])})"
        operands = [self._value(operand) for operand in x.operands]
        match x.op:
            case "select":
                return f"tl.where({', '.join(operands)})"
            case "cast":
                return maths.cast(operands[0], x.operands[0].dtype, x.dtype)
            case "bitcast":
                return maths.bitcast(operands[0], x.operands[0].dtype, x.dtype)
            case "check":
                self._fail(x.detail, k.let(f"~{operands[1]}"))
                return operands[0]
        if x.op not in FUNCTIONS:
            raise NoDeviceForm
        return maths.apply(x.op, x.operands[0].dtype, *operands)

    def _restricted(self, condition: str) -> str:
        return self._k.let(f"{self._condition} & {condition}") if self._condition else condition

    def _side(self, condition: str) -> Elements:
        side = Elements(self._k, {}, self._totals, self._restricted(condition))
        side._known = dict(self._known)
        return side

    def _fail(self, message: str, condition: str) -> None:
        """Report an error where `condition` holds. The plan's first check has the greatest code, so it wins."""
        k = self._k
        mask = k.mask((), self._restricted(condition))
        pointer = self._covering(k.parameter(Failure(None)), mask)
        k.emit(f'tl.atomic_max({pointer}, {k.parameter(Failure(message))}.to(tl.int32), {mask}, sem="relaxed")')

    def _pointer(self, x: Expr) -> str:
        k, storage = self._k, x.detail.storage
        offset = k.index(x.detail.address(x.indices), index_type(storage.size), self._value)
        return k.let(f"{k.parameter(storage)} + {offset}")

    def _load(self, x: Expr) -> str:
        """Masked lanes read zero. A value that this program has just stored is reused."""
        k, storage, pointer = self._k, x.detail.storage, self._pointer(x)
        if ("stored", pointer) in k.in_scope:
            return str(k.in_scope["stored", pointer])
        k.loaded.add(storage)
        mask = k.mask(k.spans(pointer), self._condition)
        value = k.let(f"tl.load({self._covering(pointer, mask)}, {mask}, 0)" if mask else f"tl.load({pointer})")
        if x.dtype == BOOL:
            return maths.cast(value, U8, BOOL)
        return maths.cast(value, F16, F32) if storage in k.halves else value

    def operand(self, x: Expr, lanes: Collection[Axis], shape: Sequence[int]) -> str:
        """Generate a whole tile for a product, with zeros past the ends of its `lanes`."""
        k, x = self._k, self._place(x)
        elements = self
        if x.op == "branch" and x.operands[2].op == "const" and x.operands[2].detail == 0:
            elements, x = self._side(self._value(x.operands[0])), x.operands[1]
        value, mask = elements._value(x), k.mask(lanes, elements._condition)
        # Triton pipelines a load that goes straight to a product, so one that is already masked is left alone.
        if mask and not (x.op == "load" and k.spans(value) >= set(lanes) and x.detail.storage not in k.written):
            value = k.let(f"tl.where({mask}, {value}, {maths.literal(0, x.dtype)})")
        return value if k.spans(value) >= set(lanes) else k.let(f"tl.broadcast_to({value}, {list(shape)})", lanes)
