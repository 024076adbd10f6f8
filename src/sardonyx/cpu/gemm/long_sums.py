"""A float32 sum stops growing once its terms are small beside it, so a long one moves on to float64 block by block."""

from collections.abc import Iterator

from ...llvm.builder import Lanes, Pointer, Variable
from ...llvm.values import Value
from ...plan.memory import allocate
from ...symbolic.dtypes import BOOL, F32, F64
from ...symbolic.index import Index, bounds, minimum
from .tile import Operands, Tile

_LONGEST, _BLOCK = 4096, 512  # These count steps of depth.


class LongSums:
    """Accumulates a tile's sums of `depth` terms. Unless that is surely short, earlier blocks wait in memory."""

    def __init__(self, tile: Tile, depth: Index) -> None:
        self._tile, k, shape = tile, tile.k, tile.shape
        self._is_long = bounds(depth)[1] > _LONGEST and tile.partials[0][0][0].dtype == F32
        if self._is_long:
            self._steps, self._has_earlier = Variable(k.const(0)), Variable(k.const(False, BOOL))
            self._size = len(tile.partials[0]) * tile.vectors * shape.lanes
            self._block, self._earlier = (k.pointer(allocate([self._size], t, scratch=True), [0]) for t in (F32, F64))

    def accumulate(self, given: Operands) -> None:
        tile, k, microkernel = self._tile, self._tile.k, self._tile.shape.microkernel
        if not self._is_long:
            microkernel.accumulate(tile, given)
            return
        for start, count in self._blocks(given.depth):
            with k.when(self._steps.get() >= _BLOCK):
                self._set_aside()
            self._steps.set(self._steps.get() + k.index(count))
            microkernel.accumulate(tile, given.part(start, count, microkernel, tile) if count != given.depth else given)

    def _blocks(self, depth: Index) -> Iterator[tuple[Index, Index]]:
        k, microkernel = self._tile.k, self._tile.shape.microkernel
        # Micro-kernels that encode or expand have blocks of their own.
        if not microkernel.reads(F32) or microkernel.is_expanded or bounds(depth)[1] <= _BLOCK:
            yield 0, depth
            return
        for start in k.loop(0, depth, _BLOCK):
            yield start, _BLOCK if depth % _BLOCK == 0 else k.size(minimum(_BLOCK, depth - start), _BLOCK)

    def _places(self) -> list[list[Pointer]]:
        tile, lanes = self._tile, self._tile.shape.lanes
        rows = range(len(tile.partials[0]))
        return [[self._block + (r * tile.vectors + v) * lanes for v in range(tile.vectors)] for r in rows]

    def _set_aside(self) -> None:
        """Add the tile to the earlier blocks, and leave their sum in the block's place too."""
        k, lanes = self._tile.k, Lanes(self._tile.shape.lanes)
        for places, totals in zip(self._places(), self._tile.take(), strict=True):
            for place, total in zip(places, totals, strict=True):
                place.store(total)
        for i in k.loop(0, self._size, lanes.width):
            total = self._has_earlier.get().choose((self._earlier + i).load(lanes), 0)
            total += (self._block + i).load(lanes).cast(F64)
            (self._earlier + i).store(total)
            (self._block + i).store(total.cast(F32))
        self._steps.set(k.const(0))
        self._has_earlier.set(k.const(True, BOOL))

    def totals(self) -> list[list[Value]]:
        if not self._is_long:
            return self._tile.totals()
        results = [list(map(Variable, totals)) for totals in self._tile.totals()]
        with self._tile.k.when(self._has_earlier.get()):
            for places, totals in zip(self._places(), results, strict=True):
                for place, total in zip(places, totals, strict=True):
                    total.set(total.get() + place.load(Lanes(total.width)))
        return [[total.get() for total in totals] for totals in results]
