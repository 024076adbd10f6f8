"""Run a chain of reductions and elementwise loops row by row, as Softmax and the normalisations want.

Each row then comes from memory once, and what passes between the loops stays in the cache.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from .expr import Expr, loads
from .fingerprint import Fingerprint
from .index import Axis, hint, hinted_stride, product
from .kernels import Kernel, Nest, Rows
from .memory import Buffer, allocate
from .nests import expressions

_SHORTEST_ROW = 24  # shorter ones are better vectorised across rows
_LONGEST_ROW = 1 << 16
_MAX_NESTS = 12


def fuse_rows(kernels: Sequence[Kernel]) -> list[Kernel]:
    result: list[Kernel] = []
    position = 0
    while position < len(kernels):
        kernel = kernels[position]
        position += 1
        shared = _row_axes(kernel) if isinstance(kernel, Nest) else None
        if shared is None or not isinstance(kernel, Nest):
            result.append(kernel)
            continue
        chain = [kernel]
        while (
            position < len(kernels) and isinstance(later := kernels[position], Nest) and _fits([*chain, later], shared)
        ):
            chain.append(later)
            position += 1
        while result and isinstance(earlier := result[-1], Nest) and _fits([earlier, *chain], shared):
            chain.insert(0, earlier)
            result.pop()
        result.append(_joined(chain, shared) if len(chain) > 1 else kernel)

    chains = [kernel for kernel in result if isinstance(kernel, Rows)]
    users = Counter(storage for kernel in result for storage in Fingerprint(kernel).storages) if chains else Counter()
    for kernel in chains:
        for nest in kernel.nests:
            if users[nest.store.target.storage] == 1:
                _keep_one_row(nest.store.target, kernel.shared)
    return result


def _strides(node: Expr, axes: Sequence[Axis]) -> list[int]:
    address = node.detail.address(node.indices)
    return [abs(hinted_stride(address, axis)) for axis in axes]


def _row_axes(nest: Nest) -> list[int] | None:
    """The axes that lie outside all that a reduction reads, innermost last, if that makes rows of a useful length."""
    reads = loads(nest.reduction.term) if nest.reduction else []
    if not reads or not nest.reduction:
        return None
    span, strides = max(_strides(reads[0], nest.reduction.over), default=0), _strides(reads[0], nest.axes)
    shared = sorted((n for n, step in enumerate(strides) if step > span), key=lambda n: -strides[n])
    rows = hint(product(nest.axes[n].extent for n in shared))
    length = hint(product(axis.extent for axis in (*nest.axes, *nest.reduction.over))) // max(rows, 1)
    # A few long rows would leave threads idle.
    return shared if _SHORTEST_ROW <= length <= (_LONGEST_ROW if rows >= 8 else _LONGEST_ROW // 8) else None


def _fits(chain: Sequence[Nest], shared: Sequence[int]) -> bool:
    """Whether every nest has the shared axes outermost, and reads of the others' results only its own row."""
    written: dict[object, Buffer] = {nest.store.target.storage: nest.store.target for nest in chain}
    if len(written) < len(chain) or len(chain) > _MAX_NESTS:
        return False
    first, linked = chain[0], set()
    for nest in chain:
        if nest.in_order or nest.store.indices != nest.axes or len(nest.axes) != len(first.axes):
            return False
        if any(nest.axes[n].extent != first.axes[n].extent for n in shared):
            return False
        target, *values = expressions(nest)
        steps = [
            step for n, step in enumerate(_strides(target, nest.axes)) if n not in shared and nest.axes[n].extent != 1
        ]
        inner = hint(product(axis.extent for n, axis in enumerate(nest.axes) if n not in shared))
        if inner > _LONGEST_ROW or (steps and min(steps) != 1):
            return False
        for node in loads(*values):
            if node.detail.storage in written:
                if node.detail is not written[node.detail.storage] or any(
                    node.indices[n] is not nest.axes[n] for n in shared
                ):
                    return False
                linked |= {node.detail.storage, nest.store.target.storage}
    return len(linked) == len(chain)


def _joined(chain: Sequence[Nest], shared: Sequence[int]) -> Rows:
    last, origins = chain[-1], dict.fromkeys(origin for nest in chain for origin in nest.origins)
    return Rows(tuple(last.axes[n] for n in shared), last.store, tuple(shared), tuple(chain), origins=tuple(origins))


def _keep_one_row(buffer: Buffer, shared: Sequence[int]) -> None:
    """Move a result that nothing else reads to the thread's scratch."""
    shape = [1 if n in shared else size for n, size in enumerate(buffer.shape)]
    if buffer.storage.place == "arena" and not buffer.pinned and all(isinstance(size, int) for size in shape):
        order = sorted(range(len(shape)), key=lambda n: -hint(buffer.strides[n]))
        row = allocate(shape, buffer.dtype, order, scratch=True)
        buffer.storage, buffer.strides = row.storage, tuple(0 if n in shared else s for n, s in enumerate(row.strides))
