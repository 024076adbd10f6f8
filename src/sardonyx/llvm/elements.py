"""Generate an expression for a vector of elements, choosing for each load the cheapest access that its index allows."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from ..plan.kernels import Store
from ..runtime.system.pages import CACHE_LINE
from ..symbolic.dtypes import BOOL, F32, I32, I64
from ..symbolic.expr import Computed, Expr, loads, walk
from ..symbolic.index import Atom, Axis, Index, atoms_of, minimum, stride
from ..symbolic.substitute import Substitution
from . import maths
from .builder import ONE, Lanes, Pointer, Variable
from .task_function import TaskFunction
from .values import Value, gather_lanes

_SHUFFLED_STRIDE = 4  # Up to this stride, loading the span and shuffling beats loading lane by lane.


class Elements:
    """Generates expressions for `lanes` elements along one axis from `position`. `total` is a reduction's result."""

    def __init__(
        self,
        k: TaskFunction,
        position: Mapping[Axis, Index],
        along: Axis | None = None,
        lanes: Lanes = ONE,
        total: Value | None = None,
    ) -> None:
        self._k, self._lanes, self._total = k, lanes, total
        self._lane = Axis(lanes.width)
        spread = {along: position[along] + self._lane} if along is not None and lanes.width > 1 else {}
        self._place = Substitution({**position, **spread})
        self._known: dict[Expr, Value] = {}

    def __call__(self, x: Expr) -> Value:
        """Returns the value of `x`, which is a scalar if it is the same in every lane."""
        return self._value(self._place(x))

    def provide(self, x: Expr, value: Value) -> None:
        self._known[self._place(x)] = value

    def prefetch(self, store: Store, count: int) -> None:
        """Prefetch the next `count` elements of the store's target, and of the large tensors that the store reads."""
        for node in loads(store.target[store.indices], store.value):
            if node.detail.storage.place != "constant" and len(node.axes) > 1 and len(loads(node)) == 1:
                first, _ = self._access(self._place(node))
                for element in range(count - 1, -1, -CACHE_LINE // node.dtype.itemsize):
                    (first + element).prefetch()

    def place(self, store: Store) -> Pointer:
        """Returns where `store` writes the first lane."""
        return self._access(self._place(store.target[store.indices]))[0]

    def store(self, store: Store) -> None:
        value = self(store.value).spread(self._lanes.width)
        pointer, step = self._access(self._place(store.target[store.indices]))
        if step == 1 or self._lanes.width == 1:
            pointer.store(value, self._lanes)
        elif step is not None and self._lanes.mask is None:
            for lane in range(self._lanes.width):
                (pointer + step * lane).store(value.lane(lane))
        else:
            self._scattered(pointer, step).store(value, self._masked())

    def _value(self, x: Expr) -> Value:
        if x not in self._known:
            self._known[x] = self._generate(x)
        return self._known[x]

    def _atom(self, atom: Atom) -> Value:
        if atom is self._lane:
            return self._k.ramp(self._lanes.width, I64)
        if isinstance(atom, Computed) and atom.varies:
            return self._value(atom.expr)
        return self._k.atom(atom, self._atom)

    def _generate(self, x: Expr) -> Value:
        k = self._k
        match x.op:
            case "const":
                return k.const(x.detail[()], x.dtype)
            case "total":
                assert self._total is not None
                return self._total
            case "index":
                return k.index(x.indices[0], self._atom)
            case "negative":
                return self._negative(x.indices[0])
            case "load":
                return self._load(x)
            case "branch":
                return self._branch(x)
            case "cast" if x.dtype == I32 and x.operands[0].op == "round" and x.operands[0].dtype == F32:
                return self._value(x.operands[0].operands[0]).nearest()
            case "div" if x.dtype == F32 and (inner := _one_plus(x.operands[1], "exp")) is not None:
                if x.operands[0].op == "const" and x.operands[0].detail == 1:
                    return maths.inverse_of_one_plus_exp(self._value(inner))
                return self._value(x.operands[0]) / maths.one_plus_exp(self._value(inner))
            case "add" if x.dtype == F32 and (inner := _one_plus(x, "erf")) is not None:  # This is the core of GELU.
                return maths.apply("normal_cdf", self._value(_times_root_two(inner))) * 2
            case "tanh" if x.dtype == F32 and (inner := _softplus_operand(x.operands[0])) is not None:
                return maths.tanh_of_softplus(self._value(inner))
        operands = [self._value(operand) for operand in x.operands]
        match x.op:
            case "select":
                return operands[0].choose(*operands[1:])
            case "cast":
                return operands[0].cast(x.dtype)
            case "bitcast":
                return operands[0].bitcast(x.dtype)
            case "check":
                with k.when(self._restricted(~operands[1]).any()):
                    k.fail(x.detail)
                return operands[0]
        return maths.apply(x.op, *operands)

    def _restricted(self, condition: Value) -> Value:
        return condition if self._lanes.mask is None else condition & self._lanes.mask

    def _negative(self, x: Index) -> Value:
        step = stride(x, self._lane)
        if isinstance(step, int) and 0 < abs(step) < 1 << 16:  # Lanes of 32 bits suffice once far values are clamped.
            first = self._k.index(x - self._lane * step, self._atom)
            return self._k.ramp(self._lanes.width, I32, step) < -first.max(-(1 << 30)).min(1 << 30).cast(I32)
        return self._k.index(x, self._atom) < 0

    def _side(self, lanes: Lanes) -> Elements:
        side = Elements(self._k, {}, lanes=lanes, total=self._total)
        side._lane, side._known = self._lane, dict(self._known)
        return side

    def _branch(self, x: Expr) -> Value:
        taken, width = self._value(x.operands[0]), self._lanes.width
        sides = list(zip((taken, ~taken), x.operands[1:], strict=True))
        if taken.width > 1:
            values = [self._side(Lanes(width, self._restricted(mask)))._value(side) for mask, side in sides]
            return taken.choose(*values)
        is_vector = self._lane in x.axes or any(node.op == "total" for node in walk(x))
        result = Variable(self._k.zeros(x.dtype, width if is_vector else 1))
        for condition, side in sides:
            with self._k.when(condition):
                result.set(self._side(self._lanes)._value(side))
        return result.get()

    def _access(self, x: Expr) -> tuple[Pointer, Index | None]:
        """Returns the first lane's pointer and the stride of the lanes, or else a vector of pointers and None."""
        pointer = self._k.pointer(x.detail, x.indices)
        step = stride(pointer.offset, self._lane)
        if step is not None:
            pointer = replace(pointer, offset=pointer.offset - self._lane * step)
        if step is not None and all(atom.is_static or not atom.varies for atom in atoms_of(pointer.offset)):
            return pointer, step
        return Pointer(pointer.address(self._atom), pointer.dtype), step

    def _scattered(self, pointer: Pointer, step: Index | None) -> Pointer:
        return pointer if step is None else Pointer((pointer + self._lane * step).address(self._atom), pointer.dtype)

    def _masked(self) -> Lanes:
        width, mask = self._lanes.width, self._lanes.mask
        return Lanes(width, self._k.const(True, BOOL, width) if mask is None else mask)

    def _load(self, x: Expr) -> Value:
        lanes = self._lanes
        if lanes.mask is None and _is_quick_gather(x, self._lane):
            return gather_lanes([self._value(Substitution({self._lane: lane})(x)) for lane in range(lanes.width)])
        pointer, step = self._access(x)
        invariant = x.detail.storage not in self._k.changing
        if step == 0 or (step is None and pointer.base.width == 1):
            if lanes.mask is not None:  # With no lane in use, the index may be out of range.
                pointer = self._k.pointer_or(lanes.mask.any(), pointer, Pointer(self._k.parameters[1], x.dtype))
            return pointer.load(invariant=invariant)
        if step == 1:
            return pointer.load(lanes, invariant)
        if step is None or lanes.mask is not None:
            return self._scattered(pointer, step).load(self._masked())
        if step == 2:  # The second vector overlaps the first, so that it ends at the last element.
            first, second = ((pointer + start).load(lanes, invariant) for start in (0, lanes.width - 1))
            return first.shuffle([2 * lane + (2 * lane >= lanes.width) for lane in range(lanes.width)], second)
        if isinstance(step, int) and abs(step) <= _SHUFFLED_STRIDE:
            offsets = [lane * step for lane in range(lanes.width)]
            span = (pointer + min(offsets)).load(Lanes(max(offsets) - min(offsets) + 1), invariant)
            return span.shuffle([offset - min(offsets) for offset in offsets])
        return gather_lanes([(pointer + step * lane).load(invariant=invariant) for lane in range(lanes.width)])


def _is_quick_gather(x: Expr, lane: Axis) -> bool:
    """Returns whether a gather's indices are cheaper to compute one by one than to extract from a vector."""
    if lane not in x.axes or stride(x.detail.address(x.indices), lane) is not None:
        return False
    nodes = [node for node in walk(x) if node.op == "total" or lane in node.axes]
    return len(nodes) <= 4 and all(node.op in ("load", "cast", "add", "min", "max") for node in nodes)


def _one_plus(x: Expr, function: str) -> Expr | None:
    """Returns `a` if `x` is `1 + function(a)`."""
    if x.op == "add":
        one, other = sorted(x.operands, key=lambda operand: operand.op != "const")
        if one.op == "const" and one.detail == 1 and other.op == function:
            return other.operands[0]
    return None


def _times_root_two(x: Expr) -> Expr:
    if x.op in ("div", "mul") and x.operands[1].op == "const":
        factor = float(x.operands[1].detail)
        if abs(factor - 2 ** (0.5 if x.op == "div" else -0.5)) < 1e-7:
            return x.operands[0]
    return x * 2**0.5


def _softplus_operand(x: Expr) -> Expr | None:
    """Returns `a` if `x` is `softplus(a)` or `log(exp(a) + 1)`."""
    if x.op == "softplus":
        return x.operands[0]
    return _one_plus(x.operands[0], "exp") if x.op == "log" else None


def interleaved(k: TaskFunction, count: int) -> Iterator[tuple[Index, Lanes]]:
    """Cover `count` elements several vectors at a time, to hide latency. The last step may repeat elements."""
    lanes = k.target.lanes
    width = min((min(n * lanes, count) for n in (4, 5, 6, 3)), key=lambda width: -(-count // width) * (width + lanes))
    for start in k.loop(0, count, width):
        yield start if count % width == 0 else k.let(minimum(start, count - width), count - width + 1), Lanes(width)


def cost(*expressions: Expr) -> int:
    """Estimate how many instructions the expressions take for one vector."""
    return sum(20 if maths.is_costly(node.op) else node.op not in ("const", "total") for node in walk(*expressions))
