"""Memory: storage, strided views of it, and the sharing of one arena among short-lived storages."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, override

import numpy as np

from ..runtime.system.pages import CACHE_LINE
from ..symbolic.expr import Expr, load
from ..symbolic.index import Axis, Index, dense_strides, flatten, hint, maximum, product, round_up, stride, varies

_serials = itertools.count()


@dataclass(eq=False)
class Storage:
    """Room for `size` elements in the arena, a run's `slot`, a constant `array` or a thread's scratch."""

    place: Literal["arena", "slot", "constant", "scratch"]
    dtype: np.dtype
    size: Index
    slot: int = -1
    array: np.ndarray | None = None
    serial: int = field(default_factory=_serials.__next__)


@dataclass(eq=False, repr=False)
class Buffer:
    """A strided view of a storage, in elements. Until it is `pinned`, the planner may still move it."""

    storage: Storage
    shape: tuple[Index, ...]
    strides: tuple[Index, ...]
    offset: Index = 0
    pinned: bool = field(default=False, compare=False)

    def __post_init__(self) -> None:
        self.dtype = self.storage.dtype

    @override
    def __repr__(self) -> str:
        return f"{self.storage.place}{self.storage.serial}"

    def __getitem__(self, indices: Sequence[Index]) -> Expr:
        return load(self, indices)

    def element(self, indices: tuple[Index, ...]) -> None:
        return None

    def address(self, indices: Sequence[Index]) -> Index:
        return self.offset + flatten(indices, self.strides)

    def view(self, axes: Sequence[Axis], address: Index) -> Buffer | None:
        """Returns the buffer whose element at `axes` lies at `address` of this storage, if strides can express it."""
        strides = [step for axis in axes if (step := stride(address, axis)) is not None]
        if len(strides) < len(axes) or varies(offset := address - flatten(axes, strides)):
            return None
        self.pinned = True
        return Buffer(self.storage, tuple(axis.extent for axis in axes), tuple(strides), offset, pinned=True)

    def row(self, index: Index) -> Buffer:
        self.pinned = True
        return Buffer(self.storage, self.shape[1:], self.strides[1:], self.offset + index * self.strides[0], True)

    def transposed(self, order: Sequence[int]) -> Buffer:
        self.pinned = True
        shape, strides = (tuple(values[i] for i in order) for values in (self.shape, self.strides))
        return Buffer(self.storage, shape, strides, self.offset, pinned=True)


def dense(storage: Storage, shape: Sequence[Index]) -> Buffer:
    return Buffer(storage, tuple(shape), dense_strides(shape), pinned=True)


def constant(array: np.ndarray) -> Buffer:
    return dense(Storage("constant", array.dtype, array.size, array=array), array.shape)


def allocate(
    shape: Sequence[Index],
    dtype: np.dtype,
    order: Sequence[int] | None = None,
    spaced: bool = False,
    scratch: bool = False,
) -> Buffer:
    """Returns a new buffer with its axes in `order`, outermost first. `spaced` pads each row to its `pitch`."""
    order = range(len(shape)) if order is None else order
    extents = [shape[axis] for axis in order]
    if spaced and len(extents) > 1 and isinstance(extents[-1], int):
        extents[-1] = pitch(extents[-1], dtype)
    strides = dict(zip(order, dense_strides(extents), strict=True))
    storage = Storage("scratch" if scratch else "arena", dtype, product(extents))
    return Buffer(storage, tuple(shape), tuple(strides[axis] for axis in range(len(shape))))


def pitch(count: int, dtype: np.dtype) -> int:
    """Returns a distance between rows that is aligned, and avoids the powers of two that would share cache sets."""
    line = CACHE_LINE // dtype.itemsize
    if count < 2 * line:
        return count
    count = hint(round_up(count, line // 2))
    return count + line if count % (8 * line) == 0 else count


def channels_last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def share_arena(steps: Sequence[Iterable[Storage]]) -> tuple[dict[Storage, int], list[Index]]:
    """Group the arena storages of `steps` into regions, so that no two in a region are in use at once.

    Returns each storage's region and each region's bytes. The hints choose the groups; any sizes fit them.
    """
    used = [[storage for storage in dict.fromkeys(step) if storage.place == "arena"] for step in steps]
    last_use = {storage: number for number, step in enumerate(used) for storage in step}
    regions: dict[Storage, int] = {}
    sizes: list[Index] = []
    members: list[set[Index]] = []
    free: list[int] = []
    for number, step in enumerate(used):
        for storage in step:
            if storage not in regions:
                need = round_up(storage.size * storage.dtype.itemsize, CACHE_LINE)
                if not free:
                    free.append(len(sizes))
                    sizes.append(need)
                    members.append(set())
                # Take the tightest fit, or else the least growth. Ties go to the last freed, which is in cache.
                spare = {r: hint(sizes[r]) - hint(need) for r in reversed(free)}
                region = min(spare, key=lambda r: (spare[r] < 0, abs(spare[r])))
                free.remove(region)
                regions[storage] = region
                if need not in members[region]:
                    members[region].add(need)
                    sizes[region] = maximum(sizes[region], need)
        free += (regions[storage] for storage in step if last_use[storage] == number)
    return regions, sizes
