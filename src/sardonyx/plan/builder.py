"""A plan under construction: its kernels so far, and the buffers in which they leave tensors."""

from collections.abc import Sequence

from ..symbolic.expr import Expr
from ..symbolic.index import Axis, Index
from ..symbolic.substitute import Substitution
from ..tensors.tensor import Constant, Map, Reduce, Tensor
from .fusion import is_given
from .kernels import Kernel, LoopNest, Store, total
from .memory import Buffer, Storage, constant, dense
from .nests import cut_at_branches
from .placement import Placement


class PlanBuilder:
    """Expresses tensors in terms of buffers, and adds the loop nests that fill more buffers."""

    def __init__(self) -> None:
        self.kernels: list[Kernel] = []
        self._placement = Placement()
        self._buffers: dict[Tensor, Buffer] = {}
        self._inlined: dict[tuple[Tensor, tuple[Index, ...]], Expr] = {}
        self._origins: dict[Tensor, None] = {}  # The next kernel does the work of these tensors.

    def element(self, tensor: Tensor, indices: Sequence[Index]) -> Expr:
        """Returns an element as an expression over buffers. Every tensor that has no buffer is inlined."""
        indices = tuple(0 if size == 1 else i for i, size in zip(indices, tensor.shape, strict=True))
        known = self._inlined[tensor, indices] if (tensor, indices) in self._inlined else tensor.element(indices)
        if known is not None:
            return known
        if is_given(tensor) and tensor not in self._buffers:
            self._buffers[tensor] = _given_buffer(tensor)
        if tensor in self._buffers:
            return self._buffers[tensor][indices]
        assert isinstance(tensor, Map)
        self._origins[tensor] = None
        value = total(tensor.dtype) if isinstance(tensor, Reduce) else self._inliner(tensor, indices)(tensor.body)
        return self._inlined.setdefault((tensor, indices), value)

    def _inliner(self, tensor: Map, indices: Sequence[Index], over: Sequence[Axis] = ()) -> Substitution:
        return Substitution(dict(zip((*tensor.axes, *over), indices, strict=True)), self.element, origin=tensor.origin)

    def copy(self, tensor: Tensor, target: Buffer, elide: bool = True) -> Buffer:
        """Fill `target` with `tensor`. With `elide`, the buffer that `tensor` views may move into `target` instead."""
        axes = tuple(Axis(size) for size in tensor.shape)
        self._origins[tensor] = None
        self.add(LoopNest(axes, Store(target, axes, self.element(tensor, axes))), elide=elide)
        return target

    def add(self, *nests: LoopNest, elide: bool = True) -> None:
        """Add nests that do one job together. With `elide`, leave out the copies that placement makes needless."""
        origins = self._take_origins()
        for nest in nests:
            nest.origins = origins
            pieces = cut_at_branches(nest) if all(axis.extent != 0 for axis in nest.axes) else []
            self.kernels += (piece for piece in pieces if not (elide and self._placement.elides(piece)))

    def _take_origins(self) -> tuple[str, ...]:
        tensors, self._origins = sorted(self._origins, key=lambda tensor: tensor.serial), {}
        return tuple(dict.fromkeys(tensor.origin for tensor in tensors if tensor.origin))


def _given_buffer(tensor: Tensor) -> Buffer:
    if isinstance(tensor, Constant):
        return constant(tensor.array)
    assert tensor.slot is not None
    return dense(Storage("slot", tensor.dtype, tensor.size, tensor.slot), tensor.shape)
