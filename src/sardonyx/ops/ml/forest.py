"""Decision trees as flat tables, and their scores."""

from typing import NamedTuple

import numpy as np

from ...errors import require
from ...runtime.system.resources import require_memory
from ...symbolic import guards
from ...symbolic.dtypes import F32, F64, HALVES, I32
from ...symbolic.expr import Expr, as_index, select
from ...symbolic.functions import FUNCTIONS
from ...symbolic.index import Index, hint
from ...tensors.tensor import Constant, Tensor, elementwise, identity, reduce
from ...tensors.tree_walk import TreeWalk
from ...tensors.updates import update
from ...tensors.views import full, section

# For each test, in the order of TreeEnsemble's codes: whether it holds for a value that is below, at or above the
# threshold, or is NaN. A member of a set counts as being at the threshold.
TESTS = {
    "BRANCH_LEQ": (1, 1, 0, 0),
    "BRANCH_LT": (1, 0, 0, 0),
    "BRANCH_GTE": (0, 1, 1, 0),
    "BRANCH_GT": (0, 0, 1, 0),
    "BRANCH_EQ": (0, 1, 0, 0),
    "BRANCH_NEQ": (1, 0, 1, 1),
    "BRANCH_MEMBER": (0, 1, 0, 0),
    "LEAF": (0, 0, 0, 0),
}
AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")
MEMBER, LEAF = 6, 7


class Branches(NamedTuple):
    """The node tables that `TreeWalk` takes. Only `is_leaf` is in the model's own order of nodes."""

    roots: np.ndarray
    features: np.ndarray
    thresholds: np.ndarray
    successors: np.ndarray
    is_leaf: np.ndarray


class Leaves(NamedTuple):
    """The weight that each leaf adds to each of its targets. Rows are padded with the target `target_count`."""

    targets: np.ndarray
    weights: np.ndarray
    target_count: int


def _within(indices: np.ndarray, count: int) -> bool:
    return bool(((indices >= 0) & (indices < count)).all())


def branches(
    roots: np.ndarray,
    tests: np.ndarray,
    features: np.ndarray,
    thresholds: np.ndarray,
    children: np.ndarray,
    missing_is_true: np.ndarray,
    members: np.ndarray | None = None,
) -> Branches:
    """Check the nodes and build their tables. `children` has a row of false children, then one of true children.

    `members` holds the values of each set in turn, with NaN after each set.
    """
    count = len(tests)
    sizes = {len(features), len(thresholds), children.shape[1], len(missing_is_true)}
    require(sizes == {count}, "its attributes for nodes differ in length")
    require(_within(tests, len(TESTS)), "a node has an unknown mode")
    inner = tests != LEAF
    require(_within(roots, count) and _within(children[:, inner], count), "a tree refers to a node that does not exist")
    require(features[inner].min(initial=0) >= 0, "a feature's number cannot be negative")
    level = roots
    for _ in range(count + 1):
        level = np.unique(children[:, level[inner[level]]])
        if not level.size:
            break
    require(not level.size, "a tree has a cycle")
    holds = np.array(list(TESTS.values()), bool)[tests]
    holds[:, 3] |= missing_is_true != 0
    tables = features * inner, thresholds.astype(F64), np.where(holds, children[1, :, None], children[0, :, None])
    features, thresholds, successors = _without_sets(*tables, np.flatnonzero(tests == MEMBER), members)
    # Leaves go last, and lead to themselves.
    is_leaf = np.pad(~inner, (0, len(features) - count))
    order = np.argsort(is_leaf, kind="stable")
    numbers = np.argsort(order)
    successors[is_leaf] = np.flatnonzero(is_leaf)[:, None]
    return Branches(numbers[roots], features[order], thresholds[order], numbers[successors[order]], ~inner)


def _without_sets(
    features: np.ndarray, thresholds: np.ndarray, successors: np.ndarray, nodes: np.ndarray, members: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Replace each of `nodes`, which tests for membership of a set, with a chain of tests for equality."""
    members = np.zeros(0) if members is None else members.astype(F64).ravel()
    is_member = ~np.isnan(members)
    sets = np.cumsum(~is_member)[is_member]
    require(int(sets.max(initial=-1)) < len(nodes), "it has more sets of membership_values than nodes that use them")
    owners, new = nodes[sets], len(features) + np.arange(len(sets))
    links = successors[owners]
    links[:-1, 0] = links[:-1, 2] = np.where(owners[1:] == owners[:-1], new[1:], links[:-1, 0])
    successors[nodes, 1] = successors[nodes, 0]
    heads, firsts = np.unique(owners, return_index=True)
    successors[heads, :3], thresholds[nodes] = new[firsts, None], 0
    return (
        np.append(features, features[owners]),
        np.append(thresholds, members[is_member]),
        np.vstack([successors, links]),
    )


def leaves(node_table: Branches, nodes: np.ndarray, targets: np.ndarray, weights: np.ndarray, count: int) -> Leaves:
    """Build the leaf tables from parallel lists of nodes, targets and weights. There are `count` targets."""
    require(len(nodes) == len(targets) == len(weights), "its attributes for leaves differ in length")
    require(_within(nodes, len(node_table.is_leaf)), "a weight belongs to a node that does not exist")
    require(count > 0 and _within(targets, count), f"a leaf has a weight for none of its {count} targets")
    reachable = node_table.is_leaf[nodes]
    owners = (np.cumsum(node_table.is_leaf) - 1)[nodes[reachable]]
    order = np.argsort(owners, kind="stable")
    places = owners[order], np.arange(len(owners)) - np.searchsorted(owners[order], owners[order])
    shape = node_table.is_leaf.sum(), places[1].max(initial=0) + 1
    table = Leaves(np.full(shape, count, I32), np.zeros(shape, F64), count)
    table.targets[places], table.weights[places] = targets[reachable][order], weights[reachable][order]
    return table


def score(x: Tensor, node_table: Branches, leaf_table: Leaves, aggregate: str) -> Tensor:
    """Returns each row's total for each target, in float64. A target that no leaf mentions gets 0."""
    require(aggregate in AGGREGATES, f"{aggregate!r} is not an aggregate_function")
    roots, features, thresholds, successors, _ = node_table
    width, (leaf_count, slots) = int(features.max(initial=0)) + 1, leaf_table.targets.shape
    count = leaf_table.target_count
    require(
        guards.less(width - 1, x.shape[1]), f"its trees read {width} features, but its input has {hint(x.shape[1])}"
    )
    x = x.cast(F32 if x.dtype in (F32, *HALVES) else F64)
    reached = TreeWalk(x, roots, features, thresholds, successors, len(features) - leaf_count)
    (rows, trees), combine = reached.shape, {"MIN": "min", "MAX": "max"}.get(aggregate, "add")
    nothing = identity(combine, F64)

    def leaf(row: Index, tree: Index) -> Index:
        return as_index(reached[row, tree], leaf_count)

    if 4 * slots >= count:  # The leaves mention enough of the targets for a dense table to pay.
        require_memory(8 * leaf_count * count)
        table = np.full((leaf_count, count + 1), nothing.detail)
        FUNCTIONS[combine].at(table, (np.arange(leaf_count)[:, None], leaf_table.targets), leaf_table.weights)  # type: ignore[attr-defined]
        dense = Constant(table[:, :count].copy())
        totals = reduce((rows, count), [trees], combine, lambda i, r: dense[leaf(i[0], r[0]), i[1]])
    else:
        targets, weights = Constant(leaf_table.targets), Constant(leaf_table.weights)

        def accumulate(current: Tensor, i: list[Index]) -> tuple[tuple[Index, Index], Expr]:
            entry = leaf(i[0], i[1]), i[2]
            place = i[0], as_index(targets[entry], count + 1)
            return place, current[place].apply(combine, weights[entry])

        start = full((rows, count + 1), nothing.detail, F64)
        totals = section(update(start, (rows, trees, slots), (1, 2), accumulate), 1, 0, count)
    if combine != "add":
        return elementwise(lambda total: select(total.equals(nothing), 0, total), totals)
    return totals / trees if aggregate == "AVERAGE" else totals
