"""Run a chain of kernels a few rows at a time, so that what passes between them stays in the cache.

Softmax and the normalisations are such chains. So is attention in any spelling: a product, loops over its rows and
another product. Its scores then exist only for the current rows.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from ..symbolic.expr import Expr, load, loads
from ..symbolic.index import Axis, Index, hint, hinted_stride, product, round_up, typical
from ..symbolic.substitute import Substitution
from .fingerprint import Fingerprint
from .kernels import Computation, Gemm, Kernel, LoopNest, RowFusion
from .memory import Buffer, Storage, allocate
from .nests import changed, expressions

_SHORTEST_ROW = 24  # Shorter rows are better vectorised across rows.
_LONGEST_ROW = 1 << 16
_MAX_MEMBERS = 12
_MAX_GAP = 32  # This many unrelated kernels may lie between two members.
_THIN = 256  # A product joins only if its right operand is this thin, since each task reads all of that operand.


def fuse_rows(kernels: Sequence[Kernel]) -> list[Kernel]:
    if not any(map(_row_axes, kernels)):
        return list(kernels)
    touched = {id(kernel): set(Fingerprint(kernel).storages) for kernel in kernels}
    users = Counter(storage for storages in touched.values() for storage in storages)

    def depends(later: Kernel, earlier: Iterable[Kernel]) -> bool:
        return any(buffer.storage in touched[id(later)] for kernel in earlier for buffer in kernel.targets)

    done: list[Kernel] = []
    pending = list(reversed(kernels))
    while pending:
        kernel = pending.pop()
        shared = _row_axes(kernel)
        if shared is None:
            done.append(kernel)
            continue
        # Unrelated kernels on either side go before the chain.
        chain, unrelated = [kernel], list[Kernel]()
        while pending and len(unrelated) < _MAX_GAP:
            if not depends(pending[-1], chain):
                unrelated.append(pending.pop())
            elif _can_fuse([*chain, pending[-1]], shared):
                done += unrelated
                chain, unrelated = [*chain, pending.pop()], []
            else:
                break
        pending += reversed(unrelated)
        for place in reversed(range(max(len(done) - _MAX_GAP, 0), len(done))):
            candidate = done[place]
            if _can_fuse([candidate, *chain], shared) and not any(depends(x, [candidate]) for x in done[place + 1 :]):
                chain.insert(0, done.pop(place))
        if len(chain) > 1:
            kernel = _joined(chain, shared, users - Counter(s for member in chain for s in touched[id(member)]))
            touched[id(kernel)] = set().union(*(touched[id(member)] for member in chain))
        done.append(kernel)
    return done


def _strides(node: Expr, axes: Sequence[Axis]) -> list[int]:
    address = node.detail.address(node.indices)
    return [abs(hinted_stride(address, axis)) for axis in axes]


def _row_axes(nest: Kernel) -> list[int] | None:
    """Returns the axes outside all that a reduction reads, innermost last, if they leave rows of a useful length."""
    if not isinstance(nest, LoopNest) or not nest.reduction or not (reads := loads(nest.reduction.term)):
        return None
    span, strides = max(_strides(reads[0], nest.reduction.over), default=0), _strides(reads[0], nest.axes)
    shared = sorted((n for n, step in enumerate(strides) if step > span), key=lambda n: -strides[n])
    rows = typical(product(nest.axes[n].extent for n in shared))
    inner = [axis for n, axis in enumerate(nest.axes) if n not in shared]
    length = typical(product(axis.extent for axis in (*inner, *nest.reduction.over)))
    longest = _LONGEST_ROW if rows >= 8 else _LONGEST_ROW // 8  # A few long rows would leave threads idle.
    return shared if shared and _SHORTEST_ROW <= length <= longest else None


def tensor_axes(kernel: Kernel) -> list[Axis]:
    """Returns a kernel's axes in its target's order, or an empty list unless it writes at exactly those axes."""
    axes = [i for i in kernel.store.indices if isinstance(i, Axis)]
    return axes if len(axes) == len(kernel.store.indices) and set(axes) == set(kernel.axes) else []


def _can_fuse(chain: Sequence[Kernel], shared: Sequence[int]) -> bool:
    """Returns whether every member has the shared axes outermost, and reads only its own row of the others' results."""
    written = {member.store.target.storage: member.store.target for member in chain}
    if len(written) < len(chain) or len(chain) > _MAX_MEMBERS or not all(_has_rows(x, shared) for x in chain):
        return False
    if len({tuple(tensor_axes(member)[n].extent for n in shared) for member in chain}) > 1:
        return False
    linked = set()
    for member in chain:
        axes = tensor_axes(member)
        if isinstance(member, Gemm):
            assert isinstance(member.weights, Computation)
            if any(node.detail.storage in written for node in loads(member.weights.element)):
                return False
            [run] = member.runs
            source, reads = written.get(run.storage), loads(member.store.value, member.start)
            if source and not _is_left_operand(source, member):
                return False
            reads += [source[axes]] if source else []
        else:
            assert isinstance(member, LoopNest)
            reads = loads(*expressions(member)[1:])
        for node in reads:
            if node.detail.storage in written:
                if node.detail is not written[node.detail.storage] or len(node.indices) != len(axes):
                    return False
                if any(node.indices[n] is not axes[n] for n in shared):
                    return False
                linked |= {node.detail.storage, member.store.target.storage}
    return len(linked) == len(chain)


def _has_rows(kernel: Kernel, shared: Sequence[int]) -> bool:
    axes = tensor_axes(kernel)
    if len(axes) <= max(shared):
        return False
    inner = [n for n, axis in enumerate(axes) if n not in shared and axis.extent != 1]
    if isinstance(kernel, Gemm):
        thin = min(hint(kernel.depth), hint(kernel.columns)) <= _THIN and type(kernel.weights) is Computation
        return thin and kernel.window is None and shared[-1] == len(axes) - 2 and inner == [len(axes) - 1]
    is_too_long = hint(product(axes[n].extent for n in inner)) > _LONGEST_ROW
    if not isinstance(kernel, LoopNest) or kernel.in_order or is_too_long:
        return False
    return not inner or any(kernel.store.target.strides[n] == 1 for n in inner)


def _is_left_operand(buffer: Buffer, kernel: Gemm) -> bool:
    [run], axes = kernel.runs, tensor_axes(kernel)
    if len(buffer.shape) != len(axes) or run.shape[-1] != buffer.shape[-1]:
        return False
    indices = dict(zip(kernel.axes, (0 if axis.extent == 1 else axis for axis in kernel.axes), strict=True))
    return run.address(list(indices.values())) == buffer.address([indices[axis] for axis in axes])


def _joined(chain: Sequence[Kernel], shared: Sequence[int], outsiders: Counter[Storage]) -> RowFusion:
    targets = [member.store.target for member in chain]
    private = tuple(buffer for buffer in targets if buffer.storage.place == "arena" and not outsiders[buffer.storage])
    axes, origins = tensor_axes(chain[-1]), dict.fromkeys(origin for member in chain for origin in member.origins)
    members = tuple(member for member in chain if isinstance(member, LoopNest | Gemm))
    outer = tuple(axes[n] for n in shared)
    return RowFusion(outer, chain[-1].store, tuple(shared), members, private, origins=tuple(origins))


def members_at(rows: RowFusion, corner: Sequence[Index], count: Index, most: int) -> list[LoopNest | Gemm]:
    """The members, cut down to `count` rows from `corner`, with their private results in room for the `most` rows."""
    scratch = {buffer.storage: _in_scratch(buffer, rows.shared, corner[-1], most) for buffer in rows.private}

    def moved(buffer: Buffer) -> Buffer:
        return scratch.get(buffer.storage, buffer)

    members: list[LoopNest | Gemm] = []
    for member in rows.members:
        axes = tensor_axes(member)
        starts = {axes[n]: start for n, start in zip(rows.shared, corner, strict=True)}
        parts = {axis: Axis(count if axis is axes[rows.shared[-1]] else 1) for axis in starts}
        places = {axis: starts[axis] + (0 if part.extent == 1 else part) for axis, part in parts.items()}
        change = Substitution(places, lambda buffer, indices: load(moved(buffer), indices))
        member = replace(member, store=replace(member.store, target=moved(member.store.target)))
        if isinstance(member, LoopNest):
            members.append(changed(member, {axis: [part] for axis, part in parts.items()}, change))
            continue
        [run], new_axes = member.runs, tuple(parts.get(axis, axis) for axis in member.axes)
        if run.storage in scratch:
            run = scratch[run.storage].transposed([axes.index(axis) for axis in member.axes])
        first = [starts.get(axis, 0) for axis in member.axes]
        run = _part(run, first[:-1], [axis.extent for axis in new_axes[:-1]])
        store, start = member.store.substituted(change), change(member.start)
        members.append(replace(member, axes=new_axes, store=store, runs=(run,), start=start))
    return members


def _part(buffer: Buffer, corner: Sequence[Index], shape: Sequence[Index]) -> Buffer:
    """A buffer cut down along its leading axes."""
    rest = buffer.shape[len(corner) :]
    return replace(buffer, shape=(*shape, *rest), offset=buffer.address([*corner, *[0] * len(rest)]))


def _in_scratch(buffer: Buffer, shared: Sequence[int], first_row: Index, rows: int) -> Buffer:
    """A stand-in for `buffer` that takes the same indices, but holds only the rows in hand."""
    shape = [1 if n in shared else size for n, size in enumerate(buffer.shape)]
    order = sorted(range(len(shape)), key=lambda n: (buffer.strides[n] == 1, -hint(buffer.strides[n])))
    row = allocate(shape, buffer.dtype, order)
    pitch = 1 if row.storage.size == 1 else round_up(row.storage.size, 32) + 16
    between_rows: dict[int, Index] = {**dict.fromkeys(shared, 0), shared[-1]: pitch}
    strides = tuple(between_rows.get(n, step) for n, step in enumerate(row.strides))
    return Buffer(Storage("scratch", buffer.dtype, rows * pitch), buffer.shape, strides, -first_row * pitch)
