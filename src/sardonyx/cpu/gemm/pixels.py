"""Finds what a window's taps read: a pixel's channels, or padding if the pixel lies outside its image."""

import functools
from collections.abc import Iterable, Sequence

import numpy as np

from ...llvm.builder import Lanes, Pointer
from ...llvm.task_function import TaskFunction
from ...llvm.values import POINTER, Value, gather_lanes
from ...plan.memory import Buffer, allocate, constant
from ...symbolic.dtypes import I64, U64
from ...symbolic.index import Index, flatten, round_up, static

type Place = Sequence[Index]  # It has an index for each axis of a buffer but its channels.


def padding(channels: int, fill: float, dtype: np.dtype) -> Buffer:
    return constant(np.full(channels, fill, dtype))


def pixel_or(k: TaskFunction, source: Buffer, outer: Place, position: Place, outside: Buffer) -> Pointer:
    inside = _inside(k, source, list(map(k.index, position)))
    return k.pointer_or(inside, k.pointer(source, [*outer, *position, 0]), k.pointer(outside, [0]))


class PixelTable:
    """Holds the address that each of some `places` reads for each tap. It is filled a vector at a time."""

    def __init__(self, k: TaskFunction, source: Buffer, outside: Buffer, taps: int, places: int) -> None:
        self._k, self._source, self._padding, self._width = k, source, outside, k.target.lanes // 2
        self._pitch = static(round_up(places, self._width))
        self._table = k.pointer(allocate([taps * self._pitch], POINTER, scratch=True), [0])

    def fill(self, tap: Index, places: Sequence[Place], shift: Place) -> None:
        """The tap reads `places` moved by `shift` along the spatial axes."""
        k, source, rank = self._k, self._source, len(shift)
        strides = [stride * source.dtype.itemsize for stride in source.strides[:-1]]
        start, outside = _address(k, source), _address(k, self._padding)
        for first in range(0, len(places), self._width):
            some = [places[min(first + lane, len(places) - 1)] for lane in range(self._width)]
            positions = [_vector(k, (place[axis] for place in some)) + k.index(shift[axis]) for axis in range(-rank, 0)]
            addresses = _vector(k, (flatten(place, strides) for place in some)) + start
            addresses += k.index(flatten(shift, strides[-rank:]))
            chosen = _inside(k, source, positions).choose(addresses.spread(self._width), outside)
            (self._table + tap * self._pitch + first).store(chosen)

    def reads_image(self, tap: Index) -> Value:
        """Says whether any place of a tap lies inside the image."""
        addresses = (self._table + tap * self._pitch).of(I64).load(Lanes(self._pitch))
        return (~addresses.equals(_address(self._k, self._padding))).any()

    def pixel(self, tap: Index, place: int) -> Pointer:
        return Pointer((self._table + tap * self._pitch + place).load(), self._source.dtype)


def _address(k: TaskFunction, buffer: Buffer) -> Value:
    return k.pointer(buffer, [0] * len(buffer.shape)).address().convert("ptrtoint", I64)


def _inside(k: TaskFunction, source: Buffer, position: Sequence[Value]) -> Value:
    pairs = zip(position, source.shape[-1 - len(position) : -1], strict=True)
    return functools.reduce(Value.__and__, (i.bitcast(U64) < k.index(n).bitcast(U64) for i, n in pairs))


def _vector(k: TaskFunction, indices: Iterable[Index]) -> Value:
    """Makes a vector of indices that often differ only by constants, or a scalar if all are equal."""
    first, *others = indices
    if all(i == first for i in others):
        return k.index(first)
    return gather_lanes([k.index(i - first) for i in (first, *others)]) + k.index(first)
