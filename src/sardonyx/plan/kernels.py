"""What the planner hands to a code generator: fused kernels over buffers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import override

import numpy as np

from ..symbolic.expr import Expr
from ..symbolic.index import Axis, Index, product
from ..symbolic.substitute import Substitution
from ..tensors.contraction import BlockCodes, Window
from .memory import Buffer


@dataclass(frozen=True)
class Store:
    """The statement `target[indices] = value`. After a reduction, `value` is the epilogue and holds a `total` node."""

    target: Buffer
    indices: tuple[Index, ...]
    value: Expr

    def substituted(self, change: Substitution) -> Store:
        return Store(self.target, tuple(map(change.index, self.indices)), change(self.value))


def total(dtype: np.dtype) -> Expr:
    return Expr("total", dtype)


@dataclass(frozen=True)
class Reduction:
    over: tuple[Axis, ...]
    combine: str
    start: Expr
    term: Expr


@dataclass(frozen=True)
class Computation:
    """An operand that has no memory yet, so that computing it and laying it out can be one pass."""

    axes: tuple[Axis, ...]
    element: Expr

    @property
    def shape(self) -> tuple[Index, ...]:
        return tuple(axis.extent for axis in self.axes)

    def at(self, indices: Sequence[Index]) -> Expr:
        return Substitution(dict(zip(self.axes, indices, strict=True)))(self.element)


@dataclass(frozen=True)
class BlockWeights(Computation):
    """Constant weights that a generator may read as `codes`."""

    codes: BlockCodes


@dataclass
class Kernel:
    """Does `store` at every point of `axes`, in any order, and maybe more than once."""

    axes: tuple[Axis, ...]
    store: Store
    origins: tuple[str, ...] = field(default=(), kw_only=True, compare=False)

    @property
    def targets(self) -> list[Buffer]:
        return [self.store.target]


@dataclass
class LoopNest(Kernel):
    """Plain loops. With axes `in_order`, which run in sequence, each store is done once and may read its target."""

    reduction: Reduction | None = None
    in_order: tuple[Axis, ...] = ()

    @property
    def over(self) -> tuple[Axis, ...]:
        return self.reduction.over if self.reduction else ()


@dataclass
class RowFusion(Kernel):
    """Runs `members` in turn at each point of `axes`. `shared` gives the positions of those axes in each target.

    Nothing outside the fusion reads the targets that are `private`.
    """

    shared: tuple[int, ...]
    members: tuple[LoopNest | Gemm, ...]
    private: tuple[Buffer, ...]

    @property
    @override
    def targets(self) -> list[Buffer]:
        return [member.store.target for member in self.members]


@dataclass
class Repeat(Kernel):
    """Runs `body` `iterations` times. The offsets of its buffers may depend on the `Iteration`."""

    iterations: Index
    body: tuple[Kernel, ...]

    @property
    @override
    def targets(self) -> list[Buffer]:
        return [buffer for kernel in self.body for buffer in kernel.targets]


@dataclass
class TopKKernel(Kernel):
    """Stores, along the last of `axes`, the positions on `over` where the value is largest. `keys` is workspace."""

    over: Axis
    keys: Buffer

    @property
    @override
    def targets(self) -> list[Buffer]:
        return [self.store.target, self.keys]


@dataclass
class TreeWalkKernel(Kernel):
    """Stores a `TreeWalk`. `axes` are its rows and trees."""

    x: Buffer
    roots: Buffer
    records: Buffer
    first_leaf: int


@dataclass
class Gemm(Kernel):
    """A matrix product or a convolution. `axes` are `batch_rank` batch axes, then row axes, then the column.

    The left operand is `runs` joined along their last axis, each (*batch, *rows, depth). A `window` slides over the
    last of the row axes. `weights` is (*batch, taps, depth, columns) until it is packed. Sums begin at `start`.
    """

    batch_rank: int
    runs: tuple[Buffer, ...]
    weights: np.ndarray | Computation | Buffer
    start: Expr
    window: Window | None = None
    padded: bool = False  # A tap can fall outside the runs.
    fill: int = 0  # A tap reads this outside the runs.
    skips_padding: bool = False  # Taps outside the runs are known to add nothing.
    is_encoded: bool = False  # A generator has put the runs in a format of its own.
    ignores_denormals: bool = False  # Its sums may read denormals as zero.
    originals: Buffer | None = None  # These plain panels serve inputs that the packed weights do not suit.

    @property
    def batch(self) -> tuple[Index, ...]:
        return tuple(axis.extent for axis in self.axes[: self.batch_rank])

    @property
    def rows(self) -> tuple[Index, ...]:
        return tuple(axis.extent for axis in self.axes[self.batch_rank : -1])

    @property
    def columns(self) -> Index:
        return self.axes[-1].extent

    @property
    def taps(self) -> int:
        return self.window.taps if self.window else 1

    @property
    def depth(self) -> Index:
        """The number of terms in each sum."""
        return sum(run.shape[-1] for run in self.runs) * self.taps

    def bundled(self, members: int) -> Gemm:
        """Merge each `members` neighbouring groups of a convolution into one. The caller must adapt the weights."""
        if members == 1:
            return self
        (group, *rows, column), [run], filters = self.axes, self.runs, self.columns
        bundle, wide = Axis(group.extent // members), Axis(members * filters)
        change = Substitution({group: bundle * members + wide // filters, column: wide % filters})
        shape, step = (bundle.extent, *run.shape[1:-1], members * run.shape[-1]), members * run.strides[0]
        runs = (replace(run, shape=shape, strides=(step, *run.strides[1:])),)
        store, start = self.store.substituted(change), change(self.start)
        return replace(self, axes=(bundle, *rows, wide), store=store, runs=runs, start=start)


@dataclass
class Stencil(Kernel):
    """A depthwise convolution, or a pooling if it has no `weights`.

    `axes` and `source` are (batch, *space, channels), and `weights` is (members, taps, channels). `members` is the
    number of adjacent input channels in a group. A group may have more output channels than that.
    """

    source: Buffer
    window: Window
    weights: Buffer | None
    combine: str
    start: Expr
    fill: float = 0  # A tap reads this outside the source.


def operations(kernel: Kernel) -> Index:
    """Counts the arithmetic of the direct algorithm, whatever computes the kernel."""
    extents = [axis.extent for axis in kernel.axes]
    match kernel:
        case RowFusion():
            return sum(map(operations, kernel.members))
        case Gemm():
            extents.append(2 * kernel.depth)
        case Stencil():
            extents.append(kernel.window.taps * (2 * kernel.weights.shape[0] if kernel.weights else 1))
        case LoopNest():
            extents += (axis.extent for axis in (*kernel.over, *kernel.in_order))
        case TopKKernel():
            extents[-1] = kernel.over.extent
    return product(extents)
