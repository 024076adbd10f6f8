"""The forms of `ai.onnx.ml` that scikit-learn's exporter does not write."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper
from support import assert_close, make_model, node, normal, oracle, session

from sardonyx.errors import InvalidArgument, Unsupported

TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"]
MODES = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"]


def model_of(op_type, x, outputs="y", version=3, **attributes):
    nodes = [node(op_type, "x", outputs, domain="ai.onnx.ml", **attributes)]
    return make_model(nodes, {"x": x}, outputs=outputs.split(), free=[0], domains={"ai.onnx.ml": version})


def result(op_type, x, outputs="y", **attributes):
    return session(model_of(op_type, x, outputs, **attributes)).run(None, {"x": x})


def check(op_type, x, outputs="y", **attributes):
    expected = oracle(model_of(op_type, x, outputs, **attributes), {"x": x})
    for ours, theirs in zip(result(op_type, x, outputs, **attributes), expected, strict=True):
        assert ours.dtype == theirs.dtype
        if ours.dtype.kind == "f":
            assert_close(ours, theirs, 1e-4 if attributes.get("post_transform") == "PROBIT" else 1e-5)
        else:
            np.testing.assert_array_equal(ours, theirs, strict=True)


def trees(rng, prefix, targets, low=-1.0, high=1.0, count=5):
    """Trees of seven nodes, with whole thresholds so that inputs can meet them."""
    number, leaves = np.tile(np.arange(7), count), np.tile(np.arange(3, 7), count)
    arrays = {
        "nodes_treeids": np.arange(count).repeat(7),
        "nodes_nodeids": number,
        "nodes_featureids": rng.integers(0, 3, 7 * count),
        "nodes_values": rng.integers(-1, 2, 7 * count).astype(float),
        "nodes_modes": np.where(number < 3, rng.choice(MODES, 7 * count), "LEAF"),
        "nodes_truenodeids": np.where(number < 3, 2 * number + 1, 0),
        "nodes_falsenodeids": np.where(number < 3, 2 * number + 2, 0),
        "nodes_missing_value_tracks_true": rng.integers(0, 2, 7 * count),
        f"{prefix}_treeids": np.arange(count).repeat(4 * len(targets)),
        f"{prefix}_nodeids": leaves.repeat(len(targets)),
        f"{prefix}_ids": np.tile(targets, 4 * count),
        f"{prefix}_weights": rng.uniform(low, high, 4 * count * len(targets)),
    }
    return {name: array.tolist() for name, array in arrays.items()}


def rows(rng, dtype=np.float32):
    return rng.choice([-2, -1, 0, 1, 2, np.nan, np.inf], (60, 3)).astype(dtype)


@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_tree_regressor(aggregate, dtype, rng):
    settings = {"n_targets": 3, "aggregate_function": aggregate, "base_values": [1.0, 0.0, 3.0]}
    check("TreeEnsembleRegressor", rows(rng, dtype), **settings, **trees(rng, "target", [0, 2]))


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_tree_classifier(transform, rng):
    settings = {"classlabels_strings": list("abc"), "post_transform": transform}
    check("TreeEnsembleClassifier", rows(rng), "y z", **settings, **trees(rng, "class", [0, 1, 2], 0, 0.2))


@pytest.mark.parametrize(
    ("low", "high", "transform", "base"),
    [(0, 0.2, "NONE", None), (-1, 1, "NONE", None), (-1, 1, "LOGISTIC", None), (-1, 1, "LOGISTIC", [0.3])],
)
def test_tree_classifier_with_one_score(low, high, transform, base, rng):
    settings = {"classlabels_int64s": [5, 9], "post_transform": transform, "base_values": base}
    check("TreeEnsembleClassifier", rows(rng), "y z", **settings, **trees(rng, "class", [0], low, high))


def test_two_classes_with_a_score_each_go_by_the_higher(rng):
    labels, scores = result(
        "TreeEnsembleClassifier", rows(rng), "y z", classlabels_int64s=[0, 1], **trees(rng, "class", [0, 1])
    )
    np.testing.assert_array_equal(labels, scores.argmax(1))


def test_tree_ensemble_with_sets(rng):
    def tensor(values, dtype=np.float32):
        return numpy_helper.from_array(np.array(values, dtype))

    check(
        "TreeEnsemble",
        rows(rng),
        version=5,
        n_targets=2,
        tree_roots=[0, 2],
        nodes_modes=tensor([6, 1, 6], np.uint8),
        nodes_featureids=[0, 1, 2],
        nodes_splits=tensor([0, 1, 0]),
        nodes_truenodeids=[1, 1, 3],
        nodes_trueleafs=[0, 1, 1],
        nodes_falsenodeids=[0, 2, 4],
        nodes_falseleafs=[1, 1, 1],
        membership_values=tensor([1, 2, np.nan, 2, np.nan]),
        leaf_targetids=[0, 1, 0, 1, 0],
        leaf_weights=tensor([1, 10, 100, 1000, 10000]),
    )


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("nodes_truenodeids", 0, "cycle"),
        ("nodes_truenodeids", 50, "does not exist"),
        ("nodes_featureids", 3, "read 4 features"),
        ("nodes_featureids", -1, "negative"),
        ("nodes_modes", "BRANCH", "unknown mode"),
        ("target_ids", 1, "none of its 1 targets"),
    ],
)
def test_malformed_trees_are_refused(name, value, message, rng):
    attributes = trees(rng, "target", [0])
    attributes[name][0] = value
    with pytest.raises(InvalidArgument, match=message):
        result("TreeEnsembleRegressor", rows(rng), n_targets=1, **attributes)


def test_unknown_tree_attribute_is_refused(rng):
    with pytest.raises(Unsupported, match="nodes_colours"):
        result("TreeEnsembleRegressor", rows(rng), nodes_colours=[1], **trees(rng, "target", [0]))


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_linear_models(transform, rng):
    x = rng.uniform(0, 1, (9, 4)).astype(np.float32)
    weights = {"coefficients": rng.uniform(0, 0.2, 12).tolist(), "intercepts": [0.1, 0.0, 0.05]}
    check("LinearRegressor", x, targets=3, post_transform=transform, **weights)
    check("LinearClassifier", x, "y z", classlabels_ints=[4, 5, 6], post_transform=transform, **weights)


def test_linear_classifier_with_one_score(rng):
    weights = {"coefficients": [1.0, -2.0], "intercepts": [0.1]}
    check("LinearClassifier", normal(rng, 9, 2), "y z", classlabels_strings=["no", "yes"], **weights)


def test_coefficients_must_fit(rng):
    with pytest.raises(InvalidArgument, match=r"5 values are not 1 vectors for an input of shape \[2, 4\]"):
        result("LinearRegressor", normal(rng, 2, 4), coefficients=[1.0] * 5)


def test_support_vector_machines_without_vectors(rng):
    x, kernel = normal(rng, 9, 2), {"kernel_params": [0.0, 0.0, 0.0]}
    check("SVMRegressor", x, coefficients=[1.0, -2.0], rho=[0.5], one_class=1, **kernel)
    weights = {"coefficients": normal(rng, 6).tolist(), "rho": [0.5, 0.5, 0.5]}
    check("SVMClassifier", x, "y z", classlabels_ints=[1, 2, 3], **weights, **kernel)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32, np.int64])
def test_preprocessing(dtype, rng):
    x = rng.integers(-4, 5, (7, 3)).astype(dtype)
    x[2] = 0
    check("Scaler", x, offset=[1.0, 2.0, 3.0], scale=[0.5, 1.5, -1.0])
    check("FeatureVectorizer", x, inputdimensions=[5])
    check("FeatureVectorizer", x, inputdimensions=[2])
    for norm in "MAX", "L1", "L2":
        check("Normalizer", x, norm=norm)
    np.testing.assert_array_equal(result("Binarizer", x, threshold=-0.5)[0], (x >= 0).astype(dtype), strict=True)


def test_imputer(rng):
    check("Imputer", rows(rng), imputed_value_floats=[7.0, 8.0, 9.0], replaced_value_float=np.nan)
    check("Imputer", rng.integers(0, 3, (5, 3)), imputed_value_int64s=[2**40], replaced_value_int64=1)


def test_encoders(rng):
    numbers, words = rng.integers(0, 5, (6, 2)), rng.choice(list("abcde"), (6, 2)).astype(object)
    for x in numbers, words:
        check("CategoryMapper", x, cats_int64s=[3, 1], cats_strings=["b", "d"], default_int64=-7, default_string="?")
        check("LabelEncoder", x, version=1, classes_strings=["c", "a"])
    check("LabelEncoder", rows(rng), version=4, keys_floats=[np.nan, 0.0, 2.0], values_strings=["n", "z", "t"])
    check("OneHotEncoder", numbers.astype(np.float32), cats_int64s=[4, 0, 2])
    with pytest.raises(InvalidArgument, match="not among its categories"):
        result("OneHotEncoder", words, cats_strings=["a"], zeros=0)


def test_the_last_of_repeated_keys_counts():
    [y] = result("LabelEncoder", np.array([1, 2]), version=4, keys_int64s=[1, 1], values_int64s=[5, 6])
    assert y.tolist() == [6, -1]


@pytest.mark.parametrize("form", ["DENSE", "SPARSE"])
@pytest.mark.parametrize("target", ["TO_FLOAT", "TO_INT64", "TO_STRING"])
def test_cast_map(form, target):
    model = model_of("CastMap", np.zeros(1), cast_to=target, map_form=form, max_map=5)
    values, given = helper.make_tensor_type_proto(TensorProto.FLOAT, []), {3: 1.5, 0: -2.0}
    model.graph.input[0].type.CopyFrom(helper.make_map_type_proto(TensorProto.INT64, values))
    np.testing.assert_array_equal(
        session(model).run(None, {"x": given})[0], oracle(model, {"x": given})[0], strict=True
    )
