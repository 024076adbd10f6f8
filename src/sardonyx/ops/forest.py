"""Decision trees as flat tables, walked one level at a time for all rows and trees together."""

from typing import Any

import numpy as np

from ..plan.dtypes import F64, I64
from ..plan.expr import require
from .lookup import look_up, positions_table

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
_WALKS_AT_ONCE = 1 << 16  # keeps the working arrays in the cache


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
) -> dict[str, Any]:
    """The keywords of `score` that say where a row goes. `children` are the false ones, then the true ones.

    `members` are the values of each set in turn, with NaN after each.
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
    return {
        "roots": roots,
        "features": np.where(inner, features, -1),
        "thresholds": np.where(tests == MEMBER, np.inf, thresholds.astype(F64)),
        "successors": np.where(holds, children[1, :, None], children[0, :, None]).ravel(),
        "sets": _sets(np.flatnonzero(tests == MEMBER), np.zeros(0) if members is None else members.astype(F64)),
    }


def _sets(nodes: np.ndarray, members: np.ndarray) -> dict[str, np.ndarray] | None:
    """A table of the pairs of node and member, each written as a complex number so that it sorts."""
    if not nodes.size:
        return None
    is_member = ~np.isnan(members)
    owners = np.cumsum(~is_member)[is_member]
    require(owners.max(initial=0) < len(nodes), "it has more sets of membership_values than nodes that use them")
    return positions_table(_pairs(nodes[owners], members[is_member]))


def _pairs(nodes: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.stack([nodes, values], -1, dtype=F64).view(np.complex128)[:, 0]


def leaves(nodes: np.ndarray, targets: np.ndarray, weights: np.ndarray, node_count: int, count: int) -> dict[str, Any]:
    """The keywords of `score` that say what leaves give to `count` targets. Rows are padded with target `count`."""
    require(len(nodes) == len(targets) == len(weights), "its attributes for leaves differ in length")
    require(_within(nodes, node_count), "a weight belongs to a node that does not exist")
    require(count > 0 and _within(targets, count), f"a leaf has a weight for none of its {count} targets")
    order = np.argsort(nodes, kind="stable")
    places = nodes[order], np.arange(len(nodes)) - np.searchsorted(nodes[order], nodes[order])
    shape = node_count, places[1].max(initial=0) + 1
    table = {"targets": np.full(shape, count, I64), "weights": np.zeros(shape, F64)}
    table["targets"][places], table["weights"][places] = targets[order], weights[order]
    return {**table, "count": count}


def _descend(
    x: np.ndarray,
    roots: np.ndarray,
    features: np.ndarray,
    thresholds: np.ndarray,
    successors: np.ndarray,
    sets: dict[str, np.ndarray] | None,
) -> np.ndarray:
    """The leaf that each row reaches in each tree."""
    reached, flat = np.tile(roots, len(x)), x.ravel()
    walks, nodes, starts = np.arange(reached.size), reached, np.repeat(np.arange(len(x)) * x.shape[1], len(roots))
    while walks.size:
        columns = features[nodes]
        if columns.min() < 0:
            reached[walks], going = nodes, np.flatnonzero(columns >= 0)
            walks, nodes, starts, columns = walks[going], nodes[going], starts[going], columns[going]
        values, limits = flat[starts + columns], thresholds[nodes]
        outcomes = (values >= limits).view(np.int8) + (values > limits)
        if sets is not None:
            in_set = np.isin(nodes, sets["keys"].real)
            outcomes[in_set] = look_up(_pairs(nodes[in_set], values[in_set]), **sets) >= 0
        outcomes[np.isnan(values)] = 3
        nodes = successors[nodes * 4 + outcomes]
    return reached.reshape(len(x), len(roots))


def _gathered(targets: np.ndarray, weights: np.ndarray, count: int, aggregate: str) -> np.ndarray:
    """From what each row collected in each tree. A target that no leaf mentions gets 0."""
    rows, trees, _ = targets.shape
    cells = (targets + np.arange(rows)[:, None, None] * (count + 1)).ravel()
    if aggregate in ("MIN", "MAX"):
        totals = np.full(rows * (count + 1), np.nan)
        (np.fmin if aggregate == "MIN" else np.fmax).at(totals, cells, weights.ravel())
        totals[np.isnan(totals)] = 0
    else:
        totals = np.bincount(cells, weights.ravel(), rows * (count + 1)) / (trees if aggregate == "AVERAGE" else 1)
    return totals.reshape(rows, count + 1)[:, :count]


def score(
    x: np.ndarray, *, targets: np.ndarray, weights: np.ndarray, count: int, aggregate: str, width: int, **paths: Any
) -> np.ndarray:
    """Each row's total for each target, in float64. The trees read the first `width` features."""
    require(x.shape[1] >= width, f"its trees read {width} features, but its input has {x.shape[1]}")
    totals, step = np.empty((len(x), count)), _WALKS_AT_ONCE // max(len(paths["roots"]), 1) + 1
    for start in range(0, len(x), step):
        reached = _descend(x[start : start + step].astype(F64), **paths)
        totals[start : start + step] = _gathered(targets[reached], weights[reached], count, aggregate)
    return totals
