"""Reshape loop nests so that their inner loops have no conditions and no divisions, and are as long as they can be."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..symbolic import guards
from ..symbolic.dtypes import BOOL
from ..symbolic.expr import Expr, const, walk
from ..symbolic.index import Axis, Compound, Index, atoms_of, ceil_div, hint, hinted_stride, product, stride, varies
from ..symbolic.substitute import Substitution
from .kernels import LoopNest, Reduction, Store
from .memory import Buffer

_WORTH_CUTTING = 512  # A nest with fewer elements keeps its branches.
_MAX_PIECES = 1024


def expressions(nest: LoopNest) -> list[Expr]:
    """Returns all that a nest evaluates. The first item is its target, in the form of a load."""
    reduction = [nest.reduction.start, nest.reduction.term] if nest.reduction else []
    return [nest.store.target[nest.store.indices], nest.store.value, *reduction]


def changed(nest: LoopNest, new_axes: dict[Axis, Sequence[Axis]], change: Substitution) -> LoopNest:
    def renamed(axes: Sequence[Axis]) -> tuple[Axis, ...]:
        return tuple(new for axis in axes for new in new_axes.get(axis, [axis]))

    old = nest.reduction
    reduction = old and Reduction(renamed(old.over), old.combine, change(old.start), change(old.term))
    return replace(nest, axes=renamed(nest.axes), store=nest.store.substituted(change), reduction=reduction)


def cut_at_branches(nest: LoopNest) -> list[LoopNest]:
    """Cut a join or a padding into one nest for each side."""
    if nest.reduction or hint(product(axis.extent for axis in nest.axes)) < _WORTH_CUTTING:
        return [nest]
    done: list[LoopNest] = []
    pending = [nest]
    while pending:
        piece = pending.pop()
        cut = min(_cuts(piece), key=lambda cut: piece.axes.index(cut[1]), default=None)
        if cut is None or len(done) + len(pending) >= _MAX_PIECES:
            done.append(piece)
            continue
        condition, axis, step = cut
        rest = condition.indices[0] - axis * step
        point = guards.clamp(ceil_div(-rest, step) if step > 0 else rest // -step + 1, 0, axis.extent)
        for start, count, holds in (point, axis.extent - point, step < 0), (0, point, step > 0):
            if count != 0:
                part = Axis(count)
                index = start + (0 if count == 1 else part)
                change = Substitution({axis: index}, nodes={condition: const(holds, BOOL)})
                pending.append(changed(piece, {axis: [part]}, change))
    return done


def _cuts(nest: LoopNest) -> Iterator[tuple[Expr, Axis, int]]:
    conditions = [node.operands[0] for node in walk(nest.store.value) if node.op == "branch"]
    for condition in walk(*conditions):
        if condition.op == "negative" and len(condition.axes) == 1:
            [axis] = condition.axes
            step = stride(condition.indices[0], axis)
            if isinstance(step, int) and not varies(condition.indices[0] - axis * step):
                yield condition, axis, step


def without_unit_axes(nest: LoopNest) -> LoopNest:
    units = [axis for axis in (*nest.axes, *nest.over) if axis.extent == 1]
    return changed(nest, dict.fromkeys(units, ()), Substitution(dict.fromkeys(units, 0))) if units else nest


def without_division(nest: LoopNest) -> LoopNest:
    """Split each axis that an index divides evenly into a quotient axis and a remainder axis."""
    while split := next(_divisions(nest), None):
        axis, divisor = split
        outer, inner = Axis(axis.extent // divisor), Axis(divisor)
        nest = changed(nest, {axis: [outer, inner]}, Substitution({axis: outer * divisor + inner}))
    return nest


def simplified(nest: LoopNest) -> LoopNest:
    """Flatten addresses, split axes to remove division, order them as the target lies, and merge neighbours."""
    nest = without_division(_flattened(nest))

    def by_stride(axes: Sequence[Axis], addresses: list[Index]) -> tuple[Axis, ...]:
        return tuple(sorted(axes, key=lambda axis: -max((abs(hinted_stride(a, axis)) for a in addresses), default=0)))

    nest = replace(nest, axes=by_stride(nest.axes, list(nest.store.indices)))
    if nest.reduction:
        reads = [node.indices[0] for node in walk(nest.reduction.term) if node.op == "load"]
        nest.reduction = replace(nest.reduction, over=by_stride(nest.reduction.over, reads[:1]))
    while pair := next(_mergeable(nest), None):
        outer, inner = pair
        merged = Axis(outer.extent * inner.extent)
        nest = changed(nest, {outer: [], inner: [merged]}, Substitution({outer: 0, inner: merged}))
    return nest


def _flattened(nest: LoopNest) -> LoopNest:
    flat: dict[Buffer, Buffer] = {}

    def flat_load(buffer: Buffer, indices: Sequence[Index]) -> Expr:
        line = flat.setdefault(buffer, Buffer(buffer.storage, (buffer.storage.size,), (1,), pinned=True))
        return line[(buffer.address(indices),)]

    nest = changed(without_unit_axes(nest), {}, Substitution({}, flat_load))
    target = flat_load(nest.store.target, nest.store.indices)
    return replace(nest, store=Store(target.detail, target.indices, nest.store.value))


def _indices(nest: LoopNest) -> list[Index]:
    return [i for node in walk(*expressions(nest)) for i in node.indices]


def _divisions(nest: LoopNest) -> Iterator[tuple[Axis, Index]]:
    pending, own = _indices(nest), {*nest.axes, *nest.over}
    while pending:
        for atom in atoms_of(pending.pop()):
            if isinstance(atom, Compound) and atom.varies:
                pending.append(atom.left)
                axis, divides = atom.left, atom.kind in ("//", "%") and not varies(atom.right)
                if divides and isinstance(axis, Axis) and axis in own and axis.extent % atom.right == 0:
                    yield axis, atom.right


def _mergeable(nest: LoopNest) -> Iterator[tuple[Axis, Axis]]:
    indices = _indices(nest)
    for axes in nest.axes, nest.over:
        for outer, inner in itertools.pairwise(axes):
            steps = ((stride(i, outer), stride(i, inner)) for i in indices)
            if all(coarse is not None and fine is not None and coarse == fine * inner.extent for coarse, fine in steps):
                yield outer, inner
