"""The three tree ensembles, each turned into the tables of `forest` while compiling."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...errors import Unsupported, require
from ...symbolic.dtypes import F32, F64, I64, STRING
from ...tensors.tensor import Constant, Tensor, broadcastable
from ..tracer import Tracer
from . import forest
from .lookup import look_up, positions_table
from .scores import TRANSFORMS, as_rows, best_labels, class_labels, ml, transformed, two_sided

_NODE_LISTS = ("treeids", "nodeids", "featureids", "modes", "truenodeids", "falsenodeids", "missing_value_tracks_true")


def _read(attributes: Mapping[str, Any], prefix: str) -> dict[str, np.ndarray]:
    """Returns the older operators' attributes as arrays. The leaves' attributes lose `prefix` from their names."""
    integers = [f"nodes_{name}" for name in _NODE_LISTS] + [prefix + name for name in ("treeids", "nodeids", "ids")]
    reals = ["nodes_values", "nodes_hitrates", "base_values", f"{prefix}weights"]
    for name in attributes.keys() - {*integers, *reals, *(f"{name}_as_tensor" for name in reals)}:
        raise Unsupported(f"the attribute {name!r} is not supported")
    arrays = {name: np.array(attributes.get(name, ()), STRING if name == "nodes_modes" else I64) for name in integers}
    arrays |= {name: np.array(attributes.get(f"{name}_as_tensor", attributes.get(name, ())), F64) for name in reals}
    return {name.removeprefix(prefix): array.ravel() for name, array in arrays.items()}


def _tables(given: Mapping[str, np.ndarray], count: int) -> tuple[forest.Branches, forest.Leaves]:
    """The older operators name a node by its tree and its number in that tree, and list each tree's root first."""

    def names(trees: np.ndarray, nodes: np.ndarray) -> np.ndarray:
        require(len(trees) == len(nodes), "its attributes differ in length")
        return (trees << 32) + nodes

    trees = given["nodes_treeids"]
    places = positions_table(names(trees, given["nodes_nodeids"]))
    children = [look_up(names(trees, given[f"nodes_{side}nodeids"]), **places) for side in ("false", "true")]
    node_table = forest.branches(
        np.unique(trees, return_index=True)[1],
        look_up(given["nodes_modes"], **positions_table(np.array(list(forest.TESTS), STRING))),
        given["nodes_featureids"],
        given["nodes_values"],
        np.array(children),
        given["nodes_missing_value_tracks_true"] if given["nodes_missing_value_tracks_true"].size else trees * 0,
    )
    owners = look_up(names(given["treeids"], given["nodeids"]), **places)
    return node_table, forest.leaves(node_table, owners, given["ids"], given["weights"], count)


def _from_base(scores: Tensor, base: np.ndarray) -> Tensor:
    return scores + broadcastable(Constant(base), scores.shape) if base.size else scores


@ml("TreeEnsembleRegressor")
def tree_ensemble_regressor(
    x: Tensor, *, aggregate_function: str = "SUM", n_targets: int = 1, post_transform: str = "NONE", **attributes: Any
) -> Tensor:
    given = _read(attributes, "target_")
    scores = forest.score(as_rows(x), *_tables(given, n_targets), aggregate_function)
    return transformed(_from_base(scores, given["base_values"]), post_transform)


@ml("TreeEnsembleClassifier")
def tree_ensemble_classifier(
    x: Tensor,
    *,
    tracer: Tracer,
    classlabels_int64s: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    post_transform: str = "NONE",
    **attributes: Any,
) -> tuple[Any, Tensor]:
    given, labels = _read(attributes, "class_"), class_labels(classlabels_int64s, classlabels_strings)
    # With two classes, converters store the second one's score alone, under either number.
    one_sided = len(labels) == 2 and len(np.unique(given["ids"])) == 1
    if one_sided:
        given |= {"ids": given["ids"] * 0, "base_values": given["base_values"][-1:]}
    scores = _from_base(
        forest.score(as_rows(x), *_tables(given, 1 if one_sided else len(labels)), "SUM"), given["base_values"]
    )
    if one_sided:
        are_chances = post_transform in ("NONE", "PROBIT") and given["weights"].min() >= 0
        scores = two_sided(scores, total=int(are_chances))
    return best_labels(scores.cast(F32), labels, tracer), transformed(scores, post_transform)


@ml("TreeEnsemble", since=5)
def tree_ensemble(
    x: Tensor,
    *,
    leaf_targetids: Sequence[int],
    leaf_weights: np.ndarray,
    nodes_falseleafs: Sequence[int],
    nodes_falsenodeids: Sequence[int],
    nodes_featureids: Sequence[int],
    nodes_modes: np.ndarray,
    nodes_splits: np.ndarray,
    nodes_trueleafs: Sequence[int],
    nodes_truenodeids: Sequence[int],
    tree_roots: Sequence[int],
    aggregate_function: int = 1,
    membership_values: np.ndarray | None = None,
    n_targets: int = 1,
    nodes_hitrates: np.ndarray | None = None,
    nodes_missing_value_tracks_true: Sequence[int] = (),
    post_transform: int = 0,
) -> Tensor:
    require(aggregate_function in range(len(forest.AGGREGATES)), f"aggregate_function cannot be {aggregate_function}")
    require(post_transform in range(len(TRANSFORMS)), f"post_transform cannot be {post_transform}")
    inner, outer = nodes_modes.size, len(leaf_targetids)
    links = nodes_falsenodeids, nodes_truenodeids, nodes_falseleafs, nodes_trueleafs
    require(all(len(link) == inner for link in links), "its attributes for nodes differ in length")
    numbers, is_leaf = np.array(links[:2], I64), np.array(links[2:], bool)
    exists = (numbers >= 0) & (numbers < np.where(is_leaf, outer, inner))

    def then_leaves(values: Any, dtype: np.dtype, filler: int = 0) -> np.ndarray:
        return np.append(np.array(values, dtype), np.full(outer, filler, dtype))

    node_table = forest.branches(
        np.array(tree_roots, I64),
        then_leaves(nodes_modes, I64, forest.LEAF),
        then_leaves(nodes_featureids, I64),
        then_leaves(nodes_splits, F64),
        np.pad(np.where(exists, numbers + is_leaf * inner, -1), [(0, 0), (0, outer)]),
        then_leaves(nodes_missing_value_tracks_true or [0] * inner, I64),
        membership_values,
    )
    targets, weights = np.array(leaf_targetids, I64), leaf_weights.astype(F64).ravel()
    leaf_table = forest.leaves(node_table, inner + np.arange(outer), targets, weights, n_targets)
    scores = forest.score(as_rows(x), node_table, leaf_table, forest.AGGREGATES[aggregate_function])
    return transformed(scores, list(TRANSFORMS)[post_transform], x.dtype)
