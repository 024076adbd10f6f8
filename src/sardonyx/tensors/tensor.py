"""Tensors as operators see them: a shape, and a function from index to value. Planning decides what is computed."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, override

import numpy as np

from ..errors import InvalidArgument, require
from ..runtime.system.mapping import stowed
from ..runtime.system.resources import require_memory
from ..symbolic import expr, guards
from ..symbolic.dtypes import BOOL, F32, HALVES, I64, computed_as, extremes, is_integer, is_native
from ..symbolic.evaluate import Grid, hinted_value
from ..symbolic.expr import Expr, const, from_index, load, loads
from ..symbolic.functions import FUNCTIONS
from ..symbolic.index import Axis, Index, Poly, dense_strides, flatten, hint, product
from ..symbolic.operators import Operators
from ..symbolic.substitute import Substitution, as_size

type Shape = tuple[Index, ...]

MAX_RANK = 32
MAX_BYTES = 1 << 40
_TABLE_SIZE = 64  # A tensor this small that depends on sizes alone is tracked element by element.
_FOLD_WORK = 1 << 16  # Folding may evaluate this many terms beyond a few passes over its operands.
_serials = itertools.count()


class NeedsValue(Exception):
    """An operator asked for contents that only the run knows. The tracer supplies them and calls it again."""

    def __init__(self, tensor: Tensor, as_sizes: bool) -> None:
        self.tensor, self.as_sizes = tensor, as_sizes


class Encoded(Protocol):
    """A compact form of a tensor, such as quantised codes, that some operators can use without decoding it."""

    def real(self) -> Tensor: ...


class Tensor(Operators):
    """An array that is not computed yet. Indexing it gives an element's expression, and arithmetic broadcasts."""

    sources: tuple[Tensor, ...] = ()
    is_constant = False  # A constant tensor depends on no input and no free size.
    origin = ""  # This names the node that made it, for messages and profiles.
    unrounded: Tensor | None = None  # This 16-bit tensor was rounded from that float32 one.
    unpadded: tuple[Tensor, Shape] | None = None  # This is that tensor padded with zeros, so many of them in front.
    unreshaped: Tensor | None = None  # This is a reshape of that tensor.
    centring: Callable[[Tensor, Shape], Tensor | None] | None = None  # A mean can subtract itself from its source.
    encoded: Encoded | None = None  # This tensor was decoded from that form.
    slot: int | None = None  # A tensor from outside the current segment lies in this slot of the run.

    def __init__(self, shape: Iterable[Index], dtype: np.dtype) -> None:
        self.shape: Shape = tuple(size if isinstance(size, Poly) else int(size) for size in shape)
        self.dtype, self.serial = dtype, next(_serials)
        require(self.rank <= MAX_RANK, f"a tensor of rank {self.rank} is past the limit of {MAX_RANK}")
        if any(guards.less(size, 0) for size in self.shape):
            raise InvalidArgument(f"the shape {guards.show(self.shape)} has a negative size")
        if math.prod(max(hint(size), 1) for size in self.shape) * dtype.itemsize > MAX_BYTES:
            raise InvalidArgument(f"a tensor of shape {guards.show(self.shape)} is past the limit of {MAX_BYTES} bytes")

    @override
    def __repr__(self) -> str:
        return f"t{self.serial}"

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Index:
        return product(self.shape)

    def __getitem__(self, indices: Index | Sequence[Index]) -> Expr:
        indices = indices if isinstance(indices, Sequence) else (indices,)
        assert len(indices) == self.rank, "one index for each axis"
        return load(self, [0 if size == 1 else i for i, size in zip(indices, self.shape, strict=True)])

    def broadcast_at(self, indices: Sequence[Index]) -> Expr:
        """Returns the element that broadcasting puts at `indices` of a larger tensor. See `broadcastable`."""
        return self[indices[len(indices) - self.rank :]]

    def element(self, indices: tuple[Index, ...]) -> Expr | None:
        return const(np.zeros((), self.dtype), self.dtype) if 0 in self.shape else None

    @override
    def call(self, function: str, *operands: Any) -> Tensor:
        return elementwise(lambda *values: expr.call(function, *values), *operands)

    def cast(self, dtype: np.dtype) -> Tensor:
        return self if dtype == self.dtype else tabulate(self.shape, lambda *i: self[i].cast(dtype))

    def widened(self) -> Tensor:
        """Returns a 16-bit float as float32. As in ONNX Runtime, a chain of operators rounds only at its end."""
        if self.dtype not in HALVES:
            return self
        return self.cast(F32) if self.unrounded is None else self.unrounded

    def rounded(self) -> Tensor:
        """Returns the same elements with their rounding made final, so that `widened` cannot undo it."""
        return self if self.unrounded is None else tabulate(self.shape, lambda *i: self[i])

    def narrowed(self, half: np.dtype) -> Tensor:
        """Round a float32 tensor to 16 bits, but remember it for the next call of `widened`."""
        if self.dtype != F32:
            return self
        result = self.cast(half)
        result.unrounded = None if self.is_constant else self
        return result

    def value(self) -> np.ndarray:
        """Returns contents that decide a program's structure, such as axes. Each new value costs a compilation."""
        if self.is_constant:
            return compute(self)
        if isinstance(self, Table) and is_integer(self.dtype):
            return np.array([guards.fixed(size) for size in self.sizes()], self.dtype).reshape(self.elements.shape)
        raise NeedsValue(self, as_sizes=False)

    def sizes(self) -> list[Index]:
        """Returns the integer contents as sizes, which may differ from run to run at no cost."""
        require(is_integer(self.dtype), f"sizes must be integers, not {self.dtype}")
        if self.is_constant:
            return compute(self).ravel().tolist()
        if isinstance(self, Table):
            return [as_size(element) for element in self.elements.flat]
        raise NeedsValue(self, as_sizes=True)


class Input(Tensor):
    """An array that the run supplies: a graph input or a host call's result."""

    def __init__(self, shape: Iterable[Index], dtype: np.dtype, slot: int) -> None:
        super().__init__(shape, dtype)
        self.slot = slot


class Constant(Tensor):
    is_constant = True

    def __init__(self, array: Any, dtype: np.dtype | None = None) -> None:
        self.array = stowed(np.asarray(array, dtype))
        super().__init__(self.array.shape, self.array.dtype)

    @override
    def element(self, indices: tuple[Index, ...]) -> Expr | None:
        if _is_position(indices, self.shape):
            return const(self.array[tuple(map(hint, indices))], self.dtype)
        return super().element(indices)


class Map(Tensor):
    """The element at `axes` is `body`."""

    over: tuple[Axis, ...] = ()  # These are the reduction axes, which only a `Reduce` has.

    def __init__(self, axes: Sequence[Axis], body: Expr, *more: Expr) -> None:
        super().__init__((axis.extent for axis in axes), body.dtype)
        self.axes, self.body = tuple(axes), body
        self.loads = loads(body, *more)
        self.sources = tuple(dict.fromkeys(node.detail for node in self.loads))
        static = all(isinstance(size, int) for size in self.shape) and not any(x.guards for x in (body, *more))
        self.is_constant = static and all(source.is_constant for source in self.sources)

    @property
    def all_axes(self) -> tuple[Axis, ...]:
        return (*self.axes, *self.over)

    @functools.cached_property
    def indexing(self) -> set[Expr]:
        """The loads whose values are used as indices."""
        return set(loads(*(expr.Expr("index", I64, indices=x.indices) for x in expr.walk(self.body) if x.indices)))


class Table(Map):
    """A small tensor whose elements are expressions of sizes. The graph's shape arithmetic works on these."""

    def __init__(self, elements: np.ndarray) -> None:
        self.elements = elements
        axes = [Axis(size) for size in elements.shape]
        position = flatten(axes, dense_strides(elements.shape))
        parts = [lambda _, element=element: element for element in elements.flat]
        super().__init__(axes, piecewise(position, range(elements.size), parts))

    @override
    def element(self, indices: tuple[Index, ...]) -> Expr | None:
        return self.elements.item(*map(hint, indices)) if _is_position(indices, self.shape) else None


@dataclass(frozen=True)
class Pattern:
    """Marks a reduction of `x` as one that has a kernel of its own. The kinds are in `contraction`."""

    x: Tensor


class Reduce(Map):
    """The element at `axes` is `start` combined with `body` at every point of `over`."""

    def __init__(
        self, axes: Sequence[Axis], over: Sequence[Axis], combine: str, start: Expr, body: Expr, pattern: Pattern | None
    ) -> None:
        super().__init__(axes, body, start)
        self.over, self.combine, self.start, self.pattern = tuple(over), combine, start, pattern
        self.is_constant &= all(isinstance(axis.extent, int) for axis in over)


def _is_position(indices: Sequence[Index], shape: Shape) -> bool:
    return all(isinstance(i, int) and 0 <= i < hint(size) for i, size in zip(indices, shape, strict=True))


def piecewise(position: Index, starts: Sequence[Index], parts: Sequence[Callable[[Index], Expr]]) -> Expr:
    """Select the last of `parts` whose start is not past `position`, called with the distance from that start."""
    if len(parts) == 1:
        return parts[0](position - starts[0])
    half = len(parts) // 2
    before, after = piecewise(position, starts[:half], parts[:half]), piecewise(position, starts[half:], parts[half:])
    return expr.branch(expr.below(position, starts[half]), before, after)


def points(axes: Sequence[Axis]) -> list[Index]:
    """Returns the axes as indices, with 0 for each axis of extent 1."""
    return [0 if axis.extent == 1 else axis for axis in axes]


def tabulate(shape: Iterable[Index], element: Callable[..., Expr]) -> Tensor:
    """Returns the tensor whose element at `indices` is `element(*indices)`."""
    axes = [Axis(size) for size in shape]
    return _folded(Map(axes, element(*points(axes))))


def reduce(
    shape: Iterable[Index],
    extents: Iterable[Index],
    combine: str,
    term: Callable[[list[Index], list[Index]], Expr],
    start: Callable[[list[Index]], Expr] | None = None,
    pattern: Pattern | None = None,
) -> Tensor:
    """Returns the tensor whose element `i` combines `term(i, r)` over all `r` in `extents` by add, mul, min or max."""
    axes, over = [Axis(size) for size in shape], [Axis(size) for size in extents]
    body = term(points(axes), points(over))
    dtype = body.dtype
    wide = computed_as(dtype)
    first = identity(combine, wide) if start is None else start(points(axes)).cast(wide)
    if any(axis.extent == 0 for axis in over):
        return _folded(Map(axes, first.cast(dtype)))
    return _folded(Reduce(axes, over, combine, first, body.cast(wide), pattern)).cast(dtype)


def identity(combine: str, dtype: np.dtype) -> Expr:
    least, greatest = extremes(dtype)
    return const({"add": 0, "mul": 1, "max": least, "min": greatest}[combine], dtype)


def from_sizes(sizes: Sequence[Index], shape: Sequence[int] | None = None) -> Tensor:
    """Returns an int64 tensor that holds `sizes`."""
    return _table([from_index(size) for size in sizes], (len(sizes),) if shape is None else shape, I64)


def _table(elements: Sequence[Expr], shape: Sequence[int], dtype: np.dtype) -> Tensor:
    if not any(element.guards for element in elements):
        return Constant(np.array([hinted_value(element) for element in elements], dtype).reshape(shape))
    return Table(np.fromiter(elements, object).reshape(shape))


def _folded(tensor: Map) -> Tensor:
    """Fold a tensor that is constant and cheap into a `Constant`, and a small one made of sizes into a `Table`."""
    shape = [hint(size) for size in tensor.shape]
    if tensor.size == 0 and all(isinstance(size, int) for size in tensor.shape):
        return Constant(np.empty(shape, tensor.dtype))
    if tensor.is_constant:
        operands = sum(source.array.size for source in tensor.sources if isinstance(source, Constant))
        native = all(is_native(part.dtype) for part in (tensor, *tensor.sources))
        if work(tensor) <= 4 * operands + _FOLD_WORK or not native:
            return Constant(compute(tensor))
        # NumPy would build the whole grid of terms, where generated code only loops over it.
        tensor.is_constant = not isinstance(tensor, Reduce)
        return tensor
    is_small = all(isinstance(axis.extent, int) for axis in tensor.all_axes) and work(tensor) <= _TABLE_SIZE
    if not is_small or not all(isinstance(source, Constant | Table) for source in tensor.sources):
        return tensor

    def element(position: tuple[int, ...]) -> Expr:
        at = dict(zip(tensor.axes, position, strict=True))
        if not isinstance(tensor, Reduce):
            return Substitution(at)(tensor.body)
        total = Substitution(at)(tensor.start)
        for step in np.ndindex(*(hint(axis.extent) for axis in tensor.over)):
            term = Substitution(at | dict(zip(tensor.over, step, strict=True)))(tensor.body)
            total = total.apply(tensor.combine, term)
        return total

    elements = [element(position) for position in np.ndindex(*shape)]
    if any(node.varies or node.op == "check" for node in expr.walk(*elements)):
        return tensor
    return _table(elements, shape, tensor.dtype)


def work(tensor: Map) -> int:
    """Returns how many times the tensor's body is evaluated at the hinted sizes."""
    return math.prod(hint(axis.extent) for axis in tensor.all_axes)


def compute(tensor: Tensor) -> np.ndarray:
    """Evaluate a tensor that `is_constant` with NumPy."""
    arrays: dict[Tensor, np.ndarray] = {}
    for part in ancestry([tensor]):
        if isinstance(part, Constant):
            arrays[part] = part.array
            continue
        assert isinstance(part, Map)
        axes = part.all_axes
        if part.body.op not in ("const", "load"):
            require_memory(8 * work(part))
        values = np.broadcast_to(Grid(axes, arrays.__getitem__).value(part.body), [hint(axis.extent) for axis in axes])
        if isinstance(part, Reduce):
            combine: Any = FUNCTIONS[part.combine]
            with np.errstate(all="ignore"):
                totals = combine.reduce(values, axis=tuple(range(part.rank, len(axes))), dtype=part.dtype)
                values = np.asarray(combine(Grid(part.axes, arrays.__getitem__).value(part.start), totals))
        arrays[part] = values
    return arrays[tensor]


def ancestry(roots: Iterable[Tensor], stop: Callable[[Tensor], bool] = lambda _: False) -> list[Tensor]:
    """Returns `roots` and all that they depend on, sources first. It includes `stop` tensors but not their sources."""
    found, pending = set(), list(roots)
    while pending:
        tensor = pending.pop()
        if tensor not in found:
            found.add(tensor)
            if not stop(tensor):
                pending += tensor.sources
    return sorted(found, key=lambda tensor: tensor.serial)


def _broadcasts_to(size: Index, full: Index) -> bool:
    """Returns whether `size` is `full` or 1, and guards on whichever it is in the run being traced."""
    return guards.equal(size, full if hint(size) == hint(full) else 1)


def broadcast_shapes(*shapes: Sequence[Index]) -> Shape:
    result: list[Index] = []
    for sizes in itertools.zip_longest(*(reversed(shape) for shape in shapes), fillvalue=1):
        free = list(dict.fromkeys(size for size in sizes if size != 1)) or [1]
        common = max(free, key=lambda size: (hint(size) != 1, isinstance(size, int)))
        if not all(_broadcasts_to(size, common) for size in free):
            raise InvalidArgument(f"the shapes {' and '.join(map(guards.show, shapes))} do not broadcast")
        result.append(common)
    return tuple(reversed(result))


def broadcastable(x: Tensor, shape: Sequence[Index]) -> Tensor:
    """Check that `x` broadcasts to `shape`, and make each broadcast size a literal 1, as `broadcast_at` needs."""
    pairs = list(zip(x.shape, shape[len(shape) - x.rank :], strict=False))
    own = [size if hint(size) == hint(full) else 1 for size, full in pairs]
    if x.rank > len(shape) or not all(size == 1 or _broadcasts_to(size, full) for size, full in pairs):
        raise InvalidArgument(f"the shape {guards.show(x.shape)} does not broadcast to {guards.show(shape)}")
    return x if tuple(own) == x.shape else tabulate(own, lambda *i: x[i])


def elementwise(function: Callable[..., Expr], *operands: Any) -> Tensor:
    """Apply `function` to the elements of the broadcast operands. 16-bit floats are computed in 32 bits.

    Operands that are not tensors are passed as they are.
    """
    tensors = [operand for operand in operands if isinstance(operand, Tensor)]
    half = next((tensor.dtype for tensor in tensors if tensor.dtype in HALVES), None)
    if half is not None and all(tensor.dtype in (half, BOOL) for tensor in tensors):
        return elementwise(function, *(x.widened() if isinstance(x, Tensor) else x for x in operands)).narrowed(half)
    shape = broadcast_shapes(*(tensor.shape for tensor in tensors))
    fitted = {tensor: broadcastable(tensor, shape) for tensor in tensors}

    def element(*indices: Index) -> Expr:
        values = {tensor: fit.broadcast_at(indices) for tensor, fit in fitted.items()}
        return function(*(values[x] if isinstance(x, Tensor) else x for x in operands))

    return tabulate(shape, element)
