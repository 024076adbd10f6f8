"""The test of a tile's data: each output's window is summed from the columns that the input transform reads."""

import functools

from ....llvm.builder import Lanes, Pointer, Variable
from ....llvm.task_function import TaskFunction
from ....llvm.values import Value, lane_sums
from ....symbolic.dtypes import BOOL, F32, I32
from ....symbolic.index import Index
from ..conditioning import Conditioning, Gauge
from .toom_cook import Transform


class WindowSums:
    """Each group of a bundle has a record of vectors. In each, the pixels down the tile have two lanes apiece: the sum
    of their magnitudes, and that of their squares.
    """

    def __init__(
        self, k: TaskFunction, conditioning: Conditioning, down: Transform, across: Transform, members: int
    ) -> None:
        self._k, self._conditioning, self._down, self._across, self._members = k, conditioning, down, across, members
        self._lanes = Lanes(8 if down.n == 4 else 16)
        # A record is each window across, the whole tile, the bits that are in use, and each column.
        self._whole, self._bits, self._columns = range(across.m, across.m + 3)
        self._records = k.local(members * (self._columns + across.n) * self._lanes.width, F32)
        for member in k.loop(0, members):
            for number in range(self._columns):
                self._place(member, number).store(k.zeros(F32, self._lanes.width))

    def _place(self, member: Index, number: Index) -> Pointer:
        return self._records + (member * (self._columns + self._across.n) + number) * self._lanes.width

    def _add(self, member: Index, number: int, value: Value) -> None:
        self._place(member, number).store(self._place(member, number).load(self._lanes) + value)

    def gauge(self) -> Gauge:
        return Gauge(self._k, self._conditioning, self._k.target.lanes, self._down.n)

    def add_column(self, member: Index, j: Index, gauge: Gauge) -> None:
        totals = [total.get() for pair in zip(gauge.sums, gauge.squares, strict=True) for total in pair]
        self._place(member, self._columns + j).store(lane_sums(totals).padded(self._lanes.width))
        if self._conditioning.is_coarse:
            bits = self._place(member, self._bits).of(I32)
            bits.store(bits.load() | gauge.bits.get().fold("or"))

    def add_piece(self, has_last_down: Value, has_last_across: Value) -> None:
        """Add the columns to the windows. The last tap of a piece may lie beyond the kernel."""
        down, across, width = self._down, self._across, self._lanes.width

        def window(taps: list[Value], has_last: Value) -> Value:
            return functools.reduce(Value.__add__, taps[:-1], has_last.choose(taps[-1], 0))

        for member in self._k.loop(0, self._members):
            columns = [self._place(member, self._columns + j).load(self._lanes) for j in range(across.n)]
            self._add(member, self._whole, functools.reduce(Value.__add__, columns))
            for number in range(across.m):
                line = window(columns[number : number + across.r], has_last_across)
                shifted = [line.shuffle([(lane + 2 * t) % width for lane in range(width)]) for t in range(down.r)]
                self._add(member, number, window(shifted, has_last_down))

    def fail(self, down: Index, across: Index) -> Value:
        """Says whether any window fails, among the first so many `down` and `across`, which have an output."""
        k, width, failed = self._k, self._lanes.width // 2, Variable(self._k.const(False, BOOL))
        present = k.first_lanes(down, width).mask
        assert present is not None
        for member in k.loop(0, self._members):
            gauge = Gauge(k, self._conditioning, 1)
            gauge.bits.set(self._place(member, self._bits).of(I32).load())
            whole = self._place(member, self._whole).load(self._lanes).shuffle(range(1, 2 * width, 2)).fold("add")
            for number in k.loop(0, across):
                pairs = self._place(member, number).load(self._lanes)
                sums, squares = (pairs.shuffle(range(half, 2 * width, 2)) for half in (0, 1))
                sums, squares = (present.choose(x, x.lane(0)) for x in (sums, squares))
                failed.set(failed.get() | gauge.fails(sums, squares, whole))
        return failed.get()
