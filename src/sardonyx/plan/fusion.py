"""Which tensors get memory, and which are computed inside the kernels that read them."""

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from typing import TypeGuard

from ..symbolic import guards
from ..symbolic.expr import Computed, Expr, loads, walk
from ..symbolic.functions import FLOAT_FUNCTIONS
from ..symbolic.index import atoms_of, hint, product
from ..tensors.contraction import Convolution, Pooling
from ..tensors.pixels import Pixels
from ..tensors.tensor import Constant, Map, Pattern, Reduce, Table, Tensor, work
from ..tensors.top_k import TopK
from ..tensors.updates import Update

_MAX_DEPTH = 64  # Fused expressions are rebuilt recursively, so their depth is limited.
_MAX_COPIES = 32  # A view is inlined at no more than this many different indices.
_MAX_RECOMPUTED_COST = 12  # The unit is one cheap operation for each element.
_MOVEMENT = {"load", "branch", "negative"}

# A use is the stored tensor whose kernel reads, and the path of loads that leads there.
type _Use = tuple[Tensor, Hashable]
type _Reads = dict[Tensor, dict[_Use, float]]  # For each tensor, this counts the elements that each use reads.
_ALIGNED = "aligned"  # This path reads at the kernel's own indices.
_OPERAND = "operand"  # This path ends at a kernel that needs the tensor in memory.


def is_given(tensor: Tensor) -> bool:
    """Returns whether the tensor has its contents before any kernel runs."""
    return tensor.slot is not None or isinstance(tensor, Constant)


def is_stencil(pattern: Pattern | None) -> TypeGuard[Convolution | Pooling]:
    return isinstance(pattern, Pooling) or (isinstance(pattern, Convolution) and pattern.is_stencil)


def fuse(tensors: Sequence[Tensor], outputs: Collection[Tensor], enabled: bool = True) -> dict[Tensor, Reduce | None]:
    """Map each tensor that must be stored to its anchor: the reduction whose epilogue it is, or None."""
    computed = [tensor for tensor in tensors if not is_given(tensor)]
    in_epilogue = _possible_epilogues(computed)
    recomputable = _cheap_broadcasts(computed).keys() | _deviations(computed)
    patterns = [tensor.pattern for tensor in computed if isinstance(tensor, Reduce)]
    stenciled = {pattern.x for pattern in patterns if is_stencil(pattern)}
    kept = {*outputs, *(tensor for tensor in computed if isinstance(tensor, Pixels))}
    stored: dict[Tensor, Reduce | None] = {}
    reads: _Reads = defaultdict(dict)
    depth: dict[Tensor, int] = defaultdict(int)
    for tensor in reversed(computed):
        uses = reads.pop(tensor, {})
        if not isinstance(tensor, Map):
            stored[tensor] = None
            _count_special_kernel(tensor, reads)
            continue
        is_join = tensor.body.op == "branch" and len(tensor.sources) > 1
        if is_join and (tensor in stenciled or sum(path != _OPERAND for _, path in uses) > 1):
            kept.add(tensor)  # It would be copied anyway, and once it is stored its parts can be placed in it.
        may_fuse = tensor not in kept and depth[tensor] < _MAX_DEPTH and len(uses) <= _MAX_COPIES
        if isinstance(tensor, Reduce):
            root, path = next(iter(uses), (tensor, None))
            if not (enabled and may_fuse and len(uses) == 1 and path == _ALIGNED and stored[root] is None):
                root = tensor
            stored[root] = tensor
            _count_reduction(tensor, root, reads)
            continue
        needs_memory = tensor in outputs or any(path == _OPERAND for _, path in uses)
        recomputed = enabled and tensor in recomputable and not needs_memory
        if not (recomputed or (may_fuse and _worth_inlining(tensor, uses, tensor in in_epilogue, enabled))):
            stored[tensor], depth[tensor] = None, 0
            uses = {(tensor, _ALIGNED): hint(tensor.size)}
        for node in tensor.loads:
            source, same = node.detail, _is_aligned(tensor, node)
            depth[source] = max(depth[source], depth[tensor] + tensor.body.depth)
            # Each side of a join is read for only its share of the elements.
            share = min(1, hint(source.size) / max(hint(tensor.size), 1)) if tensor.body.op == "branch" else 1
            for (root, path), count in uses.items():
                reads[source][root, path if same or path == _OPERAND else (path, node)] = count * (share or 1)
    return stored


def _possible_epilogues(tensors: Sequence[Tensor]) -> set[Tensor]:
    """Returns the contractions, and the elementwise chains after them that nothing reads at other indices."""
    found: set[Tensor] = set()
    maps = [tensor for tensor in tensors if isinstance(tensor, Map)]
    read_elsewhere = {source for tensor in maps if isinstance(tensor, Reduce) for source in tensor.sources}
    read_elsewhere |= {x.detail for tensor in maps for x in tensor.loads if not _is_aligned(tensor, x)}
    for tensor in maps:
        aligned = {x.detail for x in tensor.loads if _is_aligned(tensor, x)}
        if (isinstance(tensor, Reduce) and tensor.pattern) or (aligned & found) - read_elsewhere:
            found.add(tensor)
    return found


def _deviations(tensors: Sequence[Tensor]) -> set[Tensor]:
    """Returns tensors such as `x - mean(x)`, which cost no more to recompute than to load."""
    found: set[Tensor] = set()
    for tensor in tensors:
        if type(tensor) is Map and len(tensor.loads) == tensor.body.depth in (2, 3):
            x, *summaries = (node.detail for node in tensor.loads)
            is_plain = all(node.op in ("add", "sub", "mul", "load") for node in walk(tensor.body))
            if is_plain and summaries[-1].shape == summaries[0].shape:
                parts = summaries[-1], *summaries[-1].sources
                sums = (part for part in parts if isinstance(part, Reduce) and not part.pattern)
                if any(x in (term, *term.sources) for part in sums for term in part.sources):
                    found.add(tensor)
    return found


def _cheap_broadcasts(tensors: Sequence[Tensor]) -> dict[Tensor, int]:
    """Returns the cost of each large tensor that a few operations make from far smaller ones, such as a mask.

    They are recomputed wherever they are read, since their memory would grow with the square of a length.
    """
    costs: dict[Tensor, int] = {}
    for tensor in tensors:
        if type(tensor) is Map and sum(size != 1 for size in tensor.shape[-2:]) == 2 and _is_large_matrix(tensor):
            cost = sum(_operations(node, tensor, costs) for node in walk(tensor.body))
            if cost <= _MAX_RECOMPUTED_COST:
                costs[tensor] = cost
    return costs


def _operations(node: Expr, tensor: Map, costs: dict[Tensor, int]) -> int:
    """Returns what a node of `tensor` costs. `costs` has the tensors that are recomputed where they are read."""
    too_costly = _MAX_RECOMPUTED_COST + 1
    if node.op == "load":
        is_small = len(node.axes & set(tensor.axes[-2:])) < 2 and node.detail.size != tensor.size
        return 1 if is_small else costs.get(node.detail, too_costly)
    return too_costly if node.op in FLOAT_FUNCTIONS else int(node.op != "const")


def _is_large_matrix(tensor: Tensor) -> bool:
    return not any(isinstance(size, int) for size in tensor.shape[-2:]) or hint(product(tensor.shape[-2:])) >= 1 << 20


def _count_reduction(tensor: Reduce, root: Tensor, reads: _Reads) -> None:
    for node in loads(tensor.body):
        if tensor.pattern is None:
            reads[node.detail][root, node] = work(tensor)
        elif node.detail is tensor.pattern.x:
            reads[node.detail][root, _OPERAND] = math.inf
        else:  # Packing reads each weight once.
            reads[node.detail][root, node] = hint(node.detail.size)
    for node in loads(tensor.start):
        reads[node.detail][root, node] = hint(tensor.size)


def _count_special_kernel(tensor: Tensor, reads: _Reads) -> None:
    if isinstance(tensor, Update):
        reads[tensor.base][tensor, tensor] = hint(tensor.size)
        for node in tensor.loads:
            reads[node.detail][tensor, node] = math.prod(hint(axis.extent) for axis in (*tensor.axes, *tensor.in_order))
    else:
        for source in tensor.sources:
            reads[source][tensor, tensor if isinstance(tensor, TopK) else _OPERAND] = math.inf


def _is_aligned(tensor: Map, node: Expr) -> bool:
    shape = node.detail.shape
    if [hint(size) for size in shape] != [hint(size) for size in tensor.shape]:
        return False
    same_indices = all(i is axis or axis.extent == 1 for i, axis in zip(node.indices, tensor.axes, strict=True))
    # An epilogue's result is a vector, which an index computed from it would not show.
    return same_indices and node not in tensor.indexing and guards.same_shape(shape, tensor.shape)


def _worth_inlining(tensor: Map, uses: dict[_Use, float], in_epilogue: bool, enabled: bool) -> bool:
    nodes = list(walk(tensor.body))
    atoms = (atom for node in nodes for i in node.indices for atom in atoms_of(i))
    indirect = any(isinstance(atom, Computed) and atom.varies for atom in atoms)
    if all(node.op in _MOVEMENT for node in nodes) and not indirect:
        return True
    if any(path == _OPERAND for _, path in uses):
        return False
    if isinstance(tensor, Table) or (not tensor.sources and len(nodes) <= 4):
        return True
    if not enabled or len(uses) > 1:
        return False
    [((_, path), count)] = uses.items()
    return path == _ALIGNED or (not in_epilogue and count <= hint(tensor.size) + 0.5)
