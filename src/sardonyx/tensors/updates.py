"""Tensors that are changed in place, point by point: scatters and scans."""

from collections.abc import Callable, Collection, Iterable, Sequence

from ..errors import InvalidGraph
from ..symbolic.expr import Expr, loads
from ..symbolic.index import Axis, Index
from .tensor import Tensor, points

type Step = Callable[[Tensor, list[Index]], tuple[Sequence[Index], Expr]]


class Update(Tensor):
    """A copy of `base` after `written` is stored at `place`, a load of `current`, for all of `axes` and `in_order`."""

    def __init__(
        self, base: Tensor, current: Tensor, axes: Sequence[Axis], in_order: Sequence[Axis], place: Expr, value: Expr
    ) -> None:
        super().__init__(base.shape, base.dtype)
        self.base, self.current, self.place, self.written = base, current, place, value
        self.axes, self.in_order = tuple(axes), tuple(in_order)
        self.loads = [node for node in loads(place, value) if node.detail is not current]
        self.sources = tuple(dict.fromkeys((base, *(node.detail for node in self.loads))))


def update(base: Tensor, extents: Iterable[Index], ordered: Collection[int], step: Step) -> Tensor:
    """Returns a copy of `base`, changed at each point `i` of `extents` by `indices, value = step(current, i)`.

    `current` is the tensor as changed so far. The axes numbered in `ordered` run in order. Points that differ along any
    other axis must touch different elements.
    """
    axes, current = [Axis(size) for size in extents], Tensor(base.shape, base.dtype)
    if 0 in base.shape or any(axis.extent == 0 for axis in axes):
        return base
    indices, value = step(current, points(axes))
    if value.dtype != base.dtype:
        raise InvalidGraph(f"cannot write {value.dtype} into {base.dtype}")
    free = [axis for n, axis in enumerate(axes) if n not in ordered]
    in_order = [axis for n, axis in enumerate(axes) if n in ordered]
    return Update(base, current, free, in_order, current[indices], value)
