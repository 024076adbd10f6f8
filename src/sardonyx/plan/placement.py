"""Make a plain copy needless, by moving its source into its target before the source is computed."""

from __future__ import annotations

from dataclasses import replace

from ..symbolic.index import Axis, Index, product
from .kernels import LoopNest
from .memory import Buffer
from .nests import without_division, without_unit_axes


class Placement:
    """The copies that have been spared. When a buffer moves, those that were moved into it go along."""

    def __init__(self) -> None:
        self._guests: dict[Buffer, list[LoopNest]] = {}
        self._moved: set[Buffer] = set()

    def spares(self, copy: LoopNest) -> bool:
        source = copy.store.value.detail
        if copy.reduction or copy.store.value.op != "load" or source in self._moved or not self._is_free(source):
            return False
        copy = without_division(without_unit_axes(copy))
        layout = _layout(copy, may_keep_strides=source not in self._guests)
        if layout is not None:
            self._guests.setdefault(copy.store.target, []).append(copy)
            self._moved.add(source)
            self._move(copy, layout)
        return layout is not None

    def _is_free(self, buffer: Buffer) -> bool:
        guests = self._guests.get(buffer, ())
        return not buffer.pinned and all(_is_by_axes(x) and self._is_free(x.store.value.detail) for x in guests)

    def _move(self, copy: LoopNest, layout: tuple[tuple[Index, ...], Index]) -> None:
        source = copy.store.value.detail
        source.storage, (source.strides, source.offset) = copy.store.target.storage, layout
        for guest in self._guests.get(source, ()):
            followed = _layout(guest, may_keep_strides=False)
            assert followed is not None
            self._move(guest, followed)


def _is_by_axes(copy: LoopNest) -> bool:
    """Whether each axis of the source is one of the copy's, so that it can take on any strides of the target's."""
    indices, shape = copy.store.value.indices, copy.store.value.detail.shape
    whole = all(size == 1 or (isinstance(i, Axis) and i.extent == size) for i, size in zip(indices, shape, strict=True))
    return whole and all(axis in indices for axis in copy.axes)


def _layout(copy: LoopNest, may_keep_strides: bool) -> tuple[tuple[Index, ...], Index] | None:
    """The strides and offset with which the source is that part of the target. Adjacent elements must stay so."""
    value, target = copy.store.value, copy.store.target
    source: Buffer = value.detail
    axes = copy.axes
    there = replace(target).view(axes, target.address(copy.store.indices))
    here = replace(source).view(axes, source.address(value.indices))
    if there is None or here is None or here.offset != source.offset or product(source.shape) != product(here.shape):
        return None
    if may_keep_strides and here.strides == there.strides and source.storage.size == product(source.shape):
        return source.strides, there.offset
    steps: dict[Index, Index] = dict(zip(axes, there.strides, strict=True))
    strides = tuple(steps.get(i, old) for i, old in zip(value.indices, source.strides, strict=True))
    together = not any(old == 1 != new for old, new in zip(source.strides, strides, strict=True))
    return (strides, there.offset) if _is_by_axes(copy) and together else None
