"""Attention in one pass over blocks of keys, which stores no scores.

The plan gives it as a chain: a product, a softmax of scores made from it, and another product. As in FlashAttention,
exponentials are taken against the greatest score so far, and the sums are scaled down whenever that rises.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...plan.fingerprint import Fingerprint
from ...plan.kernels import Computation, Gemm, LoopNest, Reduction, RowFusion
from ...plan.memory import Buffer
from ...plan.row_fusion import tensor_axes
from ...symbolic.dtypes import F16, F32, HALVES
from ...symbolic.expr import Expr, load, walk
from ...symbolic.index import Axis, Index, ceil_div, static
from ...symbolic.substitute import Substitution
from . import maths
from .elements import Elements, spread
from .gemm import dot, dot_size
from .halves import is_half
from .loops import count
from .source import Function, Generated, TileSchedule
from .target import Target

_WIDEST_HEAD = 256


@dataclass(frozen=True)
class AttentionSchedule(TileSchedule):
    """The tile's rows are queries and its columns are keys. The loop over keys is a pipeline of `stages`."""

    stages: int


@dataclass(frozen=True)
class Attention:
    """The result is the sum over keys of `exp(score - shift) * factor * values`.

    Expressions read `total` nodes: "dot" is a query times a key, "max" the greatest score, and "add" the sum of `exp`.
    """

    chain: RowFusion
    key: Axis
    depth: Axis
    column: Axis
    queries: Expr
    keys: Expr
    values: Expr
    score: Expr
    shift: Expr
    factor: Expr
    rounded: bool  # The model rounds the softmax's result to float16.

    @property
    def padded_heads(self) -> tuple[int, int]:
        """A tile holds a whole head of the queries, and a whole head of the values."""
        return dot_size(static(self.depth.extent)), dot_size(static(self.column.extent))


class _NotAttention(Exception):
    pass


class _Inliner:
    """Inlines the chain's intermediate results, for one row and one key. `terms` gets what each reduction combines."""

    def __init__(self, chain: RowFusion, key: Axis) -> None:
        self._chain, self._key = chain, key
        self._members = {member.store.target.storage: member for member in chain.members[:-1]}
        self._known: dict[Buffer, Expr] = {}
        self.terms: dict[str, Expr] = {}

    def position(self, member: LoopNest | Gemm, last: Index) -> dict[Axis, Index]:
        axes = tensor_axes(member)
        shared = {axes[n]: axis for n, axis in zip(self._chain.shared, self._chain.axes, strict=True)}
        return {axis: 0 if axis.extent == 1 else shared.get(axis, last) for axis in axes}

    def element(self, buffer: Buffer, indices: Sequence[Index]) -> Expr:
        member = self._members.get(buffer.storage)
        if member is None:
            return load(buffer, indices)
        position = self.position(member, self._key)
        spanned = [axis.extent for axis, i in position.items() if i is self._key]
        _require(list(position.values()) == list(indices) and spanned in ([], [self._key.extent]))
        if buffer not in self._known:
            sums = self._sums(member, position)
            nodes = {node: sums for node in walk(member.store.value) if node.op == "total" and sums is not None}
            self._known[buffer] = Substitution(position, self.element, nodes)(member.store.value)
        return self._known[buffer]

    def _sums(self, member: LoopNest | Gemm, position: dict[Axis, Index]) -> Expr | None:
        if isinstance(member, Gemm):
            return Expr("total", F32, indices=(self._key,), detail="dot")
        return self._reduced(member.reduction, position) if member.reduction else None

    def _reduced(self, reduction: Reduction, position: dict[Axis, Index]) -> Expr:
        combine, start = reduction.combine, reduction.start
        plain = start.op == "const" and start.detail == {"max": -np.inf, "add": 0}.get(combine)
        over = [axis.extent for axis in reduction.over]
        _require(plain and combine not in self.terms)
        _require(over == [self._key.extent] and self._key not in position.values())
        self.terms[combine] = start  # This placeholder rejects a second such reduction within the term.
        self.terms[combine] = Substitution(position | {reduction.over[0]: self._key}, self.element)(reduction.term)
        return Expr("total", start.dtype, detail=combine)


def recognise(chain: RowFusion) -> Attention | None:
    try:
        return _recognise(chain)
    except _NotAttention:
        return None


def _require(condition: object) -> None:
    if not condition:
        raise _NotAttention


def _recognise(chain: RowFusion) -> Attention:
    first, *middle, last = chain.members
    if not (isinstance(first, Gemm) and isinstance(last, Gemm) and all(isinstance(x, LoopNest) for x in middle)):
        raise _NotAttention
    _require(all(buffer in chain.private for buffer in chain.targets[:-1]))
    _require(all(x.runs[0].dtype == F32 and x.start.op == "const" and x.start.detail == 0 for x in (first, last)))
    _require(all(isinstance(size, int) and size <= _WIDEST_HEAD for size in (first.depth, last.columns)))
    key, depth, column = Axis(first.columns), Axis(first.depth), Axis(last.columns)
    inliner = _Inliner(chain, key)
    places = [inliner.position(member, 0) for member in (first, last)]
    before, after = ([place[axis] for axis in x.axes[:-1]] for x, place in zip((first, last), places, strict=True))
    assert isinstance(first.weights, Computation) and isinstance(last.weights, Computation)

    sources = [buffer for buffer in chain.targets[:-1] if buffer.storage is last.runs[0].storage]
    _require(sources and not any(node.op == "load" and node.detail in chain.private for node in walk(last.store.value)))
    weight = inliner.element(sources[0], [*list(places[1].values())[:-1], key])
    rounded = weight.op == "cast" and weight.operands[0].dtype == F16
    while weight.op == "cast" and weight.operands[0].dtype in (F32, *HALVES):
        weight = weight.operands[0]
    _require(weight.op == "mul" and inliner.terms.keys() == {"max", "add"})
    power, factor = weight.operands
    _require(power.op == "decay" and power.dtype == F32 and power.operands[0].op == "sub")
    score, shift = power.operands[0].operands
    _require(key not in shift.axes | factor.axes)
    _require(_same(score, inliner.terms["max"], chain, key) and _same(power, inliner.terms["add"], chain, key))
    _require(_sums_in(score) <= {"dot"} and _sums_in(shift) <= {"max"})

    queries = first.runs[0][*before, depth]
    keys = first.weights.at([*before[: first.batch_rank], 0, depth, key])
    values = last.weights.at([*after[: last.batch_rank], 0, key, column])
    _require(chain.axes[-1] not in keys.axes | values.axes)
    return Attention(chain, key, depth, column, queries, keys, values, score, shift, factor, rounded)


def _sums_in(x: Expr) -> set[str]:
    return {node.detail for node in walk(x) if node.op == "total"}


def _same(a: Expr, b: Expr, chain: RowFusion, key: Axis) -> bool:
    one, other = (Fingerprint((*chain.axes, key, x)) for x in (a, b))
    return one.key == other.key and one.storages == other.storages


def generate(attention: Attention, schedule: AttentionSchedule, target: Target) -> Generated:
    chain, key, depth, column = attention.chain, attention.key, attention.depth, attention.column
    *outer, row = chain.axes
    (height, width), (deep, wide) = schedule.tile, attention.padded_heads
    halves = [is_half(x, target.halves) for x in (attention.queries, attention.keys, attention.values)]

    k = Function(target.halves)
    head, block = k.grid([count(outer), ceil_div(row.extent, height)])
    rows, columns = k.lanes(row.extent, block, height, 0), k.lanes(column.extent, 0, wide, 1)
    depth_across, depth_down = k.lanes(depth.extent, 0, deep, 1), k.lanes(depth.extent, 0, deep, 0)
    position = spread(head, outer) | {row: rows, column: columns}
    at_start = Elements(k, position | {depth: depth_across})
    queries = at_start.operand(attention.queries, [rows, depth_across], (height, deep))
    zero, lowest = k.let(maths.literal(0, F32)), k.let(maths.literal(-np.inf, F32))
    top, total = (k.accumulator((height, 1), first, [rows]) for first in (lowest, zero))
    sums = k.accumulator((height, wide), zero, [rows, columns])

    with k.loop(ceil_div(key.extent, width)) as part:
        across, down = (k.lanes(key.extent, part, width, dimension) for dimension in (1, 0))
        at_keys = Elements(k, position | {depth: depth_down, key: across})
        keys = at_keys.operand(attention.keys, [depth_down, across], (deep, width))
        dots = k.let(dot(k, queries, keys, None, halves[0] and halves[1], target.fast), [rows, across])
        scores = Elements(k, position | {key: across}, {"dot": dots})(attention.score)
        if present := k.mask([across]):
            scores = k.let(f"tl.where({present}, {scores}, {lowest})")
        scores = k.let(f"tl.broadcast_to({scores}, {[height, width]})", [rows, across])
        new_top = k.let(maths.apply("max", F32, top, maths.fold("max", F32, scores)), [rows])
        base = k.let(f"tl.where({new_top} == {lowest}, {zero}, {new_top})")  # Every key so far may be masked.
        shrink, powers = k.let(f"tl.exp({top} - {base})"), k.let(f"tl.exp({scores} - {base})")
        values = Elements(k, position | {key: down}).operand(attention.values, [down, columns], (width, wide))
        onto = k.let(f"{sums} * {shrink}")
        k.emit(f"{sums} = {dot(k, powers, values, onto, attention.rounded and halves[2], target.fast)}")
        k.emit(f"{total} = {total} * {shrink} + {maths.fold('add', F32, powers)}")
        k.emit(f"{top} = {new_top}")

    totals: dict[object, str] = {"max": k.let(top)}
    rescale = k.let(f"tl.exp({top} - {Elements(k, position, totals)(attention.shift)})")
    totals["add"] = k.let(f"{total} * {rescale}")
    result = k.let(f"{sums} * ({rescale} * {Elements(k, position, totals)(attention.factor)})")
    if not isinstance(key.extent, int):  # With no keys, the factor divides by zero.
        result = k.let(f"tl.where({k.exact(key.extent)} > 0, {result}, {zero})")
    last = chain.members[-1]
    epilogue = {axis: position.get(axis, columns if axis is last.axes[-1] else 0) for axis in last.axes}
    Elements(k, epilogue, {None: result}).store(last.store, [rows, columns])
    return k.finish(schedule, schedule.stages)
