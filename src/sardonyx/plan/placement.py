"""Copy elision: the source of a plain copy is moved into the copy's target, so its producer writes there directly."""

from dataclasses import replace

from ..symbolic.index import Axis, Index, product
from .kernels import LoopNest
from .memory import Buffer
from .nests import without_division, without_unit_axes


class Placement:
    """Remembers the elided copies, since the buffers that were moved into a buffer must follow it when it moves."""

    def __init__(self) -> None:
        self._copies_into: dict[Buffer, list[LoopNest]] = {}
        self._moved: set[Buffer] = set()

    def elides(self, copy: LoopNest) -> bool:
        """Move the source of `copy` into its target if it can, and return whether it did."""
        source = copy.store.value.detail
        if copy.reduction or copy.store.value.op != "load" or source in self._moved or not self._can_move(source):
            return False
        copy = without_division(without_unit_axes(copy))
        layout = _layout(copy, may_keep_strides=source not in self._copies_into)
        if layout is not None:
            self._copies_into.setdefault(copy.store.target, []).append(copy)
            self._moved.add(source)
            self._move(copy, layout)
        return layout is not None

    def _can_move(self, buffer: Buffer) -> bool:
        copies = self._copies_into.get(buffer, ())
        return not buffer.pinned and all(_is_permutation(x) and self._can_move(x.store.value.detail) for x in copies)

    def _move(self, copy: LoopNest, layout: tuple[tuple[Index, ...], Index]) -> None:
        source = copy.store.value.detail
        source.storage, (source.strides, source.offset) = copy.store.target.storage, layout
        for inner in self._copies_into.get(source, ()):
            followed = _layout(inner, may_keep_strides=False)
            assert followed is not None
            self._move(inner, followed)


def _is_permutation(copy: LoopNest) -> bool:
    """Returns whether each axis of the source is one of the copy's, so that it can take any strides of the target."""
    indices, shape = copy.store.value.indices, copy.store.value.detail.shape
    whole = all(size == 1 or (isinstance(i, Axis) and i.extent == size) for i, size in zip(indices, shape, strict=True))
    return whole and all(axis in indices for axis in copy.axes)


def _layout(copy: LoopNest, may_keep_strides: bool) -> tuple[tuple[Index, ...], Index] | None:
    """Returns the strides and offset that put the source inside the target, or None if its rows would be scattered."""
    value, target = copy.store.value, copy.store.target
    source: Buffer = value.detail
    axes = copy.axes
    written = replace(target).view(axes, target.address(copy.store.indices))
    read = replace(source).view(axes, source.address(value.indices))
    if written is None or read is None or read.offset != source.offset or product(source.shape) != product(read.shape):
        return None
    if may_keep_strides and read.strides == written.strides and source.storage.size == product(source.shape):
        return source.strides, written.offset
    steps: dict[Index, Index] = dict(zip(axes, written.strides, strict=True))
    strides = tuple(steps.get(i, old) for i, old in zip(value.indices, source.strides, strict=True))
    stays_contiguous = not any(old == 1 != new for old, new in zip(source.strides, strides, strict=True))
    return (strides, written.offset) if _is_permutation(copy) and stays_contiguous else None
