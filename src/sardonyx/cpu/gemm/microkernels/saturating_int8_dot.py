"""Exact byte products on x86 without VNNI, whose byte instruction sums in int16 and saturates.

The weights are known, so the few that could pass int16 with any codes are taken out of their place, and multiplied
afterwards in words of their own. A tap of a panel is its words, the number of those extra words, where in the row
each belongs, and the extra words. A panel is one vector wide, so that a large weight costs its few neighbours only.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import override

import numpy as np

from ....llvm import dots
from ....llvm.builder import Lanes, Pointer
from ....processors.costs import Costs
from ....symbolic.dtypes import I8, I32, I64
from ....symbolic.index import Index, static
from ..request import Request
from ..tile import Microkernel, Operands, Tile, panels_of, registered
from .int8_dot import Int8Dot, byte_rows
from .int16_dot import words_of

_LIMIT = (2**15 - 1) // 255  # The weights of one sign in an int16 sum may total this much.
_WORD_COSTS, _EXTRA_COST = {1: 0.82, 2: 0.66}, 0.95  # These price a word in groups of 1 and 2, against int16.


@registered
@dataclass(frozen=True)
class SaturatingInt8Dot(Int8Dot):
    """`together` is 4, or 8 where two words are summed before they are widened."""

    most_vectors: int = 1
    tap_depth: int = 0
    room: int = 0  # Each tap has room for this many extra words.

    @classmethod
    @override
    def offers(cls, request: Request) -> Iterator[Microkernel]:
        if request.target.architecture == "x86_64" and not request.target.byte_dot and request.byte_codes is not None:
            yield _cheapest(request.byte_codes, request)

    @override
    def step_cycles(self, rows: int, vectors: int, costs: Costs) -> float:
        return (rows + 0.5) / 2  # Each load serves several instructions.

    @override
    def size(self, depth: Index, columns: int) -> Index:
        return depth // self.tap_depth * (self._extras(columns) + self.room * columns)

    def _extras(self, columns: int) -> int:
        """Returns where in a tap the extra words start."""
        return (self.tap_depth // 4 + (self.room and self.room // columns + 1)) * columns

    @override
    def pack(self, panel: np.ndarray, lanes: int) -> np.ndarray:
        taps = panel.reshape(-1, self.tap_depth, lanes)
        kept, extra, needed = _split(taps, self.together // 4)
        packed = np.zeros((len(taps), static(self.size(self.tap_depth, lanes))), I32)
        start = self.tap_depth // 4 * lanes
        packed[:, :start] = words_of(kept, I8).reshape(len(taps), -1)
        for tap, words, wanted in zip(packed[:, start:], words_of(extra, I8), needed, strict=True) if self.room else ():
            places = np.flatnonzero(wanted)
            tap[: 1 + len(places)] = len(places), *(places * 4 % self.tap_depth)
            tap[self._extras(lanes) - start :][: len(places) * lanes] = words[places].ravel()
        return packed

    @override
    def add_step(self, tile: Tile, rows: Sequence[Pointer], weights: Pointer, d: Index, way: int) -> None:
        lanes, words = tile.shape.lanes, range(self.together // 4)
        vectors = [(weights + (d // 4 + word) * lanes).load(Lanes(lanes)) for word in words]
        for row, [total] in zip(rows, tile.partials[way], strict=True):
            first, *rest = (dots.byte_pairs((row + 4 * n).of(I32).load().spread(lanes), vectors[n]) for n in words)
            total.set(dots.added(total.get(), dots.widened(sum(rest, first))))

    @override
    def accumulate(self, tile: Tile, given: Operands) -> None:
        k, lanes, rows, weights = tile.k, tile.shape.lanes, given.rows, given.weights
        super().accumulate(tile, given)
        if self.room:
            notes, single = weights + self.tap_depth // 4 * lanes, replace(self, together=4)
            for number in k.loop(0, k.bind(notes.load().cast(I64), self.room + 1)):
                place = k.bind((notes + 1 + number).load().cast(I64), self.tap_depth)
                single.add_step(tile, [row + place for row in rows], weights + self._extras(lanes), 4 * number, 0)


def _passes(parts: Sequence[np.ndarray]) -> np.ndarray:
    """Says where the sum of these weights times any codes can overflow int16."""
    positive, net = sum(np.maximum(part, 0) for part in parts), sum(parts)
    return np.maximum(positive, positive - net) > _LIMIT


def _split(taps: np.ndarray, group: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Splits (taps, depth, columns) weights into those safe in place, the rest (twice as deep), and its words."""
    count, depth, columns = taps.shape
    kept = taps.reshape(count, -1, 2, 2, columns).copy()  # The new axes are the word, its half and the byte.
    extra, needed = np.zeros((count, 2, *kept.shape[1:]), kept.dtype), np.zeros((count, 2, depth // 4), bool)
    needed[:, 0] = first = (np.abs(kept[..., 0, :] + kept[..., 1, :]) > _LIMIT).any((2, 3))
    extra[:, 0, :, :, 1][first], kept[:, :, :, 1][first] = kept[:, :, :, 1][first], 0
    if group == 2:
        needed[:, 1, 1::2] = _passes([kept[:, word::2, :, byte] for word in (0, 1) for byte in (0, 1)]).any((2, 3))
        second = needed[:, 1]
        extra[:, 1][second], kept[second] = kept[second], 0
    return kept.reshape(taps.shape), extra.reshape(count, 2 * depth, columns), needed.reshape(count, -1)


def _cheapest(weights: np.ndarray, request: Request) -> SaturatingInt8Dot:
    """Picks the faster grouping for (..., depth, columns) weights that fit in bytes."""
    depth, target, (row_type, shift) = weights.shape[-2], request.target, byte_rows(request)
    taps = np.concatenate([panel.reshape(-1, depth, target.lanes).copy() for panel in panels_of(weights, target.lanes)])
    microkernels = []
    for group in (1, 2) if depth % 8 == 0 else (1,):
        extras = _split(taps, group)[2].sum(1)
        cost = _WORD_COSTS[group] + _EXTRA_COST * (extras.mean() + extras.any()) / (depth / 4)
        microkernel = SaturatingInt8Dot(row_type=row_type, shift=shift, together=4 * group, unroll=4 // group)
        speed = round(target.pair_speed / cost, 1)
        microkernels.append(replace(microkernel, tap_depth=depth, room=-(-int(extras.max()) // 8) * 8, speed=speed))
        if extras.mean() > depth / 4 * 0.03:  # Then nearly all pairs of words would be too large.
            break
    return max(microkernels, key=lambda microkernel: microkernel.speed)
