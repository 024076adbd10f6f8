"""Turn tensors into a list of kernels, giving each stored tensor its layout."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ..symbolic.expr import Expr, loads, walk
from ..symbolic.index import Axis, Index, Iteration, hint, stride, terms_of
from ..symbolic.substitute import Substitution
from ..tensors.contraction import Convolution, MatMul, Pooling
from ..tensors.pixels import Pixels
from ..tensors.recurrence import Recurrence
from ..tensors.tensor import Map, Reduce, Tensor, ancestry
from ..tensors.top_k import TopK
from ..tensors.tree_walk import TreeWalk
from ..tensors.updates import Update
from .builder import PlanBuilder
from .fusion import fuse, is_given, is_stencil
from .kernels import Kernel, LoopNest, Reduction, Repeat, Store, TopKKernel, TreeWalkKernel, total
from .memory import Buffer, Storage, allocate, channels_last, constant, dense
from .operands import contraction_kernel, strided
from .row_fusion import fuse_rows

_MAX_UNROLLED_TAPS = 25
_MIN_UNROLLED_ROW = 24


def plan_kernels(outputs: Mapping[int, Tensor], fusing: bool = True) -> list[Kernel]:
    """Returns the kernels that fill each slot of `outputs` with its tensor, in row-major order."""
    targets: dict[Tensor, list[Buffer]] = {}
    for slot, tensor in outputs.items():
        targets.setdefault(tensor, []).append(dense(Storage("slot", tensor.dtype, tensor.size, slot), tensor.shape))
    plan = Planner(fusing)
    plan.fill(ancestry(outputs.values(), stop=is_given), targets)
    return fuse_rows(plan.kernels) if fusing else plan.kernels


class Planner(PlanBuilder):
    """Chooses a kernel and a layout for each tensor that is stored."""

    def __init__(self, fusing: bool) -> None:
        super().__init__()
        self._fusing = fusing

    def fill(self, tensors: Sequence[Tensor], targets: dict[Tensor, list[Buffer]]) -> None:
        """Add the kernels that compute `tensors` and leave some of them in their `targets`."""
        stored = fuse(tensors, targets, self._fusing)
        patterns = [anchor.pattern for anchor in stored.values() if anchor is not None]
        windowed = {pattern.x for pattern in patterns if isinstance(pattern, Convolution | Pooling)}
        for tensor in tensors:
            unfilled = targets.pop(tensor, [])
            if tensor in stored:
                anchor, first = stored[tensor], len(self.kernels)
                needs_own_layout = isinstance(tensor, Pixels) or (anchor is not None and anchor.pattern is not None)
                target = unfilled.pop() if unfilled and not needs_own_layout else None
                if isinstance(tensor, Map):
                    self._compute(tensor, anchor, target, tensor in windowed or isinstance(tensor, Pixels))
                else:
                    self._add_special_kernel(tensor, target or allocate(tensor.shape, tensor.dtype))
                self._attribute(first, tensor if anchor is None else anchor)
            for target in unfilled:
                self.copy(tensor, target)
        for tensor, unfilled in targets.items():
            for target in unfilled:
                self.copy(tensor, target)

    def _compute(self, tensor: Tensor, anchor: Reduce | None, target: Buffer | None, windowed: bool) -> None:
        """Add the kernels that store `tensor`. If a reduction is its `anchor`, it becomes that one's epilogue."""
        axes = tuple(Axis(size) for size in tensor.shape)
        value = self.element(tensor, axes)
        if anchor is not None and not windowed and (unrolled := self._unrolled_stencil(anchor, axes)) is not None:
            target = target or allocate(tensor.shape, tensor.dtype)
            epilogue = Substitution({}, nodes={node: unrolled for node in walk(value) if node.op == "total"})
            self.add(LoopNest(axes, Store(target, axes, epilogue(value))))
        elif anchor is not None and anchor.pattern:
            order = None if isinstance(anchor.pattern, MatMul) else channels_last(tensor.rank)
            target = allocate(tensor.shape, tensor.dtype, order, spaced=True)
            start = self._inliner(anchor, axes)(anchor.start)
            origins = self._take_origins()
            if tensor.size != 0:
                store = Store(target, axes, value)
                kernel = contraction_kernel(self, anchor.pattern, axes, store, anchor.combine, start)
                views = self._take_origins()  # The kernel reads its operands through these views.
                self.kernels.append(replace(kernel, origins=tuple(dict.fromkeys(views + origins))))
        else:
            reduction = None
            if anchor is not None:
                inline = self._inliner(anchor, axes)
                reduction = Reduction(anchor.over, anchor.combine, inline(anchor.start), inline(anchor.body))
            if target is None:
                reads = reduction.term if reduction else value
                order = channels_last(tensor.rank) if windowed else _order_of_reads(axes, reads)
                target = allocate(tensor.shape, tensor.dtype, order, spaced=windowed)
            self.add(LoopNest(axes, Store(target, axes, value), reduction))
        self._buffers[tensor] = target
        self._inlined.clear()

    def _unrolled_stencil(self, anchor: Reduce, axes: Sequence[Axis]) -> Expr | None:
        """Unroll a small stencil whose input is channels-first, which saves two transpositions, or return None."""
        pattern = anchor.pattern
        if not is_stencil(pattern):
            return None
        extents = [hint(axis.extent) for axis in anchor.over]
        is_small = math.prod(extents) <= min(_MAX_UNROLLED_TAPS, pattern.window.taps)
        if not is_small or hint(axes[-1].extent) < _MIN_UNROLLED_ROW:
            return None
        places = [Axis(size) for size in pattern.x.shape]
        pixel = self.element(pattern.x, places)
        if pixel.op != "load" or stride(pixel.detail.address(pixel.indices), places[-1]) != 1:
            return None
        terms = (self._inliner(anchor, [*axes, *tap], anchor.over)(anchor.body) for tap in np.ndindex(*extents))
        start = self._inliner(anchor, axes)(anchor.start)
        return functools.reduce(lambda a, b: a.apply(anchor.combine, b), terms, start)

    def _add_special_kernel(self, tensor: Tensor, target: Buffer) -> None:
        self._buffers[tensor] = target
        match tensor:
            case Update():
                self._update(tensor, target)
            case TopK():
                self._top_k(tensor, target)
            case Recurrence():
                self._recurrence(tensor, target)
            case TreeWalk():
                self._tree_walk(tensor, target)

    def _tree_walk(self, tensor: TreeWalk, target: Buffer) -> None:
        axes = tuple(map(Axis, tensor.shape))
        tables = constant(tensor.roots), constant(tensor.records), tensor.first_leaf
        store, x = Store(target, axes, total(tensor.dtype)), strided(self, tensor.sources[0])
        self._origins[tensor] = None
        if tensor.size != 0:
            self.kernels.append(TreeWalkKernel(axes, store, x, *tables, origins=self._take_origins()))

    def _recurrence(self, tensor: Recurrence, history: Buffer) -> None:
        iteration = Iteration()
        self.copy(tensor.initial, history.row(0))
        for row, scanned in zip(tensor.rows, tensor.scanned, strict=True):
            self._buffers[row] = strided(self, scanned).row(iteration)
        self._buffers[tensor.state] = history.row(iteration)
        # Nothing that was computed before the loop may be moved into memory that changes with the iteration.
        for buffer in self._buffers.values():
            buffer.pinned = True
        before, self.kernels = self.kernels, []
        self.fill(tensor.body, {tensor.result: [history.row(iteration + 1)]})
        body = tuple(replace(kernel, origins=(tensor.origin,)) for kernel in self.kernels)
        self.kernels = before + [Repeat((), kernel.store, tensor.steps, body) for kernel in body[-1:]]

    def _update(self, tensor: Update, target: Buffer) -> None:
        self.copy(tensor.base, target, elide=False)
        self._buffers[tensor.current] = target
        self._origins[tensor] = None
        inline = Substitution({}, self.element, origin=tensor.origin)
        store = Store(target, inline(tensor.place).indices, inline(tensor.written))
        self.kernels.append(LoopNest(tensor.axes, store, in_order=tensor.in_order, origins=self._take_origins()))

    def _top_k(self, tensor: TopK, target: Buffer) -> None:
        self._origins[tensor], target.pinned = None, True
        axes, key = (*tensor.axes, Axis(tensor.shape[-1])), Substitution({}, self.element)(tensor.key)
        if tensor.size != 0:
            store, keys = Store(target, axes, key), allocate(tensor.shape, key.dtype)
            self.kernels.append(TopKKernel(axes, store, tensor.over, keys, origins=self._take_origins()))

    def _attribute(self, first: int, reader: Tensor) -> None:
        """Credit the node of `reader` with those kernels from `first` on that only lay out its operands."""
        for kernel in self.kernels[first:]:
            if reader.origin and not kernel.origins:
                kernel.origins = (reader.origin,)


def _least_step(address: Index, axis: Axis) -> int:
    """Returns the stride along an axis, or the smallest step if the address depends on data or on a division."""
    if (step := stride(address, axis)) is not None:
        return abs(hint(step))
    moving = [(atoms, factor) for atoms, factor in terms_of(address).items() if any(axis in x.axes for x in atoms)]
    return min(abs(factor) * math.prod(hint(x) for x in atoms if not x.varies) for atoms, factor in moving)


def _order_of_reads(axes: Sequence[Axis], value: Expr) -> list[int] | None:
    """Returns the layout of the first operand that spans every axis, so that reads and writes both run in order."""
    for node in loads(value):
        address = node.detail.address(node.indices)
        steps = {i: _least_step(address, axis) for i, axis in enumerate(axes) if axis.extent != 1}
        if all(steps.values()):
            return sorted(range(len(axes)), key=lambda i: (i in steps, -steps.get(i, 0)))
    return None
