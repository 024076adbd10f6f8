"""The schedule of each kind of kernel. `scheduling` chooses them, and `kernels` and `gemm` emit what they say."""

from dataclasses import dataclass, field
from typing import Literal

from ..codegen.schedule import Schedule
from ..plan.kernels import Gemm, LoopNest
from ..plan.memory import Buffer
from ..symbolic.index import Atom, Index
from .gemm.conditioning import Conditioning
from .gemm.tile import TileShape
from .gemm.winograd.toom_cook import Transform


@dataclass(frozen=True, kw_only=True)
class LoopSchedule(Schedule):
    """Axes are numbered as in `extents`: those of the `nest`, which is reordered and merged, then its reduction's."""

    nest: LoopNest = field(repr=False)
    extents: tuple[int, ...]  # These are the sizes that it was chosen for.
    vector_axis: int | None
    transposed_axis: int | None  # Squares of vectors are turned in registers, between this axis and the vector axis.
    width: int
    blocks: tuple[tuple[int, int], ...] = ()  # A task covers so much of each axis, the outermost first.


@dataclass(frozen=True, kw_only=True)
class StencilSchedule(Schedule):
    pixels: int  # This many neighbouring outputs share their loads.
    blocks_per_task: int
    prefetches: bool
    ignores_denormals: bool


@dataclass(frozen=True, kw_only=True)
class TopKSchedule(Schedule):
    rows_per_task: int


@dataclass(frozen=True, kw_only=True)
class TreeWalkSchedule(Schedule):
    trees_together: int
    rows_per_task: int


@dataclass(frozen=True, kw_only=True)
class GemmSchedule(Schedule):
    """A task multiplies `tiles` tiles of rows by `panels` panels of weights. `order` says what it does besides.

    With "blocks" it does nothing else, and every block of panels visits one of the `bands` of rows before the next.
    With "groups" it takes one tile through several `groups`. With "bands" it encodes its tiles and takes them past
    every block. With "expanded" it turns its panel into floats first. With "rows" it takes all rows, one by one.
    """

    tile: TileShape
    order: Literal["blocks", "groups", "bands", "expanded", "rows"] = "blocks"
    tiles: int = 1
    panels: int = 1
    bands: int | None = None
    groups: int | None = None
    keeps_rows: bool = False  # Neighbouring tasks share their rows, and not their groups.
    encoded_rows: int | None = None  # If set, a step of its own encodes the rows first, this many in a task.
    prefetches_weights: int | None = None  # If set, this many tiles share the asking for the next block.
    streams_weights: bool = False
    prefetches_rows: tuple[bool, ...] = ()  # There is an entry for each run.
    prefetches_epilogue: bool = False
    skips_padding: bool = False
    ignores_denormals: bool = False
    few_rows: "GemmSchedule | None" = None  # It takes over for a run that brings very few rows.


@dataclass(frozen=True, kw_only=True)
class WinogradSchedule(Schedule):
    """There is a transform for each spatial axis, of which one or two do anything.

    Taps that a transform does not span count as more channels: the window is cut into pieces, which are stacked.
    """

    transforms: tuple[Transform, ...] = field(repr=False)
    tile: TileShape
    block: int | None = None  # If set, a task takes this many tiles through all three stages.
    members: int = 1  # This many groups form a bundle, whose channels are transformed together.
    expands: bool = False  # Weights are transformed as they are used, and take no more memory than in the model.
    products: GemmSchedule | None = None  # The planes are multiplied by it, where that is a step of its own.
    direct_tile: TileShape | None = None  # It sums the tiles that fail the test of their data.
    prefetches_inputs: tuple[bool, ...] = ()  # There is an entry for each run.
    prefetches_outputs: bool = False
    ignores_denormals: bool = False
    conditioning: Conditioning | None = field(default=None, repr=False)  # Exact sums of codes need none.
    scales: tuple[Buffer, Buffer] | None = field(default=None, repr=False)  # Expanding needs them.


@dataclass(frozen=True, kw_only=True)
class RowFusionSchedule(Schedule):
    """`parts` are the members, cut down to a block of rows. It is number `turn`, starts at `first` and has `count`."""

    rows: int
    blocks_per_task: int
    members: tuple[LoopSchedule | GemmSchedule, ...]
    parts: tuple[LoopNest | Gemm, ...] = field(repr=False)
    turn: Index = field(repr=False)
    first: Index = field(repr=False)
    count: Atom | int = field(repr=False)
